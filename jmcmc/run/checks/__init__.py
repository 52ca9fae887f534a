"""Decide whether to trust a run. Verdicts are arrays, so that they cross `jit` and `vmap`."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import diagnostics
from jmcmc.core.check import Check
from jmcmc.core.support import Support
from jmcmc.pytree import Array, PyTree, is_float, is_traced
from jmcmc.run.checks import faults, mixing, precision
from jmcmc.run.checks.evidence import Evidence

# Past this many chain means, fetching them costs more than judging them where they are.
_MOST_ON_HOST = 2**17
_MOST_DISCRETE_VALUES = 2**20
_POOR_MIXING = ("unmixed", "few", "apart", "heavy tail")
# What each cause leads to. Their advice would not work, so only the cause is reported.
_SYMPTOMS = {
    "tied": ("blocked", "idle", "copies"),
    "blocked": ("idle", "copies"),
    "collapsed": ("short", "stuck", "still", "frozen", *_POOR_MIXING),
    "short": _POOR_MIXING,
    "few": ("heavy tail",),
}


def assess(evidence: Evidence, known: tuple[Check, ...]) -> tuple[Check, ...]:
    """Every check, failed or not. Which checks there are depends only on shapes and samplers.

    `known` are those made already. A check passes if a failed one would explain it better.
    """
    checks = list(known + _assess(evidence))
    for cause, symptoms in _SYMPTOMS.items():
        for explained in [check.failed for check in checks if check.topic == cause]:
            if is_traced(explained) or explained:
                checks = [
                    c.replace(failed=c.failed & ~explained) if c.topic in symptoms else c
                    for c in checks
                ]
    return tuple(checks)


def _assess(evidence: Evidence) -> tuple[Check, ...]:
    evidence = evidence._replace(
        visited=[_leaves_to_read(evidence, positions) for positions in evidence.visited],
        states=evidence.states.replace(position=None),
        starts=_leaves_to_read(evidence, evidence.starts),
    )
    if is_traced(evidence):
        return _checks(jnp, evidence)
    if jax.default_backend() != "cpu" and evidence.statistics.chain_mean.size > _MOST_ON_HOST:
        return jax.device_get(_checks_on_device(evidence))
    arrays = jax.device_get(evidence._replace(kernel=None, example=None))  # type: ignore[arg-type]
    return _checks(np, arrays._replace(kernel=evidence.kernel, example=evidence.example))


def _leaves_to_read(evidence: Evidence, positions: PyTree) -> list[Any]:
    """With `None` for a discrete leaf that no check needs, or a lattice too large to fetch."""
    many = len(evidence.faults) >= diagnostics.MANY_CHAINS

    def is_read(support: Support, leaf: Array) -> bool:
        continuous = not support.is_discrete and is_float(leaf)
        return continuous or (many and 0 < leaf.size <= _MOST_DISCRETE_VALUES)

    pairs = evidence.kernel.target.leaves(positions)
    return [leaf if is_read(support, leaf) else None for support, leaf in pairs]


@jax.jit
def _checks_on_device(evidence: Evidence) -> tuple[Check, ...]:
    return _checks(jnp, evidence)


def _checks(xp: ModuleType, evidence: Evidence) -> tuple[Check, ...]:
    with np.errstate(all="ignore"):
        kinds = faults.checks, precision.checks, mixing.checks
        return tuple(check for checks in kinds for check in checks(xp, evidence))
