"""Moves of the user's own may keep the chains on a part of the support that only they know.

They may conserve a total, wrap round a box or stay on a sphere. If that part moves with the
parameters, the log-density does not show it.
"""

from typing import NamedTuple

import jax

from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import PyTree, is_float
from jmcmc.core.sampler import moves
from jmcmc.core.staging import Staged
from jmcmc.gradients.branches import NOTHING, PARAMETERS, POSITION, Source, mark, union
from jmcmc.samplers.proposals import Independence, MetropolisHastings, SymmetricProposal
from jmcmc.samplers.ratio import RatioMetropolis


class Reach(NamedTuple):
    """What decides where the chains can go, besides the target.

    Attributes:
        starts: the leaves of the start that the chains may never forget.
        proposals: the user's functions whose first result is a step from the present value.
    """

    starts: list[jax.Array]
    proposals: list[Staged]

    @classmethod
    def of(cls, kernel: Kernel, example: PyTree, starts: PyTree) -> "Reach":
        """`starts` is `None` if they are known to hold nothing of the parameters."""
        parts = [part for _, part, _ in moves(kernel.sampler)]
        local = SymmetricProposal | MetropolisHastings
        proposals = [
            *(p.propose for p in parts if isinstance(p, local) and not isinstance(p, Independence)),
            *(p.move for p in parts if isinstance(p, RatioMetropolis)),
        ]
        built_in = all(type(part).__module__.startswith("jmcmc.") for part in parts)
        if starts is None or (built_in and not proposals):
            return cls([], proposals)
        leaves = zip(kernel.target.leaves(starts), roaming(kernel, example), strict=True)
        return cls([x for (s, x), roams in leaves if not (s.is_discrete or roams)], proposals)

    def faults(self, varied: list[bool]) -> tuple[list[bool], list[bool]]:
        """For each leaf: whether it is in a start, and whether it wraps or cuts off a proposal."""
        flags: Reach = jax.tree.structure(self).unflatten(varied)
        folded = [False] * len(self.starts)
        for proposal, own in zip(self.proposals, flags.proposals, strict=True):
            folded += [_folds(proposal, own.data)] * len(own.data)
        return [n < len(self.starts) for n in range(len(varied))], folded


def roaming(kernel: Kernel, example: PyTree) -> tuple[bool, ...]:
    """For each leaf, whether its draws are known to have a density over its whole support."""
    return tuple(jax.tree.leaves(kernel.sampler.roams(kernel.target, example)))


def _folds(proposal: Staged, varied: tuple[bool, ...]) -> bool:
    closed = proposal.program.closed
    data = [PARAMETERS if flag else NOTHING for flag in varied]
    arguments = [POSITION if is_float(aval) else NOTHING for aval in closed.in_avals[len(data) :]]
    value = proposal.program.outputs.unflatten(mark(closed, data + arguments).results)[0]
    return bool(union(jax.tree.leaves(value)) & (Source.SUSPECT | Source.KINK))
