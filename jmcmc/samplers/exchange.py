"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022)."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.pytree import PyTree, select, static, take
from jmcmc.core.sampler import (
    Sampler,
    Verdict,
    Window,
    blank_info,
)
from jmcmc.core.state import Info, State
from jmcmc.core.support import Real
from jmcmc.core.target import Target
from jmcmc.samplers.combinator import require_no_memory
from jmcmc.samplers.leaps import Leaps
from jmcmc.samplers.replicas import Ladder, Record, Replicas, Rung, blend
from jmcmc.samplers.unconstrained import at


class ReplicaExchange(Sampler):
    """The step on a given ladder. A scan moves every rung, then offers swaps to alternate pairs.

    Attributes:
        sampler: what moves a rung.
        betas: the inverse temperatures, falling from 1.
        reference: the `Reference` that the hottest rung is drawn from, if any.
        scans: in a step, up to `most_scans`.
        leaps: the cold rung's further proposal, if any.
        stacked: whether `sampler` holds a row of settings for each rung that it moves.
    """

    sampler: Any
    betas: Any
    reference: Any
    scans: Any
    leaps: Leaps | None
    rungs: int | None = static()
    most_scans: int | None = static(repr=False)
    stacked: bool = static(repr=False)

    def _cold_sampler(self) -> Sampler:
        return take(self.sampler, 0) if self.stacked else self.sampler

    def _base(self, target: Target, position: PyTree) -> jax.Array:
        """The reference's log-density, or that of a flat density in unconstrained coordinates."""
        if self.reference is not None:
            return self.reference.logdensity(position).astype(self.betas.dtype)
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

    def _advance(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window | None
    ) -> tuple[State, Any]:
        free = [s.is_discrete or isinstance(s, Real) for s, _ in target.leaves(state.position)]
        has_base = self.reference is not None or not all(free)

        def move(sampler: Sampler, rung: Target, inner: State, key: jax.Array, row: Any) -> Any:
            if window is None:
                inner = sampler.step(key, rung, inner)
            else:
                inner, row = sampler.explore(key, rung, inner, row, window)
            position, beta = inner.position, rung.logdensity.beta
            # Beside a base, a tiny beta's share of the rung's log-density is lost in rounding.
            logdensity = target(position) if has_base else inner.logdensity / beta
            return (position, logdensity, self._base(target, position)), inner.info, row

        def scan(number: jax.Array, walk: tuple[State, Any]) -> tuple[State, Any]:
            (state, notes), warm = walk, self._warm_rungs()
            replicas, odd, record = state.memory
            keys = jax.vmap(lambda use: random.fold(key, number, use))(jnp.arange(warm + 3))
            state = state.replace(count=(count * self.scans + number).astype(np.uint32))
            moved, infos, notes = self._over_rungs(move, target, state, keys[:warm], notes)
            replicas = replicas.with_row(slice(warm), *moved)
            # Only the cold rung's faults count: the rest go where the model may make no sense.
            info = state.info.then(take(infos, 0))
            if self.reference is not None:
                replicas, faults = self.reference.renew(keys[-3], target, replicas)
                info = _flagged_within(info, faults)
            replicas, landing = self._leap(keys[-2], target, replicas)
            measures = {**self.measure(replicas, record), "leaps": landing}
            replicas, returned = replicas.swap(keys[-1], self.betas, odd)
            ladder = Ladder(replicas, ~odd, record.add(measures, returned))
            return state.replace(info=info, memory=ladder), notes

        count, walk = state.count, (state.replace(info=blank_info(self)), notes)
        state, notes = jax.lax.fori_loop(np.uint32(0), self.scans, scan, walk)
        cold = take(state.memory.replicas, 0)
        return state.replace(position=cold.positions, logdensity=cold.target, count=count), notes

    def _leap(self, key: jax.Array, target: Target, replicas: Replicas) -> tuple[Replicas, Any]:
        """The replicas after the cold one's leap, and the probability that it was accepted."""
        if self.leaps is None:
            return replicas, jnp.zeros((), np.float32)
        point = target.locate(take(replicas.positions, 0), replicas.target[0])
        cold, ready = at(State(None, None, None, Info.of(False, 0)), point), self.leaps.ready
        cold = self.leaps.move(key, target, cold, ready)
        row = cold.position, cold.logdensity, self._base(target, cold.position)
        return replicas.with_row(0, *row), ready * cold.info.acceptance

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
            ladder = ladder._replace(
                record=Record.blank({**self.measure(ladder.replicas, None), "leaps": np.float32(0)})
            )
        sampler = self._cold_sampler()
        inner = sampler.init(target, state.replace(memory=None))
        require_no_memory(sampler, inner, "Tempered")
        return state.replace(memory=ladder).flagged(inner.info.faults)

    def resume(self, memory: Any) -> Ladder | None:
        fits = isinstance(memory, Ladder) and len(memory.replicas.target) == self.rungs
        return memory._replace(record=None) if fits else None

    def promote(self, target: Target, position: PyTree) -> PyTree:
        return self.sampler.promote(target, position)

    def roams(self, target: Target, position: PyTree) -> PyTree:
        return self.sampler.roams(target, position)

    def effort(self, target: Target, position: PyTree) -> int:
        turns = (self.most_scans or 1) * (self.rungs or 1)
        return turns * (self.sampler.effort(target, position) + 1)

    def parts(self) -> dict[str, Sampler]:
        return self.sampler.parts()

    def describe(self) -> str:
        return f"Tempered {self.sampler.describe()}"

    def verdicts(self, memory: Ladder) -> Iterator[Verdict]:
        yield memory.record.verdict()

    def remarks(self, memory: Ladder) -> Iterator[str]:
        yield f"Tempered: {self.rungs} rungs, {memory.record.describe()}"


def _flagged_within(info: Info, faults: jax.Array) -> Info:
    """Faults are tallied by block, so set these in every part."""
    parts = {name: _flagged_within(part, faults) for name, part in info.parts.items()}
    return info.replace(faults=info.faults | faults, parts=parts)
