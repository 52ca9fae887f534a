"""Checks on the numbers that users give as settings."""

from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jmcmc.pytree import PyTree, as_array, as_arrays, is_traced, namespace


def positive(value: PyTree, what: str) -> PyTree:
    """`value` as arrays, which must be positive and finite. `None` passes."""
    arrays = as_arrays(value, what)
    for array in jax.tree.leaves(arrays):
        if not is_traced(array) and not (np.isfinite(array) & (np.asarray(array) > 0)).all():
            raise ValueError(f"{what} must be positive and finite, but got {value}.")
    return arrays


def positive_scalar(value: Any, what: str) -> Any:
    array = positive(value, what)
    if array is not None and getattr(array, "shape", None) != ():
        raise ValueError(f"{what} must be one number, but got {value}.")
    return array


def rate(value: ArrayLike, what: str) -> jax.Array:
    """An acceptance rate, in the float32 that `info.acceptance` has."""
    array = as_array(value, what)
    if array.shape != () or not (is_traced(array) or 0 < np.asarray(array) < 1):
        raise ValueError(f"{what} must be between 0 and 1, but got {value}.")
    return namespace(array).asarray(array, np.float32)


def whole(value: Any, what: str, least: int = 1, most: int = 2**31 - 1) -> int:
    """A Python integer from `least` to `most`."""
    is_array = getattr(value, "shape", None) == () and value.dtype.kind in "iu"
    if isinstance(value, bool) or not (isinstance(value, Integral) or is_array) or is_traced(value):
        raise TypeError(f"{what} must be a whole number known before tracing, but got {value!r}.")
    if not least <= value <= most:
        raise ValueError(f"{what} must be from {least} to {most}, but got {value}.")
    return int(value)
