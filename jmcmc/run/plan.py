"""Cut a run into pieces, so that it can show progress, be stopped or saved, and fit in memory."""

import math
from typing import NamedTuple

import jax

from jmcmc.core.model import Model
from jmcmc.core.pytree import PyTree
from jmcmc.core.staging import Staged
from jmcmc.run.setup import Setup

# How many steps the scan engine unrolls, where it does.
UNROLL = 8
# About a second of work on a CPU, in scalar operations, and the least that one step is worth.
_PIECE_WORK = 10**10
_STEP_OVERHEAD = 2000
_ACCELERATOR_SPEEDUP = 200
_PIECES_WHEN_WATCHED = 32
# The most that one piece records: while it is copied into place, or passed on and dropped.
_STORED_PIECE_BYTES = 1 << 30
_STREAMED_PIECE_BYTES = 1 << 23
_MEMORY_SHARE = 0.7
# A draw's `Info` and log-density.
_INFO_BYTES = 19


class Plan(NamedTuple):
    """What to record, and in what pieces.

    Attributes:
        shape: that of one draw of one chain.
        capacity: how many draws make a piece.
        stepwise: whether warm-up comes back after each window.
    """

    draws: int
    thin: int
    store: bool
    shape: PyTree
    capacity: int
    stepwise: bool


def make_plan(
    setup: Setup, shape: PyTree, draws: int, thin: int, store: bool, shown: bool, shards: int
) -> Plan:
    """Refuse a run whose draws cannot fit in memory, and size the pieces of one that can."""
    row = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shape))
    row = setup.chains * (row + _INFO_BYTES * store)
    in_memory = store and setup.checkpoint is None
    if in_memory and draws * row > _STORED_PIECE_BYTES:
        available = _MEMORY_SHARE * _memory(shards)
        if draws * row > available:
            raise ValueError(
                f"{setup.chains} chains of {draws} draws need {draws * row / 1e9:,.1f} GB, and "
                f"there is room for {available / 1e9:,.1f} GB. Take fewer draws with thin=, record "
                "less with keep=, keep only running statistics with store=False, or stream to "
                "disk with checkpoint=."
            )
    fits = max((_STORED_PIECE_BYTES if in_memory else _STREAMED_PIECE_BYTES) // max(row, 1), 1)
    watched, work = shown or setup.checkpoint is not None, _step_work(setup)
    # The rounding of running sums depends on the pieces, so watching must not change those.
    least = _PIECES_WHEN_WATCHED if watched and store else 1
    pieces = max(math.ceil(draws * thin * work / _PIECE_WORK), math.ceil(draws / fits), least)
    capacity = math.ceil(draws / pieces)
    if UNROLL < capacity < draws:
        capacity -= capacity % UNROLL  # Each step then has the same place in the compiled code.
    return Plan(draws, thin, store, shape, capacity, watched or setup.warmup * work > _PIECE_WORK)


def _step_work(setup: Setup) -> int:
    """What a step of all chains costs, judged from shapes so that no run needs timing."""
    kernel = setup.start.kernel
    parts = jax.tree.leaves(kernel, is_leaf=lambda part: isinstance(part, Staged))
    cost = sum(part.program.cost for part in parts if isinstance(part, Staged))
    cost += kernel.target.cost * isinstance(kernel.target.logdensity, Model)
    cost += 10 * sum(leaf.size for leaf in jax.tree.leaves(setup.example))
    parallel = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_SPEEDUP
    evaluation = max(setup.chains * cost // parallel, _STEP_OVERHEAD)
    return kernel.sampler.effort(kernel.target, setup.example) * evaluation


def _memory(shards: int) -> int:
    import psutil

    stats = jax.local_devices()[0].memory_stats()
    return shards * stats["bytes_limit"] if stats else psutil.virtual_memory().total
