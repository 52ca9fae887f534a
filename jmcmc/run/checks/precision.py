"""Whether floating point can hold the target."""

from collections.abc import Iterator
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.check import DOUBTFUL, INVALID, Check, check
from jmcmc.core.wrapper import unconstrained_leaves
from jmcmc.pytree import Array, is_float
from jmcmc.run.checks.evidence import Evidence

# With an sd of fewer floats than this, rounding in the moves shows in the draws.
_FEWEST_SPACINGS = 3
# A chain has not moved if it has gone less than this share of the distance between chains.
_NO_MOVE = 1e-4


def checks(xp: ModuleType, evidence: Evidence) -> Iterator[Check]:
    logdensity = evidence.states.logdensity
    if evidence.kernel.sampler.traits().compares_densities:
        size = abs(logdensity).min()
        coarse = xp.isfinite(size) & (size * np.finfo(logdensity.dtype).eps >= 0.5)
        yield check("coarse density", INVALID, coarse, size=size)

    huge, rounding, coarse, still, collapsed = xp.concatenate(list(_extremes(xp, evidence)), 1)
    # Accepted moves that change nothing are lost in rounding. Rejected ones are merely too big.
    accepting = xp.stack(evidence.sampler_statistics.acceptance).mean(1).min() > 0.02
    telling = accepting & (evidence.steps * len(evidence.faults) >= 100)
    lost = rounding.any() & telling
    yield check("improper", INVALID, np.False_, entry=np.int32(0))  # For `probes.py` to decide.
    yield check("overflow", INVALID, huge.any(), entry=huge.argmax())
    yield check("coarse position", INVALID, lost, entry=rounding.argmax())
    yield check("coarse position", DOUBTFUL, coarse.any() & telling & ~lost, entry=coarse.argmax())
    yield check("collapsed", DOUBTFUL, collapsed.any() & telling & ~lost, entry=collapsed.argmax())
    yield check("still", DOUBTFUL, still.any() & ~evidence.unused, entry=still.argmax())


def _extremes(xp: ModuleType, evidence: Evidence) -> Iterator[Array]:
    """For each leaf, a row for each way in which its entries can fail to move."""
    kernel, example = evidence.kernel, evidence.example
    unconstrained = jax.tree.leaves(unconstrained_leaves(kernel.sampler, kernel.target, example))
    pairs, first = kernel.target.leaves(example), 0
    for (support, leaf), free, start, *visits in zip(
        pairs, unconstrained, evidence.starts, *evidence.visited, strict=True
    ):
        own, first = slice(first, first + leaf.size), first + leaf.size
        if support.is_discrete or not is_float(leaf) or not leaf.size:
            yield np.zeros((5, leaf.size), bool)
            continue
        rows, floats = xp.concatenate(visits), jnp.finfo(leaf.dtype)
        spacing = support.resolution(rows).min(0).ravel()
        rows = rows.reshape(len(rows), leaf.size)
        size, span = abs(rows).max(0), rows.max(0) - rows.min(0)
        movable = support.movable(leaf.shape).ravel()
        checked = free & movable & (spacing > 0)
        # With `keep` there is no sd of the position, and the span of a few draws stands in for it.
        sd = span
        if len(evidence.continuous) >= first:
            sd = xp.where(evidence.continuous[own], evidence.statistics.sd[own], span)
        early, late = (
            abs(after - before).reshape(len(start), -1).max(0)
            for before, after in ((start, visits[1]), visits[1:])
        )
        # The whole leaf moved early in warm-up, and next to nothing since.
        ceased = (late <= _NO_MOVE * span + 4 * floats.eps * size).all()
        ceased &= early.max() * _NO_MOVE * 10 > late.max()
        huge = size > float(floats.max) ** 0.9
        rounding, coarse = (
            checked & (span <= 4 * spacing),
            checked & (sd < _FEWEST_SPACINGS * spacing),
        )
        yield xp.stack([huge, rounding, coarse, movable & (span == 0), ceased & (early > 0)])
