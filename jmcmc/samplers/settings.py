"""Checks on the numbers that users give to samplers."""

from numbers import Integral
from typing import Any

import jax
import numpy as np

from jmcmc.core.pytree import PyTree, as_arrays, is_traced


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


def whole(value: Any, what: str, least: int = 1, most: int = 2**31 - 1) -> int:
    """A Python integer from `least` to `most`."""
    is_array = getattr(value, "shape", None) == () and value.dtype.kind in "iu"
    if isinstance(value, bool) or not (isinstance(value, Integral) or is_array) or is_traced(value):
        raise TypeError(f"{what} must be a whole number known before tracing, but got {value!r}.")
    if not least <= value <= most:
        raise ValueError(f"{what} must be from {least} to {most}, but got {value}.")
    return int(value)
