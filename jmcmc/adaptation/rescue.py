"""Move chains between windows: apart if they share a start, and out of modes with no mass."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmcmc.adaptation import schedule
from jmcmc.adaptation.metric import root_mean_square
from jmcmc.adaptation.schedule import deviations
from jmcmc.core.adapter import Window
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.core.support import Support
from jmcmc.core.target import Target
from jmcmc.pytree import Array, PyTree

# A mode with under 1e-5 of the mass would not be seen in a run of exact draws either.
_NEGLIGIBLE_LOG_MASS = 12.0
# R-hat assumes overdispersed starts (Gelman and Rubin 1992), which twice the spread is.
_OVERDISPERSION = 2.0
# The most entropy credited to an integer that has no upper bound.
_OPEN_ENTROPY = 10.0


class Location(NamedTuple):
    """The continuous leaves' unconstrained coordinates, and the log-density in those.

    If the sampler has `reparameterised` coordinates, the log-density is in these. A funnel's neck
    is then no higher than its mouth, and is not taken for a better mode.
    """

    coordinates: jax.Array
    logdensity: jax.Array
    reparameterised: jax.Array | None = None


def _continuous(target: Target, position: PyTree) -> tuple[Target, list[jax.Array]]:
    pairs = [pair for pair in target.leaves(position) if not pair[0].is_discrete]

    def put(leaves: list[jax.Array]) -> PyTree:
        new = iter(leaves)
        return jax.tree.map(
            lambda x, s: x if s.is_discrete else next(new), position, target.support
        )

    return Target(None, [support for support, _ in pairs], put), [leaf for _, leaf in pairs]


def location(sampler: Sampler, target: Target, state: State) -> Location | None:
    """What a chain records for the functions below. `None` if they have nothing to go on."""
    continuous, leaves = _continuous(target, state.position)
    if state.logdensity is None or not continuous.dimension(leaves):
        return None
    point = continuous.locate(leaves, state.logdensity)
    if sampler.traits().coordinates(target) is not target:
        vector, log_jacobian, _ = state.coordinates
        return Location(point.coordinates, point.logdensity + log_jacobian, vector)
    return Location(point.coordinates, point.logdensity + point.log_jacobian)


def donors(target: Target, position: PyTree, history: Location, window: Window) -> jax.Array:
    """For each chain, the chain to carry on from: itself, unless its mode's mass is negligible.

    A mode's log mass is its mean log-density plus its entropy, here that of a Gaussian with the
    chain's variances. Every doubt is resolved in favour of leaving the chain where it is.
    """
    points = history.coordinates if history.reparameterised is None else history.reparameterised
    chains, _, dimension = points.shape
    rows = window.filled.sum()
    level = jnp.where(window.filled, history.logdensity, 0).sum(1) / rows
    centred, _ = deviations(points, window, apart=True)
    sds = jax.vmap(root_mean_square, (0, None))(centred.reshape(points.shape), rows)
    entropy = jnp.log(jnp.maximum(sds, jnp.finfo(sds.dtype).tiny)).sum(1)
    best = jnp.argmax(level + entropy)
    deficit = level[best] - level - jnp.maximum(entropy - entropy[best], 0)
    noise = 3 * math.sqrt(dimension) + 0.1 * dimension
    pairs: list[Any] = target.leaves(position)
    discrete_entropy = sum(
        leaf.size * (math.log(support.count) if support.count else _OPEN_ENTROPY)
        for support, leaf in pairs
        if support.is_discrete
    )
    stranded = deficit > _NEGLIGIBLE_LOG_MASS + noise + discrete_entropy
    is_due = (window.start >= schedule.RESCUE[0]) & (window.end <= schedule.RESCUE[1])
    stranded &= is_due & (window.steps >= schedule.SHORTEST_TO_RESCUE)
    return jnp.where(stranded, best, jnp.arange(chains))


def largest_fall(dimension: int) -> float:
    """The most log-density that overdispersion may cost. On a normal it costs 1.5 a coordinate.

    Much more means that it has left the neck of a funnel sideways, and would be flung far away.
    """
    return 10.0 * dimension + 50


def overdispersed(
    target: Target, unconstrained: PyTree, position: PyTree, history: Location, window: Window
) -> PyTree:
    """One chain's position, pushed out from its recent mean. That needs no notion of scale.

    Only `unconstrained` leaves are touched: the user's own moves may keep others to a subset.
    """
    continuous, leaves = _continuous(target, position)
    now = continuous.unconstrain(leaves)
    offset = jnp.where(window.filled[:, None], now - history.coordinates, 0).sum(0)
    further = now + (_OVERDISPERSION - 1) * offset / window.filled.sum()
    pushed = iter(continuous.constrain(further, leaves)[0])

    def choose(leaf: jax.Array, support: Support, free: bool) -> Array:
        new = leaf if support.is_discrete else next(pushed)
        return new if free else leaf

    return jax.tree.map(choose, position, target.support, unconstrained)
