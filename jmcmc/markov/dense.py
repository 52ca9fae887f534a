"""The long-run quantities of a dense transition matrix. What does not exist comes out NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.markov.arrays import (
    Array,
    constant,
    largest,
    loop,
    loop_while,
    normalize,
    numeric,
)
from jmcmc.markov.batches import with_shortcut
from jmcmc.markov.elimination import Factors, Weights, factor, stationary_weights
from jmcmc.pytree import is_traced, namespace

BALANCE_TOLERANCE = 1e-5  # relative, and loose enough for a matrix rounded to float32


@numeric
def stationary(matrix: Array) -> Array:
    """The stationary law, if there is only one."""
    return _smooth_stationary(matrix) if is_traced(matrix) else _stationary(matrix)


def _stationary(matrix: Array) -> Array:
    factors = factor(matrix)
    unique = (factors.roots.sum() == 1) & (matrix[0, 0] >= 0)  # One state has no pivot to go NaN.
    return stationary_weights(factors).law() * namespace(matrix).where(unique, 1, np.nan)


@jax.custom_jvp
def _smooth_stationary(matrix: jax.Array) -> jax.Array:
    return with_shortcut(_stationary)(matrix)


@_smooth_stationary.defjvp
def _stationary_jvp(values: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    def law(matrix: jax.Array) -> jax.Array:
        factors, rank = _lightest_first(matrix)
        weights = factors.visits(factors.roots.astype(matrix.dtype))
        return normalize(weights)[rank] * jnp.where(factors.roots.sum() == 1, 1, np.nan)

    return _smooth_stationary(*values), jax.jvp(law, values, tangents)[1]


def _lightest_first(matrix: jax.Array) -> tuple[Factors, jax.Array]:
    """Factors with the states in order of stationary weight, and each state's place in it.

    In any other order, the derivative in a move that is now impossible can be lost to rounding.
    """
    weights = stationary_weights(factor(constant(matrix)))
    order = jnp.argsort(weights.exponent + jnp.log2(weights.mantissa))
    return factor(matrix[order][:, order]), jnp.argsort(order)


def _reachable(matrix: Array, sources: Array) -> Array:
    """Whether each state can be reached from each row's `sources`."""
    xp = namespace(matrix)

    def spread(state: tuple[Array, Array]) -> Array:
        return xp.minimum(state[0] @ state[1], 1)

    links = ((constant(matrix) > 0) | xp.eye(len(matrix), dtype=bool)).astype(matrix.dtype)
    reached, _ = loop_while(
        lambda state: (spread(state) > state[0]).any(),
        lambda state: (spread(state), xp.minimum(state[1] @ state[1], 1)),
        (sources.astype(matrix.dtype), links),
    )
    return reached > 0


@numeric
def long_run_average(matrix: jax.Array) -> jax.Array:
    """The limit of (I + P + ... + P^t) / t: where each state is absorbed, times the law there."""
    factors, rank = _lightest_first(matrix)
    roots = jnp.diag(factors.roots.astype(matrix.dtype))
    average = factors.solve(roots) @ normalize(factors.visits(roots).T)
    # A root that can reach another is none: its pivot underflowed.
    roots = factors.roots[rank]
    sound = (_reachable(matrix, jnp.diag(roots)) & roots).sum() == roots.sum()
    return average[rank][:, rank] * jnp.where(sound, 1, np.nan)


@numeric
def limit(matrix: jax.Array) -> jax.Array:
    """The limit of P^t, unless a recurrent class is periodic."""
    average = long_run_average(matrix)
    # Without a period, everything reachable is reachable in exactly 2n² steps (Wielandt 1950).
    reached = loop(
        (2 * len(matrix) ** 2).bit_length(),
        lambda _, links: jnp.minimum(links @ links, 1),
        (matrix > 0).astype(matrix.dtype),
    )
    return average * jnp.where(((average > 0) & (reached == 0)).any(), np.nan, 1)


@numeric
def mix(laws: Array, rows: Array) -> Array:
    """The product, in full precision on any device."""
    return laws @ rows


@numeric
def first_reached(matrix: Array, targets: Array) -> Array:
    """From each state, the chance of reaching each of the (state, set) `targets` first."""
    xp, stopped = namespace(matrix), targets.any(1)
    factors = factor(xp.where(stopped[:, None], 0, matrix))
    # A root that can reach a target is no trap: its pivot underflowed.
    lost = (_reachable(matrix, factors.roots & ~stopped) & stopped).any()
    return factors.solve(targets.astype(matrix.dtype)) * xp.where(lost, np.nan, 1)


@numeric
def hitting_times(matrix: Array, target: Array) -> Array:
    """From each state, the expected number of steps to the states marked in `target`."""
    xp = namespace(matrix)
    factors = factor(xp.where(target[:, None], 0, matrix))
    costs = xp.column_stack([~factors.roots, factors.roots & ~target])
    times, trapped = factors.solve(costs.astype(matrix.dtype)).T
    return xp.where(trapped > 0, np.inf, times)


@numeric
def asymptotic_variance(matrix: Array, values: Array, law: Array) -> Array:
    """From the solution g of Poisson's equation, g = f - E f + Pg."""
    xp = namespace(matrix)
    # Sums up to a visit to the likeliest state are the shortest, and so cancel least.
    likeliest = xp.arange(len(law)) == xp.argmax(law)
    centred = values - values[xp.argmax(law)]
    centred -= law @ centred
    factors = factor(xp.where(likeliest[:, None], 0, matrix))
    sums = factors.solve(xp.where(likeliest, 0, centred))
    return xp.maximum(law @ (centred * (2 * sums - centred)), 0)


@numeric
def reversal(matrix: Array) -> Array:
    """Entry (i, j) is π_j P_ji / π_i. The row of a transient state is NaN."""
    weights = stationary_weights(factor(matrix))
    recurrent = weights.mantissa[:, None] > 0
    return normalize(_reversed(matrix, weights)) * namespace(matrix).where(recurrent, 1, np.nan)


@numeric
def is_reversible(matrix: Array) -> Array:
    """Whether every move out of a recurrent state is balanced by the move back."""
    xp, weights = namespace(matrix), stationary_weights(factor(matrix))
    forward, backward = matrix, _reversed(matrix, weights)
    tolerance = max(BALANCE_TOLERANCE, len(matrix) * np.finfo(matrix.dtype).eps)
    balanced = abs(forward - backward) <= tolerance * (forward + backward)
    return (balanced | (weights.mantissa[:, None] == 0)).all() & xp.isfinite(matrix).all()


def _reversed(matrix: Array, weights: Weights) -> Array:
    return matrix.T * weights.ratios()


@numeric
def spectral_gap(matrix: Array) -> Array:
    """1 less the second largest modulus of an eigenvalue."""
    xp, size = namespace(matrix), len(matrix)
    # Scaling by the root of π keeps the eigenvalues, and makes a reversible matrix symmetric.
    # Without it, those of a walk with drift are lost to rounding within a hundred states.
    weights = stationary_weights(factor(constant(matrix)))
    scale = xp.where((weights.mantissa > 0).all(), weights.ratios(root=2).T, 1)
    # P - I, built without subtraction, has eigenvalues λ - 1 that are accurate for slow chains.
    moves = xp.where(xp.eye(size, dtype=bool), 0, matrix)
    shifts = xp.linalg.eigvals(moves * scale - xp.diag(moves.sum(1)))
    gaps = -(2 * shifts.real + shifts.real**2 + shifts.imag**2) / (1 + abs(1 + shifts))
    others = xp.arange(size) != xp.argmin(abs(shifts))
    return xp.maximum(-largest(-xp.where(others, gaps, 1)), 0)
