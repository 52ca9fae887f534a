"""Cut a run into chunks, so that it can show progress, be stopped or saved, and fit in memory."""

import math
from typing import NamedTuple

import jax

from jmcmc.core.model import Model
from jmcmc.pytree import Array, PyTree, is_traced
from jmcmc.run import thinning
from jmcmc.run.setup import Setup
from jmcmc.tracing.staging import Staged, calls_python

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


class Chosen(NamedTuple):
    """A `thin` that the user left out. If it `may_grow`, it is only that of the first round."""

    thin: int | Array
    may_grow: bool


class Plan(NamedTuple):
    """What to record, and in what chunks.

    Attributes:
        draws: how many each chain makes; or at least, if there is an `ess` to reach.
        most_draws: the most that would fit, if there is.
        keep: what makes a draw of a position, if it is not the position.
        shape: that of one draw of one chain.
        capacity: how many draws a chunk has room for.
        stepwise: whether warm-up comes back after each window.
        chunk_steps: how many steps are enough work for a chunk.
        most_thin: the most that the budget pays for; 0 if it may not grow; `None` if not `Chosen`.
    """

    draws: int
    thin: int | Array
    store: bool
    keep: Staged | None
    shape: PyTree
    capacity: int
    stepwise: bool
    ess: int | None
    most_draws: int
    chunk_steps: int
    most_thin: int | None

    def chunk_draws(self) -> int:
        """How many make a chunk. As `thin` grows, chunks are filled less, and compile nothing."""
        if is_traced(self.thin):
            return self.capacity
        return min(math.ceil(self.chunk_steps / int(self.thin)), self.capacity)


def require_countable(setup: Setup, draws: int, thin: int) -> None:
    if setup.warmup + draws * thin > MOST_STEPS:
        raise ValueError(f"A chain takes under 2**32 steps, but got {draws * thin}. Add chains.")


def make_plan(
    setup: Setup,
    keep: Staged | None,
    draws: int,
    ess: int | None,
    thin: int | Chosen,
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
    given = 1 if isinstance(thin, Chosen) else thin
    chunks = max(math.ceil(draws * given * work / _CHUNK_WORK), math.ceil(draws / fits), least)
    capacity = math.ceil(draws / chunks)
    if UNROLL < capacity < draws:
        capacity -= capacity % UNROLL  # Each step then has the same place in the compiled code.
    stepwise = watched or setup.warmup * work > _CHUNK_WORK
    first, may_grow = thin if isinstance(thin, Chosen) else (thin, False)
    most = (MOST_STEPS - setup.warmup) // (1 if is_traced(first) else int(first))
    # While the records grow, or are made again, there are two copies of them.
    if in_memory and (ess or draws * row > _STORED_CHUNK_BYTES):
        most = min(most, int(_MEMORY_SHARE * _memory(shards)) // (2 * row))
    most_thin = 0 if isinstance(thin, Chosen) else None
    if may_grow and setup.chains * draws >= thinning.FEWEST_DRAWS:
        # What Python does cannot be counted, and may be dear.
        is_free = draws <= most and not any(map(calls_python, _staged((setup.start.kernel, keep))))
        most_thin = max(thinning.BUDGET // (draws * work), 1) if is_free else 1
    steps = math.ceil(_CHUNK_WORK / work)
    return Plan(draws, first, store, keep, shape, capacity, stepwise, ess, most, steps, most_thin)


def _staged(tree: PyTree) -> list[Staged]:
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Staged))
    return [part for part in parts if isinstance(part, Staged)]


def _step_work(setup: Setup) -> int:
    """What a step of all chains costs, judged from shapes so that no run needs timing."""
    kernel = setup.start.kernel
    cost = sum(part.program.cost for part in _staged(kernel))
    cost += kernel.target.cost * isinstance(kernel.target.logdensity, Model)
    cost += 10 * sum(leaf.size for leaf in jax.tree.leaves(setup.example))
    parallel = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_SPEEDUP
    evaluation = max(setup.chains * cost // parallel, _STEP_OVERHEAD)
    return setup.cost.evaluations * evaluation


def _memory(shards: int) -> int:
    import psutil

    stats = jax.local_devices()[0].memory_stats()
    return shards * stats["bytes_limit"] if stats else psutil.virtual_memory().total
