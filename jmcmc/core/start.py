"""Refuse a start from which sampling cannot work, and say why."""

from typing import Any

import jax
import numpy as np

from jmcmc.core.errors import StartError
from jmcmc.core.pytree import PyTree, describe, is_float, is_traced, leaf_names, take
from jmcmc.core.state import Fault, State
from jmcmc.core.target import Target


def check_start(target: Target, position: PyTree, state: State, chain: int | None = None) -> None:
    """Raise if one chain's start is off the support or has no finite density. Needs real values."""
    if is_traced((target, position, state)):
        return
    start = "The start" if chain is None else f"The start of chain {chain}"
    for name, (support, leaf) in zip(leaf_names(position), target.leaves(position), strict=True):
        if not support.contains(jax.numpy.asarray(leaf)):
            raise StartError(
                f"{start} is off the support of {name}, which is {support}: "
                f"{describe({name: leaf})}. Start strictly inside it, at finite values."
            )
    if state.logdensity is not None and not np.isfinite(state.logdensity):
        raise StartError(
            f"{start} has log-density {state.logdensity}, at {describe(position)}. "
            + _remedy(target, state.logdensity)
        )
    if Fault.BAD_START.among(state.info.faults):
        _, pull_back = jax.vjp(target, position)
        (gradient,) = pull_back(np.ones_like(state.logdensity))
        pairs = zip(leaf_names(position), jax.tree.leaves(gradient), strict=True)
        names = [name for name, leaf in pairs if is_float(leaf) and not np.isfinite(leaf).all()]
        raise StartError(
            f"{start} has a gradient that is not finite, in {', '.join(names) or 'its coordinates'}"
            f", at {describe(position)}. Start elsewhere, mend the branch of a jnp.where that "
            "makes NaN, or use a sampler with no gradient, such as jm.Metropolis()."
        )


def check_starts(target: Target, positions: PyTree, states: State, valid: Any) -> None:
    """The same for many chains, given which are valid."""
    if not is_traced(valid) and not np.all(valid):
        chain = int(np.argmin(valid))
        position, state = take(jax.device_get((positions, states)), chain)
        check_start(target, position, state, chain)


def _remedy(target: Target, logdensity: Any) -> str:
    arrays = [item for item in jax.tree.leaves(target.logdensity) if item.dtype.kind == "f"]
    if holding_nan := [array.shape for array in arrays if np.isnan(array).any()]:
        return f"Its data of shape {holding_nan[0]} holds NaN: remove or fill those entries."
    if logdensity == np.inf:
        return "A density cannot be +inf: start away from the pole, and exclude it with support=."
    return "Start where the density is positive, and declare any constraints with support=."
