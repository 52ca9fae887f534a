"""Random starts for a model that comes with none."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.bridges.circle import Circle
from jmcmc.core import random
from jmcmc.core.support import Bounded
from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import PyTree, is_float, is_traced, select, take
from jmcmc.tracing.staging import Staged, stage

_RADIUS = 2.0
_USUAL_ATTEMPTS, _ATTEMPTS = 20, 400
_BOXES_PER_DOUBLING = 20
# A point is drawn in towards the centre if that raises its log-density by more than `_CLIFF`.
# Warm-up may never climb from there. Points keep their directions, and so still lie apart.
# The last candidate takes no notice of bounds that are over `_HUGE` apart.
_REACHES = np.array([1, 0.5, 0.25, 1], np.float32)
_CLIFF, _HUGE = 1000.0, 1000.0
# If the data hold NaN or infinity, one attempt in so many repeats the last with those filled in.
_ATTEMPTS_PER_PROBE = 11


class RandomStart(Staged):
    """key -> position, for any kind of key."""

    def __call__(self, key: ArrayLike) -> PyTree:  # type: ignore[override]
        return super().__call__(random.fold(random.as_key(key), 0))


def random_start(target: Target, example: PyTree, repair: Staged | None) -> RandomStart:
    """key -> a position, uniform in a box of unconstrained coordinates, where sampling can begin.

    After some failures the boxes grow and shrink by turns. The last attempt is in the first again,
    so that if all fail, the sampler reports an ordinary point. If a point fails only through NaN or
    infinity in the data, the search ends there, and the sampler reports those.

    `repair` takes a key and a position, and makes its discrete values possible.
    """
    leaves, structure = jax.tree.flatten(example)
    given = target, _with_finite_data(target), repair
    search = stage(lambda key: _search(*given, key, structure, tuple(leaves)), random.example())
    return RandomStart(search.data, search.program)


@functools.partial(jax.jit, static_argnames=("structure", "leaves"))
def _search(
    target: Target,
    filled: Target | None,
    repair: Staged | None,
    key: jax.Array,
    structure: Any,
    leaves: tuple[Any, ...],
) -> PyTree:
    target, filled, repair = jax.lax.stop_gradient((target, filled, repair))
    like = structure.unflatten(leaves)

    def attempt(loop: tuple[Any, Any, PyTree]) -> tuple[Any, Any, PyTree]:
        number, tried = loop[0], target
        if filled is not None:
            is_probe = (number + 1) % _ATTEMPTS_PER_PROBE == 0
            number, tried = number - is_probe, select(is_probe, filled, target)
        box = jnp.where(number < _ATTEMPTS, jnp.maximum(number - _USUAL_ATTEMPTS, 0), 0)

        def candidate(index: jax.Array) -> tuple[PyTree, jax.Array]:
            reach, is_last = jnp.asarray(_REACHES)[index], index == len(_REACHES) - 1
            coordinates = _in_box(target, like, random.fold(key, number), box, reach, is_last)
            position, _ = target.constrain(coordinates, like)
            if repair is not None:
                position = repair(random.fold(key, number, 1), position)
            return position, _height(tried, position)

        positions, heights = jax.lax.map(candidate, jnp.arange(len(_REACHES)))
        chosen = jnp.argmax(heights >= heights.max() - _CLIFF)
        return loop[0] + 1, heights[chosen] > -np.inf, take(positions, chosen)

    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
    return jax.lax.while_loop(
        lambda loop: ~loop[1] & (loop[0] <= _ATTEMPTS), attempt, (np.int32(0), np.False_, blank)
    )[2]


def _with_finite_data(target: Target) -> Target | None:
    """With the last finite entry in place of each that is not, or `None` if all are."""

    def filled(array: Any) -> Any:
        if is_traced(array) or not is_float(array) or np.isfinite(array).all():
            return array
        flat = np.append(1, array).astype(array.dtype)
        last = np.maximum.accumulate(np.isfinite(flat) * np.arange(flat.size))
        return flat[last[1:]].reshape(array.shape)

    data = target.logdensity.data
    new = tuple(map(filled, data))
    if all(map(operator.is_, new, data)):
        return None
    return target.replace(logdensity=target.logdensity.replace(data=new))


def _in_box(
    target: Target,
    like: PyTree,
    key: jax.Array,
    box: jax.Array,
    reach: jax.Array,
    near_zero: jax.Array,
) -> jax.Array:
    radius = reach * _RADIUS * 2 ** (jnp.where(box % 2, box, -box) / _BOXES_PER_DOUBLING)
    dtype = float_dtype(like)
    parts = []
    pairs: list[Any] = target.leaves(like)
    for number, (support, leaf) in enumerate(pairs):
        uniform = random.uniform(key, support.free_shape(leaf.shape), dtype, number)
        if isinstance(support, Circle):
            part = reach * jax.scipy.special.logit(uniform)  # All the way round.
        elif isinstance(support, Bounded):
            part = radius * (2 * uniform - 1)
            part = jnp.where(near_zero, _without_huge_bounds(support, part.astype(dtype)), part)
        elif not support.is_discrete or support.low is None:
            part = radius * (2 * uniform - 1)
        elif support.high is None:
            part = support.low + radius * (1 + uniform) / 2
        else:
            # Data often rule out one end in many entries at once, so try all at each end too.
            share = jnp.where(box % 3, box % 3 - 1, uniform)
            rank = jnp.floor((support.high - support.low + 1) * share)
            part = jnp.minimum(support.low + rank, support.high)
        parts.append(part.astype(dtype).ravel())
    return jnp.concatenate(parts)


def _without_huge_bounds(support: Bounded, z: jax.Array) -> jax.Array:
    """The coordinates of the value that `z` would stand for, were its huge bounds infinite.

    A bound such as 1e10 is meant as none, and the middle of its interval is no place to start.
    """
    low = -np.inf if support.low is None else support.low
    high = np.inf if support.high is None else support.high
    value = jnp.where(low > -_HUGE, low + jnp.exp(z), jnp.where(high < _HUGE, high - jnp.exp(z), z))
    return jnp.where(high - low > _HUGE, support.unconstrain(value.astype(z.dtype)), z)


def _height(target: Target, position: PyTree) -> jax.Array:
    """The log-density, or minus infinity where a chain could not start."""
    try:
        value, gradient = jax.value_and_grad(target, allow_int=True)(position)
    except (TypeError, ValueError, NotImplementedError):
        value, gradient = target(position), None  # It has no gradient, so no sampler will ask.
    gradients = [leaf for leaf in jax.tree.leaves(gradient) if leaf.dtype != jax.dtypes.float0]
    finite = [jnp.isfinite(array).all() for array in (value, *gradients)]
    return jnp.where(target.contains(position) & jnp.stack(finite).all(), value, -np.inf)
