"""Sets of coordinates as ranges, and the parts of a vector that they pick."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.pytree import Array

Parts = dict[range, jax.Array]


def merged(ranges: Iterable[range]) -> tuple[range, ...]:
    """The same coordinates, with ranges that overlap joined."""
    joined: list[range] = []
    for each in sorted(set(ranges), key=lambda each: each.start):
        if joined and each.start < joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, each.stop))
        else:
            joined.append(each)
    return tuple(joined)


def overlap(some: Iterable[range], others: Sequence[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)


def size(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))


def indices(ranges: Iterable[range]) -> np.ndarray:
    return np.array([index for each in ranges for index in each], np.int32)


def part(vector: jax.Array, own: range) -> jax.Array:
    return vector[own.start : own.stop]


def concatenated(parts: list[jax.Array], like: jax.Array) -> jax.Array:
    return jnp.concatenate(parts) if parts else like[:0]


def joined(ranges: tuple[range, ...], vector: jax.Array) -> jax.Array:
    """These coordinates of a vector, end to end."""
    return concatenated([part(vector, own) for own in ranges], vector)


def split(ranges: tuple[range, ...], values: Array) -> Parts:
    """The inverse of `joined`."""
    parts = jax.lax.split(values, list(map(len, ranges))) if ranges else ()
    return dict(zip(ranges, parts, strict=True))


def with_parts(vector: jax.Array, parts: Mapping[range, jax.Array]) -> jax.Array:
    pieces, done = [], 0
    for own in sorted(parts, key=lambda own: own.start):
        pieces += [vector[done : own.start], parts[own]]
        done = own.stop
    return jnp.concatenate([piece for piece in (*pieces, vector[done:]) if len(piece)])
