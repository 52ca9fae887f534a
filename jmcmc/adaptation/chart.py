"""For each constrained entry, choose between the user's units and its unconstrained coordinate.

A ridge that is straight in one is bent in the other, and a proposal fits a straight one far better.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmcmc.adaptation.mixture import whitening
from jmcmc.core.pytree import PyTree
from jmcmc.core.target import Target


class Views(NamedTuple):
    """A point in both: `natural` is in the user's units, with `log_slopes` against `free`.

    Leaves whose entries constrain each other have only their unconstrained coordinates.
    """

    free: Any
    natural: Any
    log_slopes: Any

    def charted(self, chart: jax.Array) -> tuple[jax.Array, jax.Array]:
        """With the entries that `chart` marks in the user's units; and the log Jacobian."""
        log_jacobian = jnp.where(chart, self.log_slopes, 0).sum(-1)
        return jnp.where(chart, self.natural, self.free), log_jacobian


def views(target: Target, like: PyTree, free: jax.Array) -> Views:
    """Of the point with unconstrained coordinates `free`."""
    natural, slopes = jax.jvp(
        lambda free: _by_leaf(target, like, free, lambda support, z: support.constrain(z)[0]),
        (free,),
        (jnp.ones_like(free),),
    )
    return Views(free, natural, jnp.log(jnp.maximum(abs(slopes), jnp.finfo(free.dtype).tiny)))


def unchart(target: Target, like: PyTree, point: jax.Array, chart: jax.Array) -> jax.Array:
    """The unconstrained coordinates of a charted point. Off the support they are not finite."""
    free = _by_leaf(target, like, point, lambda support, x: support.unconstrain(x))
    return jnp.where(chart, free, point)


def choose(points: Views, worth: jax.Array) -> jax.Array:
    """The chart in which a Gaussian fits these weighted points best, found an entry at a time."""

    def fit(chart: jax.Array) -> jax.Array:
        charted, log_jacobians = points.charted(chart)
        log_volume = jnp.log(abs(jnp.diagonal(whitening(charted, worth).factor))).sum()
        return (log_jacobians * worth).sum() / worth.sum() - log_volume

    def try_flipping(entry: jax.Array, chart: jax.Array) -> jax.Array:
        flipped = chart ^ (jnp.arange(len(chart)) == entry)
        fits = jax.vmap(fit)(jnp.stack([chart, flipped]))
        return jnp.where(fits[1] > fits[0], flipped, chart)

    dimension = points.free.shape[1]
    # A ridge between two constrained entries needs both flipped at once.
    charts = jnp.arange(2)[:, None] > jnp.zeros(dimension)
    return jax.lax.fori_loop(0, dimension, try_flipping, charts[jax.vmap(fit)(charts).argmax()])


def _by_leaf(target: Target, like: PyTree, vector: jax.Array, change: Any) -> jax.Array:
    pairs = [(support, support.free_shape(leaf.shape)) for support, leaf in target.leaves(like)]
    parts = jax.lax.split(vector, [math.prod(shape) for _, shape in pairs])
    return jnp.concatenate(
        [
            change(support, part.reshape(shape)).ravel() if support.is_entrywise else part
            for (support, shape), part in zip(pairs, parts, strict=True)
        ]
    )
