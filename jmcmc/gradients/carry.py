"""Carry chains on after the parameters have changed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.core import dependent
from jmcmc.core.sampler import moves
from jmcmc.core.support import Bounded, Support
from jmcmc.gradients.coordinates import bounds_at
from jmcmc.pytree import PyTree, is_float
from jmcmc.results.result import Result
from jmcmc.run.setup import Start


def refuse_stale_moves(earlier: Result) -> None:
    """Moves that do not read the log-density would go on sampling at the old parameters."""
    for _, part in moves(earlier.kernel.sampler):
        if not (traits := part.traits()).reads_density:
            raise ValueError(
                f"init was sampled with a {traits.label}, which holds the parameters as they "
                "were then. Give sampler= again, made from the present ones. Its tuning is kept."
            )


def follow_supports(start: Start, earlier: Result) -> Start:
    """Where a support has moved, move the chains with it, or some would start outside."""
    old, new = earlier.kernel.target.support, start.kernel.target.support
    if not jax.tree.leaves(new):
        return start
    return start._replace(positions=_follow(*jax.lax.stop_gradient((start.positions, old, new))))


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None))
def _follow(position: PyTree, old: PyTree, new: PyTree) -> PyTree:
    def form(support: Support) -> Any:
        kind = Bounded(support.low, support.high) if isinstance(support, Bounded) else support
        return jax.tree.structure(kind), [bound.shape for bound in jax.tree.leaves(support)]

    def follow(x: jax.Array, old: Support, new: Support) -> Any:
        pairs = list(zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=False))
        if not (pairs and is_float(x) and form(old) == form(new)):
            return x
        moved = new.constrain(old.unconstrain(x).astype(x.dtype))[0].astype(x.dtype)
        return jnp.where(jnp.stack([(a == b).all() for a, b in pairs]).all(), x, moved)

    leaves, structure = jax.tree.flatten(position)
    olds, news = structure.flatten_up_to(old), structure.flatten_up_to(new)
    leaves = list(map(follow, leaves, olds, news))
    for n, support in dependent.in_order(list(zip(news, leaves, strict=True))):
        bounds = bounds_at(olds[n], position), support.given(structure.unflatten(leaves))
        leaves[n] = follow(leaves[n], *bounds)
    return structure.unflatten(leaves)
