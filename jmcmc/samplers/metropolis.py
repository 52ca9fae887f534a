"""Random-walk Metropolis (Metropolis, Rosenbluth, Rosenbluth, Teller and Teller 1953)."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmcmc.adaptation import metric as metrics
from jmcmc.adaptation.random_walk import RandomWalkAdapter
from jmcmc.core import random, settings
from jmcmc.core.adapter import Adapter
from jmcmc.core.sampler import Cost
from jmcmc.core.state import Fault, State
from jmcmc.core.support import Integer
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.samplers.proposals import SymmetricProposal
from jmcmc.samplers.unconstrained import Unconstrained, per_coordinate


class Metropolis(Unconstrained):
    """Propose symmetrically, and accept with the ratio of the densities.

    Args:
        scale: the sd of a Gaussian step in unconstrained coordinates: a number, or shaped like
            the position. Left out, warm-up learns it, with a covariance. Steps on discrete leaves
            are rounded.
        propose: in place of that, your own symmetric `propose(key, x)`, in your own units.
    """

    scale: PyTree = None
    metric: metrics.Metric | None = None
    moves_discrete: ClassVar[bool] = True

    def __new__(cls, scale: PyTree = None, propose: Callable[..., Any] | None = None) -> Any:
        if propose is None:
            return super().__new__(cls)
        if scale is not None:
            raise ValueError("Metropolis takes a scale or your own propose, but got both.")
        return SymmetricProposal(propose)

    def __init__(self, scale: PyTree = None, propose: None = None) -> None:
        if callable(scale):
            raise TypeError("scale must be a number. For a function, write Metropolis(propose=f).")
        vars(self).update(scale=settings.positive(scale, "scale"), metric=None)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self.move(key, target, state, 1)

    def move(self, key: jax.Array, target: Target, state: State, factor: ArrayLike) -> State:
        """A step whose jump is multiplied by `factor`."""
        coordinates = self.coordinates(state)
        white = random.normal(key, coordinates.shape, coordinates.dtype)
        jump = self.scale * (white if self.metric is None else self.metric.matvec(white))
        return self._jump(key, target, state, factor * jump)

    def _jump(self, key: jax.Array, target: Target, state: State, jump: jax.Array) -> State:
        jump = target.whole_where_discrete(jump, state.position)
        state = self.offer(key, target, state, self.coordinates(state) + jump)
        # Coordinates are floats, which skip whole numbers past this.
        exact = 2.0 ** (jnp.finfo(jump.dtype).nmant + 1)
        for support, leaf in target.leaves(state.position):
            if isinstance(support, Integer) and support.count is None:
                state = state.flagged(Fault.AT_EDGE.when((abs(leaf) >= exact).any()))
        return state

    def bind(self, target: Target, position: PyTree) -> Self:
        bound = super().bind(target, position)
        if self.scale is None:
            return bound
        return bound.replace(scale=per_coordinate(self.scale, target, position, "scale"))

    def adapter(self) -> Adapter:
        return RandomWalkAdapter()

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        return Cost(warmup=min(600 + 400 * target.dimension(position), 20_000))
