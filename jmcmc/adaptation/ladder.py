"""Place inverse temperatures so that all neighbours reject swaps equally often.

Summed rejection rates measure distance along the ladder (Syed, Bouchard-Côté, Deligiannidis and
Doucet 2022, section 5). Ladders run from 1 downwards.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.pytree import Array, as_array, is_traced

# With no reference. A Gaussian mode is then 100 times as wide.
HOTTEST = 1e-4
_FEWEST_RUNGS, _MOST_RUNGS = 8, 256
# Keeps apart the rungs between which no swap was refused.
_LEAST_REJECTION = 0.01


def usual_rungs(continuous: int, discrete: int) -> int:
    """Enough for half of the swaps to succeed on a Gaussian, or on a critical lattice, this big."""
    return int(
        np.clip(math.ceil(math.sqrt(50 * continuous + 2 * discrete)), _FEWEST_RUNGS, _MOST_RUNGS)
    )


def first_guess(rungs: int, has_reference: bool) -> np.ndarray:
    betas = np.geomspace(1, HOTTEST, rungs)
    return np.append(betas[:-1], 0) if has_reference else betas


def equalise(betas: jax.Array, rejection: jax.Array) -> jax.Array:
    """A ladder with the same ends, given how often each pair of these rungs refused to swap."""
    rejection = jnp.clip(rejection, _LEAST_REJECTION, 0.999).astype(betas.dtype)
    # A rate saturates at 1. This is the gap that gives it when log ratios are Gaussian.
    gaps = jax.scipy.special.erfinv(rejection)
    ends = jnp.cumsum(gaps)
    goals = ends[-1] * jnp.arange(1, len(gaps), dtype=betas.dtype) / len(gaps)
    pair = (goals[:, None] > ends[:-1]).sum(1)
    left = jnp.clip((ends[pair] - goals) / gaps[pair], 1e-3, 1)
    cold, hot = betas[pair], betas[pair + 1]
    # Zero has no logarithm. The wider the last gap, the more of it lies at tiny values.
    towards_zero = cold * left ** jnp.minimum(1 / (1 - rejection[-1]), 8)
    inner = jnp.where(hot > 0, hot * (cold / hot) ** left, towards_zero)
    return betas.at[1:-1].set(jnp.maximum(inner, 1e-30))


def checked(rungs: Any, has_reference: bool) -> Array:
    """The user's own inverse temperatures, as an array."""
    betas = as_array(rungs, "rungs")
    if betas.ndim != 1 or len(betas) < 2:
        raise ValueError(f"rungs must be a count, or two or more numbers, but got {rungs}.")
    if not is_traced(betas):
        known = np.asarray(betas, float)
        ends_well = known[-1] == 0 if has_reference else known[-1] > 0
        if not (known[0] == 1 and (np.diff(known) < 0).all() and ends_well):
            end = "to 0, the reference" if has_reference else "and, with no reference, stay above 0"
            raise ValueError(f"Inverse temperatures must fall from 1 {end}, but got {rungs}.")
    return betas
