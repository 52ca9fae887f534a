"""Independent proposals from a mixture that warm-up fits to the draws of all chains."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import chart as charts
from jmcmc.adaptation import mixture as mixtures
from jmcmc.core import random
from jmcmc.core.accept import accept
from jmcmc.core.pytree import Frozen, PyTree, select, take
from jmcmc.core.sampler import Window
from jmcmc.core.state import State
from jmcmc.core.target import Target, float_dtype
from jmcmc.samplers.unconstrained import at, here

_ARCHIVED = 1024
# What a draw is still worth after another window has passed.
_FADING = 0.85
# Before this much of warm-up, chains are still on their way in.
_FIRST_FIT = 0.25


class Sighting(NamedTuple):
    """A draw, and its log-density in unconstrained coordinates."""

    views: charts.Views
    logdensity: Any


class Leaps(Frozen):
    """The proposal, which moves the states of `Unconstrained` samplers.

    Attributes:
        mixture: over the coordinates of `chart`.
        chart: which entries are taken in the user's units.
        ready: whether there has been a fit. Until then nothing leaps.
        archive: in warm-up, past draws, and how many independent draws each is worth.
    """

    mixture: mixtures.Mixture
    chart: Any
    ready: Any
    archive: tuple[Sighting, Any] | None

    @classmethod
    def begin(cls, target: Target, position: PyTree) -> Self | None:
        """`None` where they cannot help: on discrete leaves, or in many dimensions."""
        dimension, dtype = target.dimension(position), float_dtype(position)
        discrete = any(support.is_discrete for support, _ in target.leaves(position))
        if discrete or not 0 < dimension <= mixtures.MOST_COORDINATES:
            return None
        points, zeros = np.zeros((_ARCHIVED, dimension), dtype), np.zeros(_ARCHIVED, dtype)
        archive = Sighting(charts.Views(points, points, points), zeros), zeros
        mixture = mixtures.Mixture.standard(dimension, dtype)
        return cls(mixture, np.zeros(dimension, bool), np.zeros((), bool), archive)

    def move(
        self, key: jax.Array, target: Target, state: State, leaping: Any, jump: Any = 0
    ) -> State:
        """A leap, or else the symmetric `jump`, for one evaluation of the log-density."""

        def log_q(coordinates: jax.Array) -> jax.Array:
            views = charts.views(target, state.position, coordinates)
            point, log_jacobian = views.charted(self.chart)
            return self.mixture.logdensity(point) + log_jacobian

        current = here(state)
        drawn = self.mixture.draw(random.fold(key, 0))
        drawn = charts.unchart(target, state.position, drawn, self.chart)
        backward, forward = jax.vmap(log_q)(jnp.stack([current.coordinates, drawn]))
        coordinates, correction = select(
            leaping, (drawn, backward - forward), (current.coordinates + jump, 0)
        )
        proposal = target.point(coordinates, state.position)
        correction += proposal.log_jacobian - current.log_jacobian
        return accept(key, state, at(state, proposal), correction)

    def learn(self, history: Sighting, window: Window, effective: jax.Array) -> Self:
        """From a window's history, with axes (chain, row), worth `effective` independent draws."""
        new = self.replace(archive=self._archived(history, window, effective))
        return jax.lax.cond(window.end >= _FIRST_FIT, Leaps._refitted, lambda same: same, new)

    def _refitted(self) -> Self:
        assert self.archive is not None
        draws, worth = self.archive
        dimension = len(self.chart)
        heights = jnp.where(worth > 0, draws.logdensity, -np.inf)
        heights -= heights.max()
        # Draws far below the best were on their way in, or are stranded.
        worth = jnp.where(heights > -12 - 3 * dimension, worth, 0)
        chart = charts.choose(draws.views, worth)
        points, log_jacobians = draws.views.charted(chart)
        mixture = mixtures.fit(points, heights - log_jacobians, worth)
        usable = jnp.isfinite(mixture.inverses).all() & (worth.sum() > dimension)
        mixture, chart = select(usable, (mixture, chart), (self.mixture, self.chart))
        return type(self)(mixture, chart, self.ready | usable, self.archive)

    def _archived(self, history: Sighting, window: Window, effective: Any) -> tuple[Sighting, Any]:
        """The archive, with the window's latest draws in place of its oldest."""
        assert self.archive is not None
        draws, worth = self.archive
        chains, slots = len(history.logdensity), jnp.arange(_ARCHIVED)
        seen = chains * window.filled.sum()
        count = jnp.minimum(seen, _ARCHIVED // 2)
        row, chain = jnp.divmod(seen - 1 - jnp.minimum(slots, count - 1), chains)
        new = take(history, (chain, row)), jnp.full_like(worth, jnp.minimum(effective / seen, 1))
        index = jnp.where(slots < count, slots, _ARCHIVED + slots - count)
        return jax.tree.map(
            lambda new, old: jnp.concatenate([new.astype(old.dtype), old])[index],
            new,
            (draws, _FADING * worth),
        )

    def end_tuning(self) -> Self:
        return self.replace(archive=None)


def sighting(target: Target, state: State) -> Sighting:
    point = here(state)
    views = charts.views(target, state.position, point.coordinates)
    return Sighting(views, point.logdensity + point.log_jacobian)
