"""Split a user's function into a program and its data, so that new data compiles nothing.

The function is traced afresh each time, because what it reads may have changed. The arrays it
holds become arguments. Programs compare by structure, which makes `jax.jit`'s cache exact.
"""

import functools
import math
import uuid
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jmcmc.pytree import Frozen, PyTree, is_float, is_traced, static
from jmcmc.tracing import caches, jaxprs
from jmcmc.tracing.indices import IndexCheck
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.serialization import Serialized
from jmcmc.tracing.structure import structure_of, with_constants

# What a loop of unknown length, or a call out to Python, is taken to cost.
_UNKNOWN_TRIPS = 30
_CALLBACK_COST = 10**6


@dataclass(frozen=True)
class Program:
    """A traced function of `(data, arguments)`, equal to any other with the same structure."""

    number: int
    structure: Hashable = field(repr=False)
    inputs: Any
    outputs: Any
    serialized: Serialized | None = field(default=None, compare=False, repr=False)

    def __hash__(self) -> int:
        return self.number

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        token = vars(self).setdefault("token", uuid.uuid4())
        _pickled[token] = self
        serialized = self.serialized or Serialized.of(self.closed)
        return _unpickle, (token, self.inputs, self.outputs, serialized)

    @functools.cached_property
    def closed(self) -> Any:
        """The jaxpr. `stage` sets it, and an unpickled program reads it when it is first needed."""
        assert self.serialized is not None
        return self.serialized.read()

    @functools.cached_property
    def cost(self) -> int:
        """Roughly how many scalar operations one call takes."""
        return _cost(self.closed.jaxpr)


# A program that comes back to the process that pickled it is itself again, compiled code and all.
_pickled: weakref.WeakValueDictionary[uuid.UUID, Program] = weakref.WeakValueDictionary()


def _unpickle(token: uuid.UUID, inputs: Any, outputs: Any, serialized: Serialized) -> Program:
    program = Program(hash(token), token, inputs, outputs, serialized)
    vars(program)["token"] = token
    return _pickled.setdefault(token, program)


class Staged(Frozen):
    """A function as a pytree: `data` holds the arrays it closed over."""

    data: tuple[Any, ...]
    program: Program = static()

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        closed = self.program.closed
        expected = [aval.shape for aval in closed.in_avals[len(self.data) :]]
        if structure != self.program.inputs or [leaf.shape for leaf in leaves] != expected:
            raise ValueError(
                f"This kernel was set up for arguments {self.program.inputs} with shapes "
                f"{expected}, but got {structure} with shapes {[leaf.shape for leaf in leaves]}."
            )
        results = core.jaxpr_as_fun(closed)(*self.data, *leaves)
        return jax.tree.unflatten(self.program.outputs, results)

    def shape(self) -> PyTree:
        """The shapes and dtypes of what it returns."""
        avals = self.program.closed.out_avals
        return self.program.outputs.unflatten(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)

    def __repr__(self) -> str:
        return "<function>"


def stage(function: Callable[..., Any], *examples: PyTree) -> Staged:
    """`function`, for arguments shaped like `examples`. Raises if it indexes out of range."""
    return _stage(function, *examples)[0]


def stage_logdensity(logdensity: Callable[[PyTree], jax.Array], position: PyTree) -> Staged:
    """`stage`, but where traced data indexes out of range, and so nothing can raise, it is NaN."""
    staged, closed = _stage(logdensity, position)
    misread = vars(staged.program)["indices"].traced_misread(closed)
    if misread is None:
        return staged
    offset = jnp.where(misread, np.nan, 0).astype(staged.shape().dtype)
    return stage(lambda x: staged(x) + offset, position)


@stable_scan()
def _stage(function: Callable[..., Any], *examples: PyTree) -> tuple[Staged, core.ClosedJaxpr]:
    leaves, inputs = jax.tree.flatten(examples)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(jax.typeof, leaves)]
    outputs = []

    def fresh(*leaves: Any) -> list[Any]:
        results, structure = jax.tree.flatten(function(*jax.tree.unflatten(inputs, leaves)))
        outputs.append(structure)
        return results

    with jax.default_matmul_precision(jax.default_matmul_precision.value or full_precision()):
        closed = jax.make_jaxpr(fresh)(*shapes)
    values = structure_of(closed.jaxpr)
    if values.has_inner_data:
        closed = jax.make_jaxpr(functools.partial(_inline, closed))(*shapes)
        values = structure_of(closed.jaxpr)
    structure = values, _derivative_structure(closed, shapes) if values.has_custom_rules else None
    program = _intern(Program(hash(structure), structure, inputs, outputs[0]))
    if "closed" not in vars(program):
        vars(program).update(closed=_open(closed, shapes), indices=IndexCheck(closed))
        caches.count_program()
    vars(program)["indices"].raise_if_misread(closed)
    return Staged(tuple(map(_on_device, closed.consts)), program), closed


def calls_python(function: object) -> bool:
    """Whether it is a staged function with a callback."""
    found = jaxprs.equations(function.program.closed.jaxpr) if isinstance(function, Staged) else ()
    return any("callback" in equation.primitive.name for equation in found)


def is_deferred(tree: PyTree) -> bool:
    """Whether work on `tree` would only be traced. Under `jit` that is so for real arrays too."""
    return is_traced((tree, jax.device_put(np.False_)))


def full_precision() -> str | None:
    """The precision for matrix products. A GPU's default, TF32, is too coarse to accept moves by.

    A CPU's default is exact, and asking for more only puts XLA on a slower path.
    """
    return None if jax.default_backend() == "cpu" else "highest"


def _on_device(array: Any) -> Any:
    # A copy, so that changing the user's array later cannot change a result.
    return array if isinstance(array, jax.Array) else jax.device_put(np.array(array))


@functools.lru_cache(maxsize=256)
def _intern(program: Program) -> Program:
    """The first equal program seen, so that later comparisons end at identity."""
    return program


def _open(closed: core.ClosedJaxpr, shapes: list[Any]) -> Any:
    """The same jaxpr, holding none of its constants."""
    data = jaxprs.shapes(closed.jaxpr.constvars)
    evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
    return jax.make_jaxpr(lambda data, leaves: evaluate(data, *leaves))(data, shapes)


def _inline(closed: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
    """Evaluate with the `jit` calls that hold arrays opened up, which brings those out."""

    def rule(_: int, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if equation.primitive is core.primitives.jit_p and _holds_data(equation.params["jaxpr"]):
            return _inline(equation.params["jaxpr"], *operands)
        with source_info_util.user_context(equation.source_info.traceback):
            return jaxprs.bind(equation.primitive, equation.params, *operands)

    return jaxprs.interpret(closed.jaxpr, [*closed.consts, *arguments], jaxprs.value_of, rule)


def _holds_data(closed: core.ClosedJaxpr) -> bool:
    return bool(closed.consts) or structure_of(closed.jaxpr).has_inner_data


def _derivative_structure(closed: core.ClosedJaxpr, shapes: list[Any]) -> Hashable:
    """A user's derivative rules are Python until they are used, so use them.

    The fullest derivative that exists shows every rule that a lesser one would run.
    """
    opened = _open(closed, shapes)
    inputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in opened.in_avals]
    reals = [n for n, leaf in enumerate(inputs) if is_float(leaf)]
    arguments = [n for n in reals if n >= len(closed.consts)]
    traced = [n for n in reals if n in arguments or is_traced(closed.consts[n])]
    for varied in dict.fromkeys(map(tuple, (reals, traced, arguments))):
        for reverse in (True, False):
            function = functools.partial(derivative, opened, varied, reverse)
            try:
                return varied, reverse, with_constants(jax.make_jaxpr(function)(*inputs))
            except Exception:
                continue  # JAX, its libraries and users' rules each refuse in their own way.
    return None


def derivative(
    opened: core.ClosedJaxpr, varied: tuple[int, ...], reverse: bool, *inputs: Any
) -> Any:
    """A program's float results, with their derivative in the inputs that `varied` numbers."""

    def evaluate(*changed: Any) -> list[Any]:
        leaves = dict(enumerate(inputs)) | dict(zip(varied, changed, strict=True))
        return list(filter(is_float, core.jaxpr_as_fun(opened)(*leaves.values())))

    point = [inputs[n] for n in varied]
    if not reverse:
        return jax.jvp(evaluate, point, point)
    results, backward = jax.vjp(evaluate, *point)
    return results, backward(results)


def _cost(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        inner = sum(_cost(sub.jaxpr) for sub in _costed(equation))
        size = max([math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars] or [0])
        if name == "dot_general":
            (contracted, _), _ = options["dimension_numbers"]
            size *= math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        trips = _UNKNOWN_TRIPS if name == "while" else options.get("length", 1) if inner else 1
        callback = options.get("cost", _CALLBACK_COST) if "callback" in name else 0
        total += callback or trips * inner or size
    return total


def _costed(equation: core.JaxprEqn) -> list[Any]:
    """The programs within an equation. JAX's array functions count as one operation each."""
    return [] if jaxprs.is_array_function(equation) else jaxprs.inner_jaxprs(equation)
