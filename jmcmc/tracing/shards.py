"""Run a one-chain function under `shard_map`, whose types say which values differ by shard.

A step does no communication, so the types tell it nothing, yet every constant and loop in every
sampler would have to carry them. They are taken off on the way in, and put back on the way out.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from jmcmc.pytree import PyTree


def within_shard(function: Callable[..., Any], *arguments: PyTree) -> Any:
    """`function(*arguments)`, whose results differ along the mesh axes that any argument does."""
    axes = frozenset().union(*map(_varying, jax.tree.leaves(arguments)))
    if not axes:
        return function(*arguments)
    results = function(*jax.tree.map(lambda x: _forget.bind(x) if _varying(x) else x, arguments))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes), to="varying"), results)


def _varying(leaf: Any) -> frozenset[Any]:
    return jax.typeof(leaf).mat.varying if isinstance(leaf, jax.core.Tracer) else frozenset()


_forget = core.Primitive("jmcmc_forget_shard")
_forget.def_impl(lambda x: x)
_forget.def_abstract_eval(
    lambda x: x.update_manual_axis_type(x.mat.update(varying=frozenset())),
)
mlir.register_lowering(_forget, lambda context, x: [x])
batching.defvectorized(_forget)
