"""Follow data through a jaxpr to its indices, and follow what they misread to its results.

This is JAX code, traced once for a program. The steps of a scan are taken at once, under `vmap`.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jmcmc.pytree import Frozen, static
from jmcmc.tracing import jaxprs
from jmcmc.tracing.indices import evaluate
from jmcmc.tracing.indices.sites import SCATTERS, SLICES, Path, Site
from jmcmc.tracing.jaxprs import Atom
from jmcmc.tracing.primitives import ELEMENTWISE, MOVES, REDUCTIONS

# What a value is computed from, as bits.
_ARGUMENTS, _INTEGER_DATA = 1, 2
# Added to a taint that marks the very elements that a misread has reached.
_EXACT = 2**24
_MOST_AXES = 8
_MOST_UNROLLED = 32
_KEEP_ZEROS = ("convert_element_type", "neg", "abs", "square", "div", "copy", "stop_gradient")
Indices = dict[Path, dict[int, Any]]


class Fact(Frozen):
    """What is known of an array. `None` is nothing.

    Attributes:
        value: the array, if data alone decides it.
        columns: or else, for a table of indices, those of its columns that are so decided.
        zero: where it is zero or false, whatever the arguments are.
        taint: where a misread may have reached it, as the number of the site. Elsewhere 0.
    """

    value: Any = None
    columns: Any = None
    zero: Any = None
    taint: Any = None
    sources: int = static(0)

    def zeros(self) -> Any:
        return self.zero if self.value is None else jnp.logical_not(self.value)


def analyse(
    jaxpr: core.Jaxpr,
    sites: dict[Path, Site],
    known: tuple[bool, ...],
    suspects: tuple[Path, ...] | None,
    *data: Any,
) -> Any:
    """With no `suspects`, the indices that the `known` data decides, by site and axis.

    With them, the number from 1 of one whose misread reaches a result, or 0 if there is none.
    """
    facts = [_given(x) if is_known else Fact() for x, is_known in zip(data, known, strict=True)]
    facts += [Fact(sources=_ARGUMENTS)] * len(jaxpr.invars)
    results, indices = _Flow(sites, suspects).jaxpr(jaxpr, facts, ())
    if suspects is None:
        return indices
    return jnp.remainder(_worst([np.int32(0), *(_peak(x.taint) for x in results)]), _EXACT)


class _Flow:
    def __init__(self, sites: dict[Path, Site], suspects: tuple[Path, ...] | None) -> None:
        self.sites = sites
        self.numbers = {path: np.int32(_EXACT + 1 + n) for n, path in enumerate(suspects or ())}

    def jaxpr(
        self, jaxpr: core.Jaxpr, inputs: Sequence[Fact], path: Path
    ) -> tuple[list[Fact], Indices]:
        indices: Indices = {}

        def rule(number: int, equation: core.JaxprEqn, given: list[Fact]) -> list[Fact]:
            results, found = self.equation(equation, given, (*path, number))
            indices.update(found)
            return results

        return jaxprs.interpret(jaxpr, inputs, lambda literal: Fact(literal.val), rule), indices

    def call(
        self, closed: core.ClosedJaxpr, inputs: Sequence[Fact], path: Path
    ) -> tuple[list[Fact], Indices]:
        return self.jaxpr(closed.jaxpr, [*map(_given, closed.consts), *inputs], path)

    def equation(
        self, equation: core.JaxprEqn, given: list[Fact], path: Path
    ) -> tuple[list[Fact], Indices]:
        name = equation.primitive.name
        if not jaxprs.is_array_function(equation) and (called := jaxprs.callee(equation)):
            return self.call(called, given, (*path, 0))
        if name in ("scan", "cond", "while"):
            return getattr(self, f"_{name}")(equation, given, path)
        results = self._operation(equation, given)
        site = self.sites.get(path)
        columns: dict[int, Any] = {}
        if site is not None:
            columns, sources = _starts(equation, given)
            # A library may lean on JAX's clamping, but not to read past the user's own indices.
            columns = columns if sources & _INTEGER_DATA or not site.is_in_library else {}
        if site is not None and columns and path in self.numbers:
            misread = jnp.where(_misread(equation, given, site, columns), self.numbers[path], 0)
            results = [results[0].replace(taint=_worst([results[0].taint, misread]))]
        return results, {path: columns} if columns else {}

    def _operation(self, equation: core.JaxprEqn, given: list[Fact]) -> list[Fact]:
        name, shapes = equation.primitive.name, [_shape(var) for var in equation.outvars]
        facts = [Fact(sources=_sources(given))] * len(shapes)
        if all(fact.value is not None for fact in given) and evaluate.has_rule(equation):
            values = jaxprs.bind(equation.primitive, equation.params, *(x.value for x in given))
            facts = [fact.replace(value=x) for fact, x in zip(facts, values, strict=True)]
        elif _joins_columns(equation):
            parts = map(_columns, given, map(_shape, equation.invars))
            facts = [facts[0].replace(columns=[column for part in parts for column in part])]
        if not self.numbers:
            return facts
        if name == "select_n":
            return [_selected(given[0], given[1:], shapes[0]).replace(value=facts[0].value)]
        marks = zip(facts, _zeros(equation, given), _taints(equation, given), strict=True)
        return [fact.replace(zero=zero, taint=taint) for fact, zero, taint in marks]

    def _cond(
        self, equation: core.JaxprEqn, given: list[Fact], path: Path
    ) -> tuple[list[Fact], Indices]:
        branches = enumerate(equation.params["branches"])
        runs = [self.call(branch, given[1:], (*path, n)) for n, branch in branches]
        cases = zip(*(results for results, _ in runs), strict=True)
        shapes = map(_shape, equation.outvars)
        results = [_selected(given[0], *pair) for pair in zip(cases, shapes, strict=True)]
        return results, functools.reduce(operator.or_, (found for _, found in runs))

    def _while(
        self, equation: core.JaxprEqn, given: list[Fact], path: Path
    ) -> tuple[list[Fact], Indices]:
        """Only indices that are the same on every trip are known."""
        body, carries = equation.params["body_jaxpr"], len(equation.outvars)
        place = [inner.jaxpr for inner in jaxprs.inner_jaxprs(equation)].index(body.jaxpr)
        fixed = given[equation.params["cond_nconsts"] : len(given) - carries]
        carry = [Fact(taint=x.taint, sources=x.sources) for x in given[len(given) - carries :]]
        results, indices = self.call(body, [*fixed, *carry], (*path, place))
        return [_either(*pair) for pair in zip(carry, results, strict=True)], indices

    def _scan(
        self, equation: core.JaxprEqn, given: list[Fact], path: Path
    ) -> tuple[list[Fact], Indices]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        order = slice(None, None, -1 if equation.params["reverse"] else 1)
        # What is scanned over, or stacked, has one more axis outside than inside.
        carries = _same_rank(equation.outvars, body.jaxpr.outvars)
        fixed = _same_rank(equation.invars, body.jaxpr.invars) - carries
        initial, rows = given[fixed : fixed + carries], given[fixed + carries :]
        rows = jax.tree.map(lambda x: jnp.asarray(x)[order], rows)
        if not length:
            return [*initial, *[Fact()] * (len(equation.outvars) - carries)], {}
        per_step = [_repeated(x, length) for x in given[: fixed + carries]] + rows
        carry = [
            Fact(_counter(body.jaxpr, fixed, n, per_step, carries), None, None, x.taint, x.sources)
            for n, x in enumerate(per_step[fixed : fixed + carries])
        ]

        def all_steps(carry: list[Fact]) -> tuple[list[Fact], Indices]:
            def step(varied: list[Fact]) -> tuple[list[Fact], Indices]:
                return self.call(body, [*given[:fixed], *varied], (*path, 0))

            return jax.vmap(step, axis_size=length)([*carry, *rows])

        results, indices = all_steps(carry)
        if self.numbers and carries:
            results, _ = all_steps(
                [_handed_on(*pair) for pair in zip(carry, results, strict=False)]
            )
        last = [
            _either(first, Fact(taint=_peak(each.taint, 0), sources=each.sources))
            for first, each in zip(initial, results, strict=False)
        ]
        if length <= _MOST_UNROLLED and all(fact.value is not None for fact in given):
            # Such as the bisection in an older JAX's `searchsorted`.
            for step in range(length):
                row = [Fact(jax.lax.index_in_dim(x.value, step, keepdims=False)) for x in rows]
                initial = self.call(body, [*given[:fixed], *initial, *row], (*path, 0))[0][:carries]
            last = [x.replace(value=y.value) for x, y in zip(last, initial, strict=True)]
        return [*last, *jax.tree.map(lambda x: x[order], results[carries:])], indices


def _given(array: Any) -> Fact:
    if not isinstance(getattr(array, "dtype", None), np.dtype) or isinstance(array, jax.Ref):
        return Fact()
    return Fact(array, sources=_INTEGER_DATA * (array.dtype.kind in "iu"))


def _shape(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _joins_columns(equation: Any) -> bool:
    """Whether it could be making a table of indices, with a column for each axis."""
    if equation.primitive.name != "concatenate":
        return False
    table = equation.outvars[0].aval
    is_narrow = equation.params["dimension"] == table.ndim - 1 and table.shape[-1] <= _MOST_AXES
    return is_narrow and jnp.issubdtype(table.dtype, jnp.integer)


def _sources(facts: Sequence[Fact]) -> int:
    return functools.reduce(operator.or_, (fact.sources for fact in facts), 0)


def _worst(taints: Sequence[Any]) -> Any:
    present = [taint for taint in taints if taint is not None]
    return functools.reduce(jnp.maximum, present) if present else None


def _peak(taint: Any, axes: Any = None) -> Any:
    return None if taint is None else jnp.max(taint, axes, initial=0)


def _spread(array: Any, shape: tuple[int, ...]) -> Any:
    return None if array is None else jnp.broadcast_to(array, shape)


def _either(first: Fact, second: Fact) -> Fact:
    return Fact(taint=_worst([first.taint, second.taint]), sources=first.sources | second.sources)


def _same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(len(_shape(a)) == len(_shape(b)) for a, b in zip(outer, inner, strict=True))


def _repeated(fact: Fact, length: int) -> Fact:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (length, *jnp.shape(x))), fact)


def _handed_on(carry: Fact, result: Fact) -> Fact:
    """A scan's carry at each step, with the taint that the step before has left."""
    earlier = result.taint
    if earlier is not None:
        earlier = jnp.concatenate([jnp.zeros_like(earlier[:1]), earlier[:-1]])
    return _either(carry, result.replace(taint=earlier)).replace(value=carry.value)


def _counter(body: Any, fixed: int, number: int, per_step: list[Fact], carries: int) -> Any:
    """A scan's carry at each step, if it is an integer that goes up or down by known amounts."""
    carry, first = body.invars[fixed + number], per_step[fixed + number].value
    update = next((e for e in body.eqns if any(v is body.outvars[number] for v in e.outvars)), None)
    if first is None or first.dtype.kind != "i" or update is None:
        return None
    name, operands = update.primitive.name, [_uncast(body, atom) for atom in update.invars]
    if name not in ("add", "sub") or not any(x is carry for x in operands[: 1 + (name == "add")]):
        return None
    amount = operands[operands[0] is carry]
    if isinstance(amount, core.Literal):
        steps = jnp.full_like(first, amount.val)
    elif amount in body.invars[:fixed] + body.invars[fixed + carries :]:
        steps = per_step[body.invars.index(amount)].value
    else:
        return None
    if steps is None or steps.shape != first.shape:
        return None
    moved = jax.lax.cumsum(steps, 0) - steps
    return first + moved if name == "add" else first - moved


def _uncast(jaxpr: Any, atom: Any) -> Any:
    """What `atom` was before JAX dropped its weak type."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "convert_element_type" and equation.outvars[0] is atom:
            return equation.invars[0] if equation.invars[0].aval.dtype == atom.aval.dtype else atom
    return atom


def _columns(table: Fact, shape: tuple[int, ...]) -> list[Any]:
    if table.value is None:
        return table.columns or [None] * shape[-1]
    return [jax.lax.index_in_dim(table.value, n, -1, keepdims=False) for n in range(shape[-1])]


def _starts(equation: core.JaxprEqn, given: list[Fact]) -> tuple[dict[int, Any], int]:
    """The known indices of a site, by axis, and their sources."""
    name = equation.primitive.name
    if name in SLICES:
        indices = given[MOVES[name] :]
        starts = {axis: index.value for axis, index in enumerate(indices)}
    else:
        indices, axes = given[1:2], equation.params["dimension_numbers"][2]
        starts = dict(zip(axes, _columns(given[1], _shape(equation.invars[1])), strict=True))
    wide = {axis: jnp.asarray(x).astype(int) for axis, x in starts.items() if x is not None}
    return wide, _sources(indices)


def _misread(
    equation: core.JaxprEqn, given: list[Fact], site: Site, columns: dict[int, Any]
) -> Any:
    """The elements of a site's result that an index out of range may have changed."""
    outside = [(x < 0) | (x > site.last_start(axis)) for axis, x in columns.items()]
    wrong, name = functools.reduce(operator.or_, outside), equation.primitive.name
    if name == "gather" or name in SCATTERS:
        wrong = jnp.expand_dims(wrong, equation.params["dimension_numbers"][0])
    if name in ("scatter-add", "scatter-sub") and (zeros := given[2].zeros()) is not None:
        wrong &= ~zeros
    return _spread(wrong.any() if name in SCATTERS else wrong, _shape(equation.outvars[0]))


def _selected(which: Fact, cases: Sequence[Fact], shape: tuple[int, ...]) -> Fact:
    """The result of `select_n`, or of `cond`."""
    fact, taints = Fact(sources=_sources([which, *cases])), [case.taint for case in cases]
    if which.value is not None:
        taken = [jnp.asarray(which.value).astype(np.int32) == n for n in range(len(cases))]
        zeros = [_or(case.zeros(), np.False_) for case in cases]
        fact = fact.replace(zero=_spread(_chosen(taken, zeros), shape))
        if all(case.value is not None for case in cases):
            fact = fact.replace(value=_chosen(taken, [case.value for case in cases]))
        taints = [_masked(taint, ~used) for taint, used in zip(taints, taken, strict=True)]
    elif not which.sources & _ARGUMENTS:
        return fact  # A constant mask that cannot be worked out may well discard the misread.
    elif which.zero is not None:
        fact = fact.replace(zero=_spread(which.zero & _or(cases[0].zeros(), np.False_), shape))
        taints = [taints[0], *(_masked(taint, which.zero) for taint in taints[1:])]
    return fact.replace(taint=_spread(_worst([which.taint, *taints]), shape))


def _chosen(taken: list[Any], cases: list[Any]) -> Any:
    result = cases[0]
    for where, case in zip(taken[1:], cases[1:], strict=True):
        result = jnp.where(where, case, result)
    return result


def _or(array: Any, default: Any) -> Any:
    return default if array is None else array


def _masked(taint: Any, discarded: Any) -> Any:
    """A taint that is not exact may lie in just what is discarded, so all of it goes."""
    if taint is None or discarded is None:
        return taint
    return jnp.where(discarded | ((taint < _EXACT) & jnp.any(discarded)), 0, taint)


def _zeros(equation: core.JaxprEqn, given: list[Fact]) -> list[Any]:
    name, count = equation.primitive.name, len(equation.outvars)
    if name in ("mul", "and") or name in _KEEP_ZEROS:
        factors = [x.zeros() for x in (given[:1] if name in _KEEP_ZEROS else given)]
        if known := [zeros for zeros in factors if zeros is not None]:
            return [_spread(functools.reduce(operator.or_, known), _shape(equation.outvars[0]))]
    if name in MOVES and any(x.zero is not None for x in given[: MOVES[name]]):
        return _moved(equation, given, [x.zeros() for x in given], np.False_) or [None] * count
    return [None] * count


def _taints(equation: core.JaxprEqn, given: list[Fact]) -> list[Any]:
    name, taints = equation.primitive.name, [fact.taint for fact in given]
    shapes = [_shape(var) for var in equation.outvars]
    if all(taint is None for taint in taints):
        return [None] * len(shapes)
    if name in ("mul", "and", "dot_general"):
        # A factor that is itself misread is no mask.
        masks = [x.zeros() if x.taint is None else None for x in given]
        if name == "dot_general":
            return [_spread(_contracted(equation, taints, masks), shapes[0])]
        taints = [_masked(taint, mask) for taint, mask in zip(taints, masks[::-1], strict=True)]
    if name in ELEMENTWISE:
        return [_spread(_worst(taints), shapes[0])]
    if name in REDUCTIONS:
        return [_peak(taints[0], equation.params["axes"])]
    is_move = name in MOVES and all(x is None for x in taints[MOVES[name] or len(taints) :])
    if is_move and (moved := _moved(equation, given, taints, np.int32(0))):
        return moved
    if name == "scatter-add" and taints[2] is not None:
        taints[2] = _masked(taints[2], given[2].zeros())
    anywhere = jnp.remainder(_worst([_peak(taint) for taint in taints]), _EXACT)
    return [_spread(anywhere, shape) for shape in shapes]


def _contracted(equation: core.JaxprEqn, taints: list[Any], masks: list[Any]) -> Any:
    """The taint of a matrix product. A vector of weights may be a mask."""
    (summed, batched), sides = equation.params["dimension_numbers"], []
    ranks = [len(_shape(atom)) for atom in equation.invars]
    free = [[a for a in range(ranks[n]) if a not in (*summed[n], *batched[n])] for n in (0, 1)]
    for own, other in ((0, 1), (1, 0)):
        if taints[own] is None:
            continue
        taint = jnp.transpose(taints[own], (*batched[own], *free[own], *summed[own]))
        first, rest = len(batched[own]), len(batched[own]) + len(free[own])
        if masks[other] is not None:
            mask = jnp.transpose(masks[other], (*free[other], *batched[other], *summed[other]))
            mask = mask.all(tuple(range(len(free[other]))))
            taint = _masked(taint, jnp.expand_dims(mask, tuple(range(first, rest))))
        new = range(first, first + len(free[0])) if own else range(rest, rest + len(free[1]))
        sides.append(jnp.expand_dims(_peak(taint, tuple(range(rest, ranks[own]))), tuple(new)))
    return _worst(sides)


def _moved(
    equation: core.JaxprEqn, given: list[Fact], marks: list[Any], blank: Any
) -> list[Any] | None:
    """`marks` on a move's operands, copied as their elements are. `None` if that is not known."""
    name = equation.primitive.name
    count = MOVES[name] or len(given)
    indices = [fact.value for fact in given[count:]]
    if any(index is None for index in indices) or not evaluate.has_rule(equation):
        return None
    pairs = zip(marks[:count], equation.invars, strict=False)
    operands = [_spread(_or(mark, blank), _shape(atom)) for mark, atom in pairs]
    params = equation.params | ({"fill_value": blank.item()} if name == "gather" else {})
    return jaxprs.bind(equation.primitive, params, *operands, *indices)
