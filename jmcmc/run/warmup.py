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
from jmcmc.core.pytree import PyTree, is_traced, select, take
from jmcmc.core.sampler import Window
from jmcmc.core.start import check_starts
from jmcmc.core.state import Fault, State
from jmcmc.run.devices import Devices
from jmcmc.run.keeper import Keeper, Warm
from jmcmc.run.progress import Report
from jmcmc.run.setup import Setup, draw_starts, with_dtypes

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
    fresh, valid = _placed(setup, kernel, devices, start.positions, start.memory)
    check_starts(kernel.target, start.positions, fresh.states, valid)
    fresh = fresh._replace(kernel=kernel)
    warm = keeper.resume_warmup(fresh)
    if not setup.warmup:
        return warm, kernel
    schedule = _Schedule(setup, devices, fresh)
    warm = (
        schedule.in_one_loop()
        if is_traced(warm)
        else schedule.in_turn(warm, stepwise, keeper, report)
    )
    tuned = devices.unpin(warm.kernel.sampler).end_tuning()
    return warm._replace(kernel=kernel.replace(sampler=tuned)), kernel


def _placed(
    setup: Setup, kernel: Kernel, devices: Devices, positions: PyTree, memories: Any
) -> tuple[Warm, jax.Array]:
    positions, memories = devices.split((positions, memories))
    return devices.fetch(place(kernel, positions, setup.start.steps_taken, memories))


class _Schedule:
    """The windows of one warm-up, and the moves that are made between two of them.

    Attributes:
        ends: how many steps are done when each window begins, and when the last has ended.
        spreads: whether the chains share a start, and so are pushed apart.
        batches: how many sets of extra starts are tried, each up to window `extra_until`.
        move_at: the window before which chains are spread or relocated, or 0.
    """

    def __init__(self, setup: Setup, devices: Devices, fresh: Warm) -> None:
        self.setup, self.devices, self.fresh = setup, devices, fresh
        sampler, target = fresh.kernel.sampler, fresh.kernel.target
        lengths = windows.window_lengths(setup.warmup)
        self.count = len(lengths)
        self.ends = np.zeros(windows.MAX_WINDOWS + 1, np.int32)
        self.ends[1:] = np.pad(np.cumsum(lengths), (0, windows.MAX_WINDOWS - self.count), "edge")
        usual = sampler.warmup_steps(target, setup.example, setup.chains)
        self.rows = windows.history_rows(setup.chains, target.dimension(setup.example), usual)

        is_long = setup.warmup >= _SHORTEST_TO_SPREAD
        self.spreads = setup.shared_start and setup.chains > 1 and is_long
        self.batches = is_long * self._takes_extra_starts() * extra_starts.batches(setup.chains)
        self.extra_until = self._window_at(extra_starts.SHARE)
        self.move_at = self._window_at(_SPREAD_AT) if self.spreads or self.batches else 0
        # The target is passed apart, or each call would return a copy of the user's data.
        self.shared = devices.share((target, setup.start.key, setup.start.steps_taken, self.ends))

    def _window_at(self, share: float) -> int:
        return int(np.searchsorted(self.ends, share * self.setup.warmup))

    def _takes_extra_starts(self) -> bool:
        """Whether there are more starts, whose chains could be compared. Tempering needs none."""
        kernel, states = self.fresh.kernel, self.fresh.states
        if self.setup.start.draw is None or states.logdensity is None or states.memory is not None:
            return False
        return any(jax.tree.leaves(kernel.sampler.roams(kernel.target, self.setup.example)))

    def in_turn(self, warm: Warm, stepwise: bool, keeper: Keeper, report: Report) -> Warm:
        """Run the windows that `keeper` lacks, and hand it each stretch of them."""
        stops = range(self.count + 1) if stepwise else sorted({0, self.move_at, self.count})
        for first, last in itertools.pairwise(stops[keeper.windows :]):
            moved = warm.states, np.zeros(self.setup.chains, bool)
            if first == self.move_at and self.spreads:
                moved = self._at(warm.spread, warm)
            elif first == self.move_at and self.batches:
                moved = self._relocated(warm)
            warm = self._run(warm, np.int32(first), np.int32(last), moved)
            report(int(self.ends[last] - self.ends[first]), warm.faults)
            keeper.add_windows(warm, last, int(self.ends[last]))
        return warm

    def _relocated(self, warm: Warm) -> tuple[State, Any]:
        def explored(batch: int) -> Warm:
            moved = self._at(self._extra_positions(batch), self.fresh)
            return self._run(self.fresh, np.int32(0), np.int32(self.extra_until), moved)

        # Waiting hears Ctrl-C, and reading with NumPy does not.
        own, *others = jax.block_until_ready(
            [_arrivals(one) for one in (warm, *map(explored, range(self.batches)))]
        )
        extra = jax.tree.map(lambda *parts: np.concatenate(parts), *others)
        positions, wanted = extra_starts.relocated(own, extra)
        if not wanted.any():
            return warm.states, wanted
        states, valid = jax.block_until_ready(self._at(positions, warm))
        return states, wanted & np.asarray(valid)

    def in_one_loop(self) -> Warm:
        """Under a trace: the extra starts, and then the windows before and after the move.

        Each is a turn of the same loop, so that the windows compile once.
        """
        batches = self.batches
        firsts = jnp.array([0] * batches + [0, self.move_at], np.int32)
        lasts = jnp.array([self.extra_until] * batches + [self.move_at, self.count], np.int32)

        def turn(n: jax.Array, carry: tuple[Warm, Any]) -> tuple[Warm, Any]:
            warm, extra = carry
            positions, wanted = warm.spread, self.spreads
            if batches:
                joined = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), extra)
                positions, wanted = extra_starts.relocated(_arrivals(warm), joined)
                positions = select(n < batches, self._extra_positions(n), positions)
            states, valid = self._at(positions, warm)
            taken = valid & ((n < batches) | (wanted & (n > batches)))
            done = self._run(warm, firsts[n], lasts[n], (states, taken))
            if not batches:
                return done, None
            extra = jax.tree.map(
                lambda rows, row: rows.at[n].set(row, mode="drop"), extra, _arrivals(done)
            )
            return select(n < batches, warm, done), extra

        blank = jax.tree.map(
            lambda x: jnp.zeros((batches, *x.shape), x.dtype), _arrivals(self.fresh)
        )
        return jax.lax.fori_loop(0, batches + 2, turn, (self.fresh, blank if batches else None))[0]

    def _extra_positions(self, batch: Any) -> PyTree:
        start = self.setup.start
        assert start.draw is not None
        return with_dtypes(
            draw_starts(start.draw, start.key, self.setup.chains, batch + 1), self.setup.example
        )

    def _at(self, positions: PyTree, warm: Warm) -> tuple[State, Any]:
        """The chains' states were they at `positions`, and which of those are valid."""
        there, valid = _placed(
            self.setup, self.fresh.kernel, self.devices, positions, warm.states.memory
        )
        return there.states, valid

    def _run(self, warm: Warm, first: Any, last: Any, moved: tuple[State, Any]) -> Warm:
        devices = self.devices
        tuning = devices.share(warm.kernel.replace(target=None))
        warm, moved = devices.split((warm._replace(kernel=None), moved))  # type: ignore[arg-type]
        how = self.rows, self.setup.engine, devices.mesh
        warm = devices.fetch(
            _run_windows(*self.shared, warm._replace(kernel=tuning), *moved, first, last, *how)
        )
        return warm._replace(kernel=warm.kernel.replace(target=self.fresh.kernel.target))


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
