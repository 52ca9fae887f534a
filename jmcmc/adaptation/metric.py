"""Metrics: a square root A of the covariance that moves should have, in one of three forms."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import Array, Frozen, PyTree, as_array, namespace
from jmcmc.tracing.staging import full_precision

FORMS = ("diagonal", "dense", "low_rank")
# Up to here a dense product costs about what the rest of a step does. Past the limit, warm-up's
# eigendecompositions take seconds.
_DENSE_ALWAYS = 64
_DENSE_LIMIT = 1024


def matmul(a: Array, b: Array) -> jax.Array:
    return jnp.matmul(a, b, precision=full_precision())


class Metric(Frozen):
    """A square root A of the covariance that moves should have, which is the inverse mass matrix.

    It maps white coordinates, in which the target should look standard, to unconstrained ones.
    """

    form: ClassVar[str]

    def matvec(self, white: jax.Array) -> jax.Array:
        """A @ white: a displacement."""
        raise NotImplementedError

    def rmatvec(self, gradient: jax.Array) -> jax.Array:
        """A.T @ gradient: the gradient in white coordinates."""
        raise NotImplementedError

    def solve(self, rows: jax.Array) -> jax.Array:
        """inv(A) @ row for each row: displacements in white coordinates."""
        raise NotImplementedError

    def sd(self) -> Array:
        """The standard deviation of each coordinate."""
        raise NotImplementedError


class Diagonal(Metric):
    """A = diag(scale)."""

    scale: Array
    form: ClassVar[str] = "diagonal"

    def matvec(self, white: jax.Array) -> jax.Array:
        return white * self.scale

    def rmatvec(self, gradient: jax.Array) -> jax.Array:
        return gradient * self.scale

    def solve(self, rows: jax.Array) -> jax.Array:
        return rows / self.scale

    def sd(self) -> Array:
        return self.scale


class Dense(Metric):
    """A = factor. Learning from gradients keeps its `inverse` too."""

    factor: Array
    inverse: Array | None = None
    form: ClassVar[str] = "dense"

    def matvec(self, white: jax.Array) -> jax.Array:
        return matmul(self.factor, white)

    def rmatvec(self, gradient: jax.Array) -> jax.Array:
        return matmul(gradient, self.factor)

    def solve(self, rows: jax.Array) -> jax.Array:
        if self.inverse is None:
            return jnp.linalg.solve(self.factor, rows.T).T
        return matmul(rows, self.inverse.T)

    def sd(self) -> Array:
        return root_mean_square(self.factor.T, 1.0)


class LowRank(Metric):
    """A = diag(scale) (I + basis.T diag(stretch - 1) basis), for orthonormal rows of `basis`."""

    scale: Array
    basis: Array
    stretch: Array
    form: ClassVar[str] = "low-rank"

    def _stretched(self, vector: jax.Array) -> jax.Array:
        return vector + matmul((self.stretch - 1) * matmul(self.basis, vector), self.basis)

    def matvec(self, white: jax.Array) -> jax.Array:
        return self._stretched(white) * self.scale

    def rmatvec(self, gradient: jax.Array) -> jax.Array:
        return self._stretched(gradient * self.scale)

    def solve(self, rows: jax.Array) -> jax.Array:
        rows = rows / self.scale
        return rows + matmul(matmul(rows, self.basis.T) * (1 / self.stretch - 1), self.basis)

    def sd(self) -> Array:
        return self.scale * jnp.sqrt(1 + matmul(self.stretch**2 - 1, self.basis**2))


def root_mean_square(rows: Array, count: ArrayLike) -> jax.Array:
    """Of each column, with no overflow or underflow in the squares."""
    largest = jnp.abs(rows).max(0)
    unit = jnp.where(largest > 0, largest, 1)
    return unit * jnp.sqrt(((rows / unit) ** 2).sum(0) / count)


def is_dense_affordable(dimension: int, cost: int) -> bool:
    """Whether d x d products are cheap, by themselves or beside a density of this cost."""
    return dimension <= _DENSE_ALWAYS or (dimension <= _DENSE_LIMIT and dimension**2 <= 2 * cost)


def identity(target: Target, position: PyTree, form: str | None, otherwise: str) -> Metric:
    """The metric that warm-up starts from: with no `form`, dense if affordable, else `otherwise`.

    A low rank is as high as the density's cost hides.
    """
    dimension, dtype, cost = target.dimension(position), float_dtype(position), target.cost
    form = form or ("dense" if is_dense_affordable(dimension, cost) else otherwise)
    ones = np.ones(dimension, dtype)
    if form == "diagonal" or dimension == 1:
        return Diagonal(ones)
    if form == "dense":
        return Dense(np.diag(ones))
    rank = min(int(np.clip(cost // (8 * dimension), 4, 16)) * 2, dimension // 2 * 2)
    return LowRank(ones, np.zeros((rank, dimension), dtype), np.ones(rank, dtype))


def from_covariance(covariance: Any, what: str) -> Metric:
    """The metric of a user's variance, vector of variances, or covariance matrix."""
    covariance = as_array(covariance, what) * 1.0
    xp = namespace(covariance)
    covariance = xp.asarray(covariance)
    if covariance.ndim < 2:
        if xp is np and not (np.isfinite(covariance) & (covariance > 0)).all():
            raise ValueError(f"{what} must be positive and finite, but got {covariance}.")
        return Diagonal(xp.sqrt(covariance))
    if covariance.ndim > 2 or covariance.shape[0] != covariance.shape[1]:
        raise ValueError(f"{what} must be a square matrix, but has shape {covariance.shape}.")
    if xp is jnp:
        return Dense(jnp.linalg.cholesky(covariance))
    tolerance = 1e-4 * np.sqrt(abs(np.outer(covariance.diagonal(), covariance.diagonal())))
    if not (abs(covariance - covariance.T) <= tolerance).all():
        raise ValueError(f"{what} must be symmetric and finite. Give a covariance, not its factor.")
    try:
        return Dense(np.linalg.cholesky(covariance.astype(float)).astype(covariance.dtype))
    except np.linalg.LinAlgError:
        raise ValueError(f"{what} must be positive definite. Add to its diagonal.") from None


def fit(metric: Metric, dimension: int, dtype: DTypeLike, what: str) -> Metric:
    """`metric` for coordinates of this number and dtype, or an error if it is for others."""
    first = jax.tree.leaves(metric)[0]
    if first.ndim and len(first) != dimension:
        raise ValueError(
            f"{what} is for {len(first)} coordinates, but the position has {dimension} "
            "unconstrained ones."
        )
    return jax.tree.map(lambda part: part if part.dtype == dtype else part.astype(dtype), metric)
