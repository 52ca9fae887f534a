"""An independence proposal from a mixture that warm-up fits to the draws of all chains."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.adaptation import mixture as mixtures
from jmcmc.adaptation import parameterisation, schedule
from jmcmc.core import random
from jmcmc.core.accept import accept
from jmcmc.core.adapter import Window
from jmcmc.core.state import State
from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import Array, Frozen, PyTree, select, take
from jmcmc.samplers.unconstrained import at, here

# As many as a Gaussian in 32 dimensions needs, at two draws for each parameter.
_ARCHIVED = 1024
# A draw's weight after another window has passed. It halves in four windows.
_FADING = 0.85


class MixtureProposal(Frozen):
    """It moves the states of `Unconstrained` samplers.

    Attributes:
        in_user_units: the entries that `mixture` takes so. The rest are unconstrained.
        ready: whether there has been a fit.
    """

    mixture: mixtures.StudentMixture
    in_user_units: Array
    ready: Array

    def move(
        self, key: jax.Array, target: Target, state: State, is_used: Array, jump: ArrayLike = 0
    ) -> State:
        """This proposal, or else the symmetric `jump`, for one evaluation of the log-density."""

        def log_q(coordinates: jax.Array) -> jax.Array:
            views = parameterisation.views(target, state.position, coordinates)
            point, log_jacobian = views.parameterised(self.in_user_units)
            return self.mixture.logdensity(point) + log_jacobian

        current = here(state)
        drawn = self.mixture.draw(random.fold(key, 0))
        drawn = parameterisation.unconstrain(target, state.position, drawn, self.in_user_units)
        backward, forward = jax.vmap(log_q)(jnp.stack([current.coordinates, drawn]))
        coordinates, correction = select(
            is_used, (drawn, backward - forward), (current.coordinates + jump, 0)
        )
        proposal = target.point(coordinates, state.position)
        correction += proposal.log_jacobian - current.log_jacobian
        return accept(key, state, at(state, proposal), correction)


class ViewedDraw(NamedTuple):
    """A draw in both parameterisations, and its log-density in unconstrained coordinates."""

    views: parameterisation.Views
    logdensity: Array

    @classmethod
    def at(cls, target: Target, state: State) -> Self:
        point = here(state)
        views = parameterisation.views(target, state.position, point.coordinates)
        return cls(views, point.logdensity + point.log_jacobian)


class MixtureFit(Frozen):
    """A proposal, the past draws that it is fitted to, and their effective sample sizes."""

    proposal: MixtureProposal
    draws: ViewedDraw
    weights: Array

    @classmethod
    def start(cls, target: Target, position: PyTree) -> Self | None:
        """`None` where it cannot help: on discrete leaves, or in many dimensions."""
        dimension, dtype = target.dimension(position), float_dtype(position)
        discrete = any(support.is_discrete for support, _ in target.leaves(position))
        if discrete or not 0 < dimension <= mixtures.MOST_COORDINATES:
            return None
        points, zeros = np.zeros((_ARCHIVED, dimension), dtype), np.zeros(_ARCHIVED, dtype)
        mixture = mixtures.StudentMixture.standard(dimension, dtype)
        proposal = MixtureProposal(mixture, np.zeros(dimension, bool), np.zeros((), bool))
        return cls(
            proposal, ViewedDraw(parameterisation.Views(points, points, points), zeros), zeros
        )

    def end_window(self, history: ViewedDraw, window: Window, effective: jax.Array) -> Self:
        """From a window's history, with axes (chain, row), worth `effective` independent draws."""
        new = type(self)(self.proposal, *self._archived(history, window, effective))
        is_due = window.end >= schedule.MIXTURE_FROM
        return jax.lax.cond(is_due, MixtureFit._refitted, lambda same: same, new)

    def _refitted(self) -> Self:
        old, dimension = self.proposal, len(self.proposal.in_user_units)
        heights = jnp.where(self.weights > 0, self.draws.logdensity, -np.inf)
        heights -= heights.max()
        # Draws far below the best were on their way in, or are stranded.
        weights = jnp.where(heights > -12 - 3 * dimension, self.weights, 0)
        in_user_units = parameterisation.choose(self.draws.views, weights)
        points, log_jacobians = self.draws.views.parameterised(in_user_units)
        mixture = mixtures.fit(points, heights - log_jacobians, weights)
        usable = jnp.isfinite(mixture.inverses).all() & (weights.sum() > dimension)
        new = MixtureProposal(mixture, in_user_units, usable)
        return self.replace(proposal=select(usable, new, old))

    def _archived(
        self, history: ViewedDraw, window: Window, effective: jax.Array
    ) -> tuple[ViewedDraw, jax.Array]:
        """The draws and weights, with the window's latest in place of the oldest."""
        chains, slots = len(history.logdensity), jnp.arange(_ARCHIVED)
        seen = chains * window.filled.sum()
        count = jnp.minimum(seen, _ARCHIVED // 2)
        row, chain = jnp.divmod(seen - 1 - jnp.minimum(slots, count - 1), chains)
        weights = jnp.full_like(self.weights, jnp.minimum(effective / seen, 1))
        index = jnp.where(slots < count, slots, _ARCHIVED + slots - count)
        return jax.tree.map(
            lambda new, old: jnp.concatenate([new.astype(old.dtype), old])[index],
            (take(history, (chain, row)), weights),
            (self.draws, _FADING * self.weights),
        )
