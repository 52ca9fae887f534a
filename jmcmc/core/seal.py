"""Refuse to differentiate draws.

Autodiff ignores that a parameter changes which proposals are accepted, so its gradient of an
average over draws is biased, and often exactly zero.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmcmc.core.pytree import PyTree, is_float, is_traced


def sealed(function: Callable[..., Any], *arguments: PyTree) -> Any:
    """`function(*arguments)`, whose derivative raises in reverse mode and is NaN in forward."""
    return seal(function(*frozen(arguments)), arguments)


def frozen(tree: PyTree) -> PyTree:
    """`stop_gradient`, leaving alone what is not traced."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


def seal(results: PyTree, causes: PyTree) -> PyTree:
    """`results`, which refuse any derivative that passes through `causes`."""
    sources = [x for x in jax.tree.leaves(causes) if isinstance(x, jax.core.Tracer) and _is_real(x)]
    if not sources:
        return results
    leaves, structure = jax.tree.flatten(results)
    reals = iter(_poison([leaf for leaf in leaves if _is_real(leaf)], sources))
    return structure.unflatten([next(reals) if _is_real(leaf) else leaf for leaf in leaves])


def _is_real(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and is_float(leaf)


@jax.custom_jvp
def _poison(results: list[jax.Array], sources: list[jax.Array]) -> list[jax.Array]:
    return results


@_poison.defjvp
def _poison_jvp(primals: Any, tangents: Any) -> Any:
    results = _poison(*primals)
    touch = sum((tangent.sum() for tangent in tangents[1]), jnp.zeros(()))
    refused = _refuse.bind(touch)
    return results, [jnp.broadcast_to(refused.astype(r.dtype), r.shape) for r in results]


def _nan(tangent: jax.Array) -> jax.Array:
    return jnp.full_like(tangent, np.nan)


def _transpose(cotangent: Any, tangent: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [ad.Zero(tangent.aval)]
    raise TypeError(
        "Draws and kernel states cannot be differentiated: autodiff through accept/reject gives "
        "a biased gradient. Use jm.expectation for the gradient of an average, "
        "jax.lax.stop_gradient to treat draws as data, or jm.kernel(..., pathwise=True) if plain "
        "autodiff is what you want."
    )


_refuse = core.Primitive("jmcmc_refused_derivative")
_refuse.def_impl(_nan)
_refuse.def_abstract_eval(lambda tangent: tangent)
mlir.register_lowering(_refuse, mlir.lower_fun(_nan, multiple_results=False))
batching.defvectorized(_refuse)
ad.deflinear2(_refuse, _transpose)
