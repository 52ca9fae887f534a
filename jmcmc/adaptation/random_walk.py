"""Tune the scale and the covariance of a Gaussian random walk."""

from typing import NamedTuple, Protocol, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import covariance, schedule
from jmcmc.adaptation import metric as metrics
from jmcmc.adaptation.step_size import RobbinsMonro
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import PyTree, select

# On a d-dimensional Gaussian the best step is `_BEST_STEP / sqrt(d)`. It is accepted at a rate that
# falls from 0.44 to 0.234, and is worth about 0.3 / d independent draws (Gelman, Roberts and Gilks
# 1996).
_BEST_STEP, _BEST_ACCEPTANCE, _BEST_ACCEPTANCE_IN_1D = 2.38, 0.234, 0.44
EFFICIENCY = 0.3
# One coordinate's scale is searched for at this acceptance, that of about 1.5 times the best step.
_SEARCH_ACCEPTANCE, _SEARCH_STEP = 0.3, 1.5 * _BEST_STEP
# With more coordinates, the longest warm-up gives each under four turns.
_MOST_SEARCHED = 1000


class Walker(Protocol):
    """What this adapter needs of its sampler: a step whose jump is multiplied by `factor`."""

    def move(self, key: jax.Array, target: Target, state: State, factor: jax.Array) -> State: ...


class RandomWalkState(NamedTuple):
    """`log_scales` are each coordinate's own, and `turn` is the next to move alone."""

    coordinates: jax.Array
    log_scales: jax.Array
    turn: jax.Array
    step_size: RobbinsMonro


class RandomWalkAdapter(Adapter):
    """It first moves one coordinate at a time, to find the units of each, and then all at once."""

    scale: jax.Array = None  # type: ignore[assignment]
    metric: metrics.Metric = None  # type: ignore[assignment]

    def settings(self) -> Settings:
        return {"scale": self.scale, "metric": self.metric}

    def missing(self, sampler: Sampler) -> list[str]:
        return ["Metropolis' scale"]

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        metric = metrics.identity(target, position, None, "diagonal")
        return self.replace(scale=np.ones((), float_dtype(position)), metric=metric)

    def init(self, sampler: Sampler, target: Target, state: State) -> RandomWalkState:
        vector = state.coordinates.vector
        step_size = RobbinsMonro.fresh(vector.dtype)
        return RandomWalkState(vector, jnp.zeros_like(vector), jnp.zeros((), np.int32), step_size)

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: RandomWalkState,
        window: Window,
    ) -> tuple[State, RandomWalkState]:
        _, log_scales, turn, step_size = adaptation
        dimension = len(log_scales)
        alone, chosen = _by_coordinate(window.start, dimension), jnp.arange(dimension) == turn
        factor = jnp.where(alone, chosen * jnp.exp(log_scales), step_size.factor)
        state = cast(Walker, sampler).move(key, target, state, factor)
        acceptance = state.info.acceptance
        change = jnp.where(alone & chosen, 2 * (acceptance - _SEARCH_ACCEPTANCE), 0)
        best = _BEST_ACCEPTANCE + (_BEST_ACCEPTANCE_IN_1D - _BEST_ACCEPTANCE) / dimension
        return state, RandomWalkState(
            state.coordinates.vector,
            jnp.clip(log_scales + change, -80, 80),  # Within the range of float32.
            jnp.where(turn + 1 < dimension, turn + 1, 0),
            select(alone, step_size, step_size.update(acceptance, best)),
        )

    def end_window(
        self,
        sampler: Sampler,
        adaptation: RandomWalkState,
        history: RandomWalkState,
        window: Window,
    ) -> tuple[Self, RandomWalkState]:
        chains, dimension = adaptation.coordinates.shape
        best = _BEST_STEP / dimension**0.5
        factor, factors = adaptation.step_size.pool(window)
        scale = self.scale * factor
        effective = chains * (1 + EFFICIENCY * window.steps / dimension)
        metric, length = covariance.learn(
            self.metric, history.coordinates, window, effective, scale / best
        )
        sds = jnp.exp(adaptation.log_scales.mean(0)) / _SEARCH_STEP
        dense = isinstance(metric, metrics.Dense)
        searched = metrics.Dense(jnp.diag(sds)) if dense else metrics.Diagonal(sds)
        after_search = select(
            _by_coordinate(window.end, dimension),
            (self.metric, self.scale),
            (searched, jnp.full_like(scale, best)),
        )
        metric, scale = select(
            _by_coordinate(window.start, dimension), after_search, (metric, scale * length)
        )
        return self.replace(scale=scale, metric=metric), adaptation._replace(step_size=factors)


def _by_coordinate(done: jax.Array, dimension: int) -> jax.Array:
    return (done < schedule.BY_COORDINATE_UNTIL) & (1 < dimension <= _MOST_SEARCHED)
