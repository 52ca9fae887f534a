"""Which entries of the leaf each element of an array can depend on.

The answer for an array is its *sources*: integers with the array's shape and one more axis, which
lists them. Entry i of the flattened leaf is source i + 1, and 0 pads the list. Where data decides
which entry is read, as in `z[group]`, later numbers stand for entries to be looked up at run time.

Every rule errs towards more dependence, and an operation with no rule depends on all that it reads.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.samplers.locality.trace import Operation, Trace, Value
from jmcmc.tracing.primitives import CUMULATIVE, ELEMENTWISE, MOVES, REDUCTIONS

_MOST_SOURCES = 64
_MOST_NUMBERS = 2**26


class Entangled(Exception):
    """Some element depends on too many entries to be worth following."""


class Lookup(NamedTuple):
    """A move whose indices are data. `rows` holds the sources of what it copies from."""

    operation: Operation
    rows: np.ndarray


class Dependencies:
    """Finds `sources`: those of each of the `wanted` values, with a row for each element."""

    def __init__(self, trace: Trace, wanted: Sequence[Value]) -> None:
        self.trace = trace
        self.lookups: list[Lookup] = []
        self._count = 1
        self._sources = {trace.leaf: self._fresh((*trace.leaf.aval.shape, 1))}
        for operation in trace.leading_to(wanted):
            if any(value.varies for value in operation.inputs):
                self._sources.update(zip(operation.outputs, self._follow(operation), strict=True))
        self.sources = [_rows(self._sources[value]) for value in wanted]
        del self._sources

    def owners(self, data: tuple[Any, ...]) -> list[Any]:
        """`sources`, with each looked up in `data` to be an entry's own, and listed once."""
        if not self.lookups:
            return self.sources
        table = jnp.arange(self.trace.leaf.aval.size + 1, dtype=np.int32)
        for operation, rows in self.lookups:
            (origins,) = _origins(operation, self.trace.evaluate(_indices(operation), *data))
            table = jnp.concatenate([table, _read(table, rows)[origins].ravel()])
        return [_without_repeats(_read(table, rows)) for rows in self.sources]

    def _fresh(self, shape: tuple[int, ...]) -> np.ndarray:
        first, self._count = self._count, self._count + math.prod(shape)
        return np.arange(first, self._count, dtype=np.int32).reshape(shape)

    def _of(self, value: Value) -> np.ndarray:
        return self._sources[value] if value.varies else np.zeros((*value.aval.shape, 0), np.int32)

    def _follow(self, operation: Operation) -> list[np.ndarray]:
        name, params = operation.name, operation.params
        shapes = [value.aval.shape for value in operation.outputs]
        if max(map(math.prod, shapes)) > _MOST_NUMBERS:
            raise Entangled
        given = [self._of(value) for value in operation.inputs]
        if name in ELEMENTWISE:
            return [_union(given, shapes[0])]
        if name in REDUCTIONS:
            return [_merged(given[0], params["axes"])]
        if name in CUMULATIVE:
            return [_along(given, [(params["axis"],)], shapes[0])]
        if name in MOVES and not any(value.varies for value in _indices(operation)):
            return self._moved(operation, given[: MOVES[name]])
        if name == "gather" and not operation.inputs[0].varies:
            indices = _merged(given[1], [given[1].ndim - 2])
            offsets = params["dimension_numbers"].offset_dims
            return [_union([np.expand_dims(indices, offsets)], shapes[0])]
        if name == "dot_general":
            return [_union(_factors(given, *params["dimension_numbers"]), shapes[0])]
        if name == "cholesky":
            return [_along(given[:1], [(-2, -1)], shapes[0])]
        if name == "triangular_solve":
            return [_along(given, [(-2, -1), (-2 if params["left_side"] else -1,)], shapes[0])]
        if name == "conv_general_dilated" and _is_plain_filter(operation):
            return [_filtered(operation, given[0])]
        everything = [_merged(sources, range(sources.ndim - 1)) for sources in given]
        return [_union(everything, shape) for shape in shapes]

    def _moved(self, operation: Operation, given: list[np.ndarray]) -> list[np.ndarray]:
        rows, indices = _stacked(given), _indices(operation)
        if not all(value.known for value in indices):
            self.lookups.append(Lookup(operation, rows))
            return [self._fresh((*operation.outputs[0].aval.shape, rows.shape[1]))]

        def origins() -> list[Any]:
            return _origins(operation, self.trace.evaluate(indices))

        shape = operation.outputs[0].aval.shape
        if operation.name == "broadcast_in_dim":
            old = operation.params["broadcast_dimensions"]
            new = tuple(axis for axis in range(len(shape)) if axis not in old)
            ordered = given[0].transpose(*np.argsort(old), -1)
            return [_union([np.expand_dims(ordered, new)], shape)]
        if operation.name in ("reshape", "squeeze") and not _transposes(operation):
            return [given[0].reshape(*shape, rows.shape[1])]
        with jax.core.eval_context():
            return [rows[np.asarray(origin)] for origin in jax.jit(origins)()]


def _read(table: jax.Array, sources: np.ndarray) -> jax.Array:
    """`table[sources]`. A run of consecutive sources is a slice, which needs no constant."""
    flat = sources.ravel()
    if flat.size and (np.diff(flat) == 1).all():
        return table[flat[0] : flat[-1] + 1].reshape(sources.shape)
    return table[sources]


def _without_repeats(rows: jax.Array) -> jax.Array:
    earlier = np.tri(rows.shape[1], k=-1, dtype=bool)
    return jnp.where(((rows[:, :, None] == rows[:, None, :]) & earlier).any(-1), 0, rows)


def _transposes(operation: Operation) -> bool:
    return operation.name == "reshape" and operation.params["dimensions"] is not None


def _indices(move: Operation) -> tuple[Value, ...]:
    return move.inputs[MOVES[move.name] or len(move.inputs) :]


def _origins(move: Operation, arrays: dict[Value, Any]) -> list[Any]:
    """Make the move with row numbers for elements, to see which each output comes from."""
    numbers, first = [], 1
    for value in move.inputs[: MOVES[move.name]]:
        rows = jnp.arange(value.aval.size, dtype=np.int32) + np.int32(first)
        numbers.append(rows.reshape(value.aval.shape))
        first += value.aval.size
    fill = {"fill_value": 0} if move.name == "gather" else {}
    return move(*numbers, *(arrays[value] for value in _indices(move)), **fill)


def _rows(sources: np.ndarray) -> np.ndarray:
    return sources.reshape(math.prod(sources.shape[:-1]), sources.shape[-1])


def _stacked(given: list[np.ndarray]) -> np.ndarray:
    """A row with no sources, and then a row for each element of each array."""
    width = max(sources.shape[-1] for sources in given)
    parts = [np.zeros((1, 0), np.int32), *map(_rows, given)]
    return np.concatenate([np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])


def _distinct(sources: np.ndarray) -> np.ndarray:
    """The same lists without repeats, and no longer than need be."""
    if sources.shape[-1] < 2:
        return sources
    sources = np.sort(sources)
    sources[..., 1:][sources[..., 1:] == sources[..., :-1]] = 0
    width = np.count_nonzero(sources, axis=-1).max(initial=1)
    if width > _MOST_SOURCES:
        raise Entangled
    return np.sort(sources)[..., -width:]


def _union(given: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """All the sources of arrays that broadcast to `shape`."""
    parts = list({id(part): part for part in given if part.shape[-1]}.values()) or given[:1]
    if math.prod(shape) * sum(part.shape[-1] for part in parts) > _MOST_NUMBERS:
        raise Entangled
    if len(parts) == 1 and parts[0].shape[:-1] == shape:
        return parts[0]
    parts = [np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts]
    return parts[0] if len(parts) == 1 else _distinct(np.concatenate(parts, -1))


def _merged(sources: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """The sources of a reduction over `axes`."""
    axes = [*axes, sources.ndim - 1]
    kept = [axis for axis in range(sources.ndim) if axis not in axes]
    shape = [*(sources.shape[axis] for axis in kept), math.prod(sources.shape[a] for a in axes)]
    return _distinct(sources.transpose(*kept, *axes).reshape(shape))


def _along(given: list[np.ndarray], axes: list[tuple[int, ...]], shape: tuple[int, ...]) -> Any:
    """The sources of a result that mixes each operand along its own `axes`, and keeps its rank."""
    mixed = [tuple(axis % len(shape) for axis in own) for own in axes]
    pairs = zip(given, mixed, strict=True)
    return _union([np.expand_dims(_merged(sources, own), own) for sources, own in pairs], shape)


def _factors(given: list[np.ndarray], summed: Any, batched: Any) -> list[np.ndarray]:
    """The sources of both sides of a matrix product, with its axes: batch, left, right."""
    sides = []
    for sources, lost, batch in zip(given, summed, batched, strict=True):
        free = [axis for axis in range(sources.ndim - 1) if axis not in (*lost, *batch)]
        ordered = sources.transpose(*lost, *batch, *free, -1)
        sides.append(_merged(ordered, range(len(lost))))
    (left, right), first = sides, len(batched[0])
    middle = left.ndim - 1
    return [
        np.expand_dims(left, tuple(range(middle, middle + right.ndim - 1 - first))),
        np.expand_dims(right, tuple(range(first, middle))),
    ]


def _is_plain_filter(convolution: Operation) -> bool:
    """Whether it has one channel and a small, fixed kernel, and floats can number its input."""
    image, kernel = convolution.inputs
    params, axes = convolution.params, convolution.params["dimension_numbers"]
    channels = [kernel.aval.shape[axis] for axis in axes.rhs_spec[:2]]
    small = kernel.aval.size <= _MOST_SOURCES and image.aval.size < 2**24
    single = channels == [1, 1] and params["batch_group_count"] == 1
    return small and single and not kernel.varies and image.aval.dtype.itemsize >= 4


def _filtered(convolution: Operation, sources: np.ndarray) -> np.ndarray:
    """Filter the row numbers with each kernel that is one tap alone."""
    image, kernel = (value.aval for value in convolution.inputs)
    numbers = np.arange(1, image.size + 1, dtype=image.dtype).reshape(image.shape)
    taps = np.eye(kernel.size, dtype=kernel.dtype).reshape(-1, *kernel.shape)
    # Some of an accelerator's algorithms for convolution are not exact.
    with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        origins = np.stack([convolution(numbers, tap)[0] for tap in taps], -1).astype(np.int32)
    return _merged(_stacked([sources])[origins], [origins.ndim - 1])
