"""How far rounding may move a function's results, so that two compilers' can be compared.

`with_errors` follows each value's error through sums and products, and so sees large terms that
cancel. It does not look inside loops or factorisations. Evaluating at `nudged` arguments does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jmcmc.pytree import PyTree
from jmcmc.tracing import jaxprs

# The same operation on the operands' errors gives the results'.
_LINEAR = {
    *("add", "add_any", "reduce_sum", "cumsum", "scatter-add", "max", "reduce_max", "select_n"),
    *("broadcast_in_dim", "reshape", "transpose", "squeeze", "rev", "concatenate", "stack", "pad"),
    *("slice", "split", "dynamic_slice", "dynamic_update_slice", "gather", "scatter"),
}
_UNSCALED = {"neg", "abs", "copy", "stop_gradient", "convert_element_type"}
_SMOOTH = {"exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "square", "integer_pow", "logistic"}
_SMOOTH |= {"sin", "cos", "tanh"}
# These add up terms of about this size, even where their result is 0.
_SERIES, _SERIES_TERMS = {"lgamma", "digamma"}, 8
_OTHER_ROUNDINGS = 4
_LANES = 8  # XLA adds up a long product in about so many running totals.

Value = tuple[Any, Any]  # an array and its error, which is `None` unless it holds floats


def with_errors(function: Callable[[], PyTree]) -> tuple[PyTree, PyTree]:
    """What `function` returns, and about the error that rounding each of its terms once makes."""
    closed, shape = jax.make_jaxpr(function, return_shape=True)()
    values, structure = _evaluate(closed, []), jax.tree.structure(shape)
    errors = [jnp.zeros(jnp.shape(x)) if error is None else error for x, error in values]
    return structure.unflatten([x for x, _ in values]), structure.unflatten(errors)


def nudged(x: jax.Array, trial: jax.Array) -> jax.Array:
    """Floats moved by up to 8 units in the last place, or none in trial 0. Equals stay equal."""
    word = np.dtype(f"u{x.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(x, word)
    mixed = (bits.astype(np.uint32) + trial.astype(np.uint32)) * np.uint32(0x9E3779B1)
    moved = jax.lax.bitcast_convert_type(bits + (mixed >> 28).astype(word) - 8, x.dtype)
    return jnp.where((trial == 0) | ~jnp.isfinite(moved) | ~jnp.isfinite(x), x, moved)


def _evaluate(closed: core.ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
    def rule(_: int, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        inner = jaxprs.callee(equation)
        return _apply(equation, operands) if inner is None else _evaluate(inner, operands)

    given = [*map(_rounded, closed.consts), *arguments]
    return jaxprs.interpret(closed.jaxpr, given, lambda literal: _rounded(literal.val), rule)


def _apply(equation: core.JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    name = equation.primitive.name
    bind = functools.partial(jaxprs.bind, equation.primitive, equation.params)
    arrays, errors = [x for x, _ in operands], [error for _, error in operands]
    results = bind(*arrays)
    if not all(map(_is_real, results)) or all(error is None for error in errors):
        return [_rounded(x, _OTHER_ROUNDINGS) for x in results]
    if name in _LINEAR:
        carried = bind(*(x if error is None else error for x, error in operands))
    elif name in _UNSCALED:
        carried = [errors[0].astype(results[0].dtype)]
    elif name in ("sub", "min"):
        carried = [errors[0] + errors[1]]
    elif name in ("mul", "dot_general") and not any(error is None for error in errors):
        (a, b), (from_a, from_b) = map(abs, arrays), errors
        summed = equation.params["dimension_numbers"][0][0] if name == "dot_general" else ()
        growth = max(1.0, float(np.prod([a.shape[axis] for axis in summed])) ** 0.5 / _LANES)
        carried = [growth * jnp.maximum(bind(from_a, b)[0], bind(a, from_b)[0])]
    elif name == "div":
        carried = [jnp.maximum(errors[0], abs(results[0]) * errors[1]) / abs(arrays[1])]
    elif name in _SMOOTH:
        carried = [abs(jax.jvp(bind, arrays, errors)[1][0])]
    elif name in _SERIES:
        carried = [(abs(results[0]) + _SERIES_TERMS) * jnp.finfo(results[0].dtype).eps]
    else:
        return [_rounded(x, _OTHER_ROUNDINGS) for x in results]
    # `fmax` drops the NaN that an infinite operand leaves.
    pairs = zip(results, carried, strict=True)
    return [(x, jnp.where(jnp.isfinite(x), jnp.fmax(error, _ulp(x)), 0)) for x, error in pairs]


def _rounded(x: Any, times: int = 1) -> Value:
    if not _is_real(x):
        return x, None
    x = jnp.asarray(x)
    return x, jnp.where(jnp.isfinite(x), times * _ulp(x), 0)


def _ulp(x: jax.Array) -> jax.Array:
    return abs(x) * jnp.finfo(x.dtype).eps


def _is_real(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
