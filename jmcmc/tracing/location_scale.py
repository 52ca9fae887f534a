"""Find the location-scale terms of a traced log-density: a residual, over a scale, squared.

The search reads only the program, so what it finds is a guess. It must never decide an answer.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.extend import core

from jmcmc.tracing import jaxprs
from jmcmc.tracing.ranges import merged, overlap

T = TypeVar("T")
# An equation's number, or -1 for the arguments; and which of its results.
Name = tuple[int, int]
# Each factor's name, and its power.
Factors = tuple[tuple[Name, float], ...]

# More are taken as one, which keeps the search linear in a program that is written entry by entry.
_MOST_SOURCES = 64
# What `logaddexp` and `logsumexp` trace to.
_MIXING = {"exp", "max", "reduce_max", "custom_jvp_call", "call_hi_primitive"}
_COPIES = {"convert_element_type", "copy", "neg", "reshape", "squeeze", "broadcast_in_dim"}
_LINEAR = {
    *("add", "sub", "concatenate", "cumsum", "dot_general", "dynamic_slice", "gather", "pad"),
    *("reduce_sum", "rev", "scatter", "scatter-add", "select_n", "slice", "split", "transpose"),
    *("stack", "unstack", "mul", "div", *_COPIES),
}


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An argument's unconstrained coordinates, and whether each entry has one of its own."""

    coordinates: range
    is_entrywise: bool
    is_real: bool


class Value(NamedTuple):
    """What is known of an array that depends on the position.

    Attributes:
        sources: the coordinates that it may depend on.
        own: those that its entries follow one for one, if any.
        linear: whether it is a sum or a difference, and so no scale.
        observed: whether an array of data was added to it.
        term: the term that it is a multiple of, to the power `degree`, if any.
        squares: a bit for the `reader` of each squared term that it depends on.
    """

    name: Name
    shape: tuple[int, ...]
    sources: tuple[range, ...]
    own: range | None = None
    linear: bool = False
    observed: bool = False
    term: "Term | None" = None
    degree: int = 0
    squares: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """`residual` times its `factors`, of which equation `reader` is the first step.

    Attributes:
        scales: what those factors are.
        squared: whether it was then squared. If not, it is a non-centred effect.
        logged: whether the log of its square was taken, as for Student's t.
    """

    reader: int
    residual: Value
    factors: Factors = ()
    scales: tuple[Value, ...] = ()
    squared: bool = False
    logged: bool = False

    @property
    def entries(self) -> range:
        """The coordinates that it is mainly a residual of."""
        return self.residual.own or max(self.residual.sources, key=len)


class Terms(NamedTuple):
    """A program's terms. `operands` has the numbers of the equations that each one reads."""

    found: tuple[Term, ...]
    operands: tuple[tuple[int, ...], ...]

    def ancestors(self, names: Iterable[Name]) -> set[int]:
        """The equations that these values take."""
        needed = {number for number, _ in names}
        for number in range(max(needed, default=0), -1, -1):
            if number in needed:
                needed.update(self.operands[number])
        return needed


def find(jaxpr: core.Jaxpr, leaves: Sequence[Leaf]) -> Terms:
    """The terms of a program whose last arguments are `leaves`, and whose others are data.

    One that is only a component of a mixture, or in one of two branches, is left out. Its scale
    may vanish where the density is carried by another.
    """
    found: dict[int, Term] = {}
    reads: list[tuple[int, ...]] = []
    mixed = 0

    def rule(
        number: int, equation: core.JaxprEqn, names: list[Name], operands: list[Value | None]
    ) -> list[Value | None]:
        nonlocal mixed
        reads.append(tuple(name[0] for name in names))
        if not any(operands):
            return [None] * len(equation.outvars)
        results = _follow(number, equation, operands)
        squares = functools.reduce(operator.or_, (each.squares for each in operands if each))
        for term in _ended(equation, operands, results[:1]):
            found[term.reader] = term
            squares |= term.squared << term.reader
        name = equation.primitive.name
        if name in _MIXING or (name == "select_n" and all(operands[1:])):
            mixed |= squares
        return [result._replace(squares=squares) for result in results]

    data = len(jaxpr.invars) - len(leaves)
    arguments: list[Value | None] = [None] * data
    for number, leaf in enumerate(leaves, data):
        shape, own = jaxpr.invars[number].aval.shape, leaf.coordinates  # type: ignore[attr-defined]
        value = Value((-1, number), shape, (own,), own if leaf.is_entrywise else None, leaf.is_real)
        arguments.append(value if own else None)
    _walk(jaxpr, arguments, lambda _: None, rule)
    return Terms(tuple(t for reader, t in found.items() if not mixed >> reader & 1), tuple(reads))


def evaluate(
    jaxpr: core.Jaxpr,
    arguments: Sequence[Any],
    needed: set[int] | None = None,
    residuals: Mapping[Term, Any] | None = None,
) -> tuple[list[Any], dict[Name, Any]]:
    """The program's results, and all its values by name. If given, only the `needed` are made.

    Each term among `residuals` reads the array given there, in place of its own residual.
    """
    values = {(-1, number): argument for number, argument in enumerate(arguments)}
    instead = {(t.reader, t.residual.name): array for t, array in (residuals or {}).items()}

    def rule(number: int, equation: core.JaxprEqn, names: list[Name], operands: list[Any]) -> Any:
        if needed is not None and number not in needed:
            return [None] * len(equation.outvars)
        operands = [
            instead[number, name].astype(x.dtype) if (number, name) in instead else x
            for name, x in zip(names, operands, strict=True)
        ]
        results = jaxprs.bind(equation.primitive, equation.params, *operands)
        values.update({(number, index): result for index, result in enumerate(results)})
        return results

    return _walk(jaxpr, arguments, jaxprs.value_of, rule), values


def _walk(
    jaxpr: core.Jaxpr,
    arguments: Sequence[T],
    constant: Callable[[Any], T],
    rule: Callable[[int, core.JaxprEqn, list[Name], list[T]], Sequence[T]],
) -> list[T]:
    """Interpret a program as if its `jit` calls were inlined, numbering its equations."""
    numbers = itertools.count()

    def literal(atom: Any) -> tuple[Name, T]:
        return (-1, -1), constant(atom)

    def step(_: int, equation: core.JaxprEqn, operands: list[tuple[Name, T]]) -> Any:
        if equation.primitive is core.primitives.jit_p and not equation.params["jaxpr"].consts:
            return jaxprs.interpret(equation.params["jaxpr"].jaxpr, operands, literal, step)
        number = next(numbers)
        results = rule(number, equation, [n for n, _ in operands], [x for _, x in operands])
        return [((number, index), result) for index, result in enumerate(results)]

    named = [((-1, number), argument) for number, argument in enumerate(arguments)]
    return [result for _, result in jaxprs.interpret(jaxpr, named, literal, step)]


def _follow(number: int, equation: core.JaxprEqn, operands: list[Value | None]) -> list[Value]:
    """What is known of an equation's results."""
    name, varying = equation.primitive.name, [each for each in operands if each]
    first, sources = varying[0], merged(r for each in varying for r in each.sources)
    if len(sources) > _MOST_SOURCES:
        sources = (range(sources[0].start, sources[-1].stop),)
    shapes = [getattr(var.aval, "shape", ()) for var in equation.outvars]
    results = [Value((number, index), shape, sources) for index, shape in enumerate(shapes)]
    if not results or not _is_float(equation.outvars[0]):
        return [result._replace(linear=True) for result in results]
    new = results[0]
    if _is_square(equation, operands) or (name == "abs" and first.degree < 2):
        if not first.linear:
            return [new]
        term = dataclasses.replace(first.term or Term(number, first), squared=True)
        return [new._replace(term=term, degree=1 if name == "abs" else 2)]
    if name in ("mul", "div") and (len(varying) == 2 or (operands[0] is None and name == "div")):
        return [_product(number, name, new, *operands)]
    if name == "log" and not first.term:
        return [new._replace(linear=True, own=first.own)]
    if name not in _LINEAR or (name == "dot_general" and len(varying) == 2):
        return results
    if first.own and len(first.sources) == 1 and (parts := _parts(equation, first.own)):
        pairs = zip(results, parts, strict=True)
        return [r._replace(sources=(own,), own=own, linear=first.linear) for r, own in pairs]

    is_sum = name in ("add", "sub")
    adds_data = is_sum and len(varying) == 1 and all(x.aval.shape for x in equation.invars)  # type: ignore[attr-defined]
    linear = name == "sub" or any(each.linear for each in varying)
    observed = adds_data or any(each.observed for each in varying)
    new = new._replace(linear=linear, observed=observed)
    if is_sum or name in ("mul", "div", *_COPIES):
        new = new._replace(own=_own(varying, math.prod(new.shape)))
    squares = [each for each in varying if each.term and each.term.squared]
    if len(squares) == 1 or (first.term and name in ("mul", "div", *_COPIES)):
        carrier = (squares or varying)[0]
        new = new._replace(term=carrier.term, degree=carrier.degree, linear=linear and not squares)
    return [new._replace(name=result.name, shape=result.shape) for result in results]


def _product(number: int, name: str, new: Value, left: Value | None, right: Value | None) -> Value:
    """A residual or its square, times a scale; or some other product."""
    if left is None or right is None:
        return new
    if name == "mul" and (right.term or right.linear) and not (left.term or left.linear):
        left, right = right, left
    is_scale = name == "div" or not (right.term or right.linear)
    term, degree = left.term or Term(number, left), left.degree or 1
    if not (is_scale and (left.term or left.linear)) or overlap([term.entries], right.sources):
        return new._replace(linear=left.linear or right.linear)
    factor = right.name, (1 if name == "mul" else -1) / degree
    term = dataclasses.replace(term, factors=(*term.factors, factor), scales=(*term.scales, right))
    return new._replace(linear=not term.squared, term=term, degree=degree)


def _ended(
    equation: core.JaxprEqn, operands: list[Value | None], results: list[Value]
) -> list[Term]:
    """The terms that this equation makes or changes. A later form replaces an earlier."""
    if results and results[0].term:
        return [results[0].term]
    is_log = equation.primitive.name in ("log", "log1p")
    squares = [each.term for each in operands if each and each.term and each.degree == 2]
    return [dataclasses.replace(term, logged=True) for term in squares if is_log]


def _is_float(var: Any) -> bool:
    return np.dtype(getattr(var.aval, "dtype", bool)).kind in "fV"


def _is_square(equation: core.JaxprEqn, operands: list[Value | None]) -> bool:
    name = equation.primitive.name
    if name in ("mul", "dot_general"):
        left, right = operands
        return bool(left and right and left.name == right.name)
    if name == "pow":
        return isinstance(exponent := equation.invars[1], core.Literal) and exponent.val == 2
    return name == "square" or (name == "integer_pow" and equation.params["y"] == 2)


def _own(operands: list[Value], size: int) -> range | None:
    """The coordinates that one operand follows entry by entry, and no other depends on."""
    for number, each in enumerate(operands):
        others = [r for other in operands[:number] + operands[number + 1 :] for r in other.sources]
        if each.own and len(each.own) == size and not overlap([each.own], others):
            return each.own
    return None


def _parts(equation: core.JaxprEqn, own: range) -> list[range] | None:
    """The coordinates of each result, if the equation cuts its operand into contiguous parts."""
    name, options = equation.primitive.name, equation.params
    if name not in ("slice", "split", "unstack"):
        return None
    entries = np.reshape(np.arange(own.start, own.stop), equation.invars[0].aval.shape)  # type: ignore[attr-defined]
    if name == "slice":
        strides = options["strides"] or [1] * entries.ndim
        cuts = map(slice, options["start_indices"], options["limit_indices"], strides)
        parts = [entries[tuple(cuts)]]
    else:
        sizes = options.get("sizes", [1] * len(equation.outvars))
        parts = np.split(entries, np.cumsum(sizes)[:-1], options["axis"])
    if not all(part.size and np.ptp(part) + 1 == part.size for part in parts):
        return None
    return [range(int(part.min()), int(part.max()) + 1) for part in parts]
