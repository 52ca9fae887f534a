"""Write a log-density as a constant plus weighted terms, by undoing its last, linear operations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.samplers.locality.trace import Operation, Trace, Value
from jmcmc.tracing.primitives import MOVES

# Linear in all their numbers at once.
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "scatter-add", "select_n"}
LINEAR = {*_SUMS, *MOVES, "convert_element_type", "copy"}
# Linear in either operand, while the other stays.
PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
# The place of the operand that is a condition or an index.
_CHOOSERS = {"select_n": 0, "scatter-add": 1}
_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "out_dtype")


class Sum(NamedTuple):
    """The `linear` operations, last first, that lead from the arrays of `terms` to the result."""

    trace: Trace
    terms: list[Value]
    linear: list[Operation]

    @classmethod
    def of(cls, trace: Trace) -> "Sum":
        terms, linear = dict.fromkeys([trace.result] * trace.result.varies), []
        for operation in reversed(trace.operations):
            if any(value in terms for value in operation.outputs) and _is_linear(operation):
                linear.append(operation)
                for value in operation.outputs:
                    terms.pop(value, None)
                terms.update(dict.fromkeys(value for value in operation.inputs if value.varies))
        return cls(trace, list(terms), linear)

    def weighted(self, data: tuple[Any, ...], leaf: jax.Array) -> list[jax.Array]:
        """The terms times their weights. All their elements add up to the result less a constant.

        That holds as long as some value of the leaf has a finite result with this data.
        """
        result, dtype = self.trace.result, self.trace.result.aval.dtype
        arrays = self.trace.evaluate([result], *data, leaf)
        weights = {result: jnp.ones((), dtype)}
        for operation in self.linear:
            for value, weight in _pull_back(operation, arrays, weights, dtype).items():
                weights[value] = weights[value] + weight if value in weights else weight
        pairs = [(weights[term], arrays[term].astype(dtype)) for term in self.terms]
        # A term that `jnp.where` masks out may be NaN.
        return [jnp.where(weight == 0, 0, weight * term) for weight, term in pairs]


def are_numbers(operation: Operation) -> list[bool]:
    """Which operands are calculated with. The others choose among them."""
    places = range(len(operation.inputs))
    if operation.name in MOVES:
        return [place < (MOVES[operation.name] or len(places)) for place in places]
    return [place != _CHOOSERS.get(operation.name) for place in places]


def _is_linear(operation: Operation) -> bool:
    name, inputs = operation.name, operation.inputs
    varying = [value for value in inputs if value.varies]
    pairs = zip(inputs, are_numbers(operation), strict=True)
    if any(value.varies and not is_number for value, is_number in pairs):
        return False
    # Narrow and unsigned integers wrap round.
    kinds = [value.aval.dtype for value in (*varying, *operation.outputs)]
    if not all(kind in (np.float32, np.float64, np.int32, np.int64) for kind in kinds):
        return False
    if name == "div":
        return kinds[-1].kind == "f" and not inputs[1].varies
    if kinds[-1].kind == "i" and any(value.aval.dtype.kind == "f" for value in inputs):
        return False  # It rounds.
    return len(varying) == 1 if name in PRODUCTS else name in LINEAR


def _pull_back(
    operation: Operation,
    arrays: dict[Value, Any],
    weights: dict[Value, jax.Array],
    dtype: DTypeLike,
) -> dict[Value, jax.Array]:
    """The weights that an operation's varying inputs get from those of its outputs."""
    varying = list(dict.fromkeys(value for value in operation.inputs if value.varies))
    changes = {name: dtype for name in _DTYPE_PARAMS if name in operation.params}

    def fixed(value: Value, is_number: bool) -> Any:
        if not is_number:
            return arrays[value]
        array = jnp.asarray(arrays[value], dtype)
        # A factor that is not finite is masked out later, or the result would not be finite.
        if operation.name == "div":
            return jnp.where(abs(array) > 0, array, np.inf)
        return jnp.where(jnp.isfinite(array), array, 0) if operation.name in PRODUCTS else array

    def apply(*given: jax.Array) -> list[Any]:
        own = dict(zip(varying, given, strict=True))
        pairs = zip(operation.inputs, are_numbers(operation), strict=True)
        return operation(*(own[v] if v.varies else fixed(v, n) for v, n in pairs), **changes)

    _, backward = jax.vjp(apply, *(jnp.zeros(value.aval.shape, dtype) for value in varying))
    incoming = [weights.get(v, jnp.zeros(v.aval.shape, dtype)) for v in operation.outputs]
    return dict(zip(varying, backward(incoming), strict=True))
