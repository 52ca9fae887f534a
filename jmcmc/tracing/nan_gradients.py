"""A gradient in which a term that is NaN counts as zero, and the others count in full.

Reverse mode multiplies the zero weight of a branch that is not taken by that branch's derivative.
If that is infinite, as for `log(p)` at a probability of 0, the product is NaN, and so is every sum
that it enters. Here each operation's contribution is dropped before it is added to any other.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jmcmc.pytree import PyTree, is_float
from jmcmc.tracing import jaxprs
from jmcmc.tracing.primitives import ELEMENTWISE


def dropping_nan_terms(function: Callable[[jax.Array], PyTree]) -> Callable[[jax.Array], PyTree]:
    """`function`, with the same values, and that gradient."""

    def guarded(x: jax.Array) -> PyTree:
        closed, shape = jax.make_jaxpr(function, return_shape=True)(x)
        return jax.tree.structure(shape).unflatten(_evaluate(closed, x))

    return guarded


def _evaluate(closed: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
    def rule(_: int, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name == "jit":
            return _evaluate(equation.params["jaxpr"], *operands)
        if name in ELEMENTWISE:  # Or a scalar's terms would be summed before they are seen.
            operands = [
                jnp.broadcast_to(x, jaxprs.shapes(equation.outvars)[0].shape) for x in operands
            ]
        operands = [_finite(x) if is_float(jax.typeof(x)) else x for x in operands]
        return jaxprs.bind(equation.primitive, equation.params, *operands)

    return jaxprs.interpret(closed.jaxpr, [*closed.consts, *arguments], jaxprs.value_of, rule)


@jax.custom_vjp
def _finite(x: jax.Array) -> jax.Array:
    return x


_finite.defvjp(
    lambda x: (x, None), lambda _, cotangent: (jnp.where(abs(cotangent) < np.inf, cotangent, 0),)
)
