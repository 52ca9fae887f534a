"""Warm-up: chains adapt by themselves within a window, and are pooled between windows."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jmcmc import engines
from jmcmc.adaptation import extra_starts, rescue, schedule
from jmcmc.core import random
from jmcmc.core.adapter import Adapter, Recorded, Window, reparameterised
from jmcmc.core.kernel import Kernel
from jmcmc.core.start import check_starts
from jmcmc.core.state import State
from jmcmc.core.wrapper import unconstrained_leaves
from jmcmc.pytree import Array, PyTree, is_traced, namespace, repeat_rows, select, take
from jmcmc.run.devices import Devices
from jmcmc.run.setup import UNUSED_COUNT, Setup, draw_starts, with_dtypes
from jmcmc.run.state import Chains, RunState, Stage

T = TypeVar("T")


class Warmup:
    """The stages of one warm-up, and the restarts that are made between two of them.

    Attributes:
        ends: how many steps are done when each window begins, and when the last has ended.
        overdisperses: whether the chains share a start, and so are pushed apart.
        batches: how many sets of extra starts are tried.
        restart_at: the window before which chains are pushed apart or relocated, or 0.
    """

    def __init__(self, setup: Setup, devices: Devices) -> None:
        self.setup, self.devices, start = setup, devices, setup.start
        self.fresh, valid = self._chains_at(start.adapter, start.positions, start.memory)
        check_starts(start.kernel.target, start.positions, self.fresh.states, valid)

        lengths = schedule.window_lengths(setup.warmup)
        self.windows = len(lengths)
        self.ends = np.full(schedule.MAX_WINDOWS + 1, setup.warmup, np.uint32)
        self.ends[: self.windows] = np.cumsum(lengths) - lengths
        dimension = start.kernel.target.dimension(setup.example)
        self.rows = schedule.history_rows(setup.chains, dimension, setup.cost.warmup)

        is_long = setup.warmup >= schedule.SHORTEST_TO_RESTART
        self.overdisperses = is_long and setup.shared_start and setup.chains > 1
        self.batches = (is_long and self._takes_extra_starts()) * extra_starts.batches(setup.chains)
        fall = np.float32(rescue.largest_fall(dimension) if self.overdisperses else np.inf)
        restarts = self.overdisperses or self.batches
        self.restart_at = self._window_at(schedule.RESTART_AT) if restarts else 0
        repeats = np.int32(schedule.MOST_REPEATS * setup.may_extend)
        shared = (
            start.kernel,
            start.key,
            start.steps_taken,
            self.ends.astype(np.int32),
            fall,
            repeats,
        )
        self.shared = devices.share(shared) if setup.warmup else ()

    def begin(self) -> RunState:
        """The state before any step."""
        candidates = None
        if self.batches:
            rows = self.batches * self.setup.chains
            blank = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), _arrivals(self.fresh))
            candidates = repeat_rows(blank, rows)
        return RunState(self.fresh, self.setup.start.adapter, candidates)

    def stages(self, done: int, stepwise: bool) -> list[tuple[int, int, int]]:
        """Those that follow the first `done` windows. If `stepwise`, each is one window."""
        stops = range(self.windows + 1) if stepwise else sorted({0, self.restart_at, self.windows})
        until = self._window_at(schedule.EXTRA_STARTS_UNTIL)
        extra = [] if done else [(0, until, 1 + batch) for batch in range(self.batches)]
        return extra + [(*pair, 0) for pair in itertools.pairwise(stops[done:])]

    def advance(self, state: RunState, stage: Stage) -> tuple[RunState, None]:
        """Restart any chains that are due to, and run the stage's windows."""
        devices, xp = self.devices, namespace(stage)
        chains, restarts = devices.split((state.chains, self._restarts(state, stage)))
        windows = xp.asarray(stage.first, np.int32), xp.asarray(stage.last, np.int32)
        how = self.rows, self.setup.engine, devices.mesh
        chains, adapter = devices.fetch(
            _run_windows(
                *self.shared, devices.share(state.adapter), chains, *restarts, *windows, *how
            )
        )
        done = state._replace(chains=chains, adapter=adapter)
        if not self.batches:
            return done, None

        def with_candidates() -> RunState:
            # Waiting hears Ctrl-C, and reading with NumPy does not.
            new = jax.block_until_ready(_arrivals(chains))
            join = namespace((new, state.candidates)).concatenate
            candidates = jax.tree.map(
                lambda old, x: join([old[len(x) :], x]), state.candidates, new
            )
            return state._replace(candidates=candidates)

        return _either(stage.batch > 0, with_candidates, lambda: done), None

    def _restarts(self, state: RunState, stage: Stage) -> tuple[State, Array]:
        """States for the chains to begin the stage from, and which of the chains are to."""
        everyone, start = np.ones(self.setup.chains, bool), self.setup.start
        nobody: tuple[PyTree, Array] = state.states.position, ~everyone

        def extra() -> tuple[PyTree, Array]:
            assert start.draw is not None
            positions = draw_starts(start.draw, start.key, self.setup.chains, stage.batch)
            return with_dtypes(positions, self.setup.example), everyone

        def due() -> tuple[PyTree, Array]:
            if self.overdisperses:
                return state.chains.overdispersed, everyone
            assert state.candidates is not None
            own = jax.block_until_ready(_arrivals(state.chains))
            return extra_starts.relocated(own, state.candidates)

        def own() -> tuple[PyTree, Array]:
            return _either(stage.first == self.restart_at, due, lambda: nobody)

        positions, wanted = nobody
        if self.restart_at:
            positions, wanted = _either(stage.batch > 0, extra, own) if self.batches else own()
        if not is_traced(wanted) and not wanted.any():
            return state.states, wanted
        there, valid = self._chains_at(state.adapter, positions, state.states.memory)
        if wanted is everyone:  # With nothing to wait for, Python runs ahead of the device.
            return there.states, valid
        return there.states, wanted & namespace(valid).asarray(jax.block_until_ready(valid))

    def _chains_at(
        self, adapter: Adapter, positions: PyTree, memories: PyTree
    ) -> tuple[Chains, jax.Array]:
        placed = self.setup.start.chains_at(adapter, *self.devices.split((positions, memories)))
        return self.devices.fetch(placed)

    def _window_at(self, share: float) -> int:
        return int(np.searchsorted(self.ends, share * self.setup.warmup))

    def _takes_extra_starts(self) -> bool:
        """Whether there are more starts, whose chains could be compared. Tempering needs none."""
        kernel, states = self.setup.start.kernel, self.fresh.states
        if self.setup.start.draw is None or states.logdensity is None or states.memory is not None:
            return False
        leaves = unconstrained_leaves(kernel.sampler, kernel.target, self.setup.example)
        return any(jax.tree.leaves(leaves))


def _either(condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Outside a trace, only the one that is wanted is computed."""
    if is_traced(condition):
        return select(condition, then(), otherwise())
    return then() if condition else otherwise()


def _arrivals(chains: Chains) -> extra_starts.Arrivals:
    states = chains.states
    return extra_starts.Arrivals(states.position, chains.overdispersed, states.logdensity)


class _Loop(NamedTuple):
    """`repeats` says how often this window has been run already."""

    window: jax.Array
    repeats: jax.Array
    chains: Chains
    adapter: Adapter


@functools.partial(jax.jit, static_argnames=("rows", "engine", "mesh"))
def _run_windows(
    kernel: Kernel,
    key: jax.Array,
    count: jax.Array,
    ends: jax.Array,
    largest_fall: jax.Array,
    most_repeats: jax.Array,
    adapter: Adapter,
    chains: Chains,
    restarts: State,
    restarting: jax.Array,
    first: jax.Array,
    last: jax.Array,
    rows: int,
    engine: str,
    mesh: Mesh | None,
) -> tuple[Chains, Adapter]:
    """Windows `first` up to `last`, where window n ends after `ends[n + 1]` steps.

    A window that is run again keeps its steps' counts, and takes another key.
    """
    numbers, target = jnp.arange(len(chains.faults), dtype=np.uint32), kernel.target

    def run_window(before: _Loop) -> _Loop:
        number, repeats, chains, adapter = before
        steps = ends[number + 1] - ends[number]
        own = jnp.where(repeats > 0, random.fold(key, UNUSED_COUNT, -repeats), key)
        start, end = (ends[n].astype(np.float32) / ends[-1] for n in (number, number + 1))
        end = jnp.where(ends[number + 1] == ends[-1], 1, end)
        window = Window(start, end, steps, jnp.arange(rows) < steps)
        shared = kernel, adapter, own, count + ends[number].astype(np.uint32), window
        carry = numbers, chains.states, chains.adaptation, chains.faults
        job = engines.Job(_one_row, shared, carry, jnp.minimum(steps, rows), rows)
        (_, states, adaptation, faults), (history, locations), _ = engines.run(job, engine, mesh)

        restarted, overdispersed = chains.restarted, states.position
        if locations is not None and len(numbers) > 1:
            example = take(states.position, 0)
            leaves = unconstrained_leaves(kernel.sampler, target, example)
            push = functools.partial(rescue.overdispersed, target, leaves, window=window)
            overdispersed = jax.vmap(push)(states.position, locations)
            donors = rescue.donors(target, example, locations, window)
            states, adaptation, history = take((states, adaptation, history), donors)
            restarted |= donors != numbers
        sampler = kernel.tuned(adapter).sampler
        recorded = Recorded(take(states.position, 0), states.cache, adaptation, history)
        adapter, recorded = reparameterised(adapter, sampler, target, recorded, window)
        adapter, adaptation = adapter.end_window(sampler, *recorded[2:], window)
        states = states.replace(cache=recorded.cache)
        anchor = select(end <= schedule.RESCUE[1], states.position, chains.anchor)
        again = (start >= schedule.REPEATED_FROM) & (end < 1) & (repeats < most_repeats)
        again &= locations is not None and schedule.is_drifting(locations.logdensity, window)
        chains = Chains(states, adaptation, overdispersed, anchor, restarted, faults)
        return _Loop(number + ~again, (repeats + 1) * again, chains, adapter)

    if restarts.logdensity is not None:
        restarting &= ~(chains.states.logdensity - restarts.logdensity > largest_fall)
    states = jax.vmap(select)(restarting, restarts, chains.states)
    loop = _Loop(first, jnp.zeros_like(first), chains._replace(states=states), adapter)
    return jax.lax.while_loop(lambda loop: loop.window < last, run_window, loop)[2:]


def _one_row(shared: PyTree, carry: PyTree, row: jax.Array) -> tuple[PyTree, PyTree]:
    """One chain's steps for one row of its history."""
    kernel, adapter, key, first_count, window = shared
    chain, sampler, target = carry[0], kernel.tuned(adapter).sampler, kernel.target

    def step(number: jax.Array, loop: PyTree) -> PyTree:
        state, adaptation, faults = loop
        count = first_count + number.astype(np.uint32)
        own, state = random.fold(key, count, chain), state.replace(count=count)
        state, adaptation = adapter.step(sampler, own, target, state, adaptation, window)
        return state.replace(count=count + 1), adaptation, faults | state.info.faults

    each, extra = jnp.divmod(window.steps, len(window.filled))
    first = each * row + jnp.minimum(row, extra)
    state, adaptation, faults = jax.lax.fori_loop(
        first, first + each + (row < extra), step, carry[1:]
    )
    return (chain, state, adaptation, faults), (adaptation, rescue.location(sampler, target, state))
