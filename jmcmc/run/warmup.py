"""Warm-up: chains explore by themselves within a window, and are pooled between windows."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import engines
from jmcmc.adaptation import rescue, windows
from jmcmc.core import random
from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import PyTree, is_traced, select, take
from jmcmc.core.sampler import Window
from jmcmc.core.start import check_starts
from jmcmc.core.state import Fault, State
from jmcmc.run.progress import Report
from jmcmc.run.setup import Setup, Start

# Fractions of warm-up. Chains are spread once they have a scale, and rescued after they have had
# time to come back, but early enough to forget it.
_SPREAD_AT = 0.25
_RESCUE_FROM, _RESCUE_UNTIL = 0.3, 0.7
_SHORTEST_TO_SPREAD = 100
_SHORTEST_TO_JUDGE = 8


class Warm(NamedTuple):
    """What warm-up carries. All but `kernel` has a leading chain axis.

    Attributes:
        spread: positions further out, to go on from if the chains shared a start.
        anchor: positions that the chains should have forgotten by the first draw.
        restarted: which chains were taken out of a mode with no mass.
    """

    kernel: Kernel
    states: State
    notes: Any
    spread: PyTree
    anchor: PyTree
    restarted: Any
    faults: Any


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


def warm_up(setup: Setup, start: Start, stepwise: bool, report: Report) -> tuple[Warm, Kernel]:
    """The chains after warm-up with the tuned kernel, and the kernel that `place` was given."""
    kernel = start.kernel
    if setup.warmup:
        kernel = kernel.replace(sampler=kernel.sampler.begin_tuning(kernel.target, setup.example))
    warm, valid = place(kernel, start.positions, start.steps_taken, start.memory)
    check_starts(kernel.target, start.positions, warm.states, valid)
    warm = warm._replace(kernel=kernel)
    if not setup.warmup:
        return warm, kernel

    lengths = windows.window_lengths(setup.warmup)
    ends = np.zeros(windows.MAX_WINDOWS + 1, np.int32)
    ends[1:] = np.pad(np.cumsum(lengths), (0, windows.MAX_WINDOWS - len(lengths)), "edge")
    usual = kernel.sampler.warmup_steps(kernel.target, setup.example, setup.chains)
    rows = windows.history_rows(setup.chains, kernel.target.dimension(setup.example), usual)
    spreads = setup.shared_start and setup.chains > 1 and setup.warmup >= _SHORTEST_TO_SPREAD
    spread_at = int(np.searchsorted(ends, _SPREAD_AT * setup.warmup)) if spreads else 0
    stops = range(len(lengths) + 1) if stepwise else sorted({0, spread_at, len(lengths)})

    def stretch(warm: Warm, first: Any, last: Any, moved: Any) -> Warm:
        return _windows(
            warm, *moved, start.key, start.steps_taken, ends, first, last, rows, setup.engine
        )

    def spread(warm: Warm, wanted: Any) -> tuple[State, Any]:
        fresh, valid = place(kernel, warm.spread, start.steps_taken, warm.states.memory)
        return fresh.states, valid if wanted is True else valid & wanted

    if is_traced(warm):
        bounds = jnp.array([0, spread_at, len(lengths)], np.int32)

        def half(n: jax.Array, warm: Warm) -> Warm:
            return stretch(warm, bounds[n], bounds[n + 1], spread(warm, (n == 1) & spreads))

        warm = jax.lax.fori_loop(0, 2, half, warm)
    else:
        for first, last in itertools.pairwise(stops):
            stay = warm.states, np.zeros(setup.chains, bool)
            moved = spread(warm, True) if spreads and first == spread_at else stay
            warm = stretch(warm, np.int32(first), np.int32(last), moved)
            report(int(ends[last] - ends[first]), warm.faults)
    tuned = warm.kernel.replace(sampler=warm.kernel.sampler.end_tuning(), target=kernel.target)
    return warm._replace(kernel=tuned), kernel


def _windows(warm: Warm, *arguments: Any) -> Warm:
    # The target is passed apart, or each call would return a copy of the user's data.
    target = warm.kernel.target
    warm = _run_windows(target, warm._replace(kernel=warm.kernel.replace(target=None)), *arguments)
    return warm._replace(kernel=warm.kernel.replace(target=target))


@functools.partial(jax.jit, static_argnames=("rows", "engine"))
def _run_windows(
    target: Any,
    warm: Warm,
    moved: State,
    take_moved: jax.Array,
    key: jax.Array,
    count: jax.Array,
    ends: jax.Array,
    first: jax.Array,
    last: jax.Array,
    rows: int,
    engine: str,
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
        (_, states, notes, faults), (history, sites), _ = engines.run(job, engine)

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
