"""Where a leaf may lie, and a smooth map onto that set from unconstrained coordinates."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import Frozen, as_array, is_float, is_traced, static

Shape = tuple[int, ...]


class Support(Frozen):
    """The set that one leaf lies in. By itself, all finite values."""

    is_discrete: ClassVar[bool] = False
    # Whether each entry is constrained apart from the others.
    is_entrywise: ClassVar[bool] = True

    def check(self, name: str, leaf: Any) -> None:
        """Raise if a leaf of this shape and dtype cannot lie in the set."""
        for bound in jax.tree.leaves(self):
            if not _broadcasts(bound.shape, leaf.shape):
                raise ValueError(
                    f"The bounds for {name} have shape {bound.shape}, which does not broadcast "
                    f"to its shape {leaf.shape}."
                )

    def contains(self, x: jax.Array) -> jax.Array:
        return jnp.isfinite(x).all()

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained coordinates of a leaf."""
        return shape

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The point at coordinates `z`, and the map's log Jacobian determinant there."""
        return z, jnp.zeros((), z.dtype)

    def unconstrain(self, x: jax.Array) -> jax.Array:
        return x

    def member(self, like: jax.Array) -> jax.Array:
        """Some point of the set, with the shape and dtype of `like`."""
        return self.constrain(jnp.zeros(self.free_shape(like.shape)))[0].astype(like.dtype)

    def at_edge(self, x: jax.Array) -> jax.Array:
        """Whether `x` is so near the boundary that floats cannot hold what lies beyond it."""
        return jnp.zeros((), bool)

    def movable(self, shape: Shape) -> np.ndarray:
        """Which entries can take more than one value."""
        return np.ones(shape, bool)

    def entry(self, shape: Shape, index: jax.Array) -> Self:
        """The support of one entry of the flattened leaf."""
        return jax.tree.map(
            lambda bound: jnp.broadcast_to(bound, shape).ravel()[index] if bound.ndim else bound,
            self,
        )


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


class Positive(Support):
    """Numbers above zero."""

    def contains(self, x: jax.Array) -> jax.Array:
        return ((x > 0) & (x < np.inf)).all()

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.exp(z), z.sum()

    def unconstrain(self, x: jax.Array) -> jax.Array:
        return jnp.log(x)

    def at_edge(self, x: jax.Array) -> jax.Array:
        return _touches(x, 0.0)


class Simplex(Support):
    """Positive numbers that sum to one along the last axis."""

    is_entrywise: ClassVar[bool] = False

    def check(self, name: str, leaf: Any) -> None:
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

    def check(self, name: str, leaf: Any) -> None:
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

    def check(self, name: str, leaf: Any) -> None:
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


class Countable(Support):
    """A discrete set. Its coordinates are whole numbers, and neighbours differ by one."""

    is_discrete: ClassVar[bool] = True

    @property
    def count(self) -> int | None:
        """How many values there are, if that is finite and known before tracing."""
        raise NotImplementedError

    def value(self, rank: jax.Array) -> jax.Array:
        """The value at each integer rank. Past `count` it is off the support or repeats."""
        raise NotImplementedError

    def rank(self, x: jax.Array) -> jax.Array:
        """The inverse of `value`."""
        raise NotImplementedError


class Discrete(Countable):
    """One of `values`, in each entry."""

    values: Any

    @property
    def count(self) -> int:
        return len(self.values)

    def value(self, rank: jax.Array) -> jax.Array:
        return jnp.asarray(self.values)[rank]

    def check(self, name: str, leaf: Any) -> None:
        if not is_traced(self.values) and not is_float(leaf):
            values = np.asarray(self.values)
            if (values.astype(leaf.dtype) != values).any():
                raise ValueError(f"{name} is {leaf.dtype}, which cannot hold all of {values}.")

    def _matches(self, x: jax.Array) -> jax.Array:
        return x[..., None] == jnp.asarray(self.values).astype(x.dtype)

    def contains(self, x: jax.Array) -> jax.Array:
        return self._matches(x).any(-1).all()

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        rank = jnp.round(z)
        inside = ((rank >= 0) & (rank < self.count)).all()
        return self.value(rank.astype(np.int32)), jnp.where(inside, 0, -np.inf).astype(z.dtype)

    def rank(self, x: jax.Array) -> jax.Array:
        return (self._matches(x) * np.arange(self.count, dtype=np.int32)).max(-1)

    def unconstrain(self, x: jax.Array) -> jax.Array:
        return self.rank(x)

    def entry(self, shape: Shape, index: jax.Array) -> Self:
        return self


class Integer(Countable):
    """Whole numbers from `low` to `high`, both included. `None` leaves an end open."""

    low: Any
    high: Any
    size: int | None = static(None)

    @property
    def count(self) -> int | None:
        return self.size

    def value(self, rank: jax.Array) -> jax.Array:
        return self.low + rank

    def rank(self, x: jax.Array) -> jax.Array:
        return (x - self.low).astype(np.int32)

    def check(self, name: str, leaf: Any) -> None:
        super().check(name, leaf)
        if not is_traced(self) and not is_float(leaf):
            for bound in map(np.asarray, jax.tree.leaves(self)):
                if (bound.astype(leaf.dtype) != bound).any():
                    raise ValueError(f"{name} is {leaf.dtype}, which cannot hold {bound}.")

    def contains(self, x: jax.Array) -> jax.Array:
        inside = (x == jnp.round(x)) & jnp.isfinite(x) if is_float(x) else jnp.ones(x.shape, bool)
        if self.low is not None:
            inside &= x >= self.low
        if self.high is not None:
            inside &= x <= self.high
        return inside.all()

    def member(self, like: jax.Array) -> jax.Array:
        return jnp.clip(jnp.zeros_like(like), self.low, self.high).astype(like.dtype)

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Judged before the cast to the leaf's dtype, which would saturate at the bounds.
        x = jnp.round(z)
        return x, jnp.where(self.contains(x), 0, -np.inf).astype(z.dtype)


def _broadcasts(small: Shape, large: Shape) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a in (1, b) for a, b in pairs)


def _is_one(total: jax.Array) -> jax.Array:
    return (abs(total - 1) < 1e-4).all()


def _touches(x: jax.Array, bound: Any) -> jax.Array:
    floats = jnp.finfo(x.dtype)
    return (abs(x - bound) < 8 * (floats.eps * abs(bound) + floats.tiny)).any()


def interval(low: Any, high: Any) -> Support:
    """Numbers strictly between `low` and `high`: scalars or arrays. One end may be infinite."""
    low, high = _bound(low, -np.inf, "low"), _bound(high, np.inf, "high")
    if low is None and high is None:
        return real
    comparable = low is not None and high is not None and not is_traced((low, high))
    if comparable and not np.all(np.asarray(low) < np.asarray(high)):
        raise ValueError(f"interval needs low < high, but got {low} and {high}.")
    return Bounded(low, high)


def integer(low: Any, high: Any = None) -> Support:
    """Whole numbers from `low` to `high`, both included. With no `high` there is no upper end."""
    low, high = _bound(low, -np.inf, "low"), _bound(high, np.inf, "high")
    if is_traced((low, high)):
        return Integer(low, high)
    low, high = jax.tree.map(np.asarray, (low, high))
    if any((bound != np.round(bound)).any() for bound in jax.tree.leaves((low, high))):
        raise ValueError(f"integer needs whole numbers as bounds, but got {low} and {high}.")
    low, high = jax.tree.map(lambda bound: as_array(bound.astype(int), "A bound"), (low, high))
    if low is None or high is None:
        return Integer(low, high)
    if (low > high).any():
        raise ValueError(f"integer needs low <= high, but got {low} and {high}.")
    return Integer(low, high, int((high.astype(int) - low).max()) + 1)


def discrete(values: Any) -> Support:
    """One of the given numbers, in each entry of the leaf."""
    values = as_array(sorted(values) if isinstance(values, set) else values, "discrete's values")
    if values.ndim != 1 or values.size == 0:
        raise ValueError(
            f"discrete needs a list of values, such as [0, 1, 2], but got shape {values.shape}."
        )
    if not is_traced(values):
        known = np.asarray(values)
        if len(np.unique(known)) < len(known) or not np.isfinite(known).all():
            raise ValueError(f"discrete needs distinct, finite values, but got {values}.")
    return Discrete(values)


def _bound(value: Any, open_end: float, what: str) -> Any:
    if value is None:
        return None
    bound = as_array(value, what)
    if is_traced(bound) or np.isfinite(bound).all():
        return bound
    if (np.asarray(bound) == open_end).all():
        return None
    raise ValueError(
        f"{what} must be finite in every entry or {open_end} in every entry, but got {value}. "
        "Give entries with different kinds of bound leaves of their own."
    )


real = Real()
positive = Positive()
simplex = Simplex()
ordered = Ordered()
correlation_cholesky = CorrelationCholesky()
