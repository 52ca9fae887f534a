"""One source for two kinds of arithmetic.

Concrete matrices are worked on in NumPy: in float64, with nothing to compile. Traced ones go
through the same functions in JAX. Each helper here goes by the type of its argument.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.pytree import is_traced, namespace
from jmcmc.tracing.scans import stable_scan

Array = Any  # NumPy's or JAX's
DENSE_STATES = 2048  # A sparse matrix of up to this many states is solved as a dense one.


def is_sparse(matrix: Any) -> bool:
    """Whether `matrix` is one of SciPy's, without the wait of importing SciPy."""
    return hasattr(matrix, "tocsr")


def numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` in NumPy, or compiled if any argument is traced."""

    @jax.jit
    @functools.wraps(function)
    def compiled(*arrays: Any) -> Any:
        with jax.default_matmul_precision("highest"):  # A GPU would round products to TF32.
            return function(*arrays)

    @functools.wraps(function)
    def either(*arrays: Any) -> Any:
        if is_traced(arrays):
            return compiled(*arrays)
        with np.errstate(all="ignore"):
            return function(*arrays)

    return either


@stable_scan()
def loop(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """`state = body(index, state)` for each index below `count`."""
    if is_traced(state):
        return jax.lax.fori_loop(0, count, body, state)
    for index in range(count):
        state = body(index, state)
    return state


def loop_while(going: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    if is_traced(state):
        return jax.lax.while_loop(going, body, state)
    while going(state):
        state = body(state)
    return state


def search_sorted(row: jax.Array, values: jax.Array, side: str = "left") -> jax.Array:
    """`jnp.searchsorted`, unrolled: JAX writes that one's loop after `stable_scan` has ended."""
    passed = jnp.zeros(values.shape, np.int32)
    for digit in reversed(range(len(row).bit_length())):
        further = passed + (1 << digit)
        last = jnp.take(row, further - 1, mode="clip")
        is_passed = last <= values if side == "right" else last < values
        passed = jnp.where(is_passed & (further <= len(row)), further, passed)
    return passed


def constant(array: Array) -> Array:
    """`array`, with no derivative."""
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def solve_triangular(matrix: Array, right: Array, **options: Any) -> Array:
    if is_traced((matrix, right)):
        return jax.scipy.linalg.solve_triangular(matrix, right, **options)
    from scipy import linalg

    return linalg.solve_triangular(matrix, right, check_finite=False, **options)


def product(left: Array, right: Array) -> Array:
    """`left @ right`, between triangular solves: NumPy's threads would compete with SciPy's."""
    if is_traced((left, right)):
        return left @ right
    from scipy.linalg import blas

    return blas.dgemm(1.0, right.T, left.T).T


def power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """Exactly `2**exponent`; 0 below the range of `dtype`, and its largest power above."""
    xp, info = namespace(exponent), np.finfo(dtype)
    biased = xp.minimum(xp.maximum(exponent + (info.maxexp - 1), 0), 2 * info.maxexp - 2)
    return (biased.astype(f"int{info.bits}") << info.nmant).view(dtype)


def exponent_of(values: Array) -> Array:
    """The whole part of `log2(values)`, for positive values."""
    info = np.finfo(values.dtype)
    biased = constant(values).view(f"int{info.bits}") >> info.nmant
    return biased.astype(np.int32) - (info.maxexp - 1)


def largest(values: Array) -> Array:
    """The maximum. The derivative of JAX's own miscounts ties that XLA rounds in two ways."""
    return values.ravel()[values.argmax()]


def share(part: Array, whole: Array) -> Array:
    """`part / whole`, where a `whole` of 0 counts as 1."""
    xp = namespace((part, whole))
    whole = xp.where(whole == 0, 1, whole)
    return _divide(part, whole) if xp is jnp else part / whole


def normalize(weights: Array) -> Array:
    """Weights scaled to sum to 1 along the last axis. Rows of zeros stay so."""
    return share(weights, weights.sum(-1, keepdims=True))


@jax.custom_jvp
def _divide(part: jax.Array, whole: jax.Array) -> jax.Array:
    return part / whole


@_divide.defjvp
def _divide_jvp(values: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    # JAX's own rule squares the divisor, which in float32 underflows below 1e-19.
    quotient = _divide(*values)
    return quotient, (tangents[0] - quotient * tangents[1]) / values[1]
