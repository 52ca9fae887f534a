"""Split a user's function into a program and its data, so that new data compiles nothing.

The function is traced afresh each time, because what it reads may have changed. The arrays it
holds become arguments. Programs compare by structure, which makes `jax.jit`'s cache exact.
"""

import functools
import hashlib
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmcmc.core.keys import to_bits
from jmcmc.core.pytree import Frozen, PyTree, is_float, is_traced, static

_JAX_SOURCE = os.path.dirname(jax.__file__)
_CUSTOM_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
# What a loop of unknown length, or a call out to Python, is taken to cost.
_UNKNOWN_TRIPS = 30
_CALLBACK_COST = 10**6
_inner_jaxprs: weakref.WeakKeyDictionary[Any, tuple["Program", "_Reader"]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Program:
    """A traced function of `(data, arguments)`, equal to any other with the same structure."""

    fingerprint: int
    structure: Hashable = field(repr=False)
    inputs: Any
    outputs: Any
    closed: Any = field(default=None, compare=False, repr=False)

    def __hash__(self) -> int:
        return self.fingerprint

    @functools.cached_property
    def cost(self) -> int:
        """Roughly how many scalar operations one call takes."""
        return _cost(self.closed.jaxpr)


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
    """`function`, for arguments shaped like `examples`."""
    leaves, inputs = jax.tree.flatten(examples)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(jax.typeof, leaves)]
    outputs = []

    def fresh(*leaves: Any) -> list[Any]:
        results, structure = jax.tree.flatten(function(*jax.tree.unflatten(inputs, leaves)))
        outputs.append(structure)
        return results

    with jax.default_matmul_precision(jax.default_matmul_precision.value or full_precision()):
        closed = jax.make_jaxpr(fresh)(*shapes)
    reader = _Reader()
    structure = reader.jaxpr(closed.jaxpr)
    if reader.has_inner_data:
        closed = jax.make_jaxpr(functools.partial(_inline, closed))(*shapes)
        structure = reader.jaxpr(closed.jaxpr)
    if reader.has_custom_rules:
        structure = (structure, _derivative_structure(closed, shapes))
    program = _intern(Program(hash(structure), structure, inputs, outputs[0]))
    if program.closed is None:
        object.__setattr__(program, "closed", _open(closed, shapes))
    return Staged(tuple(map(_on_device, closed.consts)), program)


def is_deferred(tree: PyTree) -> bool:
    """Whether work on `tree` would only be traced. Under `jit` that is so for real arrays too."""
    return is_traced((tree, jax.device_put(np.False_)))


def full_precision() -> str | None:
    """The precision for matrix products. A GPU's default, TF32, is too coarse to accept moves by.

    A CPU's default is exact, and asking for more only puts XLA on a slower path.
    """
    return None if jax.default_backend() == "cpu" else "highest"


def digest(array: Any) -> Hashable:
    """Something that is equal only for equal arrays."""
    if isinstance(array, jax.core.Tracer):
        return object()
    flat = np.asarray(to_bits(array), order="C").reshape(-1)
    return hashlib.sha256(flat.view(np.uint8).data).hexdigest()


def _on_device(array: Any) -> Any:
    # A copy, so that changing the user's array later cannot change a result.
    return array if isinstance(array, jax.Array) else jax.device_put(np.array(array))


@functools.lru_cache(maxsize=256)
def _intern(program: Program) -> Program:
    """The first equal program seen, so that later comparisons end at identity."""
    return program


def _open(closed: Any, shapes: list[Any]) -> Any:
    """The same jaxpr, holding none of its constants."""
    data = [
        jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype, weak_type=var.aval.weak_type)
        for var in closed.jaxpr.constvars
    ]
    evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
    return jax.make_jaxpr(lambda data, leaves: evaluate(data, *leaves))(data, shapes)


def _inline(closed: Any, *arguments: Any) -> list[Any]:
    """Evaluate with `jit` calls opened up, which brings out the arrays that they hold."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = map(read, equation.invars)
        if equation.primitive is core.primitives.jit_p:
            results = _inline(equation.params["jaxpr"], *operands)
        else:
            primitive = equation.primitive
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _derivative_structure(closed: Any, shapes: list[Any]) -> Hashable:
    """A user's derivative rules are Python until they are used, so use them."""

    def pull_back(*leaves: Any) -> Any:
        results, backward = jax.vjp(lambda *leaves: floats(evaluate(*leaves)), *leaves)
        return backward(results)

    def floats(results: list[Any]) -> list[Any]:
        return [result for result in results if is_float(result)]

    opened = _open(closed, shapes)
    evaluate = core.jaxpr_as_fun(opened)
    inputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in opened.in_avals]
    try:
        return _Reader().parameter(jax.make_jaxpr(pull_back)(*inputs))
    except (TypeError, ValueError, NotImplementedError):
        return None  # It has no derivative, so none can go stale.


class _Reader:
    """Turns a jaxpr into nested tuples that hold everything its behaviour depends on."""

    has_inner_data = False
    has_custom_rules = False

    def jaxpr(self, jaxpr: Any) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        numbers: dict[Any, Hashable] = {var: number for number, var in enumerate(inputs)}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return atom.aval, np.asarray(atom.val).tobytes()
            return numbers[atom]

        lines: list[Hashable] = [tuple([var.aval for var in inputs])]
        for equation in jaxpr.eqns:
            lines.append((equation.primitive, *map(name, equation.invars), *self.options(equation)))
            numbers.update((var, (len(lines), n)) for n, var in enumerate(equation.outvars))
        return (*lines, *map(name, jaxpr.outvars))

    def inner(self, jaxpr: Any) -> Hashable:
        """JAX keeps the jaxprs of jitted functions, and they never change, so each is read once."""
        known = _inner_jaxprs.get(jaxpr)
        if known is None:
            reader = _Reader()
            structure = reader.jaxpr(jaxpr)
            known = Program(hash(structure), structure, None, None), reader
            if not reader.has_inner_data:
                _inner_jaxprs[jaxpr] = known
        self.has_inner_data |= known[1].has_inner_data
        self.has_custom_rules |= known[1].has_custom_rules
        return known[0]

    def options(self, equation: Any) -> Iterator[Hashable]:
        for option, value in equation.params.items():
            if option not in _CUSTOM_RULES:
                yield option, self.parameter(value)
            elif option != "out_trees":
                source = value.debug_info.func_src_info
                self.has_custom_rules |= _JAX_SOURCE not in source
                yield option, source

    def parameter(self, value: Any) -> Hashable:
        if isinstance(value, core.ClosedJaxpr):
            self.has_inner_data |= bool(value.consts)
            return self.inner(value.jaxpr), *map(digest, value.consts)
        if isinstance(value, core.Jaxpr):
            return self.inner(value)
        if isinstance(value, tuple | list):
            return tuple([self.parameter(item) for item in value])
        return value


def _cost(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        inner = sum(_cost(getattr(sub, "jaxpr", sub)) for sub in core.jaxprs_in_params(options))
        size = max([math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars] or [0])
        if name == "dot_general":
            (contracted, _), _ = options["dimension_numbers"]
            size *= math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        trips = _UNKNOWN_TRIPS if name == "while" else options.get("length", 1) if inner else 1
        callback = options.get("cost", _CALLBACK_COST) if "callback" in name else 0
        total += callback or trips * inner or size
    return total
