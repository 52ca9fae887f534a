"""Look for other modes from more starts than there are chains.

Four random starts all fall on one side of two modes in one run of eight. So further starts get the
first few windows of warm-up, and one that ends far from every chain takes a chain's place.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jmcmc.pytree import Array, PyTree, is_float, namespace

# So many all fall on one side in one run of 30,000.
STARTS = 16
# Two draws from one normal are this many median deviations apart less than once in 200 times.
_FAR = 6.0
# A mode this many nats lower, beyond the noise in a draw's log-density, has too little mass.
_LOWER = 5.0


class Arrivals(NamedTuple):
    """Where chains are. `pushed` is each position plus its offset from the chain's recent mean."""

    position: PyTree
    pushed: PyTree
    logdensity: Array


def batches(chains: int) -> int:
    """How many more sets of `chains` starts to try."""
    return 0 if chains == 1 else math.ceil(STARTS / chains) - 1


def relocated(own: Arrivals, extra: Arrivals) -> tuple[PyTree, Array]:
    """Positions for the chains, and which of them should move there: at most the last."""
    xp, chains = namespace((own, extra)), len(own.logdensity)
    every = jax.tree.map(lambda *parts: xp.concatenate(parts), own, extra)

    def rows(tree: PyTree) -> Array:
        leaves = [x.reshape(len(x), -1) for x in jax.tree.leaves(tree) if is_float(x) and x.size]
        return xp.concatenate(leaves, 1)

    with np.errstate(all="ignore"):
        points = rows(every.position)
        deviation = xp.median(abs(rows(every.pushed) - points), 0)
        points = points / xp.where(deviation > 0, deviation, np.inf)
        gap = abs(points[chains:, None] - points[:chains]).max(2).min(1)
    size = points.shape[1]
    level = xp.median(every.logdensity[:chains]) - _LOWER - 2 * math.sqrt(size)
    found = (gap > _FAR + 2 * math.sqrt(2 * math.log(size))) & (every.logdensity[chains:] > level)
    last = xp.arange(chains) == chains - 1
    chosen = xp.where(last, chains + xp.where(found, gap, 0).argmax(), xp.arange(chains))
    return jax.tree.map(lambda x: x[chosen], every.position), last & found.any()
