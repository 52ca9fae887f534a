"""Walk a jaxpr, and look inside its equations, in whichever form JAX has given them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from jmcmc.tracing.scans import stable_scan

T = TypeVar("T")
Atom = core.Var | core.Literal
# Primitives that only hand their operands to a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def high_level(equation: core.JaxprEqn) -> Any:
    """The object behind an equation of one of JAX's high-level primitives, or else `None`.

    `searchsorted` and `custom_root` are such, and so are `checkpoint` and custom derivatives
    under JAX's coming defaults. They keep their programs where `jaxprs_in_params` does not look.
    """
    return equation.params["_prim"] if equation.primitive.name == "call_hi_primitive" else None


def name(equation: core.JaxprEqn) -> str:
    """The name of its primitive, or of the class of a high-level one."""
    primitive = high_level(equation)
    return equation.primitive.name if primitive is None else type(primitive).__name__


def is_array_function(equation: core.JaxprEqn) -> bool:
    """Whether it is a high-level primitive of `jax.numpy`, which holds none of the user's code."""
    return type(high_level(equation)).__module__.startswith("jax._src.numpy")


def callee(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The program from this equation's operands to its results, if it only calls one.

    It gives the values. A custom derivative of the equation is not in it.
    """
    if high_level(equation) is not None:
        return _expansion(equation)
    option = _CALLS.get(equation.primitive.name)
    return None if option is None else as_closed(equation.params[option])


def inner_jaxprs(equation: core.JaxprEqn) -> list[core.ClosedJaxpr]:
    """Every program that evaluating this equation may run: calls, branches and loop bodies."""
    if high_level(equation) is not None:
        return [_expansion(equation)]
    return list(_among(equation.params.values()))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """The equations of a jaxpr and of every program within it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner.jaxpr)


def interpret(
    jaxpr: core.Jaxpr,
    inputs: Iterable[T],
    literal: Callable[[core.Literal], T],
    rule: Callable[[int, core.JaxprEqn, list[T]], Iterable[T]],
) -> list[T]:
    """Walk a jaxpr, with values of any kind in place of its arrays, and return its results'.

    `inputs` are for its constants and then its arguments. `rule(number, equation, operands)` gives
    an equation's results.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Iterable[Any]) -> list[T]:
        return [literal(a) if isinstance(a, core.Literal) else values[a] for a in atoms]

    for number, equation in enumerate(jaxpr.eqns):
        results = rule(number, equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def value_of(literal: core.Literal) -> Any:
    return literal.val


def as_numpy(literal: core.Literal) -> np.ndarray:
    return np.array(literal.val, literal.aval.dtype)  # type: ignore[attr-defined]


def dependencies(jaxpr: core.Jaxpr, barrier: str = "") -> list[frozenset[int]]:
    """For each result, the arguments that it may depend on, unless through `barrier`."""
    nothing: frozenset[int] = frozenset()

    def rule(
        _: int, equation: core.JaxprEqn, operands: list[frozenset[int]]
    ) -> list[frozenset[int]]:
        sources = nothing if equation.primitive.name == barrier else nothing.union(*operands)
        return [sources] * len(equation.outvars)

    arguments = [frozenset([number]) for number in range(len(jaxpr.invars))]
    return interpret(jaxpr, [nothing] * len(jaxpr.constvars) + arguments, lambda _: nothing, rule)


def bind(primitive: core.Primitive, params: dict[str, Any], *operands: Any) -> list[Any]:
    """The results of an equation with these parameters."""
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def shapes(atoms: Iterable[Any]) -> list[jax.ShapeDtypeStruct]:
    """What stands for these variables and literals when tracing."""
    avals = (atom.aval for atom in atoms)
    return [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]


def _among(values: Any) -> Iterator[core.ClosedJaxpr]:
    for value in values:
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            yield as_closed(value)
        elif isinstance(value, tuple | list):
            yield from _among(value)


def as_closed(jaxpr: Any) -> core.ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())


@stable_scan()
def _expansion(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(atom.aval for atom in equation.invars))
