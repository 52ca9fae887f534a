"""Refuse to differentiate draws.

Autodiff ignores that a parameter changes which proposals are accepted, so its gradient of an
average over draws is biased, and often exactly zero.

These are primitives because a `custom_jvp` whose tangents are batched where its values are not
breaks under `grad(jit(vmap(...)))`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmcmc.pytree import PyTree, is_float, is_traced
from jmcmc.tracing import jaxprs
from jmcmc.tracing.staging import Staged


def without_gradients(function: Callable[..., Any], *arguments: PyTree) -> Any:
    """`function(*arguments)`, whose derivative raises in reverse mode and is NaN in forward."""
    return forbid_gradients(function(*stop_gradients(arguments)), arguments)


def stop_gradients(tree: PyTree) -> PyTree:
    """`stop_gradient`, leaving alone what is not traced."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_varied(x) else x, tree)


def forbid_gradients(results: PyTree, causes: PyTree) -> PyTree:
    """`results`, which refuse any derivative that passes through `causes`."""
    sources = list(filter(is_varied, jax.tree.leaves(causes)))
    if not sources:
        return results
    reals = [jnp.asarray(leaf) for leaf in jax.tree.leaves(results) if _is_real(leaf)]
    marked = iter(_forbid.bind(*reals, *sources, count=len(reals)))
    return jax.tree.map(lambda leaf: next(marked) if _is_real(leaf) else leaf, results)


def refuse_discrete(value: PyTree, causes: PyTree) -> PyTree:
    """`value`, which raises at once if `causes` are differentiated, in either mode.

    JAX drops the derivative at an integer, so `forbid_gradients` would never see it used. Give a
    `value` that the draws depend on, such as their key, so that this is not dropped as unused.
    """
    parts = jax.tree.leaves(causes, is_leaf=lambda part: isinstance(part, Staged))
    sources = [leaf for part in parts for leaf in _differentiable_leaves(part)]
    if not sources:
        return value
    return jax.tree.map(lambda leaf: _discrete.bind(leaf, *sources, count=1)[0], value)


def _differentiable_leaves(part: Any) -> list[Any]:
    """Without the arrays that a staged function reads only through `stop_gradient`."""
    if not isinstance(part, Staged) or not is_traced(part):
        return list(filter(is_varied, jax.tree.leaves(part)))
    live = frozenset().union(*jaxprs.dependencies(part.program.closed.jaxpr, "stop_gradient"))
    return [leaf for number, leaf in enumerate(part.data) if is_varied(leaf) and number in live]


def is_varied(leaf: Any) -> bool:
    """Whether a derivative could pass through this leaf."""
    return isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _is_real(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and is_float(leaf)


def _first(*operands: Any, count: int) -> list[Any]:
    return list(operands[:count])


def _identity(name: str, jvp: Callable[..., Any]) -> core.Primitive:
    """The identity on its first `count` operands. The rest are there for their tangents."""

    def batched(_: object, operands: Sequence[Any], axes: Sequence[Any], *, count: int) -> Any:
        return primitive.bind(*operands, count=count), axes[:count]

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_first)
    primitive.def_abstract_eval(_first)
    mlir.register_lowering(primitive, lambda _, *operands, count: _first(*operands, count=count))
    batching.fancy_primitive_batchers[primitive] = batched
    ad.primitive_jvps[primitive] = jvp
    return primitive


def _discrete_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, count: int) -> Any:
    if all(type(tangent) is ad.Zero for tangent in tangents[count:]):
        return _discrete.bind(*primals, count=count), tangents[:count]
    raise TypeError(
        "Discrete draws cannot be differentiated, but a value that is being differentiated decides "
        "their distribution. JAX would silently leave that out of the derivative. Use "
        "jm.expectation for the gradient of an average. To treat the draws as data, put "
        "jax.lax.stop_gradient on the parameters that the sampler is given, not on the draws."
    )


def _forbid_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, count: int) -> Any:
    # The tangent is a multiple of a guarded number, so that its own derivative is refused too.
    one, *results = _forbid.bind(jnp.ones(()), *primals, count=count + 1)
    touch = sum((t.sum().real for t in tangents if type(t) is not ad.Zero), jnp.zeros(()))
    refused = _refuse.bind(touch) * one
    return results, [jnp.broadcast_to(refused.astype(r.dtype), r.shape) for r in results]


def _nan(tangent: jax.Array) -> jax.Array:
    return jnp.full_like(tangent, np.nan)


def _transpose(cotangent: Any, tangent: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [ad.Zero(tangent.aval)]
    raise TypeError(
        "Draws, kernel states and error bars cannot be differentiated: autodiff through "
        "accept/reject gives a biased gradient. Use jm.expectation for the gradient of an average, "
        "jax.lax.stop_gradient to treat draws as data, or jm.kernel(..., pathwise=True) if plain "
        "autodiff is what you want."
    )


_forbid = _identity("jmcmc_forbid_gradients", _forbid_jvp)
_discrete = _identity("jmcmc_discrete_draws", _discrete_jvp)

_refuse = core.Primitive("jmcmc_refused_derivative")
_refuse.def_impl(_nan)
_refuse.def_abstract_eval(lambda tangent: tangent)
mlir.register_lowering(_refuse, mlir.lower_fun(_nan, multiple_results=False))
batching.defvectorized(_refuse)
ad.deflinear2(_refuse, _transpose)
