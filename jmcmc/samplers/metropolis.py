"""Random-walk Metropolis (Metropolis, Rosenbluth, Rosenbluth, Teller and Teller 1953)."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import covariance
from jmcmc.adaptation import metric as metrics
from jmcmc.adaptation.step_size import StepTuner
from jmcmc.core import random
from jmcmc.core.pytree import PyTree, select, static
from jmcmc.core.sampler import Window
from jmcmc.core.state import Fault, State
from jmcmc.core.support import Integer
from jmcmc.core.target import Target, float_dtype
from jmcmc.samplers import settings
from jmcmc.samplers.proposals import SymmetricProposal
from jmcmc.samplers.unconstrained import Unconstrained, first_metric, per_coordinate

# In this much of warm-up, coordinates move one at a time so that each finds its own units.
_SCOUTING = 0.2
# The best step on a d-dimensional Gaussian is this over sqrt(d) (Roberts, Gelman and Gilks 1997).
_BEST_STEP = 2.38


class Notes(NamedTuple):
    coordinates: jax.Array
    log_units: jax.Array
    turn: jax.Array
    tuner: StepTuner


class Metropolis(Unconstrained):
    """Propose symmetrically, and accept with the ratio of the densities.

    Args:
        scale: the sd of a Gaussian step in unconstrained coordinates: a number, or shaped like
            the position. Left out, warm-up learns it, with a covariance. Steps on discrete leaves
            are rounded.
        propose: in place of that, your own symmetric `propose(key, x)`, in your own units.
    """

    scale: Any = None
    metric: metrics.Metric | None = None
    tuning: bool = static(False, repr=False)
    moves_discrete: ClassVar[bool] = True

    def __new__(cls, scale: Any = None, propose: Callable[..., Any] | None = None) -> Any:
        if propose is None:
            return super().__new__(cls)
        if scale is not None:
            raise ValueError("Metropolis takes a scale or your own propose, but got both.")
        return SymmetricProposal(propose)

    def __init__(self, scale: Any = None, propose: None = None) -> None:
        if callable(scale):
            raise TypeError("scale must be a number. For a function, write Metropolis(propose=f).")
        vars(self).update(scale=settings.positive(scale, "scale"), metric=None, tuning=False)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self._move(key, target, state, self._jump(key, state))

    def _jump(self, key: jax.Array, state: State) -> jax.Array:
        coordinates = self.coordinates(state)
        white = random.normal(key, coordinates.shape, coordinates.dtype)
        return self.scale * (white if self.metric is None else self.metric.color(white))

    def _move(self, key: jax.Array, target: Target, state: State, jump: jax.Array) -> State:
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

    def missing(self) -> list[str]:
        return ["Metropolis' scale"] if self.scale is None else []

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        return min(600 + 400 * target.dimension(position), 20_000)

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        if self.scale is not None:
            return self
        metric = first_metric(target, position, "diagonal")
        return self.replace(scale=np.ones((), float_dtype(position)), metric=metric, tuning=True)

    def notes(self, target: Target, state: State) -> Notes | None:
        if not self.tuning:
            return None
        coordinates = self.coordinates(state)
        tuner = StepTuner.fresh(coordinates.dtype)
        return Notes(coordinates, jnp.zeros_like(coordinates), jnp.zeros((), np.int32), tuner)

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> tuple[State, Any]:
        if not self.tuning:
            return self.step(key, target, state), notes
        dimension = len(notes.coordinates)
        scouting = _is_scouting(window.start, dimension)
        chosen = jnp.arange(dimension) == notes.turn
        multiple = jnp.where(scouting, chosen * jnp.exp(notes.log_units), notes.tuner.multiple)
        state = self._move(key, target, state, multiple * self._jump(key, state))
        acceptance = state.info.acceptance
        nudge = jnp.where(scouting & chosen, 2 * (acceptance - 0.3), 0)
        tuner = notes.tuner.update(acceptance, 0.234 + 0.206 / dimension)
        return state, Notes(
            self.coordinates(state),
            jnp.clip(notes.log_units + nudge, -80, 80),
            jnp.where(notes.turn + 1 < dimension, notes.turn + 1, 0),
            select(scouting, notes.tuner, tuner),
        )

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        if self.metric is None or not self.tuning:
            return self, notes
        chains, dimension = notes.coordinates.shape
        best = _BEST_STEP / dimension**0.5
        multiple, tuner = notes.tuner.pool(window)
        scale = self.scale * multiple
        effective = chains * (1 + 0.3 * window.steps / dimension)
        metric, length = covariance.learn(
            self.metric, history.coordinates, window, effective, scale / best
        )
        # Scouted units are those of one coordinate's best step, which is `_BEST_STEP` sds.
        units = jnp.exp(notes.log_units.mean(0)) / (1.5 * _BEST_STEP)
        dense = isinstance(metric, metrics.Dense)
        scouted = metrics.Dense(jnp.diag(units)) if dense else metrics.Diagonal(units)
        after_scouting = select(
            _is_scouting(window.end, dimension),
            (self.metric, self.scale),
            (scouted, jnp.full_like(scale, best)),
        )
        metric, scale = select(
            _is_scouting(window.start, dimension), after_scouting, (metric, scale * length)
        )
        return self.replace(scale=scale, metric=metric), notes._replace(tuner=tuner)

    def end_tuning(self) -> Self:
        return self.replace(tuning=False)


def _is_scouting(done: jax.Array, dimension: int) -> jax.Array:
    return (done < _SCOUTING) & (1 < dimension <= 1000)
