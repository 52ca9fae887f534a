"""What each chain counts about all its steps, recorded or not."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.core.kernel import Kernel
from jmcmc.core.sampler import move_infos, moves
from jmcmc.core.state import Fault, State
from jmcmc.pytree import Array, Frozen, PyTree, select

COUNTED = (Fault.NAN_PROPOSAL, Fault.DIVERGENT, Fault.TREE_DEPTH, Fault.AT_EDGE)
# Past about this many steps, a float32 mean would round their contributions away.
_LONGEST_MEAN = np.float32(2**18)


class SamplerStatistics(Frozen):
    """Totals for one chain.

    Attributes:
        turns: for each sampler inside the combinators, the steps in which it had a turn.
        acceptance: its mean acceptance probability, which in very long runs favours recent steps.
        faults: all the `Fault` bits that it set.
        counts: how many steps had each fault in `COUNTED`.
        before_nan: the position and step count from which a NaN was last proposed.
    """

    turns: tuple[Array, ...]
    acceptance: tuple[Array, ...]
    faults: tuple[Array, ...]
    counts: tuple[Array, ...]
    before_nan: tuple[PyTree, Array] | None

    @classmethod
    def blank(cls, kernel: Kernel, states: State) -> Self:
        """For all chains."""

        def zeros(dtype: DTypeLike, count: int) -> tuple[Array, ...]:
            return (np.zeros(len(states.count), dtype),) * count

        parts, watched = list(moves(kernel.sampler)), kernel.sampler.traits().compares_densities
        return cls(
            zeros(np.uint32, len(parts)),
            zeros(np.float32, len(parts)),
            zeros(np.uint16, len(parts)),
            zeros(np.uint32, len(COUNTED)),
            (states.position, states.count) if watched else None,
        )

    def add(self, kernel: Kernel, before: State, after: State) -> Self:
        infos = list(move_infos(kernel.sampler, after.info))
        turns = [old + (info.steps > 0) for old, info in zip(self.turns, infos, strict=True)]
        spans = [jnp.minimum(count.astype(np.float32), _LONGEST_MEAN) for count in turns]
        acceptance = [
            mean + jnp.where(info.steps > 0, (info.acceptance - mean) / span, 0)
            for mean, span, info in zip(self.acceptance, spans, infos, strict=True)
        ]
        faults = [old | info.faults for old, info in zip(self.faults, infos, strict=True)]
        if after.logdensity is not None:
            faults[0] |= Fault.IMPOSSIBLE.when(~jnp.isfinite(after.logdensity))
        seen = after.info.faults
        for support, leaf in kernel.target.leaves(after.position):
            seen |= Fault.AT_EDGE.when(support.at_edge(leaf))
        counts = [old + fault.among(seen) for old, fault in zip(self.counts, COUNTED, strict=True)]
        before_nan = self.before_nan and select(
            Fault.NAN_PROPOSAL.among(seen), (before.position, before.count), self.before_nan
        )
        return type(self)(tuple(turns), tuple(acceptance), tuple(faults), tuple(counts), before_nan)

    def count(self, fault: Fault) -> Array:
        """For each chain, in how many steps `fault` happened."""
        return self.counts[COUNTED.index(fault)]
