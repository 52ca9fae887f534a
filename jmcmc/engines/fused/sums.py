"""Combine a long sequence one term at a time, without the error that grows with its length."""

import math
from collections.abc import Callable, Sequence

from jmcmc.engines.fused import control, scalar
from jmcmc.engines.fused.scalar import Index, Node, apply, as_node, cast, select
from jmcmc.engines.fused.tensor import Indices, Tensor

Merge = Callable[..., list[Node]]  # (*totals, *terms) -> totals
Tensors = Sequence[Tensor]

LONGEST_PLAIN = 256  # Up to this many terms, the rounding of a running total stays small.
_ORDER_FREE = ("maximum", "minimum", "multiply")  # No other order would round less.


def accumulated(
    count: int,
    starts: Tensors,
    terms: Callable[[Index, Indices], list[Node]],
    merge: Merge,
    operation: str | None,
    history: Tensors = (),
    record: Callable[[Index, Tensors, Tensors], Tensors] = lambda step, totals, history: (),
) -> tuple[Tensors, Tensors]:
    """`starts` merged with `terms(step, index)` for each step, and the `history` of that.

    `operation` names `merge`, if it is a single one. `record` adds a step's totals to the history.
    """
    dtypes, n = [x.dtype for x in starts], len(starts)
    rounds = all(dtype[0] == "f" for dtype in dtypes) and operation not in _ORDER_FREE
    is_long = rounds and count > LONGEST_PLAIN
    widened = is_long and operation == "add" and dtypes == ["f32"]
    # Otherwise a block of terms has a total of its own, which starts from its first term.
    block = math.isqrt(count) if is_long and not widened else 0

    def several(elements: Callable[[Indices], list[Node]], like: Tensors) -> list[Tensor]:
        return [
            Tensor(x.shape, x.dtype, lambda index, k=k: elements(index)[k]).computed  # type: ignore[misc]
            for k, x in enumerate(like)
        ]

    def advance(step: Index, values: Tensors) -> Tensors:
        state, history = values[: len(first)], values[len(first) :]

        def following(index: Indices) -> list[Node]:
            old, new = [x[index] for x in state], terms(step, index)
            if widened:
                return [old[0] + cast(new[0], "f64")]
            if not block:
                return merge(*old, *new)
            begins = apply("eq", as_node(scalar.divide_index(step, block)[1]), 0)
            total, before, part = old[:n], old[n : 2 * n], old[2 * n :]
            before = [select(begins, *pair) for pair in zip(total, before, strict=True)]
            part = [select(begins, *pair) for pair in zip(new, merge(*part, *new), strict=True)]
            return [*merge(*before, *part), *before, *part]

        state = several(following, state)
        return [*state, *record(step, totals(state), history)]

    def totals(state: Tensors) -> Tensors:
        return [converted(state[0], "f32")] if widened else state[:n]

    first = [converted(starts[0], "f64")] if widened else [*starts] * (3 if block else 1)
    last = control.repeat(count, [*first, *history], advance)
    return totals(last), last[len(first) :]


def converted(x: Tensor, dtype: str) -> Tensor:
    """Floats in another precision."""
    return Tensor(x.shape, dtype, lambda index: cast(x[index], dtype))
