"""Discrete sets: listed values, whole numbers, and permutations."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.support.base import Shape, Support, as_bound
from jmcmc.pytree import Array, as_array, is_float, is_traced, namespace, static

# Up to this many values, comparing with all of them at once is faster than a search.
_MOST_COMPARED = 64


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

    def has(self, rank: jax.Array) -> Any:
        """Which entries can take the value at a rank below `count`."""
        return True


class Discrete(Countable):
    """One of `values`, in each entry."""

    values: Any

    @property
    def count(self) -> int:
        return len(self.values)

    def value(self, rank: jax.Array) -> jax.Array:
        return jnp.asarray(self.values)[rank]

    def check(self, name: str, leaf: Array) -> None:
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


class LargeDiscrete(Discrete):
    """The same for many values, which are found by bisection. `order` sorts them."""

    order: Any

    def contains(self, x: jax.Array) -> jax.Array:
        return (self.value(self.rank(x)).astype(x.dtype) == x).all()

    def rank(self, x: jax.Array) -> jax.Array:
        order = jnp.asarray(self.order)

        def halve(turn: jax.Array, place: jax.Array) -> jax.Array:
            trial = jnp.minimum(place + (np.int32(1) << (bits - 1 - turn)), self.count - 1)
            return jnp.where(self.value(order[trial]).astype(x.dtype) <= x, trial, place)

        bits, first = np.int32((self.count - 1).bit_length()), jnp.zeros(x.shape, np.int32)
        return order[jax.lax.fori_loop(np.int32(0), bits, halve, first, unroll=True)]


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

    def has(self, rank: jax.Array) -> Any:
        return self.value(rank) <= self.high

    def check(self, name: str, leaf: Array) -> None:
        super().check(name, leaf)
        if not is_traced(self) and not is_float(leaf):
            for bound in map(np.asarray, jax.tree.leaves(self)):
                if (bound.astype(leaf.dtype) != bound).any():
                    raise ValueError(f"{name} is {leaf.dtype}, which cannot hold {bound}.")

    def contains(self, x: jax.Array) -> jax.Array:
        return self.admits(x).all()

    def admits(self, x: jax.Array) -> jax.Array:
        """Which entries lie in the set."""
        inside = (x == jnp.round(x)) & jnp.isfinite(x) if is_float(x) else jnp.ones(x.shape, bool)
        if self.low is not None:
            inside &= x >= self.low
        if self.high is not None:
            inside &= x <= self.high
        return inside

    def widened(self, leaf: Array) -> Any:
        if is_float(leaf) or (self.low is not None and self.high is not None):
            return leaf
        narrow = leaf.dtype.itemsize < 4 or (leaf.dtype.kind == "u" and self.low is None)
        return leaf.astype(jnp.result_type(int)) if narrow else leaf

    def at_edge(self, x: jax.Array) -> jax.Array:
        edge = jnp.zeros((), bool)
        if not is_float(x) and x.dtype != bool:
            limits = np.iinfo(x.dtype)
            if self.high is None:
                edge |= (x > x.dtype.type(limits.max - limits.max // 64)).any()
            if self.low is None and limits.min:
                edge |= (x < x.dtype.type(limits.min - limits.min // 64)).any()
        return edge

    def member(self, like: jax.Array) -> jax.Array:
        return jnp.clip(jnp.zeros_like(like), self.low, self.high).astype(like.dtype)

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Judged before the cast to the leaf's dtype, which would saturate at the bounds.
        x = jnp.round(z)
        return x, jnp.where(self.contains(x), 0, -np.inf).astype(z.dtype)


class Permutation(Support):
    """The whole numbers from 0 to n - 1 in any order, along a last axis of length n."""

    is_discrete: ClassVar[bool] = True
    is_entrywise: ClassVar[bool] = False
    # No entry has values of its own to go through.
    count: ClassVar[None] = None

    def check(self, name: str, leaf: Array) -> None:
        if leaf.ndim < 1 or leaf.shape[-1] < 1 or leaf.dtype.kind not in "iu":
            raise ValueError(
                f"A permutation is a vector of integers, such as jnp.arange(5), but {name} is "
                f"{leaf.dtype} with shape {leaf.shape}."
            )
        if leaf.shape[-1] - 1 > np.iinfo(leaf.dtype).max:
            raise ValueError(f"{name} is {leaf.dtype}, which cannot hold {leaf.shape[-1] - 1}.")

    def contains(self, x: jax.Array) -> jax.Array:
        def has_all(row: jax.Array) -> jax.Array:
            return jnp.zeros(len(row), bool).at[row].set(True, mode="drop").all()

        rows = jnp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
        return (rows >= 0).all() & jax.vmap(has_all)(rows).all()

    def member(self, like: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.arange(like.shape[-1], dtype=like.dtype), like.shape)


def integer(low: Any, high: Any = None) -> Support:
    """Whole numbers from `low` to `high`, both included.

    Args:
        low: a whole number, or an array of them that broadcasts to the leaf. `-inf` leaves that
            end open.
        high: the same. Left out, there is no upper end.
    """
    low, high = as_bound(low, -np.inf, "low"), as_bound(high, np.inf, "high")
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
    """One of the given numbers, in each entry of the leaf.

    Args:
        values: distinct numbers, as a list, range, set or vector.
    """
    values = as_array(sorted(values) if isinstance(values, set) else values, "discrete's values")
    if values.ndim != 1 or values.size == 0:
        raise ValueError(
            f"discrete needs a list of values, such as [0, 1, 2], but got shape {values.shape}."
        )
    if not is_traced(values):
        known = np.asarray(values)
        if len(np.unique(known)) < len(known) or not np.isfinite(known).all():
            raise ValueError(f"discrete needs distinct, finite values, but got {values}.")
    if len(values) <= _MOST_COMPARED:
        return Discrete(values)
    return LargeDiscrete(values, namespace(values).argsort(values).astype(np.int32))


permutation = Permutation()
