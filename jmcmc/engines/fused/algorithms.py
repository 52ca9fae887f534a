"""Operations that need an algorithm: products, factorisations, running sums and sorting."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jmcmc.engines.fused import control, scalar, sums
from jmcmc.engines.fused.arithmetic import convert, operation
from jmcmc.engines.fused.indexing import unravel, view
from jmcmc.engines.fused.read import Op
from jmcmc.engines.fused.scalar import Index, Node, Unsupported, apply, as_node, const, select
from jmcmc.engines.fused.tensor import (
    COSTLY,
    SMALL,
    Indices,
    Shape,
    Tensor,
    every,
    full,
    grid,
    is_one_pass,
    is_unrolled,
    reduction,
    replace,
    total,
    updated,
)

Function = Callable[..., list[Node]]  # a region of scalars
LONGEST_SORT = 256


def _placed(rank: int, *parts: tuple[Sequence[int], Sequence[Index]]) -> Indices:
    """An index, from pairs of axes and their values."""
    values = {axis: i for axes, index in parts for axis, i in zip(axes, index, strict=True)}
    return tuple(values[axis] for axis in range(rank))


def _before(a: Index, b: Index) -> Node:
    return apply("lt", as_node(a), as_node(b))


def dot_general(op: Op, left: Tensor, right: Tensor) -> Tensor:
    shape, dtype = op.shapes[0], op.dtypes[0]
    reduced = tuple(left.shape[a] for a in op.attrs.get("lhs_contracting_dimensions", ()))

    def factor(x: Tensor, side: str, skip: int) -> Callable[[Indices, Indices], Node]:
        batch = op.attrs.get(f"{side}_batching_dimensions", ())
        summed = op.attrs.get(f"{side}_contracting_dimensions", ())
        free = [axis for axis in range(len(x.shape)) if axis not in batch + summed]
        own = slice(len(batch) + skip, len(batch) + skip + len(free))
        uses = math.prod(shape) * math.prod(reduced) // max(x.size, 1)
        if x.small or (uses > 4 and not is_one_pass(shape, reduced)):
            x = x.reusable

        def element(index: Indices, k: Indices) -> Node:
            parts = (batch, index[: len(batch)]), (free, index[own]), (summed, k)
            return convert(x[_placed(len(x.shape), *parts)], dtype)

        return element

    left_free = len(left.shape) - len(reduced) - len(op.attrs.get("lhs_batching_dimensions", ()))
    a, b = factor(left, "lhs", 0), factor(right, "rhs", left_free)
    times, plus = operation("multiply", dtype), operation("add", dtype)

    def unrolled(index: Indices) -> Node:
        return scalar.sum_of_products([(a(index, k), b(index, k)) for k in every(reduced)])

    if dtype[0] == "f" and is_unrolled(shape, reduced):
        product = Tensor(shape, dtype, unrolled)
    else:
        product = reduction(
            plus, dtype, shape, reduced, lambda i, k: apply(times, a(i, k), b(i, k))
        )
    if not (product.array or is_one_pass(shape, reduced)):
        product.effort = 4 * math.prod(reduced)
    return product


def reduce(op: Op, args: Sequence[Tensor], merge: Function, simple: str | None) -> Sequence[Tensor]:
    """`simple` names the operation, if `merge` is a single associative one."""
    xs, starts = args[: len(args) // 2], args[len(args) // 2 :]
    shape, axes, rank = op.shapes[0], op.attrs["dimensions"], len(xs[0].shape)
    kept = [axis for axis in range(rank) if axis not in axes]
    reduced = tuple(xs[0].shape[axis] for axis in axes)

    def source(index: Indices, k: Indices) -> Indices:
        return _placed(rank, (kept, index), (axes, k))

    if simple:
        x = xs[0]
        if simple in ("maximum", "minimum") and math.prod(reduced) > SMALL:
            x = x.in_memory  # Its derivative, or a softmax, reads the same values again.
        rest = reduction(simple, x.dtype, shape, reduced, lambda index, k: x[source(index, k)])
        return [Tensor(shape, x.dtype, lambda index: apply(simple, starts[0][()], rest[index]))]

    def terms(flat: Index, index: Indices) -> list[Node]:
        return [x.reusable[source(index, unravel(flat, reduced))] for x in xs]

    first = [view(start, shape, lambda _: ()) for start in starts]
    return sums.accumulated(math.prod(reduced), first, terms, merge, None)[0]


def running_total(op: Op, x: Tensor, start: Tensor, merge: Function, simple: str | None) -> Tensor:
    """`cumsum` and its relatives, which JAX writes as a window as long as the axis."""
    window = op.attrs["window_dimensions"]
    axis = window.index(max(window))
    n, padding = x.shape[axis], np.asarray(op.attrs.get("padding", 0))
    backward = padding.ndim > 0 and padding[axis][0] == 0
    expected = [
        [0, 0] if a != axis else [0, n - 1] if backward else [n - 1, 0] for a in range(len(window))
    ]
    steps = [
        op.attrs.get(name, ()) for name in ("window_strides", "base_dilations", "window_dilations")
    ]
    if (
        math.prod(window) != n
        or any(step != 1 for step in sum(steps, ()))
        or (n > 1 and padding.tolist() != expected)
    ):
        raise Unsupported("reduce_window, other than a cumulative sum or the like")
    shape, x = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.reusable

    def place(step: Index, index: Sequence[Index]) -> Indices:
        return replace(index, axis, scalar.affine([(-1, step)], n - 1) if backward else step)

    def terms(step: Index, index: Indices) -> list[Node]:
        return [x[place(step, index)]]

    def record(step: Index, totals: Sequence[Tensor], rows: Sequence[Tensor]) -> list[Tensor]:
        return [updated(rows[0], totals[0], place(step, [0] * len(shape)))]

    first, blank = view(start, shape, lambda _: ()), full(x.shape, x.dtype, 0)
    return sums.accumulated(n, [first], terms, merge, simple, [blank], record)[1][0]


def sort(op: Op, xs: Sequence[Tensor], precedes: Function) -> list[Tensor]:
    """Rank each element by counting those before it. That is quadratic, but has no branches."""
    shape = xs[0].shape
    axis = op.attrs["dimension"] % len(shape)
    n, xs = shape[axis], [x.computed for x in xs]
    if n > LONGEST_SORT:
        raise Unsupported(f"sort, of more than {LONGEST_SORT} elements")

    def is_ahead(index: Indices, k: Indices) -> Node:
        def less(a: Indices, b: Indices) -> Node:
            return precedes(*(x[i] for x in xs for i in (a, b)))[0]

        other = replace(index, axis, k[0])
        tied_ahead = _before(k[0], index[axis]) & apply("not", less(index, other))
        return scalar.cast(less(other, index) | tied_ahead, "i32")

    def if_ranked_here(index: Indices, k: Indices) -> Node:
        here = apply("eq", rank[replace(index, axis, k[0])], as_node(index[axis]))
        return select(here, as_node(k[0]), 0)

    rank = reduction("add", "i32", shape, (n,), is_ahead).computed
    origin = reduction("add", "i32", shape, (n,), if_ranked_here).computed
    return [
        view(x, shape, lambda index: replace(index, axis, scalar.clamp(origin[index], n - 1)))
        for x in xs
    ]


def _transposed(x: Tensor) -> Tensor:
    *batch, rows, columns = x.shape
    return view(x, (*batch, columns, rows), lambda index: (*index[:-2], index[-1], index[-2]))


def _row(like: Tensor, element: Callable[[Indices], Node], loop: bool) -> Tensor:
    row = Tensor((*like.shape[:-2], 1, like.shape[-1]), like.dtype, element)
    row.effort = COSTLY * loop
    return row


def _by_rows(
    shape: Shape, dtype: str, row: Callable[[Index, Tensor], Tensor], backward: bool = False
) -> Tensor:
    """Matrices whose `row(j, result)` depends on the rows before it. The others are still zero."""
    axis, n = len(shape) - 2, shape[-2]

    def advance(step: Index, values: Sequence[Tensor]) -> list[Tensor]:
        j = scalar.affine([(-1, step)], n - 1) if backward else step
        return [updated(values[0], row(j, values[0]), replace([0] * len(shape), axis, j))]

    def joined(rows: dict[Index, Tensor]) -> Tensor:
        def element(index: Indices) -> Node:
            j = index[axis]
            return rows[j][replace(index, axis, 0)] if j in rows else const(0, dtype)

        return Tensor(shape, dtype, element)

    if n > SMALL:
        return control.repeat(n, [full(shape, dtype, 0)], advance)[0]
    rows: dict[Index, Tensor] = {}  # A few rows are unrolled, and stay in registers to the end.
    for j in reversed(range(n)) if backward else range(n):
        rows[j] = last = row(j, joined(dict(rows)))
    result = joined(rows)
    if result.small:
        return result.computed
    bound, points = grid(last.shape, always_loop=last.costly)
    return result.stored_by((bound, [replace(point, axis, j) for j in rows for point in points]))


def cholesky(op: Op, a: Tensor) -> Tensor:
    """The factor is NaN throughout if the matrix is not positive definite."""
    n, one = a.shape[-1], const(1, a.dtype)
    a = _transposed(a.reusable) if op.attrs.get("lower") else a.reusable

    def row(j: Index, upper: Tensor) -> Tensor:
        def remainder(index: Indices) -> Node:
            def term(k: Indices) -> Node:
                product = upper[(*index[:-2], *k, j)] * upper[(*index[:-2], *k, index[-1])]
                return product if isinstance(j, Node) else select(_before(k[0], j), product, 0)

            return a[(*index[:-2], j, index[-1])] - total("add", a.dtype, (n,), term, index)

        def scaled(index: Indices) -> Node:
            root = apply("sqrt", rest[(*index[:-1], j)])
            value = select(_before(j, index[-1]), rest[index] * (one / root), root)
            return select(_before(index[-1], j), const(0, a.dtype), value)

        rest = _row(a, remainder, loop=False)
        rest = rest.computed if n > SMALL else rest
        return _row(a, scaled, loop=False)

    def checked(index: Indices) -> Node:  # A failure in any row reaches the last pivot.
        return select(apply("gt", upper[(*index[:-2], n - 1, n - 1)], 0), upper[index], math.nan)

    upper = _by_rows(a.shape, a.dtype, row)
    result = Tensor(a.shape, a.dtype, checked)
    return _transposed(result) if op.attrs.get("lower") else result


def triangular_solve(op: Op, a: Tensor, b: Tensor) -> Tensor:
    left = op.attrs["left_side"]
    flip = (op.attrs["transpose_a"] == "NO_TRANSPOSE") != left  # x a = b is aᵀ xᵀ = bᵀ.
    lower = op.attrs["lower"] != flip
    a = _transposed(a.reusable) if flip else a.reusable
    b = b.reusable if left else _transposed(b.reusable)
    n = b.shape[-2]

    def row(j: Index, x: Tensor) -> Tensor:
        def element(index: Indices) -> Node:
            def term(k: Indices) -> Node:
                solved = _before(k[0], j) if lower else _before(j, k[0])
                return select(solved, a[(*index[:-2], j, *k)] * x[(*index[:-2], *k, index[-1])], 0)

            rest = b[(*index[:-2], j, index[-1])] - total("add", b.dtype, (n,), term, index)
            one = const(1, a.dtype)
            return rest if op.attrs["unit_diagonal"] else rest * (one / a[(*index[:-2], j, j)])

        return _row(b, element, loop=not b.small)

    x = _by_rows(b.shape, b.dtype, row, backward=not lower)
    return x if left else _transposed(x)
