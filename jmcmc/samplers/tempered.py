"""`jm.Tempered`: its arguments, and how warm-up places the rungs. exchange.py has the step."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import ladder as ladders
from jmcmc.core.pytree import PyTree, static
from jmcmc.core.sampler import (
    Sampler,
    Window,
    check_sampler,
    holds_fresh_parts,
    moves,
)
from jmcmc.core.state import State
from jmcmc.core.support import Permutation
from jmcmc.core.target import Target, float_dtype
from jmcmc.samplers import settings
from jmcmc.samplers.exchange import ReplicaExchange
from jmcmc.samplers.leaps import Leaps, Sighting, sighting
from jmcmc.samplers.reference import Reference
from jmcmc.samplers.replicas import Record
from jmcmc.samplers.rows import pool_rows, repeated
from jmcmc.samplers.unconstrained import at

MAX_RUNGS = 4096
# A step repeats its scan until it has cost about this many scalar operations.
_STEP_BUDGET = 2 * 10**6
_MOST_SCANS = 32
# After this much of warm-up the ladder stays, so that the samplers can fit their rungs.
_LADDER_SETTLES = 0.7


class Notes(NamedTuple):
    """`rungs` holds a row of the sampler's own notes for each rung that it moves."""

    rungs: Any
    record: Record
    sighting: Sighting | None


class Tempered(ReplicaExchange):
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
            Left out, warm-up finds how many make a fresh draw: up to 32, if the density is cheap.
        leap: `False` turns the leaps off. They need 32 or fewer coordinates, all continuous, moved
            by a built-in sampler, and rungs that warm-up places.
    """

    leap: bool = static(repr=False)
    paced: bool = static(repr=False)
    placing: bool = static(repr=False)
    # The fewest round trips that the draws should see, as a share of warm-up's.
    trips_a_step: ClassVar[float] = 0.25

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
            betas = ladders.checked(rungs, reference is not None)
            rungs = len(betas)
        vars(self).update(
            sampler=sampler,
            betas=betas,
            reference=None if reference is None else Reference.of(reference),
            rungs=None if rungs is None else settings.whole(rungs, "rungs", 2, MAX_RUNGS),
            scans=None if scans is None else np.uint32(settings.whole(scans, "scans")),
            most_scans=None if scans is None else int(scans),
            paced=scans is None,
            leaps=None,
            leap=bool(leap),
            stacked=False,
            placing=False,
        )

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
        return window._replace(steps=window.steps * self.scans.astype(np.int32))

    def bind(self, target: Target, position: PyTree) -> Self:
        if target.embed is not None:
            raise ValueError(
                "Tempered cannot be a Gibbs block, or sit inside Tempered: its hot rungs would be "
                "out of date whenever the rest moved, which biases the draws. Put it outermost, "
                "as in jm.Tempered(jm.Gibbs({...}))."
            )
        bound = super().bind(target, position)
        one = self._cold_sampler()
        sampler = one.bind(target.replace(embed=lambda x: x), position)
        if self.stacked:
            if jax.tree.structure(sampler) != jax.tree.structure(one):
                raise ValueError(
                    "This Tempered was tuned for a model of another structure. Start a new run."
                )
            sampler = self.sampler
        rungs = self.rungs or ladders.usual_rungs(*_sizes(target, position))
        cost = rungs * sampler.effort(target, position) * max(target.cost, 1)
        most = self.most_scans or min(max(_STEP_BUDGET // cost, 1), _MOST_SCANS)
        return bound.replace(
            sampler=sampler,
            betas=None if self.betas is None else self.betas.astype(_dtype(target, position)),
            reference=self.reference and self.reference.bind(position),
            rungs=rungs,
            scans=np.uint32(most) if self.scans is None else self.scans,
            most_scans=most,
        )

    def missing(self) -> list[str]:
        return ["Tempered's rungs"] * (self.betas is None) + self.sampler.missing()

    def adopt(self, tuned: Sampler) -> Self:
        if not self.missing() or not isinstance(tuned, Tempered):
            return self
        adopted = self.replace(rungs=tuned.rungs, scans=tuned.scans, leaps=tuned.leaps)
        if self.betas is None:
            adopted = adopted.replace(betas=tuned.betas)
        if not self.sampler.missing() or holds_fresh_parts(self.sampler):
            return adopted
        return adopted.replace(sampler=tuned.sampler, stacked=tuned.stacked)

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        scans = 2 * self.sampler.warmup_steps(target, position, chains)
        return max(math.ceil(scans / (self.most_scans or 1)), 500)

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
        return new.replace(sampler=repeated(sampler, rows), stacked=True)

    def notes(self, target: Target, state: State) -> Notes:
        rows = self._over_rungs(lambda sampler, *rest: sampler.notes(*rest), target, state)
        return self._noted(target, state, rows)

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        rows, record, seen = notes
        sampler, rows = pool_rows(self.sampler, rows, history.rungs, self._in_scans(window))
        new = self._learn(record, history.sighting, window) if self.placing else self
        return new.replace(sampler=sampler), Notes(rows, jax.tree.map(jnp.zeros_like, record), seen)

    def _learn(self, record: Record, sightings: Any, window: Window) -> Self:
        """Place the rungs, fit the leaps and set the scans, from a window of all chains."""
        means = jax.tree.map(lambda rows: rows.mean(0), record.means)
        # No spacing of the rungs would save a draw that the target rules out.
        placed = ladders.equalise(self.betas, 1 - means["swaps"] / (means["possible"] + 1e-9))
        new = self.replace(betas=jnp.where(window.end <= _LADDER_SETTLES, placed, self.betas))
        if self.leaps is not None:
            # At worst the cold rung is a random walk.
            worth = jnp.minimum(self.scans / len(self.leaps.chart) / 3, 1)
            effective = len(record.scans) * window.steps * worth
            new = new.replace(leaps=self.leaps.learn(sightings, window, effective))
        if not self.paced:
            return new
        trips, most = (record.round_trips / record.scans).mean(), self.most_scans or 1
        # Warm-up is for finding modes, so it has a round trip a step, which many chains may share.
        searching = max(min(4 / len(record.scans), 1), 0.25) / trips
        drawing = jnp.maximum(self.trips_a_step * searching, 1 / (2 * trips + means["leaps"]))
        scans = jnp.ceil(jnp.minimum(jnp.where(window.end < 1, searching, drawing), most))
        return new.replace(scans=jnp.where(window.end < 0.3, self.scans, scans.astype(np.uint32)))

    def end_tuning(self) -> Self:
        leaps = self.leaps and self.leaps.end_tuning()
        return self.replace(sampler=self.sampler.end_tuning(), leaps=leaps, placing=False)


def _sizes(target: Target, position: PyTree) -> tuple[int, int]:
    """How many coordinates are unbounded or continuous, and about how many bits the rest hold."""
    pairs = target.leaves(position)
    finite = sum(leaf.size for s, leaf in pairs if getattr(s, "count", None))
    orders = [leaf for s, leaf in pairs if isinstance(s, Permutation)]
    bits = sum(leaf.size * leaf.shape[-1].bit_length() for leaf in orders)
    return target.dimension(position) - finite - sum(leaf.size for leaf in orders), finite + bits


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
