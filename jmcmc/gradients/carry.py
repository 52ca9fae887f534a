"""Carry chains on after the parameters have changed."""

from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.core.pytree import PyTree, is_float
from jmcmc.core.sampler import moves
from jmcmc.core.support import Support
from jmcmc.run.result import Result
from jmcmc.run.setup import Start


def refuse_stale_moves(earlier: Result) -> None:
    """Moves that do not read the log-density would go on sampling at the old parameters."""
    for _, part, _ in moves(earlier.kernel.sampler):
        if not part.reads_target:
            raise ValueError(
                f"init was sampled with a {part.describe()}, which holds the parameters as they "
                "were then. Give sampler= again, made from the present ones. Its tuning is kept."
            )


def follow_supports(start: Start, earlier: Result) -> Start:
    """Where a support has moved, move the chains with it, or some would start outside."""
    old, new = earlier.kernel.target.support, start.kernel.target.support
    if not jax.tree.leaves(new):
        return start
    return start._replace(positions=_follow(*jax.lax.stop_gradient((start.positions, old, new))))


@jax.jit
def _follow(positions: PyTree, old: PyTree, new: PyTree) -> PyTree:
    def form(support: Support) -> Any:
        return jax.tree.structure(support), [bound.shape for bound in jax.tree.leaves(support)]

    def follow(x: jax.Array, old: Support, new: Support) -> Any:
        pairs = list(zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=False))
        if not (pairs and is_float(x) and form(old) == form(new)):
            return x
        moved = new.constrain(old.unconstrain(x).astype(x.dtype))[0].astype(x.dtype)
        return jnp.where(jnp.stack([(a == b).all() for a, b in pairs]).all(), x, moved)

    return jax.tree.map(follow, positions, old, new)
