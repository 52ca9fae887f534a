"""Learn a metric from draws alone, for samplers that have no gradient."""

from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.adaptation.metric import Dense, Diagonal, Metric, matmul, root_mean_square
from jmcmc.adaptation.windows import deviations
from jmcmc.core.pytree import select
from jmcmc.core.sampler import Window


def learn(
    metric: Metric, history: jax.Array, window: Window, effective: Any, expected_sd: Any
) -> tuple[Metric, jax.Array]:
    """Blend the covariance of a window's draws with the metric that they were drawn under.

    Args:
        metric: diagonal, or dense with a lower-triangular factor.
        history: unconstrained coordinates, with axes (chain, row, coordinate).
        window: the window that they come from.
        effective: about how many independent draws they are worth.
        expected_sd: the target's sd in white coordinates, were `metric` right in shape.

    Returns:
        The new metric, and the length in its white coordinates of a unit step in the old ones.
    """
    rows, count = deviations(history, window)
    dimension = rows.shape[1]
    effective = jnp.minimum(effective, count).astype(rows.dtype)
    new: Metric
    if isinstance(metric, Dense):
        solve = jax.scipy.linalg.solve_triangular
        white = solve(metric.factor, rows.T, lower=True) / expected_sd
        weight = effective / (effective + 2 * dimension)
        identity = jnp.eye(dimension, dtype=rows.dtype)
        root = jnp.linalg.cholesky(
            weight * matmul(white, white.T) / count + (1 - weight) * identity
        )
        new = Dense(matmul(metric.factor, root) * expected_sd)
        shrink = (solve(root, identity, lower=True) ** 2).sum() / dimension
    else:
        weight = effective / (effective + 10)
        seen = root_mean_square(rows, count) / (metric.sd() * expected_sd)
        root = jnp.hypot(jnp.sqrt(weight) * seen, jnp.sqrt(1 - weight))
        new = Diagonal(metric.sd() * root * expected_sd)
        shrink = (root**-2).mean()
    length = jnp.sqrt(shrink) / expected_sd
    usable = (window.end < 1) & jnp.isfinite(new.sd()).all() & (new.sd() > 0).all()
    return select(usable & jnp.isfinite(length), (new, length), (metric, jnp.ones_like(length)))
