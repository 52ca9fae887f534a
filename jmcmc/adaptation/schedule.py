"""Warm-up's timetable: its windows, what happens when, and how much is recorded."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.adapter import Window

# Fractions of warm-up. They are round numbers, set by the order in which things must happen, and
# are not optimised. docs/warmup.md has what each rule gains.
#
# Until here, extra starts run, and then one may take a chain's place at `RESTART_AT`.
EXTRA_STARTS_UNTIL = 0.08
# Hamiltonian momentum is heated.
HEATING = 0.03, 0.3
# A reparameterisation is fitted: once chains are near, and in time for the metric to follow it.
# Up to the second of these it is on trial.
REPARAMETERISING = 0.1, 0.6, 0.7
# A dense metric builds on the one before, since the coordinates' units are now known.
METRIC_ACCUMULATES_FROM = 0.15
# A random walk moves one coordinate at a time, so that each finds its own units.
BY_COORDINATE_UNTIL = 0.2
# Chains now have a scale, and time to forget a move: those that shared a start are overdispersed.
RESTART_AT = 0.25
# Before this, chains are on their way in, and no proposal is fitted to them.
MIXTURE_FROM = 0.25
# Stranded chains are restarted: after they have had time to come back, and in time to forget it.
RESCUE = 0.3, 0.7
# Tempering sets its scans from the round trips that it has seen.
SCANS_FROM = 0.3
# Until here chains may be in different regions, and the metric may change out of recognition.
UNSETTLED_UNTIL = 0.4
# Chains are taken to have met: they are centred together, and HMC retries as in the draws.
POOLED_FROM = 0.5
# From here, a window in which the chains were still on their way is run again, up to so many times.
REPEATED_FROM, MOST_REPEATS = 0.4, 16
# The ladder stays, so that the samplers can fit their rungs.
LADDER_UNTIL = 0.7
# The last window only fits the step size to the final metric.
_LAST_WINDOW = 0.12

# A shorter warm-up, in steps, could not forget a restart. A shorter window cannot weigh a mode.
SHORTEST_TO_RESTART, SHORTEST_TO_RESCUE = 100, 8
# Windows are few, since each ends with all chains waiting. The last is this many times the first.
MAX_WINDOWS, _GROWTH = 24, 12
# In sds of the log-density. Less than this biases no mean by much.
_LEAST_DRIFT = 0.2
# 16 MB in float32.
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


def is_drifting(logdensities: jax.Array, window: Window) -> jax.Array:
    """Whether a window's log-densities, with axes (chain, row), moved between its two halves.

    The limit is in their sds within a half: 1 for four chains, and less as more can show less.
    """
    late = 2 * jnp.arange(len(window.filled)) >= window.filled.sum()
    halves = [window.filled & ~late, window.filled & late]
    shifted = logdensities - logdensities[:, :1]
    before, after = (shifted.mean(where=half) for half in halves)
    variance = sum(shifted.var(1, where=half).mean() for half in halves) / 2
    return (after - before) ** 2 > max(4 / len(logdensities), _LEAST_DRIFT**2) * variance


def deviations(
    history: jax.Array, window: Window, apart: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Centred rows of all chains, zero where unfilled, and how many are filled.

    Each chain is centred on itself until the chains have had time to meet, or always if `apart`.
    """
    pooled = (window.start >= POOLED_FROM) & (not apart)
    filled = window.filled[:, None]
    rows = filled.sum().astype(history.dtype)
    # Differences of nearby floats are exact, so a constant column comes out as exactly zero.
    origin = jnp.where(pooled, history[:1, :1], history[:, :1])
    shifted = jnp.where(filled, history - origin, 0)
    means = shifted.sum(1, keepdims=True) / rows
    centred = jnp.where(filled, shifted - jnp.where(pooled, means.mean(0), means), 0)
    return centred.reshape(-1, history.shape[-1]), rows * len(history)
