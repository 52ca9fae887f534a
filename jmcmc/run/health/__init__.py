"""Decide whether to trust a run. Verdicts are arrays, so that they cross `jit` and `vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import diagnostics
from jmcmc.core.pytree import PyTree, is_float, is_traced
from jmcmc.run.health import faults, mixing, precision
from jmcmc.run.health.check import DOUBTFUL, INVALID, NOTABLE, Check, Evidence

__all__ = ["DOUBTFUL", "INVALID", "NOTABLE", "Check", "Evidence", "assess"]

# Past this many chain means, fetching them costs more than judging them where they are.
_MOST_ON_HOST = 2**17
_MOST_DISCRETE_VALUES = 2**20


def assess(evidence: Evidence) -> tuple[Check, ...]:
    """Every check, failed or not. Which checks there are depends only on shapes and samplers."""
    evidence = evidence._replace(
        visited=[_leaves_to_read(evidence, positions) for positions in evidence.visited],
        states=evidence.states.replace(position=None),
        steps=np.float32(evidence.steps),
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

    def is_read(support: Any, leaf: Any) -> bool:
        continuous = not support.is_discrete and is_float(leaf)
        return continuous or (many and 0 < leaf.size <= _MOST_DISCRETE_VALUES)

    pairs = evidence.kernel.target.leaves(positions)
    return [leaf if is_read(support, leaf) else None for support, leaf in pairs]


@jax.jit
def _checks_on_device(evidence: Evidence) -> tuple[Check, ...]:
    return _checks(jnp, evidence)


def _checks(xp: Any, evidence: Evidence) -> tuple[Check, ...]:
    with np.errstate(all="ignore"):
        kinds = faults.checks, precision.checks, mixing.checks
        return tuple(check for checks in kinds for check in checks(xp, evidence))
