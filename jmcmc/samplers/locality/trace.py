"""A traced log-density as one flat list of operations, which knows what depends on a leaf."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jmcmc.pytree import Array
from jmcmc.tracing import jaxprs


@dataclass(frozen=True, eq=False)
class Value:
    """An array in the program.

    Attributes:
        aval: its shape and dtype.
        varies: whether it depends on the leaf.
        known: whether the program alone determines it, with no data and no leaf.
    """

    aval: Any
    varies: bool
    known: bool


class Operation(NamedTuple):
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def name(self) -> str:
        return self.primitive.name

    def __call__(self, *operands: Any, **changes: Any) -> list[Any]:
        return jaxprs.bind(self.primitive, {**self.params, **changes}, *operands)


class Trace:
    """A function of some data and then one leaf. Calls are opened up, and repeats are shared."""

    def __init__(self, closed: core.ClosedJaxpr) -> None:
        *data, leaf = closed.in_avals
        self.data = [Value(aval, varies=False, known=False) for aval in data]
        self.leaf = Value(leaf, varies=True, known=False)
        self.operations: list[Operation] = []
        self._constants: dict[Value, Any] = {}
        self._seen: dict[Any, Any] = {}
        (self.result,) = self._read(closed, [*self.data, self.leaf])

    def leading_to(self, wanted: Iterable[Value]) -> list[Operation]:
        """The operations that it takes to compute `wanted`, in order."""
        needed, found = set(wanted), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                found.append(operation)
        return found[::-1]

    def evaluate(self, wanted: Iterable[Value], *arguments: Any) -> dict[Value, Any]:
        """The arrays of `wanted` and of all that leads to them, given the data and the leaf.

        Arguments that are not needed may be left off the end.
        """
        arrays = self._constants | dict(zip([*self.data, self.leaf], arguments, strict=False))
        for operation in self.leading_to(wanted):
            results = operation(*(arrays[value] for value in operation.inputs))
            arrays.update(zip(operation.outputs, results, strict=True))
        return arrays

    def _read(self, closed: core.ClosedJaxpr, arguments: Iterable[Value]) -> tuple[Value, ...]:
        def literal(atom: core.Literal) -> Value:
            return self._constant(atom.aval, atom.val, np.asarray(atom.val).tobytes())

        def rule(_: int, equation: core.JaxprEqn, inputs: list[Value]) -> tuple[Value, ...]:
            return self._add(equation, tuple(inputs))

        pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
        constants = [self._constant(var.aval, array, id(array)) for var, array in pairs]
        return tuple(jaxprs.interpret(closed.jaxpr, [*constants, *arguments], literal, rule))

    def _constant(self, aval: Any, array: Array, identity: Any) -> Value:
        value = self._seen.setdefault((aval, identity), Value(aval, varies=False, known=True))
        self._constants[value] = array
        return value

    def _add(self, equation: core.JaxprEqn, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        primitive, params = equation.primitive, equation.params
        if not jaxprs.is_array_function(equation) and (called := jaxprs.callee(equation)):
            return self._read(called, inputs)
        if None in (platforms := params.get("branches_platforms") or ()):
            # Ways to compute one thing on different hardware, as in `jnp.diagonal`.
            return self._read(params["branches"][platforms.index(None)], inputs[1:])
        if primitive.name == "dot_general" and (opened := _inner_product(equation, inputs)):
            return self._read(opened, inputs)
        key = primitive, tuple(params.items()), inputs
        if key not in self._seen:
            varies, known = any(v.varies for v in inputs), all(v.known for v in inputs)
            self._seen[key] = tuple(Value(var.aval, varies, known) for var in equation.outvars)
            self.operations.append(Operation(primitive, params, inputs, self._seen[key]))
        return self._seen[key]


def _inner_product(equation: Any, inputs: tuple[Value, ...]) -> Any:
    """A product such as `x[1:] @ x[:-1]` as a multiplication and a sum, which shows its terms."""
    summed, batched = equation.params["dimension_numbers"]
    orders = [(*kept, *lost) for kept, lost in zip(batched, summed, strict=True)]
    if not all(value.varies and value.aval.ndim == len(orders[0]) for value in inputs):
        return None
    dtype = equation.outvars[0].aval.dtype

    def product(*pair: jax.Array) -> jax.Array:
        left, right = (x.transpose(o).astype(dtype) for x, o in zip(pair, orders, strict=True))
        return (left * right).sum(tuple(range(len(batched[0]), left.ndim)), dtype)

    return jax.make_jaxpr(product)(*(value.aval for value in inputs))
