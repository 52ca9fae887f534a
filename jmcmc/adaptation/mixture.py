"""A mixture of Student's t distributions fitted to draws, to propose from.

Components are split one at a time where the fit is worst, and fitted as Gaussians by
expectation-maximisation, for as long as Akaike's criterion improves.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation.metric import matmul
from jmcmc.core import random
from jmcmc.core.pytree import Frozen, select

# Past this, independent proposals fitted to a warm-up's draws are hardly ever accepted.
MOST_COORDINATES = 32
_COMPONENTS = 8
_ITERATIONS = 8
# Of the t distributions. Their tails are heavier than most targets', so that chains do not stick.
_FREEDOM = 10
_RIDGE = 1e-5


class Mixture(Frozen):
    """Component k is `means[k] + factors[k] @ white`. Unused ones have no weight."""

    log_weights: Any
    means: Any
    factors: Any
    inverses: Any
    log_volumes: Any

    @classmethod
    def standard(cls, dimension: int, dtype: Any) -> Self:
        zeros = np.zeros(_COMPONENTS, dtype)
        identities = np.tile(np.eye(dimension, dtype=dtype), (_COMPONENTS, 1, 1))
        log_weights = np.where(np.arange(_COMPONENTS) == 0, zeros, -np.inf)
        return cls(
            log_weights, np.zeros((_COMPONENTS, dimension), dtype), identities, identities, zeros
        )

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


def whitening(points: jax.Array, worth: jax.Array) -> Whitening:
    """Of weighted points. A QR factor holds a ridge that a float32 covariance would lose."""
    shares = worth / worth.sum()
    origin = points[worth.argmax()]
    offsets = jnp.where(worth[:, None] > 0, points - origin, 0)
    centred = offsets - matmul(shares, offsets)
    factor = jnp.linalg.qr(centred * jnp.sqrt(shares)[:, None], mode="r").T
    white = matmul(centred, _inverted(factor).T)
    return Whitening(origin + matmul(shares, offsets), factor, white)


def fit(points: jax.Array, logdensities: jax.Array, worth: jax.Array) -> Mixture:
    """For points that are each `worth` so many independent draws. Too few give NaN."""
    centre, factor, white = whitening(points, worth)
    new = _grow(white, logdensities, worth)
    return new.replace(
        means=centre + matmul(new.means, factor.T),
        factors=matmul(factor, new.factors),
        inverses=matmul(new.inverses, _inverted(factor)),
    )


def _inverted(lower: jax.Array) -> jax.Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)


def _grow(points: jax.Array, logdensities: jax.Array, worth: jax.Array) -> Mixture:
    dimension = points.shape[1]
    identity = jnp.eye(dimension, dtype=points.dtype)

    def joint(mixture: Mixture) -> jax.Array:
        """The log-density of each component at each point, weighted."""
        white = matmul(points - mixture.means[:, None], mixture.inverses.mT)
        return (mixture.log_weights - mixture.log_volumes)[:, None] - (white**2).sum(-1) / 2

    def improve(_: Any, loop: tuple[Mixture, jax.Array]) -> tuple[Mixture, jax.Array]:
        claims = loop[1] * worth
        sizes = claims.sum(1)
        claims /= jnp.maximum(sizes, 1e-20)[:, None]
        means = matmul(claims, points)
        centred = points - means[:, None]
        covariances = matmul((centred * claims[..., None]).mT, centred)
        factors = jnp.linalg.cholesky(covariances + _RIDGE * identity)
        log_volumes = jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum(1)
        new = Mixture(jnp.log(sizes / sizes.sum()), means, factors, _inverted(factors), log_volumes)
        return new, jax.nn.softmax(joint(new), 0)

    def score(mixture: Mixture) -> jax.Array:
        sizes = jnp.exp(mixture.log_weights) * worth.sum()
        # Hurvich and Tsai's correction for small samples rules out components with few points.
        penalties = (
            sizes * (dimension + 1) * (dimension + 2) / 2 / jnp.maximum(sizes - dimension - 2, 1e-9)
        )
        return matmul(jax.nn.logsumexp(joint(mixture), 0), worth) - penalties.sum()

    def add(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        slot, mixture, best, record, _ = loop
        densities = joint(mixture)
        shortfall = logdensities - jax.nn.logsumexp(densities, 0)
        # Where the target is dense as well, lest the seed be an outlier.
        seed = jnp.where(worth > 0, shortfall + logdensities / 2, -np.inf).argmax()
        parent = densities[:, seed].argmax()
        # It is cut in two through its mean. Overlapping halves would take long to come apart.
        white = matmul(points - mixture.means[parent], mixture.inverses[parent].T)
        claims = jax.nn.softmax(densities, 0)
        taken = jnp.where(matmul(white, white[seed]) > 0, claims[parent], 0)
        claims = claims.at[parent].add(-taken).at[slot].set(taken)
        mixture, _ = jax.lax.fori_loop(0, _ITERATIONS, improve, (mixture, claims))
        new = score(mixture)
        better = new > record
        best, record = select(better, (mixture, new), (best, record))
        return slot + 1, mixture, best, record, jnp.where(better, 0, loop[-1] + 1)

    first = jax.tree.map(jnp.asarray, Mixture.standard(dimension, points.dtype))
    loop = np.int32(1), first, first, score(first), np.int32(0)
    return jax.lax.while_loop(lambda loop: (loop[0] < _COMPONENTS) & (loop[-1] < 2), add, loop)[2]
