"""Whether floating point can hold the target."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import is_float
from jmcmc.core.sampler import moves
from jmcmc.run.health.check import DOUBTFUL, INVALID, Check, Evidence, check


def checks(xp: Any, evidence: Evidence) -> Iterator[Check]:
    logdensity = evidence.states.logdensity
    if any(part.compares_densities for _, part, _ in moves(evidence.kernel.sampler)):
        size = abs(logdensity).min()
        coarse = xp.isfinite(size) & (size * np.finfo(logdensity.dtype).eps >= 0.5)
        yield check("coarse density", INVALID, coarse, size=size)

    huge, rounding, still = xp.concatenate(list(_extremes(xp, evidence)), 1)
    # Accepted moves that change nothing are lost in rounding. Rejected ones are merely too big.
    accepting = xp.stack(evidence.tally.acceptance).mean(1).min() > 0.02
    enough = evidence.steps * len(evidence.faults) >= 100
    yield check("improper", INVALID, np.False_, entry=np.int32(0))  # For `probes.py` to decide.
    yield check("overflow", INVALID, huge.any(), entry=huge.argmax())
    yield check(
        "coarse position", INVALID, rounding.any() & accepting & enough, entry=rounding.argmax()
    )
    yield check("still", DOUBTFUL, still.any(), entry=still.argmax())


def _extremes(xp: Any, evidence: Evidence) -> Iterator[Any]:
    """For each leaf, three rows: which entries are huge, move only by rounding, and never move."""
    kernel, example = evidence.kernel, evidence.example
    roams = jax.tree.leaves(kernel.sampler.roams(kernel.target, example))
    pairs = kernel.target.leaves(example)
    for (support, leaf), free, *visits in zip(pairs, roams, *evidence.visited, strict=True):
        if support.is_discrete or not is_float(leaf):
            yield np.zeros((3, leaf.size), bool)
            continue
        rows, floats = xp.concatenate(visits), jnp.finfo(leaf.dtype)
        rows = rows.reshape(len(rows), leaf.size)
        size, span = abs(rows).max(0), rows.max(0) - rows.min(0)
        movable = support.movable(leaf.shape).ravel()
        rounding = free & movable & (span <= 4 * floats.eps * size) & (size > 0)
        yield xp.stack([size > floats.max * 1e-4, rounding, movable & (span == 0)])
