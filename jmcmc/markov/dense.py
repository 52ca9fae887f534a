"""The long-run quantities of a dense transition matrix. What does not exist comes out NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.markov.arrays import Array, constant, loop, namespace, normalize, numeric
from jmcmc.markov.elimination import Weights, factor, stationary_weights

BALANCE_TOLERANCE = 1e-5  # relative, and loose enough for a matrix rounded to float32


@numeric
def stationary(matrix: Array) -> Array:
    """The stationary law, if there is only one."""
    return _stationary(matrix) if namespace(matrix) is np else _smooth_stationary(matrix)


def _stationary(matrix: Array) -> Array:
    factors = factor(matrix)
    unique = factors.roots.sum() == 1
    return stationary_weights(factors).law() * namespace(matrix).where(unique, 1, np.nan)


@jax.custom_jvp
def _smooth_stationary(matrix: jax.Array) -> jax.Array:
    return _stationary(matrix)


@_smooth_stationary.defjvp
def _stationary_jvp(values: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    # With the root last no pivot vanishes, so the elimination is smooth even in zero entries.
    root = jnp.argmax(factor(constant(values[0])).roots)
    order = jnp.argsort(jnp.arange(len(values[0])) == root)
    return jax.jvp(lambda p: _stationary(p[order][:, order])[jnp.argsort(order)], values, tangents)


@numeric
def long_run_average(matrix: Array) -> Array:
    """The limit of (I + P + ... + P^t) / t: where each state is absorbed, times the law there."""
    xp, factors = namespace(matrix), factor(matrix)
    absorbed = factors.solve(xp.diag(factors.roots.astype(matrix.dtype)))
    return absorbed @ stationary_weights(factors).law(among=absorbed.T > 0)


@numeric
def limit(matrix: Array) -> Array:
    """The limit of P^t, unless a recurrent class is periodic."""
    xp, average = namespace(matrix), long_run_average(matrix)
    # Without a period, everything reachable is reachable in exactly 2n² steps (Wielandt 1950).
    reached = loop(
        (2 * len(matrix) ** 2).bit_length(),
        lambda _, links: xp.minimum(links @ links, 1),
        (matrix > 0).astype(matrix.dtype),
    )
    return average * xp.where(((average > 0) & (reached == 0)).any(), np.nan, 1)


@numeric
def mix(laws: Array, rows: Array) -> Array:
    """The product, in full precision on any device."""
    return laws @ rows


@numeric
def first_reached(matrix: Array, targets: Array) -> Array:
    """From each state, the chance of reaching each of the (state, set) `targets` first."""
    factors = factor(namespace(matrix).where(targets.any(1, keepdims=True), 0, matrix))
    return factors.solve(targets.astype(matrix.dtype))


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
    return xp.maximum(xp.where(others, gaps, 1).min(), 0)
