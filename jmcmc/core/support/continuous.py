"""Sets of real numbers, each with a smooth map onto it from unconstrained coordinates."""

import functools
import math
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.core.support.base import Shape, Support, as_bound
from jmcmc.pytree import Array, is_traced, namespace

# Within this of a shifted coordinate's origin, a value is nearer to 0 than to either bound.
_CENTRAL = 0.4
# With both bounds this far from 0, plain coordinates lose over two digits there.
_DISTANT = 100


class Real(Support):
    """Any finite number."""


class Bounded(Support):
    """Numbers strictly between `low` and `high`, one of which may be `None`."""

    low: Any
    high: Any

    def _bounds(self, like: jax.Array) -> list[Any]:
        return [None if b is None else jnp.asarray(b, like.dtype) for b in (self.low, self.high)]

    def contains(self, x: jax.Array) -> jax.Array:
        low, high = self._bounds(x)
        above = x > (-np.inf if low is None else low)
        return (above & (x < (np.inf if high is None else high))).all()

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        low, high = self._bounds(z)
        if low is None or high is None:
            return (high - jnp.exp(z) if low is None else low + jnp.exp(z)), z.sum()
        # Measuring from the nearer end keeps all the precision that floats have there.
        depth = jnp.where(z > 0, z, -z)
        odds = jnp.exp(-depth)
        gap = (high - low) * odds / (1 + odds)
        log_slope = jnp.log(high - low) - depth - 2 * jnp.log1p(odds)
        return jnp.where(z > 0, high - gap, low + gap), log_slope.sum()

    def unconstrain(self, x: jax.Array) -> jax.Array:
        low, high = self._bounds(x)
        if low is None or high is None:
            return jnp.log(high - x if low is None else x - low)
        return jnp.log(x - low) - jnp.log(high - x)

    def at_edge(self, x: jax.Array) -> jax.Array:
        bounds = [bound for bound in self._bounds(x) if bound is not None]
        return jnp.stack([_touches(x, bound) for bound in bounds]).any()

    def resolution(self, x: Array) -> Any:
        xp = namespace((self, x))
        gaps = [abs(x - xp.asarray(b)) for b in (self.low, self.high) if b is not None]
        slope = 1 / sum(1 / gap for gap in gaps)
        return jnp.finfo(x.dtype).eps * xp.maximum(slope * self._size(xp, x, gaps), abs(x))

    def _size(self, xp: ModuleType, x: Array, gaps: list[Any]) -> Any:
        """The size of the coordinate, which sets its rounding error."""
        return xp.maximum(abs(xp.log(gaps[0] / gaps[1] if len(gaps) > 1 else gaps[0])), 1)


class AroundZero(Bounded):
    """The same, with coordinates shifted so that 0 is at 0 in the entries whose bounds hold it.

    Floats are densest there. Measured from a bound of 1e7, values near 0 would lie 1 apart.
    """

    def _reaches(self, xp: ModuleType) -> tuple[Any, Any, Any]:
        """Which entries hold 0, and the reciprocals of its distances to the two bounds."""
        low = -np.inf if self.low is None else xp.asarray(self.low)
        high = np.inf if self.high is None else xp.asarray(self.high)
        holds = (low < 0) & (high > 0)
        return holds, 1 / xp.where(holds, -low, 1), 1 / xp.where(holds, high, 1)

    def _oriented(self, dtype: DTypeLike) -> tuple[Any, Any, Any, int, jax.Array]:
        """As `_reaches`, seen from a finite bound; the sign of that view; and the shift."""
        holds, near, far = self._reaches(jnp)
        near, far, sign = (far, near, -1) if self.low is None else (near, far, 1)
        near, far = near.astype(dtype), far.astype(dtype)
        one_sided = self.low is None or self.high is None
        return holds, near, far, sign, -jnp.log(near) + (0 if one_sided else jnp.log(far))

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        holds, near, far, sign, shift = self._oriented(z.dtype)
        from_bound, log_slope = super().constrain(z + shift)
        central = holds & (abs(z) < _CENTRAL)
        rise = jnp.expm1(jnp.where(central, z, 0))
        return jnp.where(central, sign * rise / (near + far * (1 + rise)), from_bound), log_slope

    def unconstrain(self, x: jax.Array) -> jax.Array:
        holds, near, far, sign, shift = self._oriented(x.dtype)
        central = holds & (abs(x) * jnp.maximum(near, far) < 0.5)
        inner = jnp.where(central, sign * x, 0)
        from_zero = jnp.log1p(inner * near) - jnp.log1p(-inner * far)
        return jnp.where(central, from_zero, super().unconstrain(x) - shift)

    def _size(self, xp: ModuleType, x: Array, gaps: list[Any]) -> Any:
        holds, near, far = self._reaches(xp)
        size = abs(xp.log1p(x * near) - xp.log1p(-x * far))
        return xp.where(holds & (size < _CENTRAL), size, super()._size(xp, x, gaps))


class Positive(Support):
    """Numbers above zero."""

    def contains(self, x: jax.Array) -> jax.Array:
        return ((x > 0) & (x < np.inf)).all()

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.exp(z), z.sum()

    def unconstrain(self, x: jax.Array) -> jax.Array:
        return jnp.log(x)

    def resolution(self, x: Array) -> Any:
        xp = namespace(x)
        return super().resolution(x) * xp.maximum(abs(xp.log(x)), 1)

    def at_edge(self, x: jax.Array) -> jax.Array:
        return _touches(x, 0.0)


class Simplex(Support):
    """Positive numbers that sum to one along the last axis."""

    is_entrywise: ClassVar[bool] = False

    def check(self, name: str, leaf: Array) -> None:
        if leaf.ndim < 1 or leaf.shape[-1] < 2:
            raise ValueError(f"A simplex needs two or more entries, but {name} is {leaf.shape}.")

    def contains(self, x: jax.Array) -> jax.Array:
        return (x > 0).all() & _is_one(x.sum(-1))

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    # Isometric log-ratios: the centred logs, in a basis that singles out no entry's scale.
    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = z.shape[-1] + 1
        last = z.sum(-1, keepdims=True) / math.sqrt(size)
        logs = jax.nn.log_softmax(jnp.concatenate([z - last / (math.sqrt(size) - 1), last], -1))
        return jnp.exp(logs), logs.sum() + math.prod(z.shape[:-1]) * math.log(size) / 2

    def unconstrain(self, x: jax.Array) -> jax.Array:
        logs = jnp.log(x) - jnp.log(x).mean(-1, keepdims=True)
        return logs[..., :-1] + logs[..., -1:] / (math.sqrt(x.shape[-1]) - 1)

    def at_edge(self, x: jax.Array) -> jax.Array:
        return _touches(x, 0.0)


class Ordered(Support):
    """Numbers that increase strictly along the last axis."""

    is_entrywise: ClassVar[bool] = False

    def check(self, name: str, leaf: Array) -> None:
        if leaf.ndim < 1:
            raise ValueError(f"An ordered leaf must be a vector, but {name} is a scalar.")

    def contains(self, x: jax.Array) -> jax.Array:
        return jnp.isfinite(x).all() & (x[..., 1:] > x[..., :-1]).all()

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        gaps = jnp.concatenate([z[..., :1], jnp.exp(z[..., 1:])], -1)
        return jnp.cumsum(gaps, -1), z[..., 1:].sum()

    def unconstrain(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x[..., :1], jnp.log(jnp.diff(x))], -1)

    def at_edge(self, x: jax.Array) -> jax.Array:
        return _touches(x[..., 1:], x[..., :-1])


class CorrelationCholesky(Support):
    """Lower Cholesky factors of correlation matrices, as a density over the strict triangle."""

    is_entrywise: ClassVar[bool] = False

    def check(self, name: str, leaf: Array) -> None:
        if leaf.ndim < 2 or leaf.shape[-1] != leaf.shape[-2] or leaf.shape[-1] < 2:
            raise ValueError(
                f"A correlation's Cholesky factor is square and at least 2 x 2, but {name} has "
                f"shape {leaf.shape}."
            )

    def contains(self, x: jax.Array) -> jax.Array:
        diagonal = jnp.diagonal(x, axis1=-2, axis2=-1)
        return (jnp.triu(x, 1) == 0).all() & (diagonal > 0).all() & _is_one((x * x).sum(-1))

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], math.comb(shape[-1], 2))

    def movable(self, shape: Shape) -> np.ndarray:
        return np.broadcast_to(np.tri(shape[-1], k=-1, dtype=bool), shape)

    # Row i is (sinh z, 1) scaled to unit length. The sinh turns polynomial tails exponential.
    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = (1 + math.isqrt(1 + 8 * z.shape[-1])) // 2
        slots = np.zeros((size, size), np.int32)
        slots[np.tril_indices(size, -1)] = np.arange(z.shape[-1])
        strict = np.tri(size, k=-1, dtype=bool)
        rows = jnp.where(strict, jnp.sinh(z)[..., slots], np.eye(size, dtype=z.dtype))
        squares = (rows * rows).sum(-1)
        powers = np.arange(size, dtype=z.dtype) / 2 + 1
        log_jacobian = jnp.log(jnp.cosh(z)).sum() - (powers * jnp.log(squares)).sum()
        return rows / jnp.sqrt(squares)[..., None], log_jacobian

    def unconstrain(self, x: jax.Array) -> jax.Array:
        rows, columns = np.tril_indices(x.shape[-1], -1)
        return jnp.arcsinh(x[..., rows, columns] / x[..., rows, rows])


def _is_one(total: jax.Array) -> jax.Array:
    return (abs(total - 1) < 1e-4).all()


def _touches(x: jax.Array, bound: Any) -> jax.Array:
    floats = jnp.finfo(x.dtype)
    return (abs(x - bound) < 8 * (floats.eps * abs(bound) + floats.tiny)).any()


def interval(low: Any, high: Any) -> Support:
    """Numbers strictly between `low` and `high`.

    Args:
        low: a number, or an array that broadcasts to the leaf. `-inf` leaves that end open.
        high: the same, with `inf`.
    """
    low, high = as_bound(low, -np.inf, "low"), as_bound(high, np.inf, "high")
    if low is None and high is None:
        return real
    comparable = low is not None and high is not None and not is_traced((low, high))
    if comparable and not np.all(np.asarray(low) < np.asarray(high)):
        raise ValueError(f"interval needs low < high, but got {low} and {high}.")
    ends = [(sign, bound) for sign, bound in ((-1, low), (1, high)) if bound is not None]
    if is_traced(ends):
        # A shift that followed a bound near 0 would make derivatives in that bound noisy.
        return Bounded(low, high)
    distance = functools.reduce(np.minimum, [sign * np.asarray(bound) for sign, bound in ends])
    return AroundZero(low, high) if (distance > _DISTANT).any() else Bounded(low, high)


real = Real()
positive = Positive()
simplex = Simplex()
ordered = Ordered()
correlation_cholesky = CorrelationCholesky()
