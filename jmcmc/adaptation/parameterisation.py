"""For each constrained entry, choose between the user's units and its unconstrained coordinate.

A ridge that is straight in one is bent in the other, and a proposal fits a straight one far better.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jmcmc.adaptation.mixture import whitening
from jmcmc.core.support import Support
from jmcmc.core.target import Target
from jmcmc.pytree import Array, PyTree


class Views(NamedTuple):
    """A point in both: `natural` is in the user's units, with `log_derivatives` against `free`.

    Leaves whose entries constrain each other have only their unconstrained coordinates.
    """

    free: Array
    natural: Array
    log_derivatives: Array

    def parameterised(self, in_user_units: Array) -> tuple[jax.Array, jax.Array]:
        """With the entries that `in_user_units` marks in the user's units; and the log Jacobian."""
        log_jacobian = jnp.where(in_user_units, self.log_derivatives, 0).sum(-1)
        return jnp.where(in_user_units, self.natural, self.free), log_jacobian


def views(target: Target, like: PyTree, free: jax.Array) -> Views:
    """Of the point with unconstrained coordinates `free`."""
    natural, derivatives = jax.jvp(
        lambda free: _by_leaf(target, like, free, lambda support, z: support.constrain(z)[0]),
        (free,),
        (jnp.ones_like(free),),
    )
    return Views(free, natural, jnp.log(jnp.maximum(abs(derivatives), jnp.finfo(free.dtype).tiny)))


def unconstrain(target: Target, like: PyTree, point: jax.Array, in_user_units: Array) -> jax.Array:
    """The unconstrained coordinates of a mapped point. Off the support they are not finite."""
    free = _by_leaf(target, like, point, lambda support, x: support.unconstrain(x))
    return jnp.where(in_user_units, free, point)


def choose(points: Views, weights: jax.Array) -> jax.Array:
    """Which entries to take in the user's units, so that a Gaussian fits these points best."""

    def fit(in_user_units: Array) -> jax.Array:
        mapped, log_jacobians = points.parameterised(in_user_units)
        log_volume = jnp.log(abs(jnp.diagonal(whitening(mapped, weights).factor))).sum()
        return (log_jacobians * weights).sum() / weights.sum() - log_volume

    def try_flipping(entry: jax.Array, in_user_units: Array) -> jax.Array:
        flipped = in_user_units ^ (jnp.arange(len(in_user_units)) == entry)
        fits = jax.vmap(fit)(jnp.stack([in_user_units, flipped]))
        return jnp.where(fits[1] > fits[0], flipped, in_user_units)

    dimension = points.free.shape[1]
    # A ridge between two constrained entries needs both flipped at once.
    starts = jnp.arange(2)[:, None] > jnp.zeros(dimension)
    return jax.lax.fori_loop(0, dimension, try_flipping, starts[jax.vmap(fit)(starts).argmax()])


def _by_leaf(
    target: Target,
    like: PyTree,
    vector: jax.Array,
    change: Callable[[Support, jax.Array], jax.Array],
) -> jax.Array:
    pairs = [(support, support.free_shape(leaf.shape)) for support, leaf in target.leaves(like)]
    parts = jax.lax.split(vector, [math.prod(shape) for _, shape in pairs])
    return jnp.concatenate(
        [
            change(support, part.reshape(shape)).ravel() if support.is_entrywise else part
            for (support, shape), part in zip(pairs, parts, strict=True)
        ]
    )
