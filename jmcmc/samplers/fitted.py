"""Random-walk Metropolis mixed with a fitted independence proposal (Giordani and Kohn 2010)."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.pytree import PyTree, select
from jmcmc.core.sampler import Window
from jmcmc.core.state import State
from jmcmc.core.target import Target
from jmcmc.samplers import metropolis
from jmcmc.samplers.leaps import Leaps, Sighting, sighting

# Some walking always remains, for the tails that the fit has missed.
_FEWEST_LEAPS, _MOST_LEAPS = 0.05, 0.85


class Notes(NamedTuple):
    """`tried` counts this window's leaps, and `landed` sums their acceptance probabilities."""

    walk: metropolis.Notes
    sighting: Sighting
    tried: jax.Array
    landed: jax.Array


class FittedMetropolis(metropolis.Metropolis):
    """For costly densities with no gradient: the most from one evaluation a step.

    Warm-up fits a mixture of t distributions to the draws of all chains. A step proposes from that
    or takes a tuned random-walk step, in shares that follow how often the mixture is accepted.
    Past 32 coordinates, or with discrete leaves, it is `Metropolis()`.
    """

    leaps: Leaps | None = None
    share: Any = None

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(leaps=None, share=None)

    def _is_leaping(self, key: jax.Array) -> jax.Array:
        return random.uniform(key) < self.share

    def _move(self, key: jax.Array, target: Target, state: State, jump: jax.Array) -> State:
        if self.leaps is None:
            return super()._move(key, target, state, jump)
        return self.leaps.move(key, target, state, self._is_leaping(key), jump)

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        steps = super().warmup_steps(target, position, chains)
        # Leaps hasten warm-up where a few draws are enough to fit them.
        hastened = target.dimension(position) <= 8 and Leaps.begin(target, position) is not None
        return steps // 2 if hastened else steps

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        if self.scale is not None:
            return self
        leaps = Leaps.begin(target, position)
        return super().begin_tuning(target, position).replace(leaps=leaps, share=np.float32(0))

    def notes(self, target: Target, state: State) -> Any:
        walk, zero = super().notes(target, state), jnp.zeros((), np.float32)
        return (
            walk
            if walk is None or self.leaps is None
            else Notes(walk, sighting(target, state), zero, zero)
        )

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> tuple[State, Any]:
        if not isinstance(notes, Notes):
            return super().explore(key, target, state, notes, window)
        state, walk = super().explore(key, target, state, notes.walk, window)
        leapt = self._is_leaping(key)
        # A leap says nothing about the size of the walk's steps.
        walk = select(leapt, notes.walk._replace(coordinates=walk.coordinates), walk)
        landed = notes.landed + leapt * state.info.acceptance
        return state, Notes(walk, sighting(target, state), notes.tried + leapt, landed)

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        if self.leaps is None or not self.tuning:
            return super().pool(notes, history, window)
        new, walk = super().pool(notes.walk, history.walk, window)
        chains, dimension = walk.coordinates.shape
        # Independent draws from a step of each kind. A leap that lands is worth about half of one.
        walking = 0.3 / dimension
        leaping = notes.landed.sum() / jnp.maximum(notes.tried.sum(), 1) / 2
        effective = chains * window.steps * (walking + self.share * (leaping - walking))
        # A fit that is too narrow is often accepted, and only walking can widen it.
        most = jnp.where(window.end < 1, window.end / 2, _MOST_LEAPS)
        share = jnp.clip(leaping / (leaping + walking), _FEWEST_LEAPS, most)
        leaps = self.leaps.learn(history.sighting, window, effective)
        new = new.replace(leaps=leaps, share=jnp.where(leaps.ready, share, 0).astype(np.float32))
        zeros = jnp.zeros_like(notes.tried)
        return new, Notes(walk, notes.sighting, zeros, zeros)

    def end_tuning(self) -> Self:
        return super().end_tuning().replace(leaps=self.leaps and self.leaps.end_tuning())
