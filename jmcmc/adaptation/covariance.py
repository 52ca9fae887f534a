"""Learn a metric from draws alone, for samplers that have no gradient."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmcmc.adaptation import metric as metrics
from jmcmc.adaptation.metric import Dense, Diagonal, Metric, matmul, root_mean_square
from jmcmc.adaptation.schedule import deviations
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree, select, static

# A covariance takes about twice as many draws as dimensions, and a variance about ten. The metric
# before counts for so many.
_DENSE_PRIOR_DRAWS, _DIAGONAL_PRIOR_DRAWS = 2, 10


class Covariance(Adapter):
    """Learn a `Metric` from the covariance of a `jm.Unconstrained` sampler's draws.

    It is dense where that is affordable, and otherwise diagonal.

    Args:
        setting: the name of the sampler's field.
    """

    value: Metric
    setting: str = static()

    def __init__(self, setting: str) -> None:
        vars(self).update(setting=setting, value=None)

    def settings(self) -> Settings:
        return {self.setting: self.value}

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        return self.replace(value=metrics.identity(target, position, None, "diagonal"))

    def init(self, sampler: Sampler, target: Target, state: State) -> jax.Array:
        return state.coordinates.vector

    def update(self, target: Target, state: State, adaptation: jax.Array) -> jax.Array:
        return state.coordinates.vector

    def end_window(
        self, sampler: Sampler, adaptation: jax.Array, history: jax.Array, window: Window
    ) -> tuple[Self, jax.Array]:
        metric, _ = learn(self.value, history, window, len(history) * window.steps, 1.0)
        return self.replace(value=metric), adaptation


def learn(
    metric: Metric, history: jax.Array, window: Window, effective: ArrayLike, expected_sd: ArrayLike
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
        weight = effective / (effective + _DENSE_PRIOR_DRAWS * dimension)
        identity = jnp.eye(dimension, dtype=rows.dtype)
        root = jnp.linalg.cholesky(
            weight * matmul(white, white.T) / count + (1 - weight) * identity
        )
        new = Dense(matmul(metric.factor, root) * expected_sd)
        shrink = (solve(root, identity, lower=True) ** 2).sum() / dimension
    else:
        weight = effective / (effective + _DIAGONAL_PRIOR_DRAWS)
        seen = root_mean_square(rows, count) / (metric.sd() * expected_sd)
        root = jnp.hypot(jnp.sqrt(weight) * seen, jnp.sqrt(1 - weight))
        new = Diagonal(metric.sd() * root * expected_sd)
        shrink = (root**-2).mean()
    length = jnp.sqrt(shrink) / expected_sd
    usable = (window.end < 1) & jnp.isfinite(new.sd()).all() & (new.sd() > 0).all()
    return select(usable & jnp.isfinite(length), (new, length), (metric, jnp.ones_like(length)))
