"""Evaluate a program at one point, on the branches that it takes at another.

That is the smooth continuation which autodiff sees. Its difference from the true value is what
discontinuities add between the two points, with nothing of the smooth part left in it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching

from jmcmc.gradients.branches import BODIES, PIECEWISE_CONSTANT, Marked, is_inexact
from jmcmc.tracing import jaxprs
from jmcmc.tracing.jaxprs import Atom

# An unknown operation is continued along its secant over this share of the way.
_SECANT = 1 / 8


def guided(function: Callable[..., Any], guides: tuple[int, ...]) -> Callable[..., Any]:
    """`vmap`, where entry n takes the branches of entry `guides[n]` in any call of `evaluate`.

    A guide must be its own guide, and no other `vmap` may lie between this and `evaluate`.
    """
    return jax.vmap(function, axis_name=frozenset(enumerate(guides)))


def evaluate(marked: Marked, *arguments: Any) -> list[Any]:
    """The program's results, with each suspect on the guide's branch. For use inside `guided`."""

    def rule(number: int, equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        inner = marked.suspects.get(number)
        if inner is None:
            return _apply(equation, operands)
        if not inner:
            return _continued(equation, operands)
        if equation.primitive.name in BODIES:
            return _apply(equation, operands, **_bodies(equation, inner))
        return evaluate(inner[0], *operands)

    closed = marked.closed
    return jaxprs.interpret(closed.jaxpr, [*closed.consts, *arguments], jaxprs.value_of, rule)


def _apply(equation: core.JaxprEqn, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    return jaxprs.bind(equation.primitive, equation.params | changes, *operands)


def _bodies(equation: core.JaxprEqn, inner: list[Marked]) -> dict[str, Any]:
    options = BODIES[equation.primitive.name]
    structure = jax.tree.structure([equation.params[option] for option in options])
    traced = [
        jax.make_jaxpr(functools.partial(evaluate, body))(*body.closed.in_avals) for body in inner
    ]
    return dict(zip(options, structure.unflatten(traced), strict=True))


def _continued(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """One suspect's results, continued smoothly from the guide's."""
    name, results = equation.primitive.name, _apply(equation, operands)
    if name in PIECEWISE_CONSTANT or not any(map(is_inexact, equation.outvars)):
        return list(map(_of_guide.bind, results))
    if name == "rem":
        turns = jnp.round((operands[0] - results[0]) / operands[1])
        return [results[0] + (turns - _of_guide.bind(turns)) * operands[1]]

    def from_guide(atom: Atom, value: Any, factor: float) -> Any:
        origin = _of_guide.bind(value)
        if not is_inexact(atom):
            return origin
        return jnp.where(value == origin, origin, origin + factor * (value - origin))

    near = [from_guide(*pair, _SECANT) for pair in zip(equation.invars, operands, strict=True)]
    pairs = zip(equation.outvars, _apply(equation, near), strict=True)
    return [from_guide(*pair, 1 / _SECANT) for pair in pairs]


def _gather_guides(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any]) -> Any:
    (value,), (axis,) = operands, axes
    if axis is None:
        return value, None
    entries = [jax.lax.index_in_dim(value, guide, axis) for _, guide in sorted(axis_data.name)]
    return jax.lax.concatenate(entries, axis), axis


# It exists only until `guided` batches it, whose axis is named after the guides.
_of_guide = core.Primitive("jmcmc_of_guide")
_of_guide.def_abstract_eval(lambda value: value)
batching.fancy_primitive_batchers[_of_guide] = _gather_guides
