"""Find the operations of a program at which a discontinuity could move with the parameters.

Only operations that are listed as continuous are trusted. Any other is a suspect if it reads a
value that comes from both the position and the parameters.
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jmcmc.pytree import PyTree
from jmcmc.tracing import jaxprs
from jmcmc.tracing.jaxprs import Atom


class Source(enum.IntFlag):
    """What a value is computed from."""

    POSITION = enum.auto()
    PARAMETERS = enum.auto()
    SUSPECT = enum.auto()
    # A suspect in a loop that decides when to stop, as an adaptive solver's does.
    SOLVER = enum.auto()
    # A kink that moves, after which values can be equal over a whole region.
    KINK = enum.auto()
    # The edge of a function's domain that moves, after which they can be NaN over one.
    DOMAIN = enum.auto()
    # The log of a parameter, which may be a probability of 0.
    LOG = enum.auto()


NOTHING, POSITION, PARAMETERS = Source(0), Source.POSITION, Source.PARAMETERS
MOVING = POSITION | PARAMETERS


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_KINKED = _names(
    """abs clamp cummax cummin max min reduce_max reduce_min reduce_window_max reduce_window_min
    scatter-max scatter-min"""
)
# On complex numbers these have branch cuts.
_PARTIAL = _names("acos acosh asin atanh cholesky erf_inv log log1p log2 pow rsqrt sqrt")
_CUT = _PARTIAL | {"asinh", "atan", "cbrt"}
_SMOOTH = _names(
    """add add_any asinh atan bessel_i0e bessel_i1e broadcast_in_dim cbrt complex concatenate conj
    conv_general_dilated copy cos cosh cumlogsumexp cumprod cumsum custom_linear_solve device_put
    digamma div dot_general dynamic_slice dynamic_update_slice erf erfc exp exp2 expm1 fft fma
    gather igamma igammac imag integer_pow lgamma logistic mul name neg nextafter one_minus_square
    optimization_barrier pad polygamma real reduce_precision reduce_prod reduce_sum
    reduce_window_sum regularized_incomplete_beta reshape rev scatter scatter-add scatter-mul
    scatter-sub select_n sharding_constraint sin sinh slice split square squeeze stack
    stop_gradient sub tan tanh tile transpose triangular_solve tridiagonal_solve unstack zeta"""
)
# Equinox and Lineax: copies, selections and a linear solve.
_SMOOTH |= _names(
    """linear_solve maybe_set nonbatchable nondifferentiable_backward nontraceable
    select_if_vmap"""
)
_CONTINUOUS = _KINKED | _PARTIAL | _SMOOTH
_LOGS = _names("lgamma log log1p log2")
# Suspects whose results are constant between their steps.
PIECEWISE_CONSTANT = _names("ceil floor round sign")
# Control flow, and the parameters that hold its programs.
BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}


class Marked(NamedTuple):
    """A program and its suspects.

    Attributes:
        suspects: by the equation's number. For a call or a loop, the programs in it, also marked.
        results: the sources of each result.
    """

    closed: core.ClosedJaxpr
    suspects: dict[int, list["Marked"]]
    results: list[Source]

    @property
    def sources(self) -> Source:
        """Those of all the results."""
        return union(self.results)


def union(sources: Iterable[Source]) -> Source:
    return functools.reduce(operator.or_, sources, NOTHING)


def can_move_step(
    function: Callable[..., Any], arguments: PyTree, sources: Sequence[Source]
) -> bool:
    """Whether a suspect reaches its result. `sources` are those of the leaves of `arguments`."""
    return Source.SUSPECT in mark(jax.make_jaxpr(function)(*arguments), sources).sources


def mark(closed: core.ClosedJaxpr, inputs: Sequence[Source]) -> Marked:
    """Follow the sources of a program's inputs to its results."""
    suspects: dict[int, list[Marked]] = {}

    def rule(number: int, equation: core.JaxprEqn, operands: list[Source]) -> list[Source]:
        if not any(operands):
            return [NOTHING] * len(equation.outvars)
        if (callee := jaxprs.callee(equation)) is not None:
            inner = [mark(callee, operands)]
            results = inner[0].results
        elif equation.primitive.name in BODIES:
            inner, results = _mark_control_flow(equation, operands)
        else:
            inner = []
            is_suspect, results = _mark_operation(equation, operands)
            if is_suspect:
                suspects[number] = []
        if any(program.suspects for program in inner):
            suspects[number] = inner
        return results

    given = [*[NOTHING] * len(closed.consts), *inputs]
    return Marked(closed, suspects, jaxprs.interpret(closed.jaxpr, given, lambda _: NOTHING, rule))


def is_inexact(atom: Atom) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _mark_control_flow(
    equation: core.JaxprEqn, operands: list[Source]
) -> tuple[list[Marked], list[Source]]:
    """Any float in a loop may come to hold anything that enters it."""
    name, mixed = equation.primitive.name, union(operands)
    bodies = jax.tree.leaves([equation.params[option] for option in BODIES[name]])
    if name == "cond":
        inner = [mark(body, operands[1:]) for body in bodies]
        columns = zip(*(branch.results for branch in inner), strict=True)
        return inner, [union([operands[0], *column]) for column in columns]

    def held(atom: Atom, mixed: Source) -> Source:
        return mixed if is_inexact(atom) else mixed & ~MOVING

    while True:
        inner = [mark(body, [held(var, mixed) for var in body.jaxpr.invars]) for body in bodies]
        before, mixed = mixed, union([mixed, *(body.sources for body in inner)])
        if not (mixed ^ before) & (Source.KINK | Source.DOMAIN):
            break
    steps = jaxprs.equations(bodies[0].jaxpr)
    stops = name == "while" or any(step.primitive.name == "cond" for step in steps)
    if stops and any(body.suspects for body in inner):
        mixed |= Source.SOLVER
    return inner, [held(var, mixed) for var in equation.outvars]


def _mark_operation(equation: core.JaxprEqn, operands: list[Source]) -> tuple[bool, list[Source]]:
    """Whether it is a suspect, and the sources of its results."""
    name, sources = equation.primitive.name, union(operands)
    moving = MOVING in sources
    if name in _LOGS and PARAMETERS in sources:
        sources |= Source.LOG
    if name == "stop_gradient" and not moving:
        sources &= ~PARAMETERS
    if moving and (name in _KINKED or name in ("sort", "top_k")):
        sources |= Source.KINK
    if moving and name in _PARTIAL:
        sources |= Source.DOMAIN
    if _is_continuous(equation):
        return False, [sources] * len(equation.outvars)

    is_suspect = moving and _needed_to_step(equation) in sources
    if is_suspect:
        sources |= Source.SUSPECT
    varies = [is_inexact(var) and name not in PIECEWISE_CONSTANT for var in equation.outvars]
    return is_suspect, [sources if each else sources & ~MOVING for each in varies]


def _is_continuous(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        return is_inexact(equation.outvars[0]) or not is_inexact(equation.invars[0])
    if name == "sort":
        return len(equation.invars) == 1
    if name in _CUT:
        result: Any = equation.outvars[0].aval
        return not jnp.issubdtype(result.dtype, jnp.complexfloating)
    return name in _CONTINUOUS


def _needed_to_step(equation: core.JaxprEqn) -> Source:
    """A test for equality or for NaN is a step only if it can hold over a whole region."""
    name = equation.primitive.name
    if name == "is_finite":
        return Source.DOMAIN
    if name not in ("eq", "ne") or not is_inexact(equation.invars[0]):
        return NOTHING
    first, second = equation.invars
    literals = [atom.val for atom in (first, second) if isinstance(atom, core.Literal)]
    return Source.DOMAIN if first is second or not np.isfinite(literals).all() else Source.KINK
