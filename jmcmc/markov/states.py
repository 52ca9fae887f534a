"""Between the labels that users give states, and the indices of the matrix."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.markov.arrays import Array, search_sorted
from jmcmc.pytree import is_traced


@dataclass(frozen=True)
class States:
    """`size` states, whose labels are `given`, or else are their indices.

    Numeric labels are used as they are, under a trace too. Other labels cannot go in a JAX array,
    so there an integer stands for the state with that index.
    """

    size: int
    given: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, size: int, labels: Iterable[Any] | None) -> "States":
        if labels is None:
            return cls(size)
        if isinstance(labels, set | frozenset):
            raise TypeError("labels name the states in order, and a set has none. Give a list.")
        labels = labels if hasattr(labels, "tolist") else list(labels)
        if is_traced(labels):
            raise TypeError("labels cannot be traced. Close over them, or make them static.")
        given = tuple(map(plain, plain(labels)))
        if len(given) != size or len(set(given)) != size:
            raise ValueError(
                f"labels must be {size} different values, one for each state, but got "
                f"{len(given)}, of which {len(set(given))} differ."
            )
        return cls(size, given)

    @property
    def labels(self) -> tuple[Any, ...] | range:
        return range(self.size) if self.given is None else self.given

    @functools.cached_property
    def _indices(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @functools.cached_property
    def array(self) -> np.ndarray:
        """The labels, with a dtype of their own if they are all numbers or all strings."""
        if self.given is None:
            return np.arange(self.size, dtype=np.int32)
        alike = any(all(isinstance(x, kind) for x in self.given) for kind in (str, int | float))
        return np.array(self.given) if alike else np.fromiter(self.given, object, self.size)

    @property
    def numbers(self) -> np.ndarray | None:
        """The labels as JAX would hold them, or None if it cannot tell them all apart."""
        if self.array.dtype.kind not in "biuf":
            return None
        held = self.array.astype(jax.dtypes.canonicalize_dtype(self.array.dtype))
        if held.dtype.kind == "f":
            return held if len(np.unique(held)) == self.size else None
        narrow = held.astype(np.int32) if held.dtype.kind == "i" else held
        return next((x for x in (narrow, held) if (x == self.array).all()), None)

    @functools.cached_property
    def _kinds(self) -> set[type]:
        return {int} if self.given is None else set(map(type, self.given))

    def has(self, kind: type) -> bool:
        """Whether any label is of exactly this type."""
        return kind in self._kinds

    def holds(self, number: float) -> bool:
        """Whether a number is a state, or stands for one."""
        return number in self._indices or bool(self._stand_ins(number).size)

    def is_one(self, value: Any) -> bool:
        """Whether `value` names a single state, and not several or a law."""
        if isinstance(value, tuple) and not is_traced(value):
            return self.array.dtype == object and value in self._indices
        several = list | tuple | set | frozenset | range | Mapping
        return not isinstance(value, several) and not np.ndim(value)

    def index(self, states: Any) -> Array:
        """The index of a state, or of each of several. An unknown traced one gives `size`."""
        if isinstance(states, set | frozenset):
            return np.sort(self.index(list(states)))
        states = list(states) if isinstance(states, range) else states
        if is_traced(states):
            return self._traced_index(jnp.asarray(states))
        if self.is_one(states):
            return np.int32(self._index_of(plain(states)))
        return np.array([self.index(state) for state in plain(states)], np.int32)

    def values(self, indices: jax.Array) -> jax.Array:
        """The numbers that stand for states. Index `size` gives NaN, or the least integer."""
        numbers = self.numbers
        if self.given is None or numbers is None:
            return jnp.where(indices < self.size, indices, np.iinfo(np.int32).min)
        return jnp.take(numbers, indices, mode="fill")

    def like(self, state: Any, index: jax.Array) -> Any:
        """The state with this index, in the form in which `state` was given."""
        if self.numbers is None and not is_traced(state) and plain(state) in self._indices:
            if is_traced(index):
                raise TypeError(f"Under a trace, give the state {state!r} by its index.")
            return self.labels[int(index)]
        value = self.values(index)
        return value.astype(jnp.result_type(value, state))

    def preview(self) -> str:
        return ", ".join(map(repr, self.labels[:8])) + (", ..." if self.size > 8 else "")

    def _index_of(self, label: Any) -> int:
        is_index = isinstance(label, int) and 0 <= label < self.size
        if self.given is None and is_index:
            return label
        if label in self._indices:
            return self._indices[label]
        for index in self._stand_ins(label):
            return int(index)
        raise ValueError(
            f"{label!r} is not a state of this chain, whose states are {self.preview()}."
        )

    def _stand_ins(self, value: Any) -> np.ndarray:
        """The states for which a JAX array would hold `value`."""
        held = np.arange(self.size) if self.numbers is None else self.numbers
        numeric = self.array.dtype.kind in "biuf"
        if not isinstance(value, int | float) or (numeric and self.numbers is None):
            return np.empty(0)
        return np.flatnonzero(held == value)

    def _traced_index(self, states: jax.Array) -> jax.Array:
        numbers = self.numbers
        if self.given is None or numbers is None:
            index = states.astype(np.int32)
            known = (index == states) & (index >= 0) & (index < self.size)
            return jnp.where(known, index, self.size)
        order = np.argsort(numbers).astype(np.int32)
        index = jnp.take(order, search_sorted(jnp.asarray(numbers[order]), states), mode="clip")
        return jnp.where(jnp.take(numbers, index) == states, index, self.size)


def plain(value: Any) -> Any:
    """A NumPy or JAX value as Python's, which can be hashed and compared."""
    return value.tolist() if hasattr(value, "tolist") else value
