"""Whether a function has a step that the parameters could move, as far as its program shows."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jmcmc.core.pytree import PyTree

# What a value is computed from, as bits.
POSITION, PARAMETERS = 1, 2
_COMPARING = frozenset(["lt", "le", "gt", "ge", "sign", "argmax", "argmin", "sort", "top_k"])
_STEPPING = _COMPARING | {"floor", "ceil", "round", "rem", "atan2"}
# These hand their operands to their one inner program, in order.
_CALLS = frozenset(["jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"])


def can_move_step(function: Callable[..., Any], arguments: PyTree, sources: Sequence[int]) -> bool:
    """Whether it compares or rounds a float that comes from both the position and the parameters.

    `sources` says what each leaf of `arguments` is computed from.
    """
    return _follow(jax.make_jaxpr(function)(*arguments).jaxpr, sources)[0]


def _follow(jaxpr: Any, inputs: Sequence[int]) -> tuple[bool, list[int]]:
    """Whether there is such a step, and the sources of the outputs."""
    sources = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[int]:
        return [0 if isinstance(atom, core.Literal) else sources.get(atom, 0) for atom in atoms]

    found = False
    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        union = functools.reduce(operator.or_, operands, 0)
        results = [union] * len(equation.outvars)
        found |= union == POSITION | PARAMETERS and _steps(equation)
        for inner in (getattr(j, "jaxpr", j) for j in core.jaxprs_in_params(equation.params)):
            if equation.primitive.name in _CALLS:
                within, results = _follow(inner, operands)
            else:
                within, _ = _follow(inner, [union] * len(inner.invars))
            found |= within
        sources.update(zip(equation.outvars, results, strict=True))
    return found, read(jaxpr.outvars)


def _steps(equation: Any) -> bool:
    truncates = jnp.issubdtype(equation.params.get("new_dtype", float), jnp.integer)
    return (truncates or equation.primitive.name in _STEPPING) and jnp.issubdtype(
        equation.invars[0].aval.dtype, jnp.floating
    )
