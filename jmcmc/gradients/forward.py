"""Forward mode for a function that has only a reverse rule, as Diffrax's default adjoint has.

The gradient at each draw serves every direction. Reverse mode over a whole estimate would take a
pass for each of the jackknife's groups.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jmcmc.pytree import PyTree
from jmcmc.tracing import jaxprs
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.staging import Program, Staged

# With more inputs than this, a gradient for each draw is too large, and reverse mode is the way.
_MOST_INPUTS = 2048


class _ByGradient(Staged):
    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten((Staged(self.data, self.program), arguments))

        def flat(*leaves: Any) -> Any:
            staged, arguments = structure.unflatten(leaves)
            return staged(*arguments)

        return _by_gradient(flat)(*leaves)


def with_forward_mode(tree: PyTree) -> PyTree:
    """`tree`, whose staged functions can be differentiated in either mode."""

    def adapt(part: Any) -> Any:
        needs_it = type(part) is Staged and _is_reverse_only(part.program)
        return _ByGradient(part.data, part.program) if needs_it else part

    return jax.tree.map(adapt, tree, is_leaf=lambda part: isinstance(part, Staged))


@functools.lru_cache(maxsize=64)
def _is_reverse_only(program: Program) -> bool:
    return any(
        equation.primitive.name == "custom_vjp_call"
        or type(jaxprs.high_level(equation)).__name__ == "CustomVJPTraced"
        for equation in jaxprs.equations(program.closed.jaxpr)
    )


def _by_gradient(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    @stable_scan()
    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
        varied = [n for n, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        point, direction = ([leaves[n] for n in varied] for leaves in (primals, tangents))

        def at(leaves: tuple[Any, ...], point: list[jax.Array]) -> PyTree:
            return function(
                *(dict(enumerate(leaves)) | dict(zip(varied, point, strict=True))).values()
            )

        def with_jacobian(*leaves: Any) -> tuple[PyTree, PyTree]:
            both = jax.jacrev(lambda point: (at(leaves, point),) * 2, has_aux=True)
            return both([leaves[n] for n in varied])

        def along(value: jax.Array, blocks: list[jax.Array]) -> jax.Array:
            pairs = zip(blocks, direction, strict=True)
            products = (jnp.tensordot(block, step, step.ndim) for block, step in pairs)
            return sum(products, jnp.zeros_like(value)).astype(value.dtype)

        if sum(leaf.size for leaf in point) > _MOST_INPUTS:
            return jax.jvp(functools.partial(at, primals), (point,), (direction,))
        jacobian, value = _by_gradient(with_jacobian)(*primals)
        return value, jax.tree.map(along, value, jacobian)

    adapted = jax.custom_jvp(function)
    adapted.defjvp(jvp, symbolic_zeros=True)
    return adapted
