"""Moves of the user's own may keep the chains on a part of the support that only they know.

They may conserve a total, wrap round a box or stay on a sphere. If that part moves with the
parameters, the log-density does not show it.
"""

from typing import NamedTuple

import jax

from jmcmc.core.kernel import Kernel
from jmcmc.core.sampler import is_built_in, samplers_in
from jmcmc.core.wrapper import unconstrained_leaves
from jmcmc.gradients.branches import NOTHING, PARAMETERS, POSITION, Source, mark, union
from jmcmc.pytree import PyTree, is_float
from jmcmc.tracing.staging import Staged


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
        inner = [part.traits() for part in samplers_in(kernel.sampler)]
        local = (traits.proposal for traits in inner if not traits.independent)
        proposals = [proposal for proposal in local if isinstance(proposal, Staged)]
        if starts is None or (is_built_in(kernel.sampler) and not proposals):
            return cls([], proposals)
        leaves = zip(kernel.target.leaves(starts), with_density(kernel, example), strict=True)
        return cls(
            [x for (s, x), has_density in leaves if not (s.is_discrete or has_density)], proposals
        )

    def faults(self, varied: list[bool]) -> tuple[list[bool], list[bool]]:
        """For each leaf: whether it is in a start, and whether it wraps or cuts off a proposal."""
        flags: Reach = jax.tree.structure(self).unflatten(varied)
        folded = [False] * len(self.starts)
        for proposal, own in zip(self.proposals, flags.proposals, strict=True):
            folded += [_folds(proposal, own.data)] * len(own.data)
        return [n < len(self.starts) for n in range(len(varied))], folded


def with_density(kernel: Kernel, example: PyTree) -> tuple[bool, ...]:
    """For each leaf, whether its draws are known to have a density over its whole support."""
    return tuple(jax.tree.leaves(unconstrained_leaves(kernel.sampler, kernel.target, example)))


def _folds(proposal: Staged, varied: tuple[bool, ...]) -> bool:
    closed = proposal.program.closed
    data = [PARAMETERS if flag else NOTHING for flag in varied]
    arguments = [POSITION if is_float(aval) else NOTHING for aval in closed.in_avals[len(data) :]]
    value = proposal.program.outputs.unflatten(mark(closed, data + arguments).results)[0]
    return bool(union(jax.tree.leaves(value)) & (Source.SUSPECT | Source.KINK))
