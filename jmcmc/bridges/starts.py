"""Random starts for a model that comes with none."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.pytree import PyTree
from jmcmc.core.staging import Staged, stage
from jmcmc.core.target import Target, float_dtype

_RADIUS = 2.0
_ATTEMPTS = 200
_ATTEMPTS_PER_DOUBLING = 10


class RandomStart(Staged):
    """key -> position, for any kind of key."""

    def __call__(self, key: Any) -> PyTree:  # type: ignore[override]
        return super().__call__(random.fold(random.as_key(key), 0))


def random_start(target: Target, example: PyTree) -> RandomStart:
    """key -> a position, uniform in a box of unconstrained coordinates, where sampling can begin.

    After a failure the boxes grow and shrink by turns. The last attempt is in the first box again,
    so that if all fail, the sampler reports an ordinary point.
    """
    leaves, structure = jax.tree.flatten(example)
    search = stage(lambda key: _search(target, key, structure, tuple(leaves)), random.example())
    return RandomStart(search.data, search.program)


@functools.partial(jax.jit, static_argnames=("structure", "leaves"))
def _search(target: Target, key: jax.Array, structure: Any, leaves: tuple[Any, ...]) -> PyTree:
    target, like = jax.lax.stop_gradient(target), structure.unflatten(leaves)

    def attempt(loop: tuple[Any, Any, PyTree]) -> tuple[Any, Any, PyTree]:
        number = loop[0]
        doublings = jnp.where(number % 2, number, -number) / _ATTEMPTS_PER_DOUBLING
        radius = _RADIUS * 2 ** jnp.where(number < _ATTEMPTS, doublings, 0)
        coordinates = _in_box(target, like, random.fold(key, number), radius)
        position, _ = target.constrain(coordinates, like)
        return number + 1, _is_usable(target, position), position

    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
    return jax.lax.while_loop(
        lambda loop: ~loop[1] & (loop[0] <= _ATTEMPTS), attempt, (np.int32(0), np.False_, blank)
    )[2]


def _in_box(target: Target, like: PyTree, key: jax.Array, radius: jax.Array) -> jax.Array:
    dtype = float_dtype(like)
    parts = []
    pairs: list[Any] = target.leaves(like)
    for number, (support, leaf) in enumerate(pairs):
        uniform = random.uniform(key, support.free_shape(leaf.shape), dtype, number)
        if not support.is_discrete or support.low is None:
            part = radius * (2 * uniform - 1)
        elif support.high is None:
            part = support.low + radius * (1 + uniform) / 2
        else:
            # Data often rule out one end in many entries at once. The smallest and the largest
            # boxes put all entries at one end, and the first spreads them evenly.
            share = uniform ** (radius / _RADIUS)
            rank = jnp.floor((support.high - support.low + 1) * share)
            part = jnp.minimum(support.low + rank, support.high)
        parts.append(part.astype(dtype).ravel())
    return jnp.concatenate(parts)


def _is_usable(target: Target, position: PyTree) -> jax.Array:
    try:
        value, gradient = jax.value_and_grad(target, allow_int=True)(position)
    except (TypeError, ValueError, NotImplementedError):
        value, gradient = target(position), None  # It has no gradient, so no sampler will ask.
    slopes = [leaf for leaf in jax.tree.leaves(gradient) if leaf.dtype != jax.dtypes.float0]
    finite = [jnp.isfinite(array).all() for array in (value, *slopes)]
    return target.contains(position) & jnp.stack(finite).all()
