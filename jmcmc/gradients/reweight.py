"""Self-normalised importance sampling from the target to itself.

Each frozen draw has the weight p(θ) / p(θ₀), at θ = θ₀. All weights are 1, and their derivatives,
of every order, carry what the parameters do to the distribution.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.target import Target
from jmcmc.gradients.batches import sum_groups
from jmcmc.gradients.change import change
from jmcmc.gradients.coordinates import continuous_coordinates, follow
from jmcmc.gradients.forward import with_forward_mode
from jmcmc.gradients.jackknife import Jackknife, along_groups, group_edges
from jmcmc.gradients.transport import Transported, fit_fields
from jmcmc.pytree import PyTree, take
from jmcmc.tracing.staging import Staged


class _Sums(NamedTuple):
    """Each group's total weight, and weighted total of f, both measured from one draw.

    Without that origin, a large constant in the energy or in f would swamp float32. The second
    axis holds the plain sum, and the sum with random signs.
    """

    weights: jax.Array
    totals: PyTree
    log_origin: jax.Array
    origin: PyTree
    shares: Any


@functools.partial(jax.jit, static_argnames="transport")
def average(target: Target, f: Staged, draws: PyTree, transport: Transported) -> Jackknife:
    """The mean of `f` over frozen draws of `target`, whose leading axes are (chain, draw)."""
    sums = _weigh(target, f, draws, transport)
    weight = sums.weights[:, 0].sum()
    means = jax.tree.map(lambda x: x[:, 0].sum(0) / weight.astype(x.dtype), sums.totals)

    def shifts(column: int) -> PyTree:
        def of_leaf(totals: jax.Array, mean: jax.Array) -> jax.Array:
            own = totals[:, column]
            excess = own - along_groups(sums.weights[:, column], own) * mean
            return excess / along_groups(weight - sums.weights[:, 0], own)

        return jax.tree.map(of_leaf, sums.totals, means)

    return Jackknife(jax.tree.map(jnp.add, sums.origin, means), shifts(0), sums.shares, shifts(1))


@functools.partial(jax.jit, static_argnames="transport")
def log_ratio(target: Target, draws: PyTree, transport: Transported) -> Jackknife:
    """log Z(θ) - log Z(θ₀) at θ = θ₀: zero, with the derivatives of log Z."""
    sums = _weigh(target, None, draws, transport)
    weight = sums.weights[:, 0].sum()
    whole = change(sums.log_origin + jnp.log(weight))
    plain, signed = sums.weights.T / weight
    return Jackknife(whole, change(-jnp.log1p(-plain)), sums.shares, change(signed))


def end_to_end(draws: PyTree) -> PyTree:
    """The draws with one leading axis, chain after chain."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), draws)


@jax.default_matmul_precision("highest")
def _weigh(target: Target, f: Staged | None, draws: PyTree, transport: Transported) -> _Sums:
    edges = group_edges(*jax.tree.leaves(draws)[0].shape[:2])
    draws, half = end_to_end(draws), len(edges) // 2
    target, f = with_forward_mode((target, f))
    fields = fit_fields(target, draws, int(edges[half]), transport) if transport else None

    def evaluate(position: PyTree, group: Any) -> tuple[jax.Array, PyTree]:
        coordinates, log_determinant = continuous_coordinates(target, position), 0
        if fields is not None:
            field = take(fields, jnp.int32(group >= half))
            coordinates, log_determinant = field(coordinates), field.log_determinant
        position, logdensity = follow(target, position, coordinates)
        return logdensity + log_determinant, None if f is None else f(position)

    log_origin, origin = evaluate(take(draws, 0), 0)
    origin = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), origin)

    def total(batch: PyTree, counted: jax.Array, group: jax.Array) -> tuple[jax.Array, PyTree]:
        positions, signs = batch
        logdensities, values = jax.vmap(evaluate, (0, None))(positions, group)
        weights = counted * jnp.exp(change(logdensities - log_origin))
        both = weights, weights * signs

        def weighted(x: jax.Array, x0: jax.Array) -> jax.Array:
            return jnp.stack([(along_groups(w, x) * (x - x0)).sum(0) for w in both])

        return jnp.stack(both).sum(1), jax.tree.map(weighted, values, origin)

    sizes = sum(leaf.size for leaf in jax.tree.leaves((take(draws, 0), origin)))
    cost = target.cost + sizes + (0 if f is None else f.program.cost)
    shares = (np.diff(edges) / edges[-1]).astype(log_origin.dtype)
    signs = 2 * random.below(jax.random.key(0), 2, (int(edges[-1]),)).astype(np.int8) - 1
    weights, totals = sum_groups(total, (draws, signs), edges, cost)
    return _Sums(weights, totals, log_origin, origin, shares)
