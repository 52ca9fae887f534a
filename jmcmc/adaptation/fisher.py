"""Learn a metric from draws and their gradients.

The covariance S that minimises the Fisher divergence to the target solves S Cov(g) S = Cov(x)
(Seyboldt, Carlson and Carpenter, arXiv 2603.18845). On a Gaussian it is exact from any d + 1
points, mixed or not, which is why warm-up can be short.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmcmc.adaptation import metric as metrics
from jmcmc.adaptation import schedule
from jmcmc.adaptation.metric import (
    Dense,
    Diagonal,
    LowRank,
    Metric,
    matmul,
    root_mean_square,
)
from jmcmc.adaptation.schedule import deviations
from jmcmc.core import random
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.core.target import Target
from jmcmc.pytree import Array, PyTree, select, static, take

# A low-rank direction is used only if its variance is wrong by a factor of about 2 or more. Sample
# eigenvalues stray that far by chance.
_LEAST_STRETCH = 1.4
# Each window starts from the directions of the one before, so a few are enough.
_POWER_ITERATIONS = 4
# These two are loose bounds, which only a metric or a chain that has gone astray passes: how far
# a scale may be from the previous metric's, and a chain's force from the least of all chains'.
_SCALE_SLACK, _OUTLIER_FORCE = 3.0, 30.0


class Draw(NamedTuple):
    """Unconstrained coordinates, and the gradient of the log-density in them."""

    coordinates: jax.Array
    gradient: jax.Array

    @classmethod
    def at(cls, target: Target, state: State) -> Self:
        """The gradient costs an evaluation, unless the sampler caches it."""
        coordinates, _, gradient = state.coordinates
        if gradient is None:
            gradient = target.value_and_gradient(coordinates, state.position)[1]
        return cls(coordinates, finite_or_zero(gradient))


def finite_or_zero(gradient: jax.Array) -> jax.Array:
    """Leapfrog is reversible under any force, so none at all is a valid stand-in for NaN."""
    return jnp.where(jnp.isfinite(gradient), gradient, 0)


class FisherMetric(Adapter):
    """Learn a `Metric` from a `jm.Unconstrained` sampler's draws and their gradients.

    Args:
        setting: the name of the sampler's field.
        form: `"diagonal"`, `"dense"` or `"low_rank"`. Left out, dense if that is affordable, and
            otherwise low rank.
    """

    value: Metric
    setting: str = static()
    form: str | None = static()

    def __init__(self, setting: str, form: str | None = None) -> None:
        if form not in (None, *metrics.FORMS):
            raise ValueError(f"form must be one of {metrics.FORMS}, not {form!r}.")
        vars(self).update(setting=setting, form=form, value=None)

    def settings(self) -> Settings:
        return {self.setting: self.value}

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        metric = metrics.identity(target, position, self.form, "low_rank")
        return self.replace(
            value=metric.replace(inverse=metric.factor) if isinstance(metric, Dense) else metric
        )

    def init(self, sampler: Sampler, target: Target, state: State) -> Draw:
        return Draw.at(target, state)

    def update(self, target: Target, state: State, adaptation: Draw) -> Draw:
        return Draw.at(target, state)

    def end_window(
        self, sampler: Sampler, adaptation: Draw, history: Draw, window: Window
    ) -> tuple[Self, Draw]:
        history = take(history, without_outliers(self.value, history, window))
        return self.taking(learn(self.value, 1.0, history, window), window), adaptation

    def taking(self, fit: "MetricFit", window: Window) -> Self:
        """With a window's fit. The last of several only fits a step size to the metric as it is.

        :meta private:
        """
        stays = (window.end >= 1) & (window.start > 0)
        return self.replace(value=select(stays, self.value, fit.metric))


class MetricFit(NamedTuple):
    """A metric, and a window's centred draws in its white coordinates with their gradients.

    The gradients are in the target's own coordinates. `widest` is the largest sd of one
    coordinate, in units of what the metric takes it to be.
    """

    metric: Metric
    white: jax.Array
    gradients: jax.Array
    widest: jax.Array
    usable: jax.Array


def without_outliers(metric: Metric, history: Draw, window: Window) -> jax.Array:
    """For each chain, the chain to learn from in its place.

    That is itself, unless it is so far out that its gradients would drown those of the others.
    """
    chains, _, dimension = history.gradient.shape
    forces = (jax.vmap(metric.rmatvec)(history.gradient[:, 0]) ** 2).sum(1)
    is_outlier = forces > _OUTLIER_FORCE**2 * jnp.maximum(forces.min(), dimension)
    is_outlier &= window.start < schedule.UNSETTLED_UNTIL
    return jnp.where(is_outlier, forces.argmin(), jnp.arange(chains))


def learn(metric: Metric, step_size: ArrayLike, history: Draw, window: Window) -> MetricFit:
    """From a history with axes (chain, row, coordinate), drawn under `metric` and `step_size`."""
    draws, gradients = history
    x, count = deviations(draws, window)
    centred, _ = deviations(gradients, window)
    sd = root_mean_square(x, count)
    scale = _scales(sd, root_mean_square(centred, count), gradients[0, 0], metric.sd() * step_size)
    x, g = x / scale, centred * scale
    new: Metric
    if isinstance(metric, Dense):
        root, inverse = _dense(metric, scale, x, g, count, window)
        new, white = Dense(scale[:, None] * root, inverse / scale), matmul(x, inverse.T)
    elif isinstance(metric, LowRank):
        basis, stretch = _directions(x, g, count, metric.basis)
        new = LowRank(scale, basis, stretch)
        white = x + matmul(matmul(x, basis.T) * (1 / stretch - 1), basis)
    else:
        new, white = Diagonal(scale), x
    usable = (sd > 0).any() & jnp.isfinite(white).all() & jnp.isfinite(new.sd()).all()
    widest = _widest(sd / new.sd(), (x * g).sum(0), count)
    unchanged = metric, jnp.zeros_like(x), jnp.ones_like(count)
    new, white, widest = select(usable, (new, white, widest), unchanged)
    return MetricFit(new, white, centred, widest, usable)


def measure(metric: Metric, history: Draw, window: Window) -> MetricFit:
    """As `learn`, for a metric that stays, and is only measured against."""
    x, count = deviations(history.coordinates, window)
    g, _ = deviations(history.gradient, window)
    white = metric.solve(x)
    widest = _widest(root_mean_square(x, count) / metric.sd(), (x * g).sum(0), count)
    return MetricFit(metric, white, g, jnp.where(widest > 0, widest, 1), widest > 0)


def corrected_sd(sd: Array, covariance: jax.Array) -> jax.Array:
    """A sample sd, less the excess that its covariance with its own gradient gives away.

    At equilibrium that covariance is -1 (Stein's identity), or nearer zero at a boundary. So
    more than that is due to chance, to heating or to chains still on their way in.
    """
    return jax.lax.rsqrt(jnp.fmax(-covariance, 1)) * sd


def _widest(sds: Array, products: jax.Array, count: jax.Array) -> jax.Array:
    """The largest of many sample sds, less what their number adds to it beyond that of a few."""
    excess = jnp.maximum(0.9 + jnp.sqrt(math.log(len(sds)) / count), 1)
    return corrected_sd(sds, products / count).max() / excess


def _scales(sd: jax.Array, gradient_sd: jax.Array, gradient: jax.Array, step: Array) -> jax.Array:
    """Each coordinate's scale, from the sds of the coordinate and of its gradient."""
    balanced = jnp.sqrt(sd) * jax.lax.rsqrt(gradient_sd)
    # No change in the gradient: the density is flat or linear here, or the steps were too short.
    beyond = jnp.minimum(jnp.where(sd > 0, 2 * sd, 1e3 * step), 1 / abs(gradient))
    return jnp.where((sd > 0) & (gradient_sd > 0), jnp.minimum(balanced, 1e4 * sd), beyond)


def _dense(
    previous: Dense, scale: jax.Array, x: jax.Array, g: jax.Array, count: jax.Array, window: Window
) -> tuple[jax.Array, jax.Array]:
    """Correct the previous metric, so that what a window cannot see is kept from earlier ones."""
    assert previous.inverse is not None
    identity = jnp.eye(len(scale), dtype=scale.dtype)
    base = previous.factor / scale[:, None], previous.inverse * scale
    base, undo = select(
        window.start >= schedule.METRIC_ACCUMULATES_FROM, base, (identity, identity)
    )
    # A coordinate's scale lies between its conditional and its marginal sd. Where the previous
    # metric is far from that, it was learned elsewhere, and would hide the coordinate for good.
    least, most = 1 / jnp.linalg.norm(base, axis=1), jnp.linalg.norm(undo, axis=0)
    mend = jnp.clip(1, least / _SCALE_SLACK, most * _SCALE_SLACK)
    base, undo = mend[:, None] * base, undo / mend
    root, inverse = _balance(matmul(x, undo.T), matmul(g, base), count)
    return matmul(base, root), matmul(inverse, undo)


def _balance(x: jax.Array, g: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A with A.T Cov(g) A = inv(A) Cov(x) inv(A).T, and its inverse."""
    dimension = x.shape[1]
    identity = jnp.eye(dimension, dtype=x.dtype)
    # The same ridge on both leaves unseen directions alone. With few draws, that is most of them.
    rounding = 8 * jnp.finfo(x.dtype).eps * dimension**0.5
    covariances = [matmul(rows.T, rows) / count for rows in (x, g)]
    sizes = [jnp.trace(covariance) / dimension for covariance in covariances]
    ridge = 0.1 * jnp.minimum(dimension / count, 1) ** 4 * jnp.sqrt(sizes[0] * sizes[1])
    of_x, of_g = (
        covariance + jnp.maximum(ridge, rounding * size) * identity
        for covariance, size in zip(covariances, sizes, strict=True)
    )
    lower = jnp.linalg.cholesky(of_g)
    values, vectors = jnp.linalg.eigh(matmul(lower.T, matmul(of_x, lower)))
    sds = jnp.maximum(values, rounding * values[-1]) ** 0.25
    root = jax.scipy.linalg.solve_triangular(lower.T, vectors * sds, lower=False)
    return root, matmul(lower, vectors / sds).T


def _directions(
    x: jax.Array, g: jax.Array, count: jax.Array, previous: Array
) -> tuple[jax.Array, jax.Array]:
    """The loosest and the stiffest few directions, and the scale of each."""
    dimension = previous.shape[1]
    noise = random.normal(jax.random.key(0), previous.shape, x.dtype) / dimension**0.5

    def sharpen(_: jax.Array, basis: jax.Array) -> jax.Array:
        stiff, loose = jnp.split(basis, 2)
        images = [matmul(matmul(stiff, g.T), g), matmul(matmul(loose, x.T), x)]
        return jnp.linalg.qr(jnp.concatenate(images).T / count + 1e-6 * basis.T)[0].T

    basis = jax.lax.fori_loop(0, _POWER_ITERATIONS, sharpen, previous + 0.1 * noise)
    root, _ = _balance(matmul(x, basis.T), matmul(g, basis.T), count)
    variances, turn = jnp.linalg.eigh(matmul(root, root.T))
    stretch = jnp.sqrt(variances)
    matters = jnp.maximum(stretch, 1 / stretch) > _LEAST_STRETCH
    return matmul(turn.T, basis), jnp.where(matters, stretch, 1)
