"""`jm.Tempered`: its arguments, and how warm-up places the rungs. exchange.py has the step."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import ladder as ladders
from jmcmc.adaptation import schedule
from jmcmc.core import settings
from jmcmc.core.adapter import Settings, Window
from jmcmc.core.sampler import Cost, Sampler, check_sampler, moves
from jmcmc.core.state import State
from jmcmc.core.support import Permutation
from jmcmc.core.target import Target, float_dtype
from jmcmc.core.wrapper import WrapperAdapter, unconstrained_leaves
from jmcmc.pytree import Array, PyTree, static
from jmcmc.samplers.mixture_proposal import MixtureFit, ViewedDraw
from jmcmc.samplers.tempering.exchange import ReplicaExchange
from jmcmc.samplers.tempering.reference import Reference
from jmcmc.samplers.tempering.replicas import Record
from jmcmc.samplers.unconstrained import at

MAX_RUNGS = 4096
# A step repeats its scan until it has cost about this many scalar operations. A default run then
# takes about a second. So many scans make two round trips on the usual eight rungs.
_STEP_BUDGET, _MOST_SCANS = 2 * 10**6, 32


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
    scans_given: bool = static(repr=False)
    # The fewest round trips that the draws should see, as a share of warm-up's.
    trips_a_step: ClassVar[float] = 0.25

    def __init__(
        self,
        sampler: Sampler,
        rungs: int | Array | Sequence[float] | None = None,
        reference: tuple[Callable[..., PyTree], Callable[..., jax.Array]] | None = None,
        *,
        scans: int | None = None,
        leap: bool = True,
    ) -> None:
        check_sampler(sampler)
        _require_target_readers(sampler)
        betas = None
        if rungs is not None and np.ndim(rungs):
            betas = ladders.checked(rungs, reference is not None)
            rungs = len(betas)
        vars(self).update(
            samplers=(sampler,),
            rows=None,
            betas=betas,
            reference=None if reference is None else Reference.of(reference),
            rungs=None if rungs is None else settings.whole(rungs, "rungs", 2, MAX_RUNGS),
            scans=None if scans is None else np.uint32(settings.whole(scans, "scans")),
            most_scans=None if scans is None else int(scans),
            scans_given=scans is not None,
            proposal=None,
            leap=bool(leap),
        )

    def bind(self, target: Target, position: PyTree) -> Self:
        if target.embed is not None:
            raise ValueError(
                "Tempered cannot be a Gibbs block, or sit inside Tempered: its hot rungs would be "
                "out of date whenever the rest moved, which biases the draws. Put it outermost, "
                "as in jm.Tempered(jm.Gibbs({...}))."
            )
        if target.logdensity is None:
            raise ValueError("Tempered needs a logdensity, but got None.")
        rungs = self.rungs or ladders.usual_rungs(*_sizes(target, position))
        bound = super(Tempered, self.replace(rungs=rungs)).bind(target, position)
        scan = rungs * bound.samplers[0].cost(target, position, 1).evaluations * max(target.cost, 1)
        most = self.most_scans or min(max(_STEP_BUDGET // scan, 1), _MOST_SCANS)
        return bound.replace(
            betas=None if self.betas is None else self.betas.astype(_dtype(target, position)),
            reference=self.reference and self.reference.bind(position),
            scans=np.uint32(most) if self.scans is None else self.scans,
            most_scans=most,
        )

    def adapter(self) -> "_LadderAdapter":
        return _LadderAdapter(super().adapter().children, places_rungs=self.betas is None)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        scan = super().cost(target, position, chains)
        warmup = max(math.ceil(2 * scan.warmup / self.most_scans), 500)
        evaluations = self.most_scans * (scan.evaluations + self.rungs)
        return scan._replace(evaluations=evaluations, warmup=warmup)


class _LadderState(NamedTuple):
    """`children` has the child's own adaptation states, with a row for each of its copies."""

    children: PyTree
    record: Record
    draw: ViewedDraw | None


class _LadderAdapter(WrapperAdapter):
    """If it `places_rungs`, it also fits the mixture, and sets the scans unless they were given."""

    places_rungs: bool = static(False)
    betas: jax.Array = None  # type: ignore[assignment]
    scans: jax.Array | None = None
    fit: MixtureFit | None = None

    def settings(self) -> Settings:
        own: Settings = {"betas": self.betas} if self.places_rungs else {}
        if self.scans is not None:
            own["scans"] = self.scans
        return super().settings() | own | ({"proposal": self.fit.proposal} if self.fit else {})

    def missing(self, sampler: Sampler) -> list[str]:
        return ["Tempered's rungs"] * self.places_rungs + super().missing(sampler)

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        new, tempered = super().start(sampler, target, position), cast(Tempered, sampler)
        if not self.places_rungs:
            return new
        betas = ladders.first_guess(tempered.rungs, tempered.reference is not None)
        is_continuous = all(jax.tree.leaves(unconstrained_leaves(sampler, target, position)))
        return new.replace(
            betas=betas.astype(_dtype(target, position)),
            scans=None if tempered.scans_given else tempered.scans,
            fit=MixtureFit.start(target, position) if tempered.leap and is_continuous else None,
        )

    def init(self, sampler: Sampler, target: Target, state: State) -> _LadderState:
        return self._state(target, state, super().init(sampler, target, state))

    def _state(self, target: Target, state: State, children: PyTree) -> _LadderState:
        draw = None
        if self.fit:
            draw = ViewedDraw.at(target, at(state, target.locate(state.position, state.logdensity)))
        return _LadderState(children, state.memory.record, draw)

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: _LadderState,
        window: Window,
    ) -> tuple[State, _LadderState]:
        # Warm-up has a record of its own, and leaves the chain's blank for the draws.
        blank = state.memory.record
        state = state.replace(memory=state.memory.replace(record=adaptation.record))
        state, children = super().step(sampler, key, target, state, adaptation.children, window)
        adaptation = self._state(target, state, children)
        return state.replace(memory=state.memory.replace(record=blank)), adaptation

    def end_window(
        self, sampler: Sampler, adaptation: _LadderState, history: _LadderState, window: Window
    ) -> tuple[Self, _LadderState]:
        tempered, (children, record, draw) = cast(Tempered, sampler), adaptation
        in_scans = window._replace(steps=window.steps * tempered.scans.astype(np.int32))
        new, children = super().end_window(sampler, children, history.children, in_scans)
        if self.places_rungs:
            new = new._with_ladder(tempered, record, history.draw, window)
        return new, _LadderState(children, jax.tree.map(jnp.zeros_like, record), draw)

    def _with_ladder(
        self, tempered: Tempered, record: Record, draws: ViewedDraw | None, window: Window
    ) -> Self:
        """Place the rungs, fit the mixture and set the scans, from a window of all chains."""
        means, chains = jax.tree.map(lambda rows: rows.mean(0), record.means), len(record.scans)
        # No spacing of the rungs would save a draw that the target rules out.
        placed = ladders.equalise(self.betas, 1 - means["swaps"] / (means["possible"] + 1e-9))
        new = self.replace(betas=jnp.where(window.end <= schedule.LADDER_UNTIL, placed, self.betas))
        if self.fit and draws:
            # At worst the cold rung is a random walk.
            weight = jnp.minimum(tempered.scans / len(self.fit.proposal.in_user_units) / 3, 1)
            new = new.replace(
                fit=self.fit.end_window(draws, window, chains * window.steps * weight)
            )
        if self.scans is None:
            return new
        trips = (record.round_trips / record.scans).mean()
        # Warm-up is for finding modes, so it has a round trip a step, which many chains may share.
        searching = max(min(4 / chains, 1), 0.25) / trips
        drawing = jnp.maximum(tempered.trips_a_step * searching, 1 / (2 * trips + means["leaps"]))
        scans = jnp.minimum(jnp.where(window.end < 1, searching, drawing), tempered.most_scans)
        scans = jnp.ceil(scans).astype(np.uint32)
        return new.replace(scans=jnp.where(window.end < schedule.SCANS_FROM, self.scans, scans))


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
    for name, part in moves(sampler):
        if not (traits := part.traits()).reads_density:
            raise ValueError(
                f"Tempered cannot heat {traits.label}{f' (block {name})' if name else ''}: it "
                "does not read the log-density, so every rung would sample the cold target. Use a "
                "sampler that does, such as jm.Metropolis() or jm.Enumerate()."
            )
