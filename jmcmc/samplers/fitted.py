"""Random-walk Metropolis mixed with a fitted independence proposal (Giordani and Kohn 2010)."""

from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import random_walk
from jmcmc.core import random
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.sampler import Cost, Sampler
from jmcmc.core.state import State
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree, select
from jmcmc.samplers.metropolis import Metropolis
from jmcmc.samplers.mixture_proposal import MixtureFit, MixtureProposal, ViewedDraw

# Some of each kind of step always remain: to see the fit improve, and for tails that it has missed.
_LEAST_SHARE, _MOST_SHARE = 0.05, 0.85


class FittedMetropolis(Metropolis):
    """For costly densities with no gradient: the most from one evaluation a step.

    Warm-up fits a mixture of t distributions to the draws of all chains. A step proposes from that
    or takes a tuned random-walk step, in shares that follow how often the mixture is accepted.
    Past 32 coordinates, or with discrete leaves, it is `Metropolis()`.
    """

    proposal: MixtureProposal | None = None
    share: jax.Array = None  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(proposal=None, share=None)

    def uses_mixture(self, key: jax.Array) -> jax.Array:
        """Whether the step with this key proposes from the mixture."""
        return random.uniform(key) < self.share

    def _jump(self, key: jax.Array, target: Target, state: State, jump: jax.Array) -> State:
        if self.proposal is None:
            return super()._jump(key, target, state, jump)
        return self.proposal.move(key, target, state, self.uses_mixture(key), jump)

    def adapter(self) -> Adapter:
        return _FittedAdapter(random_walk.RandomWalkAdapter())

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        steps = super().cost(target, position, chains).warmup
        # The mixture hastens warm-up where a few draws are enough to fit it.
        hastened = target.dimension(position) <= 8 and MixtureFit.start(target, position)
        return Cost(warmup=steps // 2 if hastened else steps)


class _FittedState(NamedTuple):
    """This window `tried` so many of the mixture's proposals, and `accepted` sums their chances."""

    walk: random_walk.RandomWalkState
    draw: ViewedDraw
    tried: jax.Array
    accepted: jax.Array


class _FittedAdapter(Adapter):
    walk: random_walk.RandomWalkAdapter
    fit: MixtureFit = None  # type: ignore[assignment]
    share: jax.Array = None  # type: ignore[assignment]

    def settings(self) -> Settings:
        proposal = self.fit and self.fit.proposal
        return self.walk.settings() | {"proposal": proposal, "share": self.share}

    def missing(self, sampler: Sampler) -> list[str]:
        return self.walk.missing(sampler)

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Adapter:
        walk, fit = self.walk.start(sampler, target, position), MixtureFit.start(target, position)
        return walk if fit is None else self.replace(walk=walk, fit=fit, share=np.float32(0))

    def init(self, sampler: Sampler, target: Target, state: State) -> _FittedState:
        walk, zero = self.walk.init(sampler, target, state), jnp.zeros((), np.float32)
        return _FittedState(walk, ViewedDraw.at(target, state), zero, zero)

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: _FittedState,
        window: Window,
    ) -> tuple[State, _FittedState]:
        state, walk = self.walk.step(sampler, key, target, state, adaptation.walk, window)
        used = cast(FittedMetropolis, sampler).uses_mixture(key)
        # The mixture's proposal says nothing about the size of the walk's steps.
        walk = select(used, adaptation.walk._replace(coordinates=walk.coordinates), walk)
        counts = adaptation.tried + used, adaptation.accepted + used * state.info.acceptance
        return state, _FittedState(walk, ViewedDraw.at(target, state), *counts)

    def end_window(
        self, sampler: Sampler, adaptation: _FittedState, history: _FittedState, window: Window
    ) -> tuple[Self, _FittedState]:
        walk, own = self.walk.end_window(sampler, adaptation.walk, history.walk, window)
        chains, dimension = own.coordinates.shape
        # Independent draws from a step of each kind. An accepted proposal is worth about a half.
        by_walk = random_walk.EFFICIENCY / dimension
        by_mixture = adaptation.accepted.sum() / jnp.maximum(adaptation.tried.sum(), 1) / 2
        effective = chains * window.steps * (by_walk + self.share * (by_mixture - by_walk))
        # A fit that is too narrow is often accepted, and only walking can widen it.
        most = jnp.where(window.end < 1, window.end / 2, _MOST_SHARE)
        share = jnp.clip(by_mixture / (by_mixture + by_walk), _LEAST_SHARE, most)
        fit = self.fit.end_window(history.draw, window, effective)
        share = jnp.where(fit.proposal.ready, share, 0).astype(np.float32)
        zeros = jnp.zeros_like(adaptation.tried)
        return type(self)(walk, fit, share), _FittedState(own, adaptation.draw, zeros, zeros)
