"""Warm-up: chains explore by themselves within a window, and are pooled between windows."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jmcmc import engines
from jmcmc.adaptation import extra_starts, rescue, windows
from jmcmc.core import random
from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import PyTree, is_traced, namespace, select, take
from jmcmc.core.sampler import Window
from jmcmc.core.start import check_starts
from jmcmc.core.state import Fault, State
from jmcmc.run.devices import Devices
from jmcmc.run.keeper import Keeper, Warm
from jmcmc.run.progress import Report
from jmcmc.run.setup import Setup, draw_starts

# Fractions of warm-up. Chains are spread once they have a scale, and rescued after they have had
# time to come back, but early enough to forget it.
_SPREAD_AT = 0.25
_RESCUE_FROM, _RESCUE_UNTIL = 0.3, 0.7
_SHORTEST_TO_SPREAD = 100
_SHORTEST_TO_JUDGE = 8


@jax.jit
def place(
    kernel: Kernel, positions: PyTree, count: Any, memories: Any = None
) -> tuple[Warm, jax.Array]:
    """Start a chain at each position, and say which of the starts are valid."""

    def one(position: PyTree, memory: Any) -> tuple[Warm, jax.Array]:
        state = kernel.start(position, memory).replace(count=count)
        valid = kernel.target.contains(position) & (state.info.faults == 0)
        if state.logdensity is not None:
            valid &= jnp.isfinite(state.logdensity)
        notes = kernel.sampler.notes(kernel.target, state)
        blank: Any = None
        faults = Fault.BAD_START.when(~valid)
        return Warm(blank, state, notes, position, position, jnp.zeros((), bool), faults), valid

    return jax.vmap(one)(positions, memories)


def warm_up(
    setup: Setup, stepwise: bool, devices: Devices, keeper: Keeper, report: Report
) -> tuple[Warm, Kernel]:
    """The chains after warm-up with the tuned kernel, and the kernel that `place` was given."""
    start, kernel = setup.start, setup.start.kernel
    if setup.warmup:
        kernel = kernel.replace(sampler=kernel.sampler.begin_tuning(kernel.target, setup.example))

    def placed(positions: PyTree, memories: Any) -> tuple[Warm, jax.Array]:
        positions, memories = devices.split((positions, memories))
        return devices.fetch(place(kernel, positions, start.steps_taken, memories))

    fresh, valid = placed(start.positions, start.memory)
    check_starts(kernel.target, start.positions, fresh.states, valid)
    warm = keeper.resume_warmup(fresh._replace(kernel=kernel))
    if not setup.warmup:
        return warm, kernel

    lengths = windows.window_lengths(setup.warmup)
    ends = np.zeros(windows.MAX_WINDOWS + 1, np.int32)
    ends[1:] = np.pad(np.cumsum(lengths), (0, windows.MAX_WINDOWS - len(lengths)), "edge")
    usual = kernel.sampler.warmup_steps(kernel.target, setup.example, setup.chains)
    rows = windows.history_rows(setup.chains, kernel.target.dimension(setup.example), usual)
    is_long = setup.warmup >= _SHORTEST_TO_SPREAD
    spreads = setup.shared_start and setup.chains > 1 and is_long
    batches = (
        extra_starts.batches(setup.chains) if is_long and _takes_extra_starts(setup, fresh) else 0
    )
    spread_at, extra_until = np.searchsorted(
        ends, setup.warmup * np.array([_SPREAD_AT, extra_starts.SHARE])
    ).tolist()
    spread_at *= bool(spreads or batches)
    stops = range(len(lengths) + 1) if stepwise else sorted({0, spread_at, len(lengths)})
    # The target is passed apart, or each call would return a copy of the user's data.
    shared = devices.share((kernel.target, start.key, start.steps_taken, ends))

    def stretch(warm: Warm, first: Any, last: Any, moved: Any) -> Warm:
        tuning = devices.share(warm.kernel.replace(target=None))
        warm, moved = devices.split((warm._replace(kernel=None), moved))  # type: ignore[arg-type]
        how = rows, setup.engine, devices.mesh
        warm = devices.fetch(
            _run_windows(*shared, warm._replace(kernel=tuning), *moved, first, last, *how)
        )
        return warm._replace(kernel=warm.kernel.replace(target=kernel.target))

    def moving(positions: PyTree, wanted: Any, warm: Warm) -> tuple[State, Any]:
        there, valid = placed(positions, warm.states.memory)
        return there.states, namespace((valid, wanted)).logical_and(valid, wanted)

    def extra_positions(batch: Any) -> PyTree:
        assert start.draw is not None
        drawn = draw_starts(start.draw, start.key, setup.chains, batch + 1)
        return jax.tree.map(
            lambda x, e: x if x.dtype == e.dtype else x.astype(e.dtype), drawn, setup.example
        )

    def destinations(warm: Warm, extra: Any) -> tuple[PyTree, Any]:
        """Where chains may move at `spread_at`, and which of them should."""
        return extra_starts.relocated(_arrivals(warm), extra) if batches else (warm.spread, spreads)

    if is_traced(warm):
        # One loop runs the extra starts and then both parts of warm-up, so that it compiles once.
        firsts = jnp.array([0] * batches + [0, spread_at], np.int32)
        lasts = jnp.array([extra_until] * batches + [spread_at, len(lengths)], np.int32)

        def turn(n: jax.Array, carry: tuple[Warm, Any]) -> tuple[Warm, Any]:
            warm, extra = carry
            positions, wanted = destinations(
                warm, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), extra)
            )
            is_extra = n < batches
            if batches:
                positions = select(is_extra, extra_positions(n), positions)
            moved = moving(positions, is_extra | (wanted & (n > batches)), warm)
            done = stretch(warm, firsts[n], lasts[n], moved)
            if not batches:
                return done, extra
            extra = jax.tree.map(
                lambda rows, row: rows.at[n].set(row, mode="drop"), extra, _arrivals(done)
            )
            return select(is_extra, warm, done), extra

        blank = jax.tree.map(lambda x: jnp.zeros((batches, *x.shape), x.dtype), _arrivals(warm))
        warm, _ = jax.lax.fori_loop(0, batches + 2, turn, (warm, blank if batches else None))
    else:

        def extra_arrivals() -> extra_starts.Arrivals | None:
            begun, found = fresh._replace(kernel=kernel), []
            for batch in range(batches):
                moved = moving(extra_positions(batch), True, begun)
                done = stretch(begun, np.int32(0), np.int32(extra_until), moved)
                found.append(_arrivals(done))
            return jax.tree.map(lambda *parts: np.concatenate(parts), *found) if found else None

        for first, last in itertools.pairwise(stops[keeper.windows :]):
            moved = warm.states, np.zeros(setup.chains, bool)
            if spread_at and first == spread_at:
                moved = moving(*destinations(warm, extra_arrivals()), warm)
            warm = stretch(warm, np.int32(first), np.int32(last), moved)
            report(int(ends[last] - ends[first]), warm.faults)
            keeper.add_windows(warm, last, int(ends[last]))
    tuned = devices.unpin(warm.kernel.sampler).end_tuning()
    return warm._replace(kernel=kernel.replace(sampler=tuned)), kernel


def _takes_extra_starts(setup: Setup, fresh: Warm) -> bool:
    """Whether there are more starts, whose chains could be compared. Tempering needs none."""
    kernel, states = setup.start.kernel, fresh.states
    if setup.start.draw is None or states.logdensity is None or states.memory is not None:
        return False
    return any(jax.tree.leaves(kernel.sampler.roams(kernel.target, setup.example)))


def _arrivals(warm: Warm) -> extra_starts.Arrivals:
    return extra_starts.Arrivals(warm.states.position, warm.spread, warm.states.logdensity)


@functools.partial(jax.jit, static_argnames=("rows", "engine", "mesh"))
def _run_windows(
    target: Any,
    key: jax.Array,
    count: jax.Array,
    ends: jax.Array,
    warm: Warm,
    moved: State,
    take_moved: jax.Array,
    first: jax.Array,
    last: jax.Array,
    rows: int,
    engine: str,
    mesh: Mesh | None,
) -> Warm:
    """Windows `first` up to `last`, where window n ends after `ends[n + 1]` steps."""
    chains = jnp.arange(len(warm.faults), dtype=np.uint32)

    def run_window(number: jax.Array, warm: Warm) -> Warm:
        kernel, steps = warm.kernel.replace(target=target), ends[number + 1] - ends[number]
        start, end = (ends[n].astype(np.float32) / ends[-1] for n in (number, number + 1))
        end = jnp.where(ends[number + 1] == ends[-1], 1, end)
        window = Window(start, end, steps, jnp.arange(rows) < steps)
        shared = kernel, key, count + ends[number].astype(np.uint32), window
        carry = chains, warm.states, warm.notes, warm.faults
        job = engines.Job(_explore, shared, carry, jnp.minimum(steps, rows), rows)
        (_, states, notes, faults), (history, sites), _ = engines.run(job, engine, mesh)

        restarted, spread = warm.restarted, states.position
        if sites is not None and len(chains) > 1:
            example = take(states.position, 0)
            roams = kernel.sampler.roams(target, example)
            push = functools.partial(rescue.spread, target, roams, window=window)
            spread = jax.vmap(push)(states.position, sites)
            active = (
                (start >= _RESCUE_FROM) & (end <= _RESCUE_UNTIL) & (steps >= _SHORTEST_TO_JUDGE)
            )
            donors = jnp.where(active, rescue.donors(target, example, sites, window), chains)
            states, notes, history = take((states, notes, history), donors)
            restarted |= donors != chains
        sampler, notes = kernel.sampler.pool(notes, history, window)
        anchor = select(end <= _RESCUE_UNTIL, states.position, warm.anchor)
        kernel = warm.kernel.replace(sampler=sampler)
        return Warm(kernel, states, notes, spread, anchor, restarted, faults)

    states = jax.vmap(select)(take_moved, moved, warm.states)
    return jax.lax.fori_loop(first, last, run_window, warm._replace(states=states))


def _explore(shared: Any, carry: Any, row: jax.Array) -> tuple[Any, Any]:
    """One chain's steps for one row of its history."""
    kernel, key, first_count, window = shared
    chain = carry[0]

    def step(number: jax.Array, loop: Any) -> Any:
        state, notes, faults = loop
        count = first_count + number.astype(np.uint32)
        state, notes = kernel.sampler.explore(
            random.fold(key, count, chain), kernel.target, state.replace(count=count), notes, window
        )
        return state.replace(count=count + 1), notes, faults | state.info.faults

    each, extra = jnp.divmod(window.steps, len(window.filled))
    first = each * row + jnp.minimum(row, extra)
    state, notes, faults = jax.lax.fori_loop(first, first + each + (row < extra), step, carry[1:])
    return (chain, state, notes, faults), (notes, rescue.site(kernel.target, state))
