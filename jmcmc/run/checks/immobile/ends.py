"""Mass at the other end of an interval, as when an angle's mode lies across the seam at ±π."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.support import Bounded
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree, take
from jmcmc.run.checks.immobile.neighbours import evenly, over_grid

_TRIED = 32
# An entry reaches a bound if that is within this many sds.
_REACH = 5.0
# In nats below the present log-density: a valley that chains do not cross, and an end that matters.
_VALLEY, _MATTERS = 9.0, 7.0


def near_one_end(xp: ModuleType, target: Target, states: PyTree) -> list[jax.Array | None]:
    """For each leaf between two bounds, which entries reach one and keep to its half."""
    flags: list[jax.Array | None] = []
    for support, rows in target.leaves(states):
        if not isinstance(support, Bounded) or support.low is None or support.high is None:
            flags.append(None)
            continue
        low, high = xp.asarray(support.low), xp.asarray(support.high)
        share = (rows.astype(np.float32) - low) / (high - low)
        gap = xp.minimum(share.max(0), 1 - share.min(0))
        flags.append((gap < 0.5) & (abs(abs(share.mean(0) - 0.5) - 0.5) < _REACH * share.std(0)))
    return flags


@jax.jit
def unvisited(
    target: Target, states: PyTree, near: list[jax.Array | None]
) -> tuple[jax.Array, jax.Array]:
    """Whether some entry's far end has a high density beyond a deep valley; and which entry's."""
    leaves, structure = jax.tree.flatten(take(states, 0))
    failed, entries, first = [], [], 0
    for number, ((support, leaf), flags) in enumerate(
        zip(target.leaves(take(states, 0)), near, strict=True)
    ):
        if flags is not None and leaf.size:
            chosen, asked = evenly(leaf.ravel(), flags.ravel(), min(leaf.size, _TRIED))

            def logdensity(moved: jax.Array, number: int = number) -> jax.Array:
                return target(structure.unflatten([*leaves[:number], moved, *leaves[number + 1 :]]))

            now, middle, far = _along(logdensity, support, leaf, chosen, target.cost).T
            failed.append(asked & (middle < now - _VALLEY) & (far > now - _MATTERS))
            entries.append(first + chosen)
        first += leaf.size
    failures = jnp.concatenate(failed)
    return failures.any(), jnp.concatenate(entries)[failures.argmax()]


def _along(logdensity: Any, support: Any, leaf: jax.Array, chosen: jax.Array, cost: int) -> Any:
    """With each chosen entry where it is, in the middle, and next to the far end."""
    width = support.high - support.low
    far = jnp.where(leaf < support.low + width / 2, 0.999, 0.001)
    places = jnp.stack([leaf, 0 * leaf + support.low + width / 2, support.low + far * width])

    def one(row: jax.Array, place: jax.Array) -> jax.Array:
        is_moved = (jnp.arange(leaf.size) == chosen[row]).reshape(leaf.shape)
        return logdensity(jnp.where(is_moved, places[place].astype(leaf.dtype), leaf))

    return over_grid(one, (len(chosen), len(places)), cost)
