"""The loop of every run, traced or not: stages of warm-up, and then chunks of draws."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jmcmc.core import blackbox
from jmcmc.diagnostics import pytrees
from jmcmc.pytree import Array, PyTree, is_traced
from jmcmc.run import stopping
from jmcmc.run.devices import Devices
from jmcmc.run.draw import Drawing, begin_drawing
from jmcmc.run.plan import Plan
from jmcmc.run.progress import Bar, Interruption
from jmcmc.run.setup import Setup
from jmcmc.run.state import RunState, Stage
from jmcmc.run.storage.memory import Storage
from jmcmc.run.warmup import Warmup


class Monitor(NamedTuple):
    """What hears of each stage, and what may stop the run after it."""

    bar: Bar
    interruption: Interruption
    watch: blackbox.Watch

    def is_interrupted(self, devices: Devices) -> bool:
        """Whether any process has had a Ctrl-C."""
        return bool(devices.gather(self.interruption.pressed).any())


def warm_up(
    setup: Setup, plan: Plan, devices: Devices, storage: Storage, monitor: Monitor
) -> RunState:
    """Do what `storage` lacks of warm-up."""
    warmup = Warmup(setup, devices)
    state, traced = warmup.begin(), is_traced(warmup.fresh)
    state = storage.resume(begin_drawing(state, setup, plan) if storage.draws else state)

    def after_windows(state: RunState, stage: Stage, _: None) -> bool:
        if not stage.batch and not traced:
            first, last = (int(warmup.ends[n]) for n in stage[:2])
            monitor.watch.checking(monitor.bar.report)(last - first, state.chains.faults)
            storage.add_windows(state, int(stage.last), last)
        return False

    stages = warmup.stages(storage.windows, plan.stepwise and not traced)
    return _iterate(warmup.advance, state, stages, after_windows, traced)


def draw(
    state: RunState, setup: Setup, plan: Plan, devices: Devices, storage: Storage, monitor: Monitor
) -> RunState:
    """Make the draws that `storage` lacks, or fewer after Ctrl-C or a black box's failure."""
    traced = is_traced((state, plan.thin))

    def after_chunk(state: RunState, stage: Stage, records: PyTree) -> bool:
        # Waiting keeps one chunk in memory. Unlike NumPy's, this wait ends at Ctrl-C.
        jax.block_until_ready(state)
        count, failed = int(stage.last - stage.first), monitor.watch.has_failed(state)
        storage.add_chunk(state, records, count, not failed)
        monitor.bar.report(count * plan.thin, state.sampler_statistics)
        is_last = stage.last == storage.planned
        return not is_last and (failed or monitor.is_interrupted(devices))

    if not storage.draws:
        state = begin_drawing(state, setup, plan)
    drawing = Drawing(state, setup, plan, devices, monitor.watch, traced)
    while True:
        advance = functools.partial(drawing.advance, storage.planned)
        state = _iterate(
            advance, state, drawing.stages(storage.draws, storage.planned), after_chunk, traced
        )
        if not plan.ess or storage.draws < storage.planned or monitor.watch.has_failed(state):
            return state
        records = storage.records()
        statistics = pytrees.statistics(records and records[0], state.running)
        needed = stopping.draws_needed(statistics, plan.ess, storage.draws, plan.most_draws)
        if needed == storage.draws:
            return state
        storage.extend(needed)


def _iterate(
    advance: Callable[[RunState, Stage], tuple[RunState, PyTree]],
    state: RunState,
    stages: Sequence[tuple[int, int, int]],
    after: Callable[[RunState, Stage, PyTree], bool],
    traced: bool,
) -> RunState:
    """Advance through `stages`, until `after` one of them says to stop.

    Under a trace they are the turns of one `scan`, so that they compile once, and `after` hears of
    them all together.
    """
    table = np.array(stages, np.int64).reshape(-1, 3)
    if len(table) > 1 and traced:

        def turn(state: RunState, row: Array) -> tuple[RunState, PyTree]:
            new, _ = advance(state, Stage(*row))
            return new._replace(engine=state.engine), new.engine

        state, engine = jax.lax.scan(turn, state, table.astype(np.uint32))
        state = state._replace(engine=engine)
        after(state, Stage(table[0, 0], *table[-1, 1:]), None)
        return state
    for row in table:
        state, records = advance(state, Stage(*row))
        if after(state, Stage(*row), records):
            break
    return state
