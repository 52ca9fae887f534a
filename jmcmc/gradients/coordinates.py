"""A draw is frozen in unconstrained coordinates, so that it follows a bound that moves."""

import jax
import jax.numpy as jnp

from jmcmc.core.dependent import Dependent
from jmcmc.core.support import Support
from jmcmc.core.target import Block, Target, float_dtype
from jmcmc.gradients.change import change
from jmcmc.pytree import PyTree, is_float


def continuous_coordinates(target: Target, position: PyTree) -> jax.Array:
    """The unconstrained coordinates of the continuous leaves, as one frozen vector."""
    block = _continuous(target, position)
    if not block.value:
        return jnp.zeros(0, float_dtype(position))
    return jax.lax.stop_gradient(block.target.unconstrain(block.value))


def displace(target: Target, position: PyTree, coordinates: jax.Array) -> tuple[PyTree, jax.Array]:
    """`position` with its continuous leaves at `coordinates`, and the log Jacobian there."""
    position = jax.tree.map(_at_its_rank, position, target.support)
    block = _continuous(target, position)
    if not block.value:
        return position, jnp.zeros((), coordinates.dtype)
    value, log_jacobian = block.target.constrain(coordinates, block.value)
    return block.put(value), log_jacobian


def bounds_at(support: Support, position: PyTree) -> Support:
    """`support`, with any bounds that other leaves set read from `position`."""
    return support.given(position) if isinstance(support, Dependent) else support


def follow(target: Target, position: PyTree, coordinates: jax.Array) -> tuple[PyTree, jax.Array]:
    """A draw, and its log-density in unconstrained coordinates, as functions of the parameters.

    `coordinates` are the draw's own. They give it derivatives, and their rounding is left out.
    """
    moved, log_jacobian = displace(target, position, coordinates)
    position = jax.tree.map(lambda x, y: x + change(y) if is_float(x) else x, position, moved)
    return position, target(position) + log_jacobian


def _continuous(target: Target, position: PyTree) -> Block:
    """The continuous leaves, as a list."""
    pairs = target.leaves(position)
    chosen = [(support, leaf) for support, leaf in pairs if not support.is_discrete]

    def put(leaves: list[jax.Array]) -> PyTree:
        new = iter(leaves)
        return jax.tree.structure(position).unflatten(
            leaf if support.is_discrete else next(new) for support, leaf in pairs
        )

    return Block(target.conditional(put, [s for s, _ in chosen]), [x for _, x in chosen], put)


def _at_its_rank(leaf: jax.Array, support: Support) -> jax.Array:
    """A discrete leaf has the derivatives of the listed value that it holds."""
    if not (support.is_discrete and is_float(leaf)):
        return leaf
    rank = jax.lax.stop_gradient(support.unconstrain(leaf))
    return leaf + change(support.constrain(rank.astype(leaf.dtype))[0].astype(leaf.dtype))
