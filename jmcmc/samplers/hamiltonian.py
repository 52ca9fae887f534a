"""What MALA, HMC and NUTS share: one integrator, one metric, and the tuning of both.

Momentum lives in the metric's white coordinates, where its distribution is standard normal.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import fisher
from jmcmc.adaptation import metric as metrics
from jmcmc.adaptation.step_size import UNSETTLED, StepTuner
from jmcmc.core import random
from jmcmc.core.pytree import PyTree, is_traced, select, static, take
from jmcmc.core.sampler import Window
from jmcmc.core.state import Fault, State
from jmcmc.core.target import Point, Target, float_dtype
from jmcmc.samplers import settings
from jmcmc.samplers.unconstrained import Unconstrained, at, first_metric, here

# An energy error this large means that the integrator has blown up.
DIVERGENCE = 1000.0
# Near a Gaussian, errors this large hardly ever happen. They show that curvature varies.
ROUGH_ERROR = 5.0
# Early in warm-up, chains run with about this much extra energy, to leave shallow modes.
_EXTRA_ENERGY = 10.0
_HOTTEST = 4.0
_HOT_FROM, _HOT_UNTIL = 0.03, 0.3
_THOROUGH_FROM = 0.5

# Coordinates -> the point there and its gradient.
Slope = Callable[[jax.Array], tuple[Point, jax.Array]]


class Phase(NamedTuple):
    """A point with its momentum. `force` is `gradient` in white coordinates.

    The point has no position, so that loops carry a few vectors however many leaves there are.
    """

    point: Point
    gradient: jax.Array
    force: jax.Array
    momentum: jax.Array

    def energy_above(self, start: "Phase") -> jax.Array:
        """The rise in energy. Subtracting like terms first keeps its precision."""
        kinetic = ((self.momentum - start.momentum) * (self.momentum + start.momentum)).sum() / 2
        return kinetic - self.point.above(start.point)


class Manner(NamedTuple):
    """How a step of warm-up differs from a draw's.

    Attributes:
        multiple: of the step size.
        heat: the temperature of the momentum.
        thorough: whether to spend extra work on reaching where curvature is high.
    """

    multiple: Any = 1.0
    heat: Any = 1.0
    thorough: Any = True


class Trial(NamedTuple):
    """A step, with what it says about the step size: the acceptance to tune by, and roughness."""

    state: State
    acceptance: jax.Array
    rough: jax.Array


class Notes(NamedTuple):
    coordinates: jax.Array
    gradient: jax.Array
    tuner: StepTuner
    rough: jax.Array
    seen: jax.Array
    peak: jax.Array


class Hamiltonian(Unconstrained):
    """Subclasses write `move`. The cache also holds the gradient."""

    step_size: Any
    metric: metrics.Metric | None
    acceptance: Any
    form: str | None = static(None)
    tuning: tuple[str, ...] = static((), repr=False)
    default_acceptance: ClassVar[float] = 0.85
    tolerated_roughness: ClassVar[float] = 0.004

    def __init__(
        self, step_size: Any = None, *, metric: Any = None, acceptance: Any = None
    ) -> None:
        vars(self).update(step_size=None, metric=None, acceptance=None, form=None, tuning=())
        acceptance = self.default_acceptance if acceptance is None else acceptance
        given = self.replace(step_size=step_size, metric=metric, acceptance=acceptance)
        vars(self).update(vars(given))

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. They are given as to the constructor."""
        metric, step_size, goal = map(changes.get, ("metric", "step_size", "acceptance"))
        if isinstance(metric, str):
            if metric not in metrics.FORMS:
                raise ValueError(
                    f"metric must be a covariance or one of {metrics.FORMS}, not {metric!r}."
                )
            changes |= {"metric": None, "form": metric}
        elif metric is not None and not isinstance(metric, metrics.Metric):
            changes["metric"] = metrics.from_covariance(metric, "metric")
        if step_size is not None:
            changes["step_size"] = settings.positive_scalar(step_size, "step_size")
            if metric is None and self.metric is None and self.form is None:
                # A step size is in some fixed units.
                changes["metric"] = metrics.from_covariance(1.0, "metric")
        if goal is not None and not is_traced(goal):
            if not 0 < goal < 1:
                raise ValueError(f"acceptance must be between 0 and 1, but got {goal}.")
            changes["acceptance"] = np.float32(goal)
        return super().replace(**changes)

    def move(self, key: jax.Array, target: Target, state: State, manner: Manner) -> Trial:
        """One trajectory from `state`, and the choice of where to stay."""
        raise NotImplementedError

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self.move(key, target, state, Manner()).state

    def init(self, target: Target, state: State) -> State:
        point, gradient = slope_of(target, state)(target.unconstrain(state.position))
        state = _placed(state, point._replace(position=state.position), gradient)
        return state.flagged(Fault.BAD_START.when(~jnp.isfinite(gradient).all()))

    def launch(self, key: jax.Array, state: State, heat: Any) -> Phase:
        """The state with fresh momentum."""
        assert self.metric is not None
        point, gradient = here(state)._replace(position=None), _usable(state.cache[2])
        momentum = heat**0.5 * random.normal(key, gradient.shape, gradient.dtype)
        return Phase(point, gradient, self.metric.pull(gradient), momentum)

    def leapfrog(self, slope: Slope, phase: Phase, step: jax.Array) -> Phase:
        """One step of the integrator: half a kick, a drift, and half a kick."""
        assert self.metric is not None
        momentum = phase.momentum + step / 2 * phase.force
        point, gradient = slope(phase.point.coordinates + step * self.metric.color(momentum))
        gradient = _usable(gradient)
        force = self.metric.pull(gradient)
        return Phase(point, gradient, force, momentum + step / 2 * force)

    def bind(self, target: Target, position: PyTree) -> Self:
        bound, dtype = super().bind(target, position), float_dtype(position)
        if self.metric is not None:
            metric = metrics.fit(self.metric, target.dimension(position), dtype, "metric")
            bound = bound.replace(metric=metric)
        if self.step_size is not None and self.step_size.dtype != dtype:
            bound = bound.replace(step_size=self.step_size.astype(dtype))
        return bound

    def effort(self, target: Target, position: PyTree) -> int:
        return 32

    def describe(self) -> str:
        forms = {metrics.Dense: "dense", metrics.LowRank: "low-rank", metrics.Diagonal: "diagonal"}
        name = type(self).__name__
        return name if self.metric is None else f"{name}, {forms[type(self.metric)]} metric"

    def unset(self) -> tuple[str, ...]:
        return tuple(name for name in ("step_size", "metric") if getattr(self, name) is None)

    def missing(self) -> list[str]:
        return [f"{type(self).__name__}'s {name}" for name in self.unset()]

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        dimension = target.dimension(position)
        affordable = self.form is None and metrics.is_dense_affordable(dimension, target.cost)
        # A dense metric takes several times as many draws as there are dimensions.
        dense = self.metric is None and (self.form == "dense" or affordable)
        return max(300 if chains >= 4 else 600, dense * 10 * dimension // chains)

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        dimension, dtype = target.dimension(position), float_dtype(position)
        metric = self.metric
        if metric is None and self.form is None:
            metric = first_metric(target, position, "low_rank")
        elif metric is None:
            metric = metrics.identity(str(self.form), dimension, dtype, target.cost)
        if self.metric is None and isinstance(metric, metrics.Dense):
            metric = metric.replace(inverse=metric.factor)
        step_size = np.asarray(_first_step(dimension), dtype)
        step_size = step_size if self.step_size is None else self.step_size
        return self.replace(step_size=step_size, metric=metric, tuning=self.unset())

    def notes(self, target: Target, state: State) -> Notes | None:
        if not self.tuning:
            return None
        coordinates, zero = here(state).coordinates, jnp.zeros((), np.float32)
        tuner = StepTuner.fresh(coordinates.dtype)
        return Notes(coordinates, state.cache[2], tuner, zero, zero, _height(state))

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> tuple[State, Any]:
        if not self.tuning:
            return self.step(key, target, state), notes
        heat = _heat(window, len(notes.gradient))
        # Heated, a heavy tail is improper. So a chain far below its best is left to cool.
        peak = jnp.maximum(notes.peak, _height(state))
        heat = jnp.where(peak - _height(state) < heat * len(notes.gradient) / 2 + 2, heat, 1)
        manner = Manner(notes.tuner.multiple, heat, window.start >= _THOROUGH_FROM)
        state, acceptance, rough = self.move(key, target, state, manner)
        tuner = notes.tuner
        if "step_size" in self.tuning:
            tuner = tuner.update(acceptance, self.acceptance)
        settled = window.start >= UNSETTLED
        rough, seen = notes.rough + (settled & rough), notes.seen + settled
        return state, Notes(
            here(state).coordinates, _usable(state.cache[2]), tuner, rough, seen, peak
        )

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        if self.metric is None or not self.tuning:
            return self, notes
        teachers = fisher.teachers(self.metric, history.gradient[:, 0], window)
        multiple, tuner = notes.tuner.pool(window, teachers)
        step_size = self.step_size * multiple
        learn = fisher.learn if "metric" in self.tuning else fisher.measure
        draws, gradients = take((history.coordinates, history.gradient), teachers)
        estimate = learn(self.metric, step_size, draws, gradients, window)
        # The last window fits the step size to the metric as it is, unless it is the only one.
        first, last = window.start == 0, window.end >= 1
        new = self.replace(metric=select(last & ~first, self.metric, estimate.metric))
        if "step_size" in self.tuning:
            if "metric" in self.tuning:
                restart = (first | (window.end < UNSETTLED)) & estimate.usable
                step_size = jnp.where(restart, _first_step(notes.gradient.shape[1]), step_size)
            roughness = notes.rough.sum() / jnp.maximum(notes.seen.sum(), 1)
            # Each window that finds rough ground halves the rejections that are aimed for.
            careful = jnp.maximum(self.acceptance, jnp.minimum((1 + self.acceptance) / 2, 0.95))
            goal = jnp.where(roughness > self.tolerated_roughness, careful, self.acceptance)
            new = new.replace(step_size=step_size, acceptance=goal)
        return new.pool_length(estimate, notes, window), notes._replace(tuner=tuner)

    def pool_length(self, estimate: fisher.Estimate, notes: Notes, window: Window) -> Self:
        """Tune how far trajectories go, for samplers that need to."""
        return self

    def end_tuning(self) -> Self:
        return self.replace(tuning=())


def _heat(window: Window, dimension: int) -> jax.Array:
    """The temperature. It scales the momentum alone, so the step size and metric still fit."""
    hot = (window.start >= _HOT_FROM) & (window.end <= _HOT_UNTIL)
    return jnp.where(hot, min(1 + 2 * _EXTRA_ENERGY / dimension, _HOTTEST), 1.0)


def _height(state: State) -> jax.Array:
    return state.logdensity + here(state).log_jacobian


def slope_of(target: Target, state: State) -> Slope:
    """The unconstrained log-density and its gradient, for trajectories that start at `state`."""

    def logdensity(coordinates: jax.Array) -> tuple[jax.Array, Point]:
        point = target.point(coordinates, state.position)
        return point.logdensity + point.log_jacobian, point._replace(position=None)

    return lambda coordinates: jax.grad(logdensity, has_aux=True)(coordinates)[::-1]


def arrive(
    target: Target, state: State, point: Point, gradient: jax.Array
) -> tuple[State, jax.Array]:
    """`state` moved to a trajectory's point, and whether that is on the support."""
    position, _ = target.constrain(point.coordinates, state.position)
    return _placed(state, point._replace(position=position), gradient), target.contains(position)


def _placed(state: State, point: Point, gradient: jax.Array) -> State:
    state = at(state, point)
    return state.replace(cache=(*state.cache, gradient))


def _usable(gradient: jax.Array) -> jax.Array:
    """Leapfrog is reversible under any force, so none at all is a valid stand-in for NaN."""
    return jnp.where(jnp.isfinite(gradient), gradient, 0)


def _first_step(dimension: int) -> float:
    return dimension**-0.25
