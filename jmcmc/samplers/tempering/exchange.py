"""Non-reversible parallel tempering (Syed, Bouchard-Côté, Deligiannidis and Doucet 2022)."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.adapter import Adapter, Settings, Window, with_settings
from jmcmc.core.check import Check
from jmcmc.core.sampler import Sampler, Traits, blank_info
from jmcmc.core.state import Info, State
from jmcmc.core.support import Real
from jmcmc.core.target import Block, Target
from jmcmc.core.wrapper import Stepped, Wrapper
from jmcmc.pytree import PyTree, select, static, take
from jmcmc.samplers.combinator import require_no_memory
from jmcmc.samplers.mixture_proposal import MixtureProposal
from jmcmc.samplers.tempering.reference import Reference
from jmcmc.samplers.tempering.replicas import Ladder, Record, Replicas, Rung, blend
from jmcmc.samplers.unconstrained import at


class ReplicaExchange(Wrapper):
    """The step on a given ladder. A scan moves every rung, then offers swaps to alternate pairs.

    Its one child has a copy for each rung, except a reference's, which is drawn afresh.

    Attributes:
        betas: the inverse temperatures, falling from 1.
        reference: the `Reference` that the hottest rung is drawn from, if any.
        scans: in a step, up to `most_scans`.
        proposal: the cold rung's further one, if any.
    """

    betas: jax.Array
    reference: Reference | None
    scans: jax.Array
    proposal: MixtureProposal | None
    rungs: int = static()
    most_scans: int = static(repr=False)

    def __init__(self) -> None:
        raise NotImplementedError

    def block(self, index: int, target: Target, position: PyTree) -> Block:
        # As a part of something larger, which is where tempering refuses to be.
        return super().block(index, target.replace(embed=lambda value: value), position)

    def copies(self, target: Target, position: PyTree) -> list[int]:
        return [self.rungs - (self.reference is not None)]

    def _base(self, target: Target, position: PyTree) -> jax.Array:
        """The reference's log-density, or that of a flat density in unconstrained coordinates."""
        if self.reference is not None:
            return self.reference.logdensity(position).astype(self.betas.dtype)
        total = jnp.zeros((), self.betas.dtype)
        for support, leaf in target.leaves(position):
            if not support.is_discrete:
                total -= support.constrain(support.unconstrain(leaf))[1]
        return total

    def _over_rungs(
        self, function: Callable[..., PyTree], target: Target, state: State, *rows: PyTree
    ) -> PyTree:
        """`function(copy, its target, its state, *row)` for each copy of the child."""

        def on_rung(settings: Settings, beta: jax.Array, replica: Replicas, *row: PyTree) -> PyTree:
            sampler = with_settings(self.samplers[0], settings)
            base, has_reference = functools.partial(self._base, target), self.reference is not None
            rung = target.derived(Rung(target.logdensity, beta, base, has_reference))
            logdensity = blend(beta, replica.target, replica.base)
            inner = State(replica.positions, logdensity, state.count, blank_info(sampler))
            return function(sampler, rung, sampler.init(rung, inner), *row)

        moved = take(
            (self.betas, state.memory.replicas), slice(*self.copies(target, state.position))
        )
        return jax.vmap(on_rung)(self.child_rows(0), *moved, *rows)

    def init_adaptation(self, target: Target, state: State, adapters: Sequence[Adapter]) -> PyTree:
        def init(sampler: Sampler, rung: Target, inner: State, adapter: Adapter) -> PyTree:
            return adapter.init(sampler, rung, inner)

        return (self._over_rungs(init, target, state, adapters[0]),)

    def advance(
        self,
        key: jax.Array,
        target: Target,
        stepped: Stepped,
        adapters: Sequence[Adapter],
        window: Window,
    ) -> Stepped:
        state, (adaptation,) = stepped
        (copies,) = self.copies(target, state.position)
        free = [s.is_discrete or isinstance(s, Real) for s, _ in target.leaves(state.position)]
        has_base = self.reference is not None or not all(free)

        def move(
            sampler: Sampler,
            rung: Target,
            inner: State,
            key: jax.Array,
            adapter: Adapter,
            row: PyTree,
        ) -> PyTree:
            inner, row = adapter.step(sampler, key, rung, inner, row, window)
            position, beta = inner.position, rung.logdensity.beta
            # Beside a base, a tiny beta's share of the rung's log-density is lost in rounding.
            logdensity = target(position) if has_base else inner.logdensity / beta
            return (position, logdensity, self._base(target, position)), inner.info, row

        def scan(number: jax.Array, stepped: Stepped) -> Stepped:
            state, adaptation = stepped
            replicas, odd, record = state.memory.replicas, state.memory.odd, state.memory.record
            keys = jax.vmap(lambda use: random.fold(key, number, use))(jnp.arange(copies + 3))
            state = state.replace(count=(count * self.scans + number).astype(np.uint32))
            rows = keys[:copies], adapters[0], adaptation
            moved, infos, adaptation = self._over_rungs(move, target, state, *rows)
            replicas = replicas.with_row(slice(copies), *moved)
            # Only the cold rung's faults count: the rest go where the model may make no sense.
            info = state.info.then(take(infos, 0))
            if self.reference is not None:
                replicas, faults = self.reference.renew(keys[-3], target, replicas)
                info = _flagged_within(info, faults)
            replicas, accepted = self._from_mixture(keys[-2], target, replicas)
            measures = {**self.measure(replicas, record), "leaps": accepted}
            replicas, returned = replicas.swap(keys[-1], self.betas, odd)
            ladder = Ladder(replicas, ~odd, record.add(measures, returned))
            return state.replace(info=info, memory=ladder), adaptation

        count, blank = state.count, state.replace(info=blank_info(self))
        state, adaptation = jax.lax.fori_loop(np.uint32(0), self.scans, scan, (blank, adaptation))
        cold = take(state.memory.replicas, 0)
        state = state.replace(position=cold.positions, logdensity=cold.target, count=count)
        return state, (adaptation,)

    def _from_mixture(
        self, key: jax.Array, target: Target, replicas: Replicas
    ) -> tuple[Replicas, jax.Array]:
        """The replicas after the cold one's mixture proposal, and the chance of its acceptance."""
        if self.proposal is None:
            return replicas, jnp.zeros((), np.float32)
        point = target.locate(take(replicas.positions, 0), replicas.target[0])
        cold, ready = (
            at(State(None, point.logdensity, jnp.uint32(0), Info.of(False, 0)), point),
            self.proposal.ready,
        )
        cold = self.proposal.move(key, target, cold, ready)
        row = cold.position, cold.logdensity, self._base(target, cold.position)
        return replicas.with_row(0, *row), cold.info.acceptance * ready

    def measure(self, replicas: Replicas, record: Record | None) -> dict[str, jax.Array]:
        """What each chain averages over its scans. `record` is its record so far, if any."""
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
            replicas = jax.tree.map(stacked, cold)
            measures = {**self.measure(replicas, None), "leaps": jnp.float32(0)}
            ladder = Ladder(replicas, no, Record.blank(measures))
        else:
            replicas = jax.vmap(replica)(ladder.replicas.positions, ladder.replicas.cooling)
            ladder = ladder.replace(replicas=replicas.with_row(0, *cold[:3]))
        sampler = with_settings(self.samplers[0], take(self.child_rows(0), 0))
        inner = sampler.init(target, state.replace(memory=None))
        require_no_memory(sampler, inner, "Tempered")
        return state.replace(memory=ladder).flagged(inner.info.faults)

    def traits(self) -> Traits:
        label, parts, *_ = with_settings(self.samplers[0], self.child_rows(0)).traits()
        own = {"label": f"Tempered {label}", "compares_densities": True, "tempered": True}
        return super().traits()._replace(parts=parts, **own)  # type: ignore[arg-type]

    def report(self, memory: Ladder) -> Iterator[Check]:
        return memory.record.checks(self.proposal is not None)


def _flagged_within(info: Info, faults: jax.Array) -> Info:
    """Faults are tallied by block, so set these in every part."""
    parts = {name: _flagged_within(part, faults) for name, part in info.parts.items()}
    return info.replace(faults=info.faults | faults, parts=parts)
