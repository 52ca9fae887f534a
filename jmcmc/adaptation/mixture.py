"""A mixture of Student's t distributions fitted to draws, to propose from.

Components are split one at a time where the fit is worst, and fitted as Gaussians by
expectation-maximisation, for as long as Akaike's criterion improves.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.adaptation.metric import matmul
from jmcmc.core import random
from jmcmc.pytree import Frozen, PyTree, select

# Past this, independent proposals fitted to a warm-up's draws are hardly ever accepted.
MOST_COORDINATES = 32
# Each component costs a d x d product a proposal. EM starts from the last fit, so it is short.
_COMPONENTS, _ITERATIONS = 8, 8
# Of the t distributions. Their tails are heavier than most targets', so that chains do not stick.
_FREEDOM = 10
# About a hundred roundings of float32, in white coordinates.
_RIDGE = 1e-5


class StudentMixture(Frozen):
    """Component k is `means[k] + factors[k] @ white`. Unused ones have no weight."""

    log_weights: jax.Array
    means: jax.Array
    factors: jax.Array
    inverses: jax.Array
    log_volumes: jax.Array

    @classmethod
    def standard(cls, dimension: int, dtype: DTypeLike) -> Self:
        zeros = np.zeros(_COMPONENTS, dtype)
        identities = np.tile(np.eye(dimension, dtype=dtype), (_COMPONENTS, 1, 1))
        log_weights = np.where(np.arange(_COMPONENTS) == 0, zeros, -np.inf)
        parts: PyTree = (
            log_weights,
            np.zeros((_COMPONENTS, dimension), dtype),
            identities,
            identities,
            zeros,
        )
        return cls(*parts)

    def _squares(self, point: jax.Array) -> jax.Array:
        return ((self.inverses * (point - self.means)[:, None]).sum(-1) ** 2).sum(-1)

    def logdensity(self, point: jax.Array) -> jax.Array:
        """Up to a constant."""
        falls = (_FREEDOM + len(point)) / 2 * jnp.log1p(self._squares(point) / _FREEDOM)
        return jax.nn.logsumexp(self.log_weights - self.log_volumes - falls)

    def draw(self, key: jax.Array) -> jax.Array:
        chosen = random.categorical(key, self.log_weights)
        white = random.normal(key, self.means.shape[1:], self.means.dtype)
        gamma = random.exponential(key, (_FREEDOM // 2,), white.dtype, stream=1).mean()
        return self.means[chosen] + matmul(self.factors[chosen], white) * jax.lax.rsqrt(gamma)


class Whitening(NamedTuple):
    """`points = centre + white @ factor.T`, where `white` is standard and `factor` triangular."""

    centre: jax.Array
    factor: jax.Array
    white: jax.Array


def whitening(points: jax.Array, weights: jax.Array) -> Whitening:
    """Of weighted points. A QR factor holds a ridge that a float32 covariance would lose."""
    shares = weights / weights.sum()
    origin = points[weights.argmax()]
    offsets = jnp.where(weights[:, None] > 0, points - origin, 0)
    centred = offsets - matmul(shares, offsets)
    factor = jnp.linalg.qr(centred * jnp.sqrt(shares)[:, None], mode="r").T
    white = matmul(centred, _inverted(factor).T)
    return Whitening(origin + matmul(shares, offsets), factor, white)


def fit(points: jax.Array, logdensities: jax.Array, weights: jax.Array) -> StudentMixture:
    """`weights` are in independent draws. Too few give NaN."""
    centre, factor, white = whitening(points, weights)
    new = _grow(white, logdensities, weights)
    return new.replace(
        means=centre + matmul(new.means, factor.T),
        factors=matmul(factor, new.factors),
        inverses=matmul(new.inverses, _inverted(factor)),
    )


def _inverted(lower: jax.Array) -> jax.Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)


def _grow(points: jax.Array, logdensities: jax.Array, weights: jax.Array) -> StudentMixture:
    dimension = points.shape[1]
    identity = jnp.eye(dimension, dtype=points.dtype)

    def joint(mixture: StudentMixture) -> jax.Array:
        """The log-density of each component at each point, weighted."""
        white = matmul(points - mixture.means[:, None], mixture.inverses.mT)
        return (mixture.log_weights - mixture.log_volumes)[:, None] - (white**2).sum(-1) / 2

    def improve(
        _: object, loop: tuple[StudentMixture, jax.Array]
    ) -> tuple[StudentMixture, jax.Array]:
        responsibilities = loop[1] * weights
        sizes = responsibilities.sum(1)
        responsibilities /= jnp.maximum(sizes, 1e-20)[:, None]
        means = matmul(responsibilities, points)
        centred = points - means[:, None]
        covariances = matmul((centred * responsibilities[..., None]).mT, centred)
        factors = jnp.linalg.cholesky(covariances + _RIDGE * identity)
        log_volumes = jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum(1)
        new = StudentMixture(
            jnp.log(sizes / sizes.sum()), means, factors, _inverted(factors), log_volumes
        )
        return new, jax.nn.softmax(joint(new), 0)

    def score(mixture: StudentMixture) -> jax.Array:
        sizes = jnp.exp(mixture.log_weights) * weights.sum()
        # Hurvich and Tsai's correction for small samples rules out components with few points.
        penalties = (
            sizes * (dimension + 1) * (dimension + 2) / 2 / jnp.maximum(sizes - dimension - 2, 1e-9)
        )
        return matmul(jax.nn.logsumexp(joint(mixture), 0), weights) - penalties.sum()

    def add(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        slot, mixture, best, record, _ = loop
        densities = joint(mixture)
        shortfall = logdensities - jax.nn.logsumexp(densities, 0)
        # Where the target is dense as well, lest the seed be an outlier.
        seed = jnp.where(weights > 0, shortfall + logdensities / 2, -np.inf).argmax()
        parent = densities[:, seed].argmax()
        # It is cut in two through its mean. Overlapping halves would take long to come apart.
        white = matmul(points - mixture.means[parent], mixture.inverses[parent].T)
        responsibilities = jax.nn.softmax(densities, 0)
        taken = jnp.where(matmul(white, white[seed]) > 0, responsibilities[parent], 0)
        responsibilities = responsibilities.at[parent].add(-taken).at[slot].set(taken)
        mixture, _ = jax.lax.fori_loop(0, _ITERATIONS, improve, (mixture, responsibilities))
        new = score(mixture)
        better = new > record
        best, record = select(better, (mixture, new), (best, record))
        return slot + 1, mixture, best, record, jnp.where(better, 0, loop[-1] + 1)

    first = jax.tree.map(jnp.asarray, StudentMixture.standard(dimension, points.dtype))
    loop = np.int32(1), first, first, score(first), np.int32(0)
    return jax.lax.while_loop(lambda loop: (loop[0] < _COMPONENTS) & (loop[-1] < 2), add, loop)[2]
