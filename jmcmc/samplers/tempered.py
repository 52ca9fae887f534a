"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022)."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import ladder as ladders
from jmcmc.core import callbacks, random
from jmcmc.core.pytree import PyTree, as_array, is_traced, namespace, select, static, take
from jmcmc.core.sampler import Sampler, Verdict, Window, blank_info, check_sampler, moves
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.target import Target, float_dtype, scalar
from jmcmc.samplers import settings
from jmcmc.samplers.combinator import repeat
from jmcmc.samplers.leaps import Leaps, Sighting, sighting
from jmcmc.samplers.replicas import Ladder, Record, Replicas, Rung, blend
from jmcmc.samplers.unconstrained import at

MAX_RUNGS = 4096
# A step repeats its scan until it has cost about this many scalar operations.
_STEP_BUDGET = 2 * 10**6
_MOST_SCANS = 32
# After this much of warm-up the ladder stays, so that the samplers can fit their rungs.
_LADDER_SETTLES = 0.7
_FEWEST_ROUND_TRIPS = 100


class Notes(NamedTuple):
    """`rungs` holds a row of the sampler's own notes for each rung that it moves."""

    rungs: Any
    record: Record
    sighting: Sighting | None


class Tempered(Sampler):
    """Run `sampler` on a ladder of ever flatter densities, whose neighbours swap positions.

    Hot rungs cross between modes, and hand what they find down to the cold rung, which is the
    chain's position. Warm-up places the rungs, and tunes a copy of `sampler` for each.

    Heat favours wide modes, so a narrow one is seldom entered. Warm-up therefore also fits a
    mixture to the modes that it has found, and the cold rung proposes leaps from that.

    Args:
        sampler: any whose moves are decided by the log-density.
        rungs: how many, or the inverse temperatures themselves, falling from 1.
        reference: a pair `(draw, logdensity)`, such as the prior, which is then the hottest rung.
            With none, the unconstrained density is raised to powers from 1 down to 1e-4.
        scans: in a step. A scan moves every rung once, then offers swaps to half of the pairs.
            Left out, up to 32, if the density is cheap.
        leap: `False` turns the leaps off. They need 32 or fewer coordinates, all continuous, moved
            by a built-in sampler, and rungs that warm-up places.
    """

    sampler: Any
    betas: Any
    reference: Any
    leaps: Leaps | None
    leap: bool = static(repr=False)
    rungs: int | None = static()
    scans: int | None = static()
    # Whether `sampler` holds a row of settings for each rung that it moves.
    stacked: bool = static(repr=False)
    placing: bool = static(repr=False)

    def __init__(
        self,
        sampler: Sampler,
        rungs: Any = None,
        reference: Any = None,
        *,
        scans: int | None = None,
        leap: bool = True,
    ) -> None:
        check_sampler(sampler)
        _require_target_readers(sampler)
        betas = None
        if np.ndim(rungs):
            betas = _checked_betas(rungs, reference is not None)
            rungs = len(betas)
        vars(self).update(
            sampler=sampler,
            betas=betas,
            reference=None if reference is None else _checked_reference(reference),
            rungs=None if rungs is None else settings.whole(rungs, "rungs", 2, MAX_RUNGS),
            scans=None if scans is None else settings.whole(scans, "scans"),
            leaps=None,
            leap=bool(leap),
            stacked=False,
            placing=False,
        )

    def _base(self, target: Target, position: PyTree) -> jax.Array:
        """The reference's log-density, or that of a flat density in unconstrained coordinates."""
        if self.reference is not None:
            return self.reference[1](position).astype(self.betas.dtype)
        total = jnp.zeros((), self.betas.dtype)
        for support, leaf in target.leaves(position):
            if not support.is_discrete:
                total -= support.constrain(support.unconstrain(leaf))[1]
        return total

    def _warm_rungs(self) -> int:
        """How many rungs `sampler` moves. A reference's rung is drawn afresh."""
        return len(self.betas) - (self.reference is not None)

    def _over_rungs(self, function: Any, target: Target, state: State, *rows: Any) -> Any:
        """`function(sampler, target, state, *row)` for each rung that `sampler` moves."""

        def on_rung(sampler: Sampler, beta: jax.Array, replica: Replicas, *row: Any) -> Any:
            base, has_reference = functools.partial(self._base, target), self.reference is not None
            rung = target.replace(logdensity=Rung(target.logdensity, beta, base, has_reference))
            logdensity = blend(beta, replica.target, replica.base)
            inner = State(replica.positions, logdensity, state.count, blank_info(sampler))
            return function(sampler, rung, sampler.init(rung, inner), *row)

        warm = take((self.betas, state.memory.replicas), slice(self._warm_rungs()))
        axes = (0 if self.stacked else None, 0, 0, *[0] * len(rows))
        return jax.vmap(on_rung, axes)(self.sampler, *warm, *rows)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self._advance(key, target, state, None, None)[0]

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> tuple[State, Any]:
        # Warm-up writes in the notes, and leaves the chain's own record blank for the draws.
        ladder = state.memory
        state = state.replace(memory=ladder._replace(record=notes.record))
        state, rows = self._advance(key, target, state, notes.rungs, self._in_scans(window))
        notes = self._noted(target, state, rows)
        return state.replace(memory=state.memory._replace(record=ladder.record)), notes

    def _noted(self, target: Target, state: State, rungs: Any) -> Notes:
        seen = None
        if self.leaps is not None and self.placing:
            seen = sighting(target, at(state, target.locate(state.position, state.logdensity)))
        return Notes(rungs, state.memory.record, seen)

    def _in_scans(self, window: Window) -> Window:
        return window._replace(steps=window.steps * self.scans)

    def _advance(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window | None
    ) -> tuple[State, Any]:
        def move(sampler: Sampler, rung: Target, inner: State, key: jax.Array, row: Any) -> Any:
            if window is None:
                inner = sampler.step(key, rung, inner)
            else:
                inner, row = sampler.explore(key, rung, inner, row, window)
            # Evaluated again: dividing the rung's own log-density by a tiny beta would lose it.
            position = inner.position
            return (position, target(position), self._base(target, position)), inner.info, row

        def scan(key: jax.Array, number: Any, walk: tuple[State, Any]) -> tuple[State, Any]:
            state, notes = walk
            replicas, odd, record = state.memory
            warm = self._warm_rungs()
            keys = jax.vmap(lambda rung: random.fold(key, rung))(jnp.arange(warm))
            state = state.replace(count=count * self.scans + jnp.asarray(number, np.uint32))
            moved, infos, notes = self._over_rungs(move, target, state, keys, notes)
            moved = jax.tree.map(lambda old, new: old.at[:warm].set(new), replicas[:3], moved)
            replicas = Replicas(*moved, replicas.cooling)  # type: ignore[call-arg]
            # Only the cold rung's faults count: the rest go where the model may make no sense.
            state = state.replace(info=state.info.then(take(infos, 0)))
            if self.reference is not None:
                replicas, faults = self._renew(random.fold(key, warm), target, replicas)
                state = _flagged_within(state, faults)
            if self.leaps is not None:
                replicas = self._leap(random.fold(key, warm + 1), target, replicas)
            measures = self.measure(replicas, record)
            replicas, returned = replicas.swap(key, self.betas, odd)
            return state.replace(
                memory=Ladder(replicas, ~odd, record.add(measures, returned))
            ), notes

        count = state.count
        walk = state.replace(info=blank_info(self)), notes
        state, notes = repeat(key, self.scans or 1, scan, walk, shuffle=False)
        cold = take(state.memory.replicas, 0)
        return state.replace(position=cold.positions, logdensity=cold.target, count=count), notes

    def _leap(self, key: jax.Array, target: Target, replicas: Replicas) -> Replicas:
        assert self.leaps is not None
        point = target.locate(take(replicas.positions, 0), replicas.target[0])
        cold = self.leaps.move(key, target, at(State(None, None, None, Info.of(False, 0)), point))
        return replicas.with_row(
            0, cold.position, cold.logdensity, self._base(target, cold.position)
        )

    def _renew(self, key: jax.Array, target: Target, replicas: Replicas) -> tuple[Replicas, Any]:
        """A fresh draw on the reference's rung. One that the target rules out is never swapped."""
        drawn = self.reference[0](key)
        position, logdensity = target.evaluate(drawn, take(replicas.positions, -1))
        logdensity = jnp.where(jnp.isfinite(logdensity), logdensity, -np.inf)
        base = self._base(target, position)
        broken = (logdensity > -np.inf) & ~jnp.isfinite(base)
        base = jnp.where(logdensity > -np.inf, base, 0)
        return replicas.with_row(-1, position, logdensity, base), Fault.BAD_REFERENCE.when(broken)

    def measure(self, replicas: Replicas, record: Record | None) -> dict[str, jax.Array]:
        """What each chain averages over its scans. `record` is its account so far, if any."""
        return {
            "swaps": jnp.exp(jnp.minimum(replicas.log_swap_ratios(self.betas), 0)),
            "possible": (replicas.target[1:] > -np.inf).astype(self.betas.dtype),
        }

    def init(self, target: Target, state: State) -> State:
        def stacked(leaf: jax.Array) -> jax.Array:
            return jnp.broadcast_to(leaf, (len(self.betas), *leaf.shape))

        def replica(position: PyTree, cooling: jax.Array) -> Replicas:
            position, logdensity = target.evaluate(position, state.position)
            kept = Replicas(position, logdensity, self._base(target, position), cooling)
            return select(jnp.isfinite(logdensity), kept, cold)

        no = jnp.zeros((), bool)
        cold = Replicas(state.position, state.logdensity, self._base(target, state.position), no)
        ladder = state.memory
        if ladder is None:
            ladder = Ladder(jax.tree.map(stacked, cold), no, None)
        else:
            replicas = jax.vmap(replica)(ladder.replicas.positions, ladder.replicas.cooling)
            ladder = ladder._replace(replicas=replicas.with_row(0, *cold[:3]))
        if ladder.record is None:
            ladder = ladder._replace(record=Record.blank(self.measure(ladder.replicas, None)))
        sampler = take(self.sampler, 0) if self.stacked else self.sampler
        faults = sampler.init(target, state.replace(memory=None)).info.faults
        return state.replace(memory=ladder).flagged(faults)

    def resume(self, memory: Any) -> Ladder | None:
        fits = isinstance(memory, Ladder) and len(memory.replicas.target) == self.rungs
        return memory._replace(record=None) if fits else None

    def bind(self, target: Target, position: PyTree) -> Self:
        if target.embed is not None:
            raise ValueError(
                "Tempered cannot be a Gibbs block, or sit inside Tempered: its hot rungs would be "
                "out of date whenever the rest moved, which biases the draws. Put it outermost, "
                "as in jm.Tempered(jm.Gibbs({...}))."
            )
        bound = super().bind(target, position)
        sampler = self.sampler
        if not self.stacked:
            sampler = sampler.bind(target.replace(embed=lambda x: x), position)
        rungs = self.rungs or ladders.usual_rungs(*_sizes(target, position))
        cost = rungs * sampler.effort(target, position) * max(target.cost, 1)
        return bound.replace(
            sampler=sampler,
            betas=None if self.betas is None else self.betas.astype(_dtype(target, position)),
            reference=self.reference and _staged_reference(self.reference, position),
            rungs=rungs,
            scans=self.scans or min(max(_STEP_BUDGET // cost, 1), _MOST_SCANS),
        )

    def promote(self, target: Target, position: PyTree) -> PyTree:
        return self.sampler.promote(target, position)

    def roams(self, target: Target, position: PyTree) -> PyTree:
        return self.sampler.roams(target, position)

    def effort(self, target: Target, position: PyTree) -> int:
        return (self.scans or 1) * (self.rungs or 1) * (self.sampler.effort(target, position) + 1)

    def parts(self) -> dict[str, Sampler]:
        return self.sampler.parts()

    def describe(self) -> str:
        return f"Tempered {self.sampler.describe()}"

    def missing(self) -> list[str]:
        return ["Tempered's rungs"] * (self.betas is None) + self.sampler.missing()

    def adopt(self, tuned: Sampler) -> Self:
        if (
            not isinstance(tuned, Tempered)
            or self.betas is not None
            or self.rungs not in (None, tuned.rungs)
            or (self.reference is None) != (tuned.reference is None)
        ):
            return self
        adopted = self.replace(betas=tuned.betas, rungs=tuned.rungs)
        if self.leap:
            adopted = adopted.replace(leaps=tuned.leaps)
        if not self.sampler.missing() or self.sampler.adopt(tuned.sampler).missing():
            return adopted
        return adopted.replace(sampler=tuned.sampler, stacked=tuned.stacked)

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        scans = 2 * self.sampler.warmup_steps(target, position, chains)
        return max(math.ceil(scans / (self.scans or 1)), 500)

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        new = self
        if self.betas is None:
            betas = ladders.first_guess(self.rungs or 2, self.reference is not None)
            new = new.replace(betas=betas.astype(_dtype(target, position)), placing=True)
            if self.leap and all(jax.tree.leaves(self.roams(target, position))):
                new = new.replace(leaps=Leaps.begin(target, position))
        if not self.sampler.missing():
            return new
        sampler, rows = self.sampler.begin_tuning(target, position), new._warm_rungs()
        xp = namespace(sampler)
        sampler = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (rows, *leaf.shape)), sampler)
        return new.replace(sampler=sampler, stacked=True)

    def notes(self, target: Target, state: State) -> Notes:
        rows = self._over_rungs(lambda sampler, *rest: sampler.notes(*rest), target, state)
        return self._noted(target, state, rows)

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        (rows, record, seen), sampler, betas, leaps = notes, self.sampler, self.betas, self.leaps
        if jax.tree.leaves(rows):
            pool = jax.vmap(
                lambda part, *own: part.pool(*own, self._in_scans(window)),  # type: ignore[misc]
                (0, 1, 2),
                (0, 1),
            )
            sampler, rows = pool(sampler, rows, history.rungs)
        if self.placing:
            # No spacing of the rungs would save a draw that the target rules out.
            swaps, possible = (record.means[name].sum(0) for name in ("swaps", "possible"))
            placed = ladders.equalise(betas, 1 - swaps / jnp.maximum(possible, 1e-9))
            betas = jnp.where(window.end <= _LADDER_SETTLES, placed, betas)
        if leaps is not None and self.placing:
            # At worst the cold rung is a random walk.
            effective = len(record.scans) * window.steps * min(self.scans / len(leaps.chart) / 3, 1)
            leaps = leaps.learn(history.sighting, window, effective)
        blank = jax.tree.map(jnp.zeros_like, record)
        return self.replace(sampler=sampler, betas=betas, leaps=leaps), Notes(rows, blank, seen)

    def end_tuning(self) -> Self:
        leaps = self.leaps and self.leaps.end_tuning()
        return self.replace(sampler=self.sampler.end_tuning(), leaps=leaps, placing=False)

    def verdicts(self, memory: Ladder) -> Iterator[Verdict]:
        trips = memory.record.round_trips.astype(np.float32)
        needed = np.int32(max(_FEWEST_ROUND_TRIPS, len(trips)))
        yield Verdict(
            "round trips",
            trips.sum() < needed,
            "Tempered made {trips:,.0f} round trips between its hottest and cold rungs, and "
            "{needed} are needed to trust the weights of the modes. The lowest swap rate is "
            "{lowest:.2f}. If that is under 0.2, add rungs; else take more draws. If the tails "
            "are heavy, give a reference.",
            {
                "trips": trips.sum(),
                "needed": needed,
                "lowest": memory.record.means["swaps"].mean(0).min(),
            },
        )

    def remarks(self, memory: Ladder) -> Iterator[str]:
        rates, trips = memory.record.means["swaps"].mean(0), memory.record.round_trips.sum()
        yield (
            f"Tempered: {self.rungs} rungs, {self.scans} scans a step, swap rates "
            f"{rates.min():.2f} to {rates.max():.2f}, {trips:,} round trips"
        )


def _flagged_within(state: State, faults: jax.Array) -> State:
    """Faults are tallied by block, so set these in every part."""

    def flag(info: Info) -> Info:
        parts = {name: flag(part) for name, part in info.parts.items()}
        return info.replace(faults=info.faults | faults, parts=parts)

    return state.replace(info=flag(state.info))


def _sizes(target: Target, position: PyTree) -> tuple[int, int]:
    """How many coordinates are unbounded or continuous, and how many take finitely many values."""
    finite = sum(leaf.size for s, leaf in target.leaves(position) if getattr(s, "count", None))
    return target.dimension(position) - finite, finite


def _dtype(target: Target, position: PyTree) -> np.dtype:
    return jnp.result_type(float_dtype(position), jax.eval_shape(target.__call__, position).dtype)


def _require_target_readers(sampler: Sampler) -> None:
    for name, part, _ in moves(sampler):
        if not part.reads_target:
            raise ValueError(
                f"Tempered cannot heat {part.describe()}{f' (block {name})' if name else ''}: it "
                "does not read the log-density, so every rung would sample the cold target. Use a "
                "sampler that does, such as jm.Metropolis() or jm.Enumerate()."
            )


def _checked_betas(rungs: Any, has_reference: bool) -> Any:
    betas = as_array(rungs, "rungs")
    if betas.ndim != 1 or len(betas) < 2:
        raise ValueError(f"rungs must be a count, or two or more numbers, but got {rungs}.")
    if not is_traced(betas):
        known = np.asarray(betas, float)
        ends_well = known[-1] == 0 if has_reference else known[-1] > 0
        if not (known[0] == 1 and (np.diff(known) < 0).all() and ends_well):
            end = "to 0, the reference" if has_reference else "and, with no reference, stay above 0"
            raise ValueError(f"Inverse temperatures must fall from 1 {end}, but got {rungs}.")
    return betas


def _checked_reference(reference: Any) -> tuple[Any, Any]:
    if not (isinstance(reference, tuple | list) and len(reference) == 2):
        raise TypeError(f"reference must be a pair (draw, logdensity), but got {reference!r}.")
    callbacks.require_callable(reference[0], "The reference's draw")
    callbacks.require_callable(reference[1], "The reference's logdensity")
    return tuple(reference)


def _staged_reference(reference: tuple[Any, Any], position: PyTree) -> tuple[Any, Any]:
    def draw(function: Any) -> Any:
        return lambda key: callbacks.conform(function(key), position, "The reference's draw")

    def density(function: Any) -> Any:
        return lambda x: scalar(function(x), "The reference's logdensity", x)

    return (
        callbacks.stage_once(reference[0], draw, random.example()),
        callbacks.stage_once(reference[1], density, position),
    )
