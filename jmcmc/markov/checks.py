"""Checks on what users pass. Concrete values raise; traced ones cannot, and become NaN."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jmcmc.markov.arrays import Array, is_sparse
from jmcmc.pytree import is_traced, namespace

SUM_TOLERANCE = 1e-4


def as_array(values: Any, name: str) -> Array:
    """A NumPy array, or a JAX array if any of `values` is traced."""
    rows = values if isinstance(values, list | tuple) else [values]
    if any(map(np.ma.is_masked, rows)):
        raise ValueError(f"{name} has masked entries. Say what they hold, as with .filled(0).")
    try:
        return jnp.asarray(values) if is_traced(values) else np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length; it must be an array.") from error


def as_floats(values: Any, name: str) -> Array:
    """`as_array`, in float32 or float64."""
    array = as_array(values, name)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(np.float32 if array.dtype.itemsize <= 4 else np.float64)
    if array.dtype.kind not in "biu":
        raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array.astype(float)


def as_weights(values: Any, name: str) -> Array:
    """`values` as finite, non-negative floats that are not all zero."""
    array = as_floats(values, name)
    if is_traced(array):
        valid = ((array >= 0) & (array < np.inf)).all() & array.any()
        return array * jnp.where(valid, 1, jnp.nan)
    _check_entries(array, name)
    if not array.any():
        raise ValueError(f"{name} must have a positive entry, but has none.")
    return array


def as_transition_matrix(matrix: Any, name: str) -> Any:
    """A square matrix of probabilities, with rows rescaled to sum to 1. Sparse ones stay so."""
    if is_sparse(matrix):
        _check_square(matrix.shape, name)
        return _as_sparse(matrix, name)
    array = as_floats(matrix, name)
    _check_square(array.shape, name)
    if is_traced(array):
        return as_laws(array, name)
    _check_entries(array, name)
    array /= _row_sums(array, name)[:, None]
    return array


def as_laws(weights: Array, name: str) -> Array:
    """Weights that nearly sum to 1 along the last axis, rescaled to do so."""
    totals = namespace(weights).where(weights < 0, np.nan, weights).sum(-1, keepdims=True)
    close = (abs(totals - 1) <= SUM_TOLERANCE).all()
    if is_traced(weights):
        return weights / (totals * jnp.where(close, 1, jnp.nan))
    if not close:
        raise ValueError(f"{name} must sum to 1, but sums to {totals.item():.6g}. Divide by that.")
    return weights / totals


def as_finite(values: Any, name: str) -> Array:
    array = as_floats(values, name)
    if not is_traced(array) and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds {array[~np.isfinite(array)][0]}.")
    return array


def as_steps(steps: Any) -> Array:
    array = as_array(steps, "steps")
    if array.dtype.kind not in "iu" or not array.size:
        raise TypeError(f"steps must be an integer or an array of them, but got {steps!r}.")
    if not is_traced(array) and array.min() < 0:
        raise ValueError(f"steps cannot be negative, but got {array.min()}.")
    return array


def per_state(array: Array, size: int, name: str) -> Array:
    if array.shape != (size,):
        raise ValueError(
            f"{name} must have a number for each of {size} states, but has shape {array.shape}."
        )
    return array


def require_concrete(value: Any, what: str) -> None:
    if is_traced(value):
        raise TypeError(f"{what} cannot be traced. Call this outside jit, vmap and grad.")


def solved(answer: Array) -> Array:
    """An `answer` that is known to exist, unless underflow has made it NaN."""
    if not is_traced(answer) and np.isnan(answer).any():
        raise ArithmeticError(
            "Parts of this chain are linked only by probabilities under 1e-308, which float64 "
            "cannot hold. Treat each part as a chain of its own."
        )
    return answer


def _check_entries(array: np.ndarray, name: str) -> None:
    if array.size and not 0 <= array.min() <= array.max() < np.inf:
        place = np.argwhere(~((array >= 0) & (array < np.inf)))[0].tolist()
        raise _bad_entry(name, place, array[*place])


def _bad_entry(name: str, place: list[int], value: float) -> ValueError:
    return ValueError(f"{name} must be finite and not negative, but {name}{place} is {value}.")


def _check_square(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        hint = " For a stack of matrices, use jax.vmap." if len(shape) > 2 else ""
        raise ValueError(f"{name} must be square and not empty, but has shape {shape}.{hint}")


def _as_sparse(matrix: Any, name: str) -> Any:
    from scipy.sparse import csr_array

    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but has dtype {matrix.dtype}.")
    array = csr_array(matrix.astype(np.float64), copy=True)
    array.sum_duplicates()
    array.eliminate_zeros()
    invalid = np.flatnonzero(~((array.data > 0) & (array.data < np.inf)))
    if invalid.size:
        first = invalid[0]
        place = [int(np.searchsorted(array.indptr, first, "right") - 1), int(array.indices[first])]
        raise _bad_entry(name, place, array.data[first])
    array.data /= _row_sums(array, name).repeat(np.diff(array.indptr))
    return array


def _row_sums(matrix: Any, name: str) -> np.ndarray:
    totals = matrix.sum(1, dtype=np.float64)
    row = np.argmax(abs(totals - 1))
    if abs(totals[row] - 1) > SUM_TOLERANCE:
        if (abs(matrix.sum(0, dtype=np.float64) - 1) <= SUM_TOLERANCE).all():
            remedy = f"Its columns do: pass its transpose, so that {name}[i, j] goes from i to j."
        else:
            remedy = "If its entries are counts or weights, divide each row by its sum."
        raise ValueError(
            f"Each row of {name} must sum to 1, but row {row} sums to {totals[row]:.6g}. {remedy}"
        )
    return totals
