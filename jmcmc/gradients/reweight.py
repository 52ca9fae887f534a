"""Self-normalised importance sampling from the target to itself.

Each frozen draw has the weight p(θ) / p(θ₀), at θ = θ₀. All weights are 1, and their derivatives,
of every order, carry what the parameters do to the distribution.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import PyTree, take
from jmcmc.core.staging import Staged
from jmcmc.core.target import Target
from jmcmc.gradients.batches import sum_groups
from jmcmc.gradients.change import change
from jmcmc.gradients.coordinates import continuous_coordinates, follow
from jmcmc.gradients.jackknife import Jackknife, along_groups, group_edges
from jmcmc.gradients.transport import fit_fields


class _Sums(NamedTuple):
    """Each group's total weight, and weighted total of f, both measured from one draw.

    Without that origin, a large constant in the energy or in f would swamp float32.
    """

    weights: jax.Array
    totals: PyTree
    log_origin: jax.Array
    origin: PyTree
    shares: Any


@functools.partial(jax.jit, static_argnames="transport")
def average(target: Target, f: Staged, draws: PyTree, transport: bool) -> Jackknife:
    """The mean of `f` over frozen draws of `target`, whose leading axes are (chain, draw)."""
    sums = _weigh(target, f, draws, transport)
    weight = sums.weights.sum()

    def whole(origin: jax.Array, totals: jax.Array) -> jax.Array:
        return origin + totals.sum(0) / weight.astype(totals.dtype)

    def shifts(totals: jax.Array) -> jax.Array:
        weights = along_groups(sums.weights, totals)
        return (totals - weights * totals.sum(0) / weights.sum()) / (weights.sum() - weights)

    mean = jax.tree.map(whole, sums.origin, sums.totals)
    return Jackknife(mean, jax.tree.map(shifts, sums.totals), sums.shares)


@functools.partial(jax.jit, static_argnames="transport")
def log_ratio(target: Target, draws: PyTree, transport: bool) -> Jackknife:
    """log Z(θ) - log Z(θ₀) at θ = θ₀: zero, with the derivatives of log Z."""
    sums = _weigh(target, None, draws, transport)
    weight = sums.weights.sum()
    whole = change(sums.log_origin + jnp.log(weight))
    return Jackknife(whole, change(-jnp.log1p(-sums.weights / weight)), sums.shares)


def end_to_end(draws: PyTree) -> PyTree:
    """The draws with one leading axis, chain after chain."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), draws)


@jax.default_matmul_precision("highest")
def _weigh(target: Target, f: Staged | None, draws: PyTree, transport: bool) -> _Sums:
    edges = group_edges(*jax.tree.leaves(draws)[0].shape[:2])
    draws, half = end_to_end(draws), len(edges) // 2
    fields = fit_fields(target, draws, int(edges[half])) if transport else None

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
        logdensities, values = jax.vmap(evaluate, (0, None))(batch, group)
        weights = counted * jnp.exp(change(logdensities - log_origin))
        return weights.sum(), jax.tree.map(
            lambda x, x0: (along_groups(weights, x) * (x - x0)).sum(0), values, origin
        )

    sizes = sum(leaf.size for leaf in jax.tree.leaves((take(draws, 0), origin)))
    cost = target.cost + sizes + (0 if f is None else f.program.cost)
    shares = (np.diff(edges) / edges[-1]).astype(log_origin.dtype)
    weights, totals = sum_groups(total, draws, edges, cost)
    return _Sums(weights, totals, log_origin, origin, shares)
