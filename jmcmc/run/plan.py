"""Cut a run into chunks, so that it can show progress, be stopped or saved, and fit in memory."""

import math
from typing import NamedTuple

import jax

from jmcmc.core.model import Model
from jmcmc.pytree import PyTree
from jmcmc.run.setup import Setup
from jmcmc.tracing.staging import Staged

# How many steps the scan engine unrolls, where it does. On an H100, 16 was no faster.
UNROLL = 8
# About a second of work on a CPU, in scalar operations, and the least that one step is worth.
_CHUNK_WORK = 10**10
_STEP_OVERHEAD = 2000
_ACCELERATOR_SPEEDUP = 200
_CHUNKS_WHEN_WATCHED = 32
# The most that one chunk records: while it is copied into place, or passed on and dropped.
_STORED_CHUNK_BYTES = 1 << 30
_STREAMED_CHUNK_BYTES = 1 << 23
# Steps are counted in 32 bits, and the last count is for drawing the starts.
MOST_STEPS = 2**32 - 2
_MEMORY_SHARE = 0.7
# A draw's `Info` and log-density.
_INFO_BYTES = 19


class Plan(NamedTuple):
    """What to record, and in what chunks.

    Attributes:
        draws: how many each chain makes; or at least, if there is an `ess` to reach.
        most_draws: the most that would fit, if there is.
        keep: what makes a draw of a position, if it is not the position.
        shape: that of one draw of one chain.
        capacity: how many draws make a chunk.
        stepwise: whether warm-up comes back after each window.
    """

    draws: int
    thin: int
    store: bool
    keep: Staged | None
    shape: PyTree
    capacity: int
    stepwise: bool
    ess: int | None
    most_draws: int


def make_plan(
    setup: Setup,
    keep: Staged | None,
    draws: int,
    ess: int | None,
    thin: int,
    store: bool,
    shown: bool,
    saved: bool,
    shards: int,
) -> Plan:
    """Refuse a run whose draws cannot fit in memory, and size the chunks of one that can."""
    shape = setup.example if keep is None else keep.shape()
    row = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shape))
    row = setup.chains * (row + _INFO_BYTES * store)
    in_memory = store and not saved
    if in_memory and draws * row > _STORED_CHUNK_BYTES:
        available = _MEMORY_SHARE * _memory(shards)
        if draws * row > available:
            raise ValueError(
                f"{setup.chains} chains of {draws} draws need {draws * row / 1e9:,.1f} GB, and "
                f"there is room for {available / 1e9:,.1f} GB. Take fewer draws with thin=, record "
                "less with keep=, keep only running statistics with store=False, or stream to "
                "disk with checkpoint=."
            )
    fits = max((_STORED_CHUNK_BYTES if in_memory else _STREAMED_CHUNK_BYTES) // max(row, 1), 1)
    watched, work = shown or saved, _step_work(setup)
    # The rounding of running sums depends on the chunks, so watching must not change those.
    least = _CHUNKS_WHEN_WATCHED if watched and store else 1
    chunks = max(math.ceil(draws * thin * work / _CHUNK_WORK), math.ceil(draws / fits), least)
    capacity = math.ceil(draws / chunks)
    if UNROLL < capacity < draws:
        capacity -= capacity % UNROLL  # Each step then has the same place in the compiled code.
    stepwise, most = (
        watched or setup.warmup * work > _CHUNK_WORK,
        (MOST_STEPS - setup.warmup) // thin,
    )
    if ess and in_memory:  # While the records grow, there are two copies of them.
        most = min(most, int(_MEMORY_SHARE * _memory(shards)) // (2 * row))
    return Plan(draws, thin, store, keep, shape, capacity, stepwise, ess, most)


def _step_work(setup: Setup) -> int:
    """What a step of all chains costs, judged from shapes so that no run needs timing."""
    kernel = setup.start.kernel
    parts = jax.tree.leaves(kernel, is_leaf=lambda part: isinstance(part, Staged))
    cost = sum(part.program.cost for part in parts if isinstance(part, Staged))
    cost += kernel.target.cost * isinstance(kernel.target.logdensity, Model)
    cost += 10 * sum(leaf.size for leaf in jax.tree.leaves(setup.example))
    parallel = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_SPEEDUP
    evaluation = max(setup.chains * cost // parallel, _STEP_OVERHEAD)
    return setup.cost.evaluations * evaluation


def _memory(shards: int) -> int:
    import psutil

    stats = jax.local_devices()[0].memory_stats()
    return shards * stats["bytes_limit"] if stats else psutil.virtual_memory().total
