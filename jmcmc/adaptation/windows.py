"""How warm-up is cut into windows, and how much of each is written down."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.sampler import Window

MAX_WINDOWS = 24
# The last window only fits the step size to the final metric.
_LAST_WINDOW = 0.12
_GROWTH = 12
_CHAINS_HAVE_MET = 0.5
_HISTORY_VALUES = 1 << 22


@functools.lru_cache(maxsize=64)
def window_lengths(steps: int) -> np.ndarray:
    """Lengths that sum to `steps`. They grow, because early windows see the least."""
    count = min(round(0.7 * math.sqrt(steps)), MAX_WINDOWS)
    if count < 3:
        return np.array([steps] if steps else [], np.int32)
    ends = np.cumsum(np.geomspace(1, _GROWTH, count - 1))
    ends = np.round(ends / ends[-1] * (1 - _LAST_WINDOW) * steps)
    return np.diff(np.unique([0, *ends, steps])).astype(np.int32)


def history_rows(chains: int, dimension: int, usual_steps: int) -> int:
    """Rows of history for each chain: enough in all to estimate a metric, in bounded memory."""
    wanted = math.ceil(np.clip(40 * dimension, 512, 4096) / chains)
    affordable = _HISTORY_VALUES // (chains * max(dimension, 1))
    return max(min(wanted, affordable, int(window_lengths(usual_steps).max())), 4)


def deviations(
    history: jax.Array, window: Window, apart: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Centred rows of all chains, zero where unfilled, and how many are filled.

    Each chain is centred on itself until the chains have had time to meet, or always if `apart`.
    """
    pooled = (window.start >= _CHAINS_HAVE_MET) & (not apart)
    filled = window.filled[:, None]
    rows = filled.sum().astype(history.dtype)
    # Differences of nearby floats are exact, so a constant column comes out as exactly zero.
    origin = jnp.where(pooled, history[:1, :1], history[:, :1])
    shifted = jnp.where(filled, history - origin, 0)
    means = shifted.sum(1, keepdims=True) / rows
    centred = jnp.where(filled, shifted - jnp.where(pooled, means.mean(0), means), 0)
    return centred.reshape(-1, history.shape[-1]), rows * len(history)
