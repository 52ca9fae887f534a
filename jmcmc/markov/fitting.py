"""A transition matrix from observed paths: its maximum-likelihood estimate, and its posterior.

A reversible matrix is a symmetric table of flows X, with rows rescaled to sum to 1. Give each
state a rate λ_i = exp(u_i), and let S = C + Cᵀ count the moves either way. The likeliest flows
are S_ij / (λ_i + λ_j), at the u that minimises the convex `_cost`. Under the prior ∏ 1 / X_ij,
that cost is also minus the log posterior of u, and given u the flows are independent gammas.
"""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.kernel import Kernel, kernel
from jmcmc.core.state import State
from jmcmc.markov import checks, labelled, structure
from jmcmc.markov.arrays import Array, normalize
from jmcmc.markov.states import States
from jmcmc.pytree import namespace
from jmcmc.samplers.hmc import HMC
from jmcmc.tracing.scans import stable_scan

_NEWTON_STEPS = 200
_TRAJECTORIES = 60


def as_prior(prior: Any, states: States) -> np.ndarray:
    counts = checks.as_array(labelled.by_state(prior, states, "prior"), "prior")
    array, size = np.asarray(counts, float), states.size
    if array.shape not in ((), (size, size)) or not ((array >= 0) & (array < np.inf)).all():
        raise ValueError(
            f"prior must be a count of 0 or more, or a {size} by {size} matrix of them, but got "
            f"{prior!r}."
        )
    return array


def estimate(counts: np.ndarray, states: States, reversible: bool) -> np.ndarray:
    """The likeliest matrix, given counts of moves."""
    totals = counts.sum(1)
    if not totals.all():
        raise ValueError(
            f"State {states.labels[totals.argmin()]!r} is never left in the data, which holds no "
            "step from it, so its row is unknown. Pass prior=1 to add a count to every move, drop "
            "it from the sequences' ends, or repeat it there if it is absorbing."
        )
    absorbing = np.flatnonzero(counts.diagonal() == totals)
    if absorbing.size and states.size > 1:
        warnings.warn(
            f"State {states.labels[absorbing[0]]!r} is never left in the data, so it is fitted as "
            "absorbing. If it is not, pass prior=1 to add a count to every move.",
            stacklevel=3,
        )
    if not reversible:
        return normalize(counts)
    found = structure.analyse(counts)
    if not found.recurrent.all():
        label = states.labels[found.recurrent[found.classes].argmin()]
        raise ValueError(
            f"A reversible fit needs a way back from every move, but the data leave state "
            f"{label!r} for good. Drop the start of that sequence, or pass prior=1."
        )
    return normalize((counts + counts.T) * _shares(_likeliest_rates(counts)[0]))


def _shares(log_rates: Array) -> Array:
    """λ_i / (λ_i + λ_j)."""
    xp = namespace(log_rates)
    return xp.exp(-xp.logaddexp(0, log_rates - log_rates[:, None]))


def _cost(change: Array, counts: Array, shares: Array) -> Array:
    """-Σ C_ij log(λ_i / (λ_i + λ_j)), as a difference from where the shares are `shares`.

    Taking the difference term by term keeps it accurate for any number of counts.
    """
    xp = namespace(change)
    # Moves never seen cost nothing, however far apart their rates.
    gaps = xp.where(counts > 0, change - change[:, None], 0)
    return (counts * xp.log1p(shares.T * xp.expm1(gaps))).sum()


def _likeliest_rates(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log rates of least cost, by Newton's method, and the curvature there."""
    classes = structure.analyse(counts).classes
    # Only differences within a class matter, so hold its first state's rate in place.
    held = np.zeros(len(counts))
    held[np.unique(classes, return_index=True)[1]] = 1
    moves = counts - np.diag(counts.diagonal())
    log_rates = np.zeros(len(counts))
    for _ in range(_NEWTON_STEPS):
        shares = _shares(log_rates)
        slope = (moves.T * shares - moves * shares.T).sum(1)
        links = (moves + moves.T) * shares * shares.T
        curvature = np.diag(links.sum(1) + held) - links
        step = -np.linalg.solve(curvature, slope)
        reach = np.where(moves > 0, abs(step - step[:, None]), 0).max()
        if reach < 1e-10:
            return log_rates + step, curvature
        # The curvature changes by at most exp(reach) along the step, so this much is safe.
        log_rates += step * np.log1p(reach) / reach
    raise ArithmeticError("The reversible fit did not converge. Try a larger prior.")


@stable_scan()
def posterior(key: jax.Array, counts: np.ndarray, draws: int, reversible: bool) -> jax.Array:
    """Independent draws of the matrix, shaped (draw, state, state)."""
    keys = jax.random.split(key, draws)
    if not reversible:
        return _dirichlet_rows(keys, counts)
    checks.require_concrete(counts, "The counts of a reversible fit")
    log_rates, curvature = _likeliest_rates(np.asarray(counts, float))
    whitening = np.linalg.inv(np.linalg.cholesky(curvature)).T
    return _reversible_rows(keys, counts, log_rates, whitening)


def _log_gammas(key: jax.Array, shapes: jax.Array) -> jax.Array:
    return jnp.where(
        shapes > 0, jax.random.loggamma(key, jnp.where(shapes > 0, shapes, 1)), -jnp.inf
    )


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def _dirichlet_rows(key: jax.Array, counts: jax.Array) -> jax.Array:
    return jax.nn.softmax(_log_gammas(key, counts))


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None, None))
def _reversible_rows(key: jax.Array, counts: Array, mode: Array, whitening: Array) -> jax.Array:
    rates_key, flows_key = jax.random.split(key)
    log_rates = mode + _draw_change(rates_key, counts, _shares(mode), whitening)
    # A stay has shape C_ii and rate λ_i, and a link has shape S_ij and rate λ_i + λ_j.
    gammas = _log_gammas(flows_key, jnp.triu(counts) + jnp.triu(counts.T, 1))
    stays = jnp.log(2) * jnp.eye(len(counts))
    links = jnp.maximum(gammas, gammas.T) - jnp.logaddexp(log_rates, log_rates[:, None])
    return jax.nn.softmax(links + stays)


def _draw_change(key: jax.Array, counts: Array, shares: Array, whitening: Array) -> jax.Array:
    """Log rates less their mode: the end of a Hamiltonian chain on a nearly standard normal."""
    longest = len(counts) ** -0.25

    def change(point: jax.Array) -> jax.Array:
        return jnp.matmul(whitening, point, precision="highest")

    def hamiltonian(step_size: Any) -> Kernel:
        sampler = HMC(step_size, steps=round(2.5 / longest))
        return kernel(lambda point: -_cost(change(point), counts, shares), sampler)

    def transition(state: State, keys: jax.Array) -> tuple[State, None]:
        # Short steps now and then reach the steep side of a skewed posterior.
        step_size = jax.random.uniform(keys[0], minval=longest / 10, maxval=longest)
        return hamiltonian(step_size)(keys[1], state), None

    start = hamiltonian(longest).init(jnp.zeros(len(counts)))
    state, _ = jax.lax.scan(transition, start, jax.random.split(key, (_TRAJECTORIES, 2)))
    return change(state.position)
