"""Typed random keys as plain words, for whatever can hold only numbers."""

from typing import Any

import jax


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def to_bits(leaf: Any) -> Any:
    """A key's words. Any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def from_bits(words: Any, like: Any) -> Any:
    """Undo `to_bits(like)`."""
    return jax.random.wrap_key_data(words, dtype=like.dtype) if is_key(like) else words
