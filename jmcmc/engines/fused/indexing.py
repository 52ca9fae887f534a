"""The operations that move elements about, as the StableHLO specification defines them."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence

from jmcmc.engines.fused import control, scalar, sums
from jmcmc.engines.fused.read import Op
from jmcmc.engines.fused.scalar import Index, Node, affine, apply, as_node, clamp, const
from jmcmc.engines.fused.tensor import (
    LONGEST_SUM,
    SMALL,
    Indices,
    Shape,
    Tensor,
    address,
    blank,
    by_cases,
    from_array,
    from_node,
    is_constant,
    is_one_pass,
    reduction,
    replace,
    row_major,
    to_array,
    updated,
    write,
)


def view(x: Tensor, shape: Shape, source: Callable[[Indices], Sequence[Index]]) -> Tensor:
    return Tensor(shape, x.dtype, lambda index: x[tuple(source(index))])


def shifted(index: Sequence[Index], start: Sequence[Index]) -> list[Index]:
    return [affine([(1, i), (1, s)]) for i, s in zip(index, start, strict=True)]


def unravel(flat: Index, shape: Shape) -> Indices:
    index: list[Index] = []
    for extent in reversed(shape):
        flat, remainder = scalar.divide_index(flat, extent)
        index.insert(0, remainder)
    return tuple(index)


def iota(op: Op) -> Tensor:
    axis, dtype = op.attrs["iota_dimension"], op.dtypes[0]
    return Tensor(op.shapes[0], dtype, lambda index: scalar.cast(as_node(index[axis]), dtype))


def broadcast_in_dim(op: Op, x: Tensor) -> Tensor:
    axes = list(zip(op.attrs["broadcast_dimensions"], x.shape, strict=True))
    if math.prod(op.shapes[0]) > (1 if x.small else SMALL) * x.size:
        x = x.reusable
    return view(x, op.shapes[0], lambda index: [index[a] if n > 1 else 0 for a, n in axes])


def reshape(op: Op, x: Tensor) -> Tensor:
    shape = op.shapes[0]
    return view(x, shape, lambda index: unravel(row_major(shape, index), x.shape))


def transpose(op: Op, x: Tensor) -> Tensor:
    places = [op.attrs["permutation"].index(axis) for axis in range(len(x.shape))]
    return view(x, op.shapes[0], lambda index: [index[place] for place in places])


def reverse(op: Op, x: Tensor) -> Tensor:
    def source(index: Indices) -> Indices:
        for axis in op.attrs["dimensions"]:
            index = replace(index, axis, affine([(-1, index[axis])], x.shape[axis] - 1))
        return index

    return view(x, x.shape, source)


def slice_(op: Op, x: Tensor) -> Tensor:
    if any(part < whole > SMALL for part, whole in zip(op.shapes[0], x.shape, strict=True)):
        x = x.reusable  # Slices overlap, or are short, and either way would undo a long loop.
    steps = list(zip(op.attrs["strides"], op.attrs["start_indices"], strict=True))
    return view(
        x,
        op.shapes[0],
        lambda index: [affine([(s, i)], start) for i, (s, start) in zip(index, steps, strict=True)],
    )


def _clamped(starts: Sequence[Tensor], whole: Shape, part: Shape) -> list[Index]:
    return [clamp(start[()], n - k) for start, n, k in zip(starts, whole, part, strict=True)]


def dynamic_slice(op: Op, x: Tensor, *starts: Tensor) -> Tensor:
    start = _clamped(starts, x.shape, op.shapes[0])
    return view(x.reusable, op.shapes[0], lambda index: shifted(index, start))


def dynamic_update_slice(op: Op, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    return updated(x, update, _clamped(starts, x.shape, update.shape))


def _patchwork(
    stored: Tensor,
    axes: Sequence[int],
    element: Callable[[Indices], Node],
    direct: Callable[[Indices], bool],
) -> Tensor:
    """A tensor that is `stored` piece by piece along `axes`. A small piece is reached directly."""

    def either(index: Indices) -> Node:
        known = is_constant(index[axis] for axis in axes)
        return element(index) if known and direct(index) else stored[index]

    return Tensor(stored.shape, stored.dtype, either)


def concatenate(op: Op, *parts: Tensor) -> Tensor:
    axis, shape, dtype = op.attrs["dimension"], op.shapes[0], op.dtypes[0]
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]

    def piece(index: Indices) -> int:
        return bisect.bisect(starts, scalar.span(index[axis])[0]) - 1

    def element(index: Indices) -> Node:
        k = piece(index)
        return parts[k][replace(index, axis, affine([(1, index[axis])], -starts[k]))]

    if shape[axis] <= SMALL:
        return Tensor(shape, dtype, by_cases([axis], shape, element))
    array = blank(dtype, math.prod(shape))
    for part, start in zip(parts, starts[:-1], strict=True):
        corner = replace([0] * len(shape), axis, start)
        array = write(array, part, lambda index: address(shape, shifted(index, corner)))  # noqa: B023
    return _patchwork(
        from_array(shape, dtype, array), [axis], element, lambda index: parts[piece(index)].small
    )


def pad(op: Op, x: Tensor, value: Tensor) -> Tensor:
    shape = op.shapes[0]
    lows, steps = op.attrs["edge_padding_low"], [gap + 1 for gap in op.attrs["interior_padding"]]
    axes = [a for a, n in enumerate(shape) if (lows[a], steps[a], n) != (0, 1, x.shape[a])]

    def element(index: Indices) -> Node:
        for axis in axes:
            i, gap = divmod(scalar.span(index[axis])[0] - lows[axis], steps[axis])
            if gap or not 0 <= i < x.shape[axis]:
                return value[()]
            index = replace(index, axis, i)
        return x[index]

    if all(shape[axis] <= SMALL for axis in axes):
        return Tensor(shape, x.dtype, by_cases(axes, shape, element))
    # Negative padding cuts elements off.
    first = [max(0, -(low // step)) for low, step in zip(lows, steps, strict=True)]
    ends = [min(x.shape[a], (n - 1 - lows[a]) // steps[a] + 1) for a, n in enumerate(shape)]
    extents = tuple(max(0, end - start) for start, end in zip(first, ends, strict=True))
    array = write(
        to_array(view(value, shape, lambda _: ())),
        view(x, extents, lambda index: shifted(index, first)),
        lambda index: address(
            shape, [affine([(steps[a], i)], lows[a]) for a, i in enumerate(shifted(index, first))]
        ),
    )
    return _patchwork(from_array(shape, x.dtype, array), axes, element, lambda _: x.small)


class _Windows:
    """Where a gather reads or a scatter writes: a start and an offset on each axis."""

    def __init__(self, op: Op, names: Sequence[str], rank: int, starts: Tensor) -> None:
        fields = [op.attrs.get(name, ()) for name in (*names, "index_vector_dim")]
        self.window_axes, collapsed, self.start_axes, batching, start_batching, vector = fields
        self.vector_axis = vector[0] if vector else 0
        self.batching = dict(zip(batching, start_batching, strict=True))
        self.offset_axes = [a for a in range(rank) if a not in collapsed and a not in batching]
        self.rank, self.starts = rank, starts

    def locate(self, index: Indices) -> list[tuple[Node | None, Index]]:
        batch = [i for axis, i in enumerate(index) if axis not in self.window_axes]
        has_vector = self.vector_axis < len(self.starts.shape)

        def at(k: int) -> Indices:
            return (*batch[: self.vector_axis], *[k] * has_vector, *batch[self.vector_axis :])

        start = {axis: self.starts[at(k)] for k, axis in enumerate(self.start_axes)}
        offset = {a: index[w] for a, w in zip(self.offset_axes, self.window_axes, strict=True)}
        offset |= {axis: at(0)[source] for axis, source in self.batching.items()}
        return [(start.get(axis), offset.get(axis, 0)) for axis in range(self.rank)]


_GATHER = (
    *("offset_dims", "collapsed_slice_dims", "start_index_map"),
    *("operand_batching_dims", "start_indices_batching_dims"),
)
_SCATTER = (
    *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),
    *("input_batching_dims", "scatter_indices_batching_dims"),
)


def gather(op: Op, x: Tensor, starts: Tensor) -> Tensor:
    windows = _Windows(op, _GATHER, len(x.shape), starts)
    room = [n - k for n, k in zip(x.shape, op.attrs["slice_sizes"], strict=True)]

    def source(index: Indices) -> list[Index]:
        return [
            affine([(1, clamp(start, room[axis])), (1, offset)]) if start else offset
            for axis, (start, offset) in enumerate(windows.locate(index))
        ]

    return view(x.reusable, op.shapes[0], source)


def scatter(
    op: Op,
    x: Tensor,
    starts: Tensor,
    updates: Tensor,
    merge: Callable[[Node, Node], Node],
    adds: bool,
) -> Tensor:
    """A window that does not fit is dropped whole, as XLA does. `adds` if `merge` is a sum."""
    windows = _Windows(op, _SCATTER, len(x.shape), starts)
    window = [1] * len(x.shape)
    for axis, source in zip(windows.offset_axes, windows.window_axes, strict=True):
        window[axis] = updates.shape[source]

    def target(index: Indices) -> tuple[Node, Indices]:
        fits, place = const(True, "bool"), []
        for axis, (start, offset) in enumerate(windows.locate(index)):
            if start:
                corner = clamp(start, x.shape[axis] - window[axis])
                fits &= apply("eq", start, scalar.cast(as_node(corner), start.dtype))
                offset = affine([(1, corner), (1, offset)])
            place.append(offset)
        return fits, tuple(place)

    def landing(index: Indices, k: Indices) -> Node:
        hit = const(True, "bool")
        for i, (start, offset) in zip(index, windows.locate(k), strict=True):
            wanted = as_node(i) - as_node(offset)
            hit &= (
                apply("eq", start, scalar.cast(wanted, start.dtype))
                if start
                else apply("eq", wanted, 0)
            )
        return scalar.select(hit, updates[k], 0)

    def apply_one(flat: Index, values: Sequence[Tensor]) -> Sequence[Tensor]:
        index = unravel(flat, updates.shape)
        fits, place = target(index)
        old = values[0][place]
        new = from_node(scalar.select(fits, merge(old, updates[index]), old))
        return [updated(values[0], view(new, (1,) * len(x.shape), lambda _: ()), place)]

    def flat_target(index: Indices) -> Node:
        fits, place = target(index)
        return scalar.select(fits, as_node(address(x.shape, place)), -1)

    if updates.size == 0:
        return x
    single = starts.dtype in ("i32", "i64") and all(window[a] == 1 for a in windows.start_axes)
    if adds and single and (x.small or is_one_pass(x.shape, updates.shape)):
        # Each of a few elements adds up what lands on it, in the loop that makes the updates.
        landed = reduction("add", x.dtype, x.shape, updates.shape, landing)
        return Tensor(x.shape, x.dtype, lambda index: x[index] + landed[index]).computed
    if adds and not x.small and updates.size > 4:
        places = Tensor(updates.shape, "i32", flat_target)
        # Many updates may land on one element, whose total then needs more bits.
        widened = x.dtype == "f32" and updates.size >= max(x.size, LONGEST_SUM + 1)
        totals = sums.converted(x, "f64") if widened else x
        args = to_array(totals), places.stored, updates.stored
        added = scalar.make("accumulate", totals.dtype, args, bound=(scalar.region(),), size=x.size)
        totals = from_array(x.shape, totals.dtype, added)
        return sums.converted(totals, x.dtype).in_memory if widened else totals
    updates = updates.reusable
    if updates.size <= 4:
        for flat in range(updates.size):
            (x,) = apply_one(flat, [x])
        return x
    return control.repeat(updates.size, [x], apply_one)[0]
