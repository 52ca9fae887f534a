"""Write a jaxpr as bytes, and trace it again from them, so that results can be pickled.

`jax.export` would do, but what it reads back cannot be batched, and every run batches its chains.
Equations are kept as they are. A custom derivative is Python, so its first order is traced.
"""

import importlib
import io
import itertools
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jmcmc.pytree import is_float
from jmcmc.tracing import jaxprs
from jmcmc.tracing.scans import stable_scan

_PLAIN_CALLS = ("jit", "remat2", "closed_call", "eval_jaxpr", "RematTraced")
_REVERSE_ONLY = ("custom_vjp_call", "CustomVJPTraced")
# JAX compares these by identity, so a copy would not do.
_SINGLETONS = ("PRNGImpl", "UnspecifiedValue")


@dataclass(frozen=True)
class Serialized:
    """A jaxpr's bytes, or why there are none. Unpickling this runs and imports nothing."""

    payload: bytes | None
    failure: str
    environment: str

    @classmethod
    @stable_scan()
    def of(cls, closed: core.ClosedJaxpr) -> "Serialized":
        import cloudpickle

        class Pickler(cloudpickle.Pickler):
            persistent_id = staticmethod(_global_names())

            def reducer_override(self, value: Any) -> Any:
                # JAX shares one object for each type, and its own unpickling writes over that.
                if isinstance(value, jax.core.ShapedArray):
                    return jax.core.ShapedArray, (value.shape, value.dtype, value.weak_type)
                return super().reducer_override(value)

        try:
            Pickler(file := io.BytesIO()).dump(_Function.of(closed, with_rules=True))
        except Exception as error:  # Whatever a callback holds, the draws must still be saved.
            return cls(None, f"it holds something that cannot be pickled ({error})", "")
        return cls(file.getvalue(), "", _environment())

    @stable_scan()
    def read(self) -> core.ClosedJaxpr:
        if self.payload is None:
            _refuse(self.failure)
        if self.environment != _environment():
            _refuse(f"it was traced by {self.environment}, and this is {_environment()}")
        try:
            return _Unpickler(io.BytesIO(self.payload)).load().trace()
        except Exception as error:
            _refuse(f"{type(error).__name__}: {error}")


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(
        f"A function in this unpickled kernel cannot be called: {reason}. Its tuning is whole. "
        "Carry on with jm.sample(key, logdensity, result), and give again any sampler, support= "
        "and keep= that hold functions. The new result's kernel can be called."
    )


def _environment() -> str:
    return f"JAX {jax.__version__} with jax_enable_x64={jax.enable_x64.value}"


@dataclass(frozen=True, eq=False)
class _Function:
    """A jaxpr whose values are numbered: the constants, the inputs, then each step's results.

    An operand is such a number, or else an array, which is a literal.
    """

    constants: list[Any]
    inputs: list[jax.ShapeDtypeStruct]
    steps: list[tuple[Callable[..., list[Any]], list[Any]]]
    outputs: list[Any]

    @classmethod
    def of(cls, closed: core.ClosedJaxpr, with_rules: bool) -> "_Function":
        jaxpr, steps, numbers = closed.jaxpr, [], itertools.count()

        def rule(_: int, equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
            steps.append((_step(equation, with_rules), operands))
            return [next(numbers) for _ in equation.outvars]

        inputs: list[Any] = [next(numbers) for _ in (*jaxpr.constvars, *jaxpr.invars)]
        outputs = jaxprs.interpret(jaxpr, inputs, jaxprs.as_numpy, rule)
        constants = [x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts]
        return cls(constants, jaxprs.shapes(jaxpr.invars), steps, outputs)

    def evaluate(self, *arguments: Any) -> list[Any]:
        values = [*self.constants, *arguments]

        def read(operands: list[Any]) -> list[Any]:
            return [values[place] if isinstance(place, int) else place for place in operands]

        for step, operands in self.steps:
            values += step(*read(operands))
        return read(self.outputs)

    def __call__(self, *arguments: Any) -> list[Any]:
        # Under `jit` the constants stay inside. The body of a loop may have none of its own.
        return jax.jit(self.evaluate)(*arguments)

    def trace(self) -> core.ClosedJaxpr:
        return jax.make_jaxpr(self.evaluate)(*self.inputs)


@dataclass(frozen=True)
class _Parameter:
    """A jaxpr among an equation's parameters, which is a jaxpr again once unpickled."""

    function: _Function
    is_closed: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_parameter, (self.function, self.is_closed)


def _as_parameter(function: _Function, is_closed: bool) -> Any:
    return function.trace() if is_closed else function.trace().jaxpr


@dataclass(frozen=True)
class _Bind:
    primitive: core.Primitive
    params: dict[str, Any]

    def __call__(self, *operands: Any) -> list[Any]:
        return jaxprs.bind(self.primitive, self.params, *operands)


@dataclass(frozen=True)
class _CustomCall:
    """A function with a derivative of its own, with respect to its `varied` operands.

    `rule` takes the operands, and then tangents for those. In `reverse`, it takes cotangents for
    the real results instead.
    """

    function: _Function
    varied: list[int]
    reverse: bool
    rule: _Function | None

    def __call__(self, *operands: Any) -> list[Any]:
        def function(*operands: Any) -> list[Any]:
            return self.function(*operands)

        if self.reverse:
            backward = jax.custom_vjp(function)
            backward.defvjp(lambda *operands: (function(*operands), operands), self._pull_back)
            return backward(*operands)
        forward = jax.custom_jvp(function)
        forward.defjvp(self._push_forward)
        return forward(*operands)

    def _push_forward(self, operands: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        flat = self._derivative(*operands, *(tangents[n] for n in self.varied))
        results, reals = flat[: len(self.function.outputs)], flat[len(self.function.outputs) :]
        return results, [
            reals.pop(0) if _is_real(x) else np.zeros(x.shape, jax.dtypes.float0) for x in results
        ]

    def _pull_back(self, operands: Any, cotangents: Any) -> tuple[Any, ...]:
        found = self._derivative(*operands, *filter(_is_real, cotangents))
        unknown = {n: jnp.full_like(x, np.nan) for n, x in enumerate(operands) if _is_real(x)}
        by_operand = unknown | dict(zip(self.varied, found, strict=True))
        return tuple(map(by_operand.get, range(len(operands))))

    def _derivative(self, *arguments: Any) -> list[Any]:
        if self.rule is None:
            raise NotImplementedError(
                "An unpickled function keeps at most the first order of a custom derivative. "
                "Give the original function again."
            )
        return self.rule(*arguments)


def _step(equation: core.JaxprEqn, with_rules: bool) -> Callable[..., list[Any]]:
    called = None if jaxprs.is_array_function(equation) else jaxprs.callee(equation)
    if called is None:

        def saved(value: Any) -> Any:
            if not isinstance(value, core.ClosedJaxpr | core.Jaxpr):
                return value
            function = _Function.of(jaxprs.as_closed(value), with_rules)
            return _Parameter(function, isinstance(value, core.ClosedJaxpr))

        return _Bind(
            equation.primitive, jax.tree.map(saved, dict(equation.params), is_leaf=_is_singleton)
        )
    if jaxprs.name(equation) in _PLAIN_CALLS:
        return _Function.of(called, with_rules)
    reals = [n for n, atom in enumerate(equation.invars) if _is_real(atom.aval)]
    reverse = jaxprs.name(equation) in _REVERSE_ONLY
    function = _Function.of(called, with_rules=False)
    # A `custom_vjp` refuses to vary what it closed over, which is some of its first operands.
    for first in range(len(reals) if reverse else 1) if with_rules else ():
        if rule := _rule(equation, reals[first:], reverse):
            return _CustomCall(function, reals[first:], reverse, rule)
    return _CustomCall(function, reals, reverse, None)


def _rule(equation: core.JaxprEqn, varied: list[int], reverse: bool) -> _Function | None:
    inputs, outputs = jaxprs.shapes(equation.invars), jaxprs.shapes(equation.outvars)

    def derivative(operands: list[Any], directions: list[Any]) -> Any:
        def evaluate(*changed: Any) -> tuple[list[Any], list[Any]]:
            given = dict(enumerate(operands)) | dict(zip(varied, changed, strict=True))
            results = jaxprs.bind(equation.primitive, equation.params, *given.values())
            return list(filter(_is_real, results)), results

        point = [operands[n] for n in varied]
        if reverse:
            return jax.vjp(evaluate, *point, has_aux=True)[1](directions)
        _, tangents, results = jax.jvp(evaluate, point, directions, has_aux=True)
        return results, tangents

    directions = list(filter(_is_real, outputs)) if reverse else [inputs[n] for n in varied]
    try:
        traced = jax.make_jaxpr(derivative)(inputs, directions)
    except Exception:
        return None  # Some rules exist only to refuse.
    return _Function.of(traced, with_rules=False)


def _is_real(array: Any) -> bool:
    return is_float(array) or jnp.issubdtype(array.dtype, jnp.complexfloating)


def _is_singleton(value: Any) -> bool:
    return isinstance(value, core.Primitive) or type(value).__name__ in _SINGLETONS


def _global_names() -> Callable[[Any], tuple[str, str] | None]:
    """A function from a primitive, or the like, to a module that holds it and its name there."""
    found: dict[int, tuple[str, str]] = {}

    def name_of(value: Any) -> tuple[str, str] | None:
        if not _is_singleton(value):
            return None
        if id(value) not in found:
            # Modules are listed as they finish loading, so the one that made it comes first.
            holders = (
                (module_name, name)
                for module_name, module in list(sys.modules.items())
                for name, item in getattr(module, "__dict__", {}).items()
                if item is value
            )
            if (holder := next(holders, None)) is None:
                raise pickle.PicklingError(f"{value} is a variable of no module")
            found[id(value)] = holder
        return found[id(value)]

    return name_of


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, place: tuple[str, str]) -> Any:
        return getattr(importlib.import_module(place[0]), place[1])
