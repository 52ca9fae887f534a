"""An array of draws that stays in its files."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.run.storage.stored import Stored


class OnDisk(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that is read when it is used. A slice reads only its own part."""

    def __init__(self, stored: Stored, dtype: np.dtype) -> None:
        self._stored = stored
        self.shape, self.ndim, self.dtype = stored.shape, len(stored.shape), dtype
        self.size = math.prod(self.shape)
        self.nbytes = self.size * dtype.itemsize

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(map(_is_simple, parts)):
            return np.asarray(self)[index]
        np.broadcast_to(False, self.shape)[index]  # A bad index is no sign of damage.
        gap = parts.index(...) if ... in parts else len(parts)
        before, after = parts[:gap], parts[gap + 1 :]
        whole = (slice(None),) * (self.ndim - len(before) - len(after))
        return self._stored.read((*before, *whole, *after)).astype(self.dtype, copy=False)

    def __array__(self, dtype: DTypeLike | None = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, OnDisk) for target in options.get("out", ())):
            raise TypeError("Draws on disk are read-only. Read them with np.asarray first.")
        arrays = (x[...] if isinstance(x, OnDisk) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self[...])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[...], name)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"OnDisk({self.dtype}{list(self.shape)} in {self._stored.path})"


def _is_simple(index: Any) -> bool:
    if isinstance(index, slice):
        return (index.step or 1) > 0
    return index is ... or (isinstance(index, int | np.integer) and not isinstance(index, bool))
