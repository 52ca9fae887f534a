"""Elliptical slice sampling (Murray, Adams and MacKay 2010)."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmcmc.adaptation import metric as metrics
from jmcmc.core import random
from jmcmc.core.sampler import Cost
from jmcmc.core.state import Info, State
from jmcmc.core.target import Point, Target, float_dtype
from jmcmc.pytree import PyTree, as_arrays, namespace
from jmcmc.samplers.slice import shrink
from jmcmc.samplers.unconstrained import Unconstrained, here, per_coordinate


class EllipticalSlice(Unconstrained):
    """Move along an ellipse drawn from a Gaussian prior. There is nothing to tune.

    The target is still the full posterior, prior included. Any Gaussian gives the right answer,
    and the true prior gives it soonest.

    Args:
        prior_mean: in unconstrained coordinates: a number, or shaped like the position.
        prior_cov: a variance, a vector of variances, or a matrix over the flattened position.
    """

    prior_mean: PyTree
    prior: metrics.Metric
    whitener: metrics.Metric

    def __init__(self, prior_mean: PyTree, prior_cov: ArrayLike) -> None:
        prior = metrics.from_covariance(prior_cov, "prior_cov")
        xp = namespace(prior)
        whitener = jax.tree.map(lambda a: xp.linalg.inv(a) if a.ndim == 2 else 1 / a, prior)
        mean = as_arrays(prior_mean, "prior_mean")
        vars(self).update(prior_mean=mean, prior=prior, whitener=whitener)

    def bind(self, target: Target, position: PyTree) -> Self:
        fitting = target.dimension(position), float_dtype(position), "prior_cov"
        bound = super().bind(target, position)
        return bound.replace(
            prior_mean=per_coordinate(self.prior_mean, target, position, "prior_mean"),
            prior=metrics.fit(self.prior, *fitting),
            whitener=metrics.fit(self.whitener, *fitting),
        )

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        return Cost(8)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        current = here(state)
        offset = current.coordinates - self.prior_mean
        white, noise = self.whitener.matvec(offset), random.normal(key, offset.shape, offset.dtype)
        other_axis = self.prior.matvec(noise)
        gain, cross = (noise**2 - white**2).sum(), (white * noise).sum()
        depth = random.exponential(key, dtype=current.logdensity.dtype)

        def probe(angle: jax.Array) -> tuple[Point, jax.Array]:
            sine, cosine = jnp.sin(angle), jnp.cos(angle)
            coordinates = current.coordinates + (cosine - 1) * offset + sine * other_axis
            point = target.point(coordinates, current.position)
            prior_rise = -sine * (sine * gain / 2 + cosine * cross)
            return point, point.above(current) - prior_rise + depth

        angle = 2 * math.pi * random.uniform(key, (), offset.dtype)
        state = state.replace(info=Info.of(False, 1, 0))
        return shrink(key, state, probe, angle - 2 * math.pi, angle, angle)
