"""A jaxpr as nested tuples that hold everything its behaviour depends on: the key of `jit`'s cache.

It is made at every call, so it is quick, and it means something only in this process. A parameter
of a kind that is not known here stands for itself, so at worst it compiles again.
"""

import hashlib
import os
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmcmc.pytree import to_bits
from jmcmc.tracing import jaxprs

_JAX_SOURCE = os.path.join(os.path.dirname(jax.__file__), "_src", "")
# JAX's own functions of arrays. Its other rules, such as `odeint`'s, call the user's functions.
_JAX_LIBRARY = ("numpy", "scipy", "nn", "random", "third_party", os.path.join("lax", "other"))
# `defjvps` hides who wrote a rule. These are JAX's, and too common to differentiate on each call.
_JAX_DEFJVPS = ("relu", "relu6", "logit", "_logit")
_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}


@dataclass(frozen=True)
class Structure:
    """Equal only for jaxprs that give the same values from the same constants and arguments.

    Attributes:
        has_inner_data: whether a program within holds arrays, of which `parts` has digests.
        has_custom_rules: whether its derivative may depend on more than `parts` shows.
    """

    number: int
    parts: Hashable = field(repr=False)
    has_inner_data: bool
    has_custom_rules: bool

    def __hash__(self) -> int:
        return self.number


def structure_of(jaxpr: core.Jaxpr) -> Structure:
    reader = _JaxprReader()
    parts = reader.jaxpr(jaxpr)
    return Structure(hash(parts), parts, reader.has_inner_data, reader.has_custom_rules)


def with_constants(closed: core.ClosedJaxpr) -> Hashable:
    """The structure of a jaxpr together with the values of its constants."""
    return structure_of(closed.jaxpr), *map(digest, closed.consts)


def digest(array: Any) -> Hashable:
    """Something that is equal only for equal arrays."""
    if isinstance(array, jax.core.Tracer):
        return object()
    flat = np.asarray(to_bits(array), order="C").reshape(-1)
    return hashlib.sha256(flat.view(np.uint8).data).hexdigest()


_known: weakref.WeakKeyDictionary[core.Jaxpr, Structure] = weakref.WeakKeyDictionary()


class _JaxprReader:
    has_inner_data = False
    has_custom_rules = False

    def jaxpr(self, jaxpr: core.Jaxpr) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        lines: list[Hashable] = [tuple([var.aval for var in inputs])]

        def rule(number: int, equation: core.JaxprEqn, names: list[Hashable]) -> list[Hashable]:
            lines.append((equation.primitive, *names, *self.options(equation)))
            return [(number, n) for n in range(len(equation.outvars))]

        numbers: list[Hashable] = list(range(len(inputs)))
        results = jaxprs.interpret(jaxpr, numbers, _literal, rule)
        return (*lines, *results)

    def inner(self, jaxpr: core.Jaxpr) -> Structure:
        """JAX keeps the jaxprs of jitted functions, and they never change, so each is read once."""
        known = _known.get(jaxpr)
        if known is None:
            known = structure_of(jaxpr)
            if not known.has_inner_data:
                _known[jaxpr] = known
        self.has_inner_data |= known.has_inner_data
        self.has_custom_rules |= known.has_custom_rules
        return known

    def options(self, equation: core.JaxprEqn) -> Iterator[Hashable]:
        primitive = jaxprs.high_level(equation)
        if primitive is not None and not jaxprs.is_array_function(equation):
            # It holds Python functions, which are new at each trace and may read anything.
            self.has_custom_rules = True
            yield self.parameter((type(primitive), jaxprs.callee(equation)))
            return
        rules = _RULES.get(equation.primitive.name, ())
        for option, value in equation.params.items():
            if option not in rules:
                yield option, self.parameter(value)
            elif option != "out_trees":
                source = value.debug_info.func_src_info
                self.has_custom_rules |= not _is_jax_rule(source, equation.params["call_jaxpr"])
                yield option, source

    def parameter(self, value: Any) -> Hashable:
        if isinstance(value, core.ClosedJaxpr):
            self.has_inner_data |= bool(value.consts)
            return self.inner(value.jaxpr), *map(digest, value.consts)
        if isinstance(value, core.Jaxpr):
            return self.inner(value)
        if isinstance(value, tuple | list):
            return tuple([self.parameter(item) for item in value])
        if isinstance(value, dict):
            return self.parameter(tuple(value.items()))
        if isinstance(value, np.ndarray | jax.Array):
            return value.shape, value.dtype, digest(value)
        return value


def _literal(literal: core.Literal) -> Hashable:
    return literal.aval, np.asarray(literal.val).tobytes()


def _is_jax_rule(source: str, function: core.ClosedJaxpr) -> bool:
    if source.partition(_JAX_SOURCE)[2].startswith("custom_derivatives"):
        origin = function.jaxpr.debug_info
        return origin.func_name in _JAX_DEFJVPS and _JAX_SOURCE in origin.func_src_info
    return source.partition(_JAX_SOURCE)[2].startswith(_JAX_LIBRARY)
