"""Draw from a tuned kernel, a piece at a time."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import diagnostics, engines
from jmcmc.core import random
from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import PyTree, is_traced, namespace, take
from jmcmc.core.staging import Staged
from jmcmc.core.state import Fault, State
from jmcmc.core.target import float_dtype
from jmcmc.run.progress import Report
from jmcmc.run.tally import Tally

# The most that one piece records: while it is copied into place, or summed up and dropped.
_STORED_PIECE_BYTES = 1 << 30
_STREAMED_PIECE_BYTES = 1 << 24
_UNROLL = 8
_SMALL_COST = 5000
_MEMORY_SHARE = 0.7
# A draw's `Info` and log-density.
_INFO_BYTES = 19
# Leaves of more values than this are summarised where they lie, and not copied side by side.
_JOINED_VALUES = 1 << 22
_JOINED_ON_ACCELERATOR = 1 << 28


class Plan(NamedTuple):
    """What to record. `shape` is that of one draw of one chain, and a piece is `capacity` draws."""

    draws: int
    thin: int
    store: bool
    shape: PyTree
    capacity: int


class Drawn(NamedTuple):
    """`records` holds the draws, their info and their log-densities, or `running` their sums."""

    states: State
    tally: Tally
    records: Any
    running: Any


def make_plan(shape: PyTree, chains: int, draws: int, thin: int, store: bool, pieces: int) -> Plan:
    """Refuse a run whose draws cannot fit in memory, and size the pieces of one that can."""
    row = chains * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shape))
    row += chains * _INFO_BYTES * store
    if store and draws * row > _STORED_PIECE_BYTES:
        available = _MEMORY_SHARE * _device_memory()
        if draws * row > available:
            raise ValueError(
                f"{chains} chains of {draws} draws need {draws * row / 1e9:,.1f} GB, and there is "
                f"room for {available / 1e9:,.1f} GB. Take fewer draws with thin=, record less "
                "with keep=, or keep only running statistics with store=False."
            )
    fits = (_STORED_PIECE_BYTES if store else _STREAMED_PIECE_BYTES) // max(row, 1)
    pieces = max(pieces, math.ceil(draws / max(fits, 1)))
    capacity = math.ceil(draws / pieces)
    if _UNROLL < capacity < draws:
        capacity -= capacity % _UNROLL  # Each step then has the same place in the compiled code.
    return Plan(draws, thin, store, shape, capacity)


def _device_memory() -> int:
    import psutil

    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else psutil.virtual_memory().total


def draw(
    kernel: Kernel,
    keep: Staged | None,
    key: jax.Array,
    states: State,
    plan: Plan,
    engine: str,
    report: Report,
    halted: Callable[[], bool] = lambda: False,
) -> tuple[Drawn, engines.Engine]:
    """Take `plan.draws * plan.thin` steps in every chain, or stop after a piece once `halted`."""
    thin = None if plan.thin == 1 else np.uint32(plan.thin)
    traced = is_traced(states)
    capacity = plan.draws if traced and plan.store else plan.capacity
    drawn = Drawn(states, Tally.blank(kernel, states), None, None)
    if not plan.store:
        quantities = sum(leaf.size for leaf in jax.tree.leaves(plan.shape))
        dtype = float_dtype(plan.shape)
        running = diagnostics.running.start(len(states.count), quantities, dtype, plan.draws)
        drawn = drawn._replace(running=running)
    used = []

    def advance(drawn: Drawn, count: Any) -> Drawn:
        drawn, choice = _piece(kernel, keep, key, thin, drawn, count, capacity, engine)
        used.append(choice)
        return drawn

    if capacity == plan.draws:
        drawn = advance(drawn, np.int32(capacity))
        report(plan.draws * plan.thin, drawn.tally)
    elif traced:

        def piece(number: jax.Array, drawn: Drawn) -> Drawn:
            return advance(drawn, jnp.minimum(plan.draws - number * capacity, capacity))

        drawn = jax.lax.fori_loop(np.int32(0), np.int32(-(-plan.draws // capacity)), piece, drawn)
    else:
        stored = None
        for done in range(0, plan.draws, capacity):
            count = min(capacity, plan.draws - done)
            drawn = advance(drawn._replace(records=None), np.int32(count))
            if plan.store:
                stored = stored or _room_for(drawn.records, plan.draws)
                stored = _insert(stored, drawn.records, done, count)
            # Waiting keeps one piece in memory, and lets Ctrl-C through.
            report(count * plan.thin, jax.block_until_ready(drawn.tally))
            if halted():
                break
        drawn = drawn._replace(records=stored)
    return drawn, used[0]


def before_failure(drawn: Drawn) -> tuple[Drawn, int]:
    """The stored draws from before the log-density first answered +inf, and how many they are."""
    if drawn.records is None:
        return drawn, 0
    info = jax.device_get(drawn.records[1])
    spoilt = Fault.INFINITE.among(info.faults).any(0) | (info.steps == 0).all(0)
    count = int(np.append(spoilt, True).argmax())
    return drawn._replace(records=jax.tree.map(lambda x: x[:, :count], drawn.records)), count


@functools.partial(jax.jit, static_argnames="draws")
def _room_for(records: Any, draws: int) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((len(x), draws, *x.shape[2:]), x.dtype), records)


@functools.partial(jax.jit, static_argnames="count", donate_argnames="stored")
def _insert(stored: Any, records: Any, done: Any, count: int) -> Any:
    def insert(rows: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(rows, new[:, :count], done, 1)

    return jax.tree.map(insert, stored, records)


@functools.partial(jax.jit, static_argnames=("capacity", "engine"))
def _piece(
    kernel: Kernel,
    keep: Staged | None,
    key: jax.Array,
    thin: Any,
    drawn: Drawn,
    count: jax.Array,
    capacity: int,
    engine: str,
) -> tuple[Drawn, engines.Engine]:
    chains = jnp.arange(len(drawn.states.count), dtype=np.uint32)
    shared = kernel, keep, key, drawn.states.count[0], thin
    unroll = _UNROLL if engine == "scan" and _waits_on_launches(kernel, drawn.states) else 1
    step = functools.partial(_one_draw, with_info=drawn.running is None, unroll=unroll)
    carry = chains, drawn.states, drawn.tally
    job = engines.Job(step, shared, carry, count, capacity, unroll if thin is None else 1)
    (_, states, tally), records, used = engines.run(job, engine)
    if drawn.running is None:
        return Drawn(states, tally, records, None), used
    running = diagnostics.running.update(drawn.running, side_by_side(records, 2), count)
    return Drawn(states, tally, None, running), used


def _waits_on_launches(kernel: Kernel, states: State) -> bool:
    """Whether a step is so little work that an accelerator's time goes in starting it."""
    effort = kernel.sampler.effort(kernel.target, take(states.position, 0))
    return jax.default_backend() != "cpu" and effort == 1 and 0 < kernel.target.cost < _SMALL_COST


def _one_draw(
    shared: Any, carry: Any, index: jax.Array, with_info: bool, unroll: int
) -> tuple[Any, Any]:
    kernel, keep, key, first_count, thin = shared
    chain = carry[0]

    def step(number: jax.Array, loop: tuple[State, Tally]) -> tuple[State, Tally]:
        # The count comes from what chains share, so that all that depends on it is shared too.
        before = loop[0].replace(count=first_count + number)
        after = kernel.advance(random.fold(key, before.count, chain), before)
        return after, loop[1].add(kernel, before, after)

    index = index.astype(np.uint32)
    if thin is None:
        state, tally = step(index, carry[1:])
    else:
        state, tally = engines.scan.loop(index * thin, (index + 1) * thin, step, carry[1:], unroll)
    kept = state.position if keep is None else keep(state.position)
    record = (kept, state.info.replace(parts={}), state.logdensity) if with_info else kept
    return (chain, state, tally), record


def side_by_side(tree: PyTree, leading: int) -> Any:
    """All the leaves as one float array, with every axis past the `leading` ones flattened."""
    leaves, dtype = jax.tree.leaves(tree), float_dtype(tree)
    on_host = namespace(tree) is np and all(_is_on_host(leaf) for leaf in leaves)
    if not on_host:
        return _joined(leaves, leading, dtype)
    flat = [np.asarray(x, dtype).reshape(*x.shape[:leading], -1) for x in leaves if x.size]
    return flat[0] if len(flat) == 1 else np.concatenate(flat, -1)


def _is_on_host(leaf: Any) -> bool:
    return not isinstance(leaf, jax.Array) or all(d.platform == "cpu" for d in leaf.devices())


@functools.partial(jax.jit, static_argnames=("leading", "dtype"))
def _joined(leaves: list[jax.Array], leading: int, dtype: Any) -> jax.Array:
    flat = [x.astype(dtype).reshape(*x.shape[:leading], -1) for x in leaves if x.size]
    return jnp.concatenate(flat, -1)


def summarise(drawn: Drawn, anchor: PyTree, ranked: bool = True) -> diagnostics.Statistics:
    """Statistics of every recorded quantity. `anchor` is a record from well before the first."""
    if drawn.running is not None:
        return diagnostics.running.statistics(drawn.running, anchor and side_by_side(anchor, 1))
    leaves = jax.tree.leaves(drawn.records[0])
    anchors = jax.tree.leaves(anchor) or [None] * len(leaves)
    most = _JOINED_VALUES if jax.default_backend() == "cpu" else _JOINED_ON_ACCELERATOR
    large = [leaf.size > most for leaf in leaves]
    groups: list[list[int]] = []
    for number in range(len(leaves)):
        if not groups or large[number] or large[number - 1]:
            groups.append([])
        groups[-1].append(number)
    parts = [
        diagnostics.statistics(
            side_by_side([leaves[n] for n in group], 2),
            anchor and side_by_side([anchors[n] for n in group], 1),
            ranked=ranked,
        )
        for group in groups
        if any(leaves[n].size for n in group)
    ]
    if len(parts) == 1:
        return parts[0]
    xp = namespace(parts)
    return jax.tree.map(lambda *columns: xp.concatenate(columns, -1), *parts)


@functools.lru_cache(maxsize=64)
def rehearse_summary(shape: tuple[int, int, int], dtype: Any, x64: bool, ranked: bool) -> Future:
    """Compile the statistics of (chain, draw, quantity) while other programs compile.

    On an accelerator they take longer than the sampler does. On a CPU they compile nothing.
    """

    def rehearse() -> None:
        if jax.default_backend() != "cpu" and math.prod(shape) <= _JOINED_ON_ACCELERATOR:
            with jax.enable_x64(x64):
                anchor = (
                    jnp.zeros(shape[::2], dtype) if shape[0] >= diagnostics.MANY_CHAINS else None
                )
                diagnostics.statistics(jnp.zeros(shape, dtype), anchor, ranked=ranked)

    return ThreadPoolExecutor(1).submit(rehearse)
