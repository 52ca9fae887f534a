"""Find a bound that is hidden in the log-density and moves with the parameters.

Mass crosses such a wall, and no weight on a frozen draw can tell. To find one, aim a little past
the draws, bisect each line on which the density vanishes, then nudge the parameters and see
whether the point just outside has come back.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jmcmc.core.pytree import PyTree, is_float, is_traced, take
from jmcmc.core.target import Target
from jmcmc.gradients.batches import batch_size
from jmcmc.gradients.coordinates import continuous_coordinates, displace
from jmcmc.gradients.reweight import end_to_end

MESSAGE = (
    "The log-density falls off a cliff near the draws, and the cliff moves against them as the "
    "parameters change, so the derivative would be wrong. Declare the bound with support=, as in "
    "jm.interval(0, theta)."
)
_LINES = 64
_HALVINGS = 16
_NUDGE = 0.01
# A wall matters if the log-density just inside is within this of the lowest among some draws.
_NEGLIGIBLE = 8


def guard(target: Target, draws: PyTree, transport: bool) -> tuple[Target, jax.Array]:
    """`target`, whose derivative is refused if a wall moves; and whether one was.

    The search happens only when a derivative is taken. With `transport`, every wall moves.
    """
    if all(support.is_discrete for support, _ in target.leaves(draws)):
        return target, jnp.zeros((), bool)
    return _guard(transport, target, draws)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guard(transport: bool, target: Target, draws: PyTree) -> tuple[Target, jax.Array]:
    return target, jnp.zeros((), bool)


def _guard_jvp(transport: bool, primals: Any, tangents: Any) -> Any:
    slopes, structure = jax.tree.flatten(tangents[0])
    varied = tuple(not isinstance(slope, SymbolicZero) and is_float(slope) for slope in slopes)
    target, found = _guard(transport, *primals)
    if any(varied):
        found |= _search(*jax.lax.stop_gradient(primals), varied, transport)
    if not is_traced(found) and found:
        raise ValueError(MESSAGE)
    slopes = [
        slope * jnp.where(found, np.nan, 1).astype(slope.dtype) if varies else slope
        for slope, varies in zip(slopes, varied, strict=True)
    ]
    return (target, found), (structure.unflatten(slopes), zero_from_primal(found, True))


_guard.defjvp(_guard_jvp, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnames=("varied", "transport"))
def _search(target: Target, draws: PyTree, varied: tuple[bool, ...], transport: bool) -> jax.Array:
    draws = end_to_end(draws)
    count = len(jax.tree.leaves(draws)[0])
    lines = min(_LINES, count)
    positions = take(draws, np.arange(lines) * count // lines)
    starts = jax.vmap(lambda x: continuous_coordinates(target, x))(positions)
    dimension = starts.shape[1]
    # Differences of draws spread past a wall as a Gaussian would, and stay near the typical set.
    reach = (1 + 2 / max(dimension, 1) ** 0.5) / 2**0.5
    ends = starts.mean(0) + reach * (jnp.roll(starts, lines // 3, 0) - jnp.roll(starts, -1, 0))

    def heights(target: Target, fractions: jax.Array) -> jax.Array:
        def height(line: tuple[PyTree, jax.Array]) -> jax.Array:
            position, log_jacobian = displace(target, *line)
            # What rounding does at a declared bound is no wall. An infinite height marks it.
            edge = [s.at_edge(leaf) for s, leaf in target.leaves(position) if not s.is_discrete]
            return jnp.where(jnp.stack(edge).any(), np.inf, target(position) + log_jacobian)

        points = positions, starts + fractions[:, None] * (ends - starts)
        batch = min(lines, 1 << batch_size(target.cost).bit_length() - 1)
        return jax.lax.map(height, points, batch_size=batch)

    zeros, ones = jnp.zeros(lines, starts.dtype), jnp.ones(lines, starts.dtype)
    at_start, at_end = jax.lax.map(functools.partial(heights, target), jnp.stack([zeros, ones]))
    floor = at_start.min() - _NEGLIGIBLE
    abyss = floor - 100 - 10 * dimension
    fallen = ~(at_end > abyss)

    def halve(_: Any, bracket: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        inner, outer, inside = bracket
        middle = (inner + outer) / 2
        height = heights(target, middle)
        holds = height > abyss
        return jax.tree.map(
            functools.partial(jnp.where, holds), (middle, outer, height), (inner, middle, inside)
        )

    trips = jnp.where(fallen.any(), _HALVINGS, 0)
    _, outer, inside = jax.lax.fori_loop(0, trips, halve, (zeros, ones, at_start))
    walls = fallen & (inside > floor) & (inside < np.inf)
    if transport:
        return walls.any()

    def revives(turn: jax.Array, found: jax.Array) -> jax.Array:
        outside = heights(_nudged(target, varied, 1 - 2 * turn), outer)
        return found | (walls & (outside > abyss) & (outside < np.inf)).any()

    return jax.lax.fori_loop(0, jnp.where(walls.any(), 2, 0), revives, jnp.zeros((), bool))


def _nudged(target: Target, varied: tuple[bool, ...], sign: jax.Array) -> Target:
    """Change each varied number by a small, irregular amount, without taking it across zero."""

    def nudge(number: int, x: jax.Array) -> jax.Array:
        pattern = jnp.cos(number + jnp.arange(x.size, dtype=np.float32)).reshape(x.shape)
        step = (sign * _NUDGE * (pattern + jnp.sign(pattern)) * jnp.maximum(abs(x), 1)).astype(
            x.dtype
        )
        return jnp.where(x * (x + step) < 0, x / 2, x + step)

    leaves, structure = jax.tree.flatten(target)
    return structure.unflatten(nudge(n, x) if varied[n] else x for n, x in enumerate(leaves))
