"""A draw is frozen in unconstrained coordinates, so that it follows a bound that moves."""

import math

import jax
import jax.numpy as jnp

from jmcmc.core.pytree import PyTree, is_float
from jmcmc.core.target import Target, float_dtype
from jmcmc.gradients.change import change


def continuous_coordinates(target: Target, position: PyTree) -> jax.Array:
    """The unconstrained coordinates of the continuous leaves, as one frozen vector."""
    dtype = float_dtype(position)
    parts = [s.unconstrain(leaf) for s, leaf in target.leaves(position) if not s.is_discrete]
    flat = jnp.concatenate([jnp.zeros(0, dtype), *(part.astype(dtype).ravel() for part in parts)])
    return jax.lax.stop_gradient(flat)


def displace(target: Target, position: PyTree, coordinates: jax.Array) -> tuple[PyTree, jax.Array]:
    """`position` with its continuous leaves at `coordinates`, and the log Jacobian there."""
    leaves, log_jacobian, used = [], jnp.zeros((), coordinates.dtype), 0
    for support, leaf in target.leaves(position):
        if not support.is_discrete:
            shape = support.free_shape(leaf.shape)
            part = coordinates[used : (used := used + math.prod(shape))]
            value, log_slope = support.constrain(part.reshape(shape))
            leaf, log_jacobian = value.astype(leaf.dtype), log_jacobian + log_slope
        elif is_float(leaf):
            rank = jax.lax.stop_gradient(support.unconstrain(leaf))
            leaf = leaf + change(support.constrain(rank.astype(leaf.dtype))[0].astype(leaf.dtype))
        leaves.append(leaf)
    return jax.tree.unflatten(jax.tree.structure(position), leaves), log_jacobian


def follow(target: Target, position: PyTree, coordinates: jax.Array) -> tuple[PyTree, jax.Array]:
    """A draw, and its log-density in unconstrained coordinates, as functions of the parameters.

    `coordinates` are the draw's own. They give it derivatives, and their rounding is left out.
    """
    moved, log_jacobian = displace(target, position, coordinates)
    position = jax.tree.map(lambda x, y: x + change(y) if is_float(x) else x, position, moved)
    return position, target(position) + log_jacobian
