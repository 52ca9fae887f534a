"""Learn a metric from draws and their gradients.

The covariance S that minimises the Fisher divergence to the target solves S Cov(g) S = Cov(x)
(Seyboldt, Carlson and Carpenter, arXiv 2603.18845). On a Gaussian it is exact from any d + 1
points, mixed or not, which is why warm-up can be short.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jmcmc.adaptation.metric import (
    Dense,
    Diagonal,
    LowRank,
    Metric,
    matmul,
    root_mean_square,
)
from jmcmc.adaptation.step_size import UNSETTLED
from jmcmc.adaptation.windows import deviations
from jmcmc.core import random
from jmcmc.core.pytree import select
from jmcmc.core.sampler import Window

_UNITS_ARE_KNOWN = 0.15
# A low-rank direction is used only if its scale is wrong by more than this.
_WORTH_STRETCHING = 1.4
_POWER_ITERATIONS = 4
_SCALE_SLACK = 3.0
# A force this many times the usual one belongs to a chain that is still far out.
_FAR_OUT = 30.0


class Estimate(NamedTuple):
    """A metric, and a window's centred draws in its white coordinates with their gradients.

    The gradients are in the target's own coordinates. `widest` is the largest sd of one
    coordinate, in units of what the metric takes it to be.
    """

    metric: Metric
    white: jax.Array
    gradients: jax.Array
    widest: jax.Array
    usable: jax.Array


def teachers(metric: Metric, gradients: jax.Array, window: Window) -> jax.Array:
    """For each chain, the chain to learn from in its place, given their gradients.

    That is itself, unless it is far up a wall whose steepness would drown what the others see.
    """
    chains, dimension = gradients.shape
    forces = (jax.vmap(metric.pull)(gradients) ** 2).sum(1)
    far_out = (forces > _FAR_OUT**2 * jnp.maximum(forces.min(), dimension)) & (
        window.start < UNSETTLED
    )
    return jnp.where(far_out, forces.argmin(), jnp.arange(chains))


def learn(
    metric: Metric, reach: jax.Array, draws: jax.Array, gradients: jax.Array, window: Window
) -> Estimate:
    """From histories with axes (chain, row, coordinate), drawn with steps of size `reach`."""
    x, count = deviations(draws, window)
    slopes, _ = deviations(gradients, window)
    spread = root_mean_square(x, count)
    scale = _scales(spread, root_mean_square(slopes, count), gradients[0, 0], metric.sd() * reach)
    x, g = x / scale, slopes * scale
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
    usable = (spread > 0).any() & jnp.isfinite(white).all() & jnp.isfinite(new.sd()).all()
    widest = _widest(spread / new.sd(), (x * g).sum(0), count)
    unchanged = metric, jnp.zeros_like(x), jnp.ones_like(count)
    new, white, widest = select(usable, (new, white, widest), unchanged)
    return Estimate(new, white, slopes, widest, usable)


def measure(
    metric: Metric, reach: jax.Array, draws: jax.Array, gradients: jax.Array, window: Window
) -> Estimate:
    """As `learn`, for a metric that the user has given: it stays, and is only measured against."""
    x, count = deviations(draws, window)
    g, _ = deviations(gradients, window)
    white = jnp.linalg.solve(metric.factor, x.T).T if isinstance(metric, Dense) else x / metric.sd()
    widest = _widest(root_mean_square(x, count) / metric.sd(), (x * g).sum(0), count)
    return Estimate(metric, white, g, jnp.where(widest > 0, widest, 1), widest > 0)


def steadied(sd: jax.Array, covariance: jax.Array) -> jax.Array:
    """A sample sd, less the excess that its covariance with its own gradient gives away.

    At equilibrium that covariance is -1 (Stein's identity), or nearer zero if there are walls. So
    more than that is due to chance, to heat or to chains still on their way in.
    """
    return sd * jax.lax.rsqrt(jnp.fmax(-covariance, 1))


def _widest(sds: jax.Array, products: jax.Array, count: jax.Array) -> jax.Array:
    """The largest of many sample sds, less what their number adds to it beyond that of a few."""
    excess = jnp.maximum(0.9 + jnp.sqrt(math.log(len(sds)) / count), 1)
    return steadied(sds, products / count).max() / excess


def _scales(spread: jax.Array, sway: jax.Array, slope: jax.Array, stride: jax.Array) -> jax.Array:
    """Each coordinate's scale, from the sds of the coordinate and of its gradient."""
    balanced = jnp.sqrt(spread) * jax.lax.rsqrt(sway)
    # No change in the gradient: the density is flat or linear here, or the steps were too short.
    beyond = jnp.minimum(jnp.where(spread > 0, 2 * spread, 1e3 * stride), 1 / abs(slope))
    return jnp.where((spread > 0) & (sway > 0), jnp.minimum(balanced, 1e4 * spread), beyond)


def _dense(
    previous: Dense, scale: jax.Array, x: jax.Array, g: jax.Array, count: jax.Array, window: Window
) -> tuple[jax.Array, jax.Array]:
    """Correct the previous metric, so that what a window cannot see is kept from earlier ones."""
    identity = jnp.eye(len(scale), dtype=scale.dtype)
    base = previous.factor / scale[:, None], previous.inverse * scale
    base, undo = select(window.start >= _UNITS_ARE_KNOWN, base, (identity, identity))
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
    x: jax.Array, g: jax.Array, count: jax.Array, previous: jax.Array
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
    matters = jnp.maximum(stretch, 1 / stretch) > _WORTH_STRETCHING
    return matmul(turn.T, basis), jnp.where(matters, stretch, 1)
