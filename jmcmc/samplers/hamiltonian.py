"""What MALA, HMC and NUTS share: a step size, a metric, and the leapfrog integrator.

Momentum lives in the metric's white coordinates, where its distribution is standard normal.
"""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmcmc.adaptation import FisherMetric, StepSize
from jmcmc.adaptation import metric as metrics
from jmcmc.adaptation.fisher import finite_or_zero
from jmcmc.adaptation.hamiltonian import HamiltonianAdapter, Overrides, Transition
from jmcmc.adaptation.reparameterisation import Reparameterisation, Reparameterised
from jmcmc.adaptation.trajectory import TrajectoryLength
from jmcmc.core import random, settings
from jmcmc.core.check import Check
from jmcmc.core.sampler import Cost, Traits
from jmcmc.core.state import Fault, State
from jmcmc.core.target import Point, Target, float_dtype
from jmcmc.pytree import PyTree, static
from jmcmc.samplers.unconstrained import Unconstrained, at, here

# An energy error this large means that the integrator has blown up. It is Stan's limit.
DIVERGENCE = 1000.0
# Near a Gaussian, errors this large hardly ever happen. They show that curvature varies.
LARGE_ERROR = 5.0


class IntegratorState(NamedTuple):
    """A point with its momentum. `force` is `gradient` in white coordinates.

    The point has no position, so that loops carry a few vectors however many leaves there are.
    """

    point: Point
    gradient: jax.Array
    force: jax.Array
    momentum: jax.Array

    def energy_above(self, start: "IntegratorState") -> jax.Array:
        """The rise in energy. Subtracting like terms first keeps its precision."""
        kinetic = ((self.momentum - start.momentum) * (self.momentum + start.momentum)).sum() / 2
        return kinetic - self.point.above(start.point)


class Leapfrog(NamedTuple):
    """The integrator, for trajectories that start at `state`."""

    target: Target
    metric: metrics.Metric
    state: State

    def sample_momentum(self, key: jax.Array, temperature: ArrayLike) -> IntegratorState:
        point, gradient = here(self.state)._replace(position=None), self.state.cache.gradient
        gradient = finite_or_zero(gradient)
        momentum = random.normal(key, gradient.shape, gradient.dtype) * temperature**0.5
        return IntegratorState(point, gradient, self.metric.rmatvec(gradient), momentum)

    def step(self, old: IntegratorState, size: jax.Array) -> IntegratorState:
        """Half a kick, a drift, and half a kick."""
        momentum = old.momentum + size / 2 * old.force
        coordinates = old.point.coordinates + size * self.metric.matvec(momentum)
        point, gradient = self.target.value_and_gradient(coordinates, self.state.position)
        gradient = finite_or_zero(gradient)
        force = self.metric.rmatvec(gradient)
        return IntegratorState(point, gradient, force, momentum + size / 2 * force)

    def proposal(self, point: Point, gradient: jax.Array) -> tuple[State, jax.Array]:
        """The state at a trajectory's point, and whether that is on the support."""
        position, _ = self.target.constrain(point.coordinates, self.state.position)
        moved = at(self.state, point._replace(position=position), gradient)
        return moved, self.target.contains(position)


class Hamiltonian(Unconstrained):
    """Subclasses write `transition`. The cache also holds the gradient."""

    step_size: jax.Array
    metric: metrics.Metric
    acceptance: jax.Array
    reparameterisation: Reparameterisation | None = None
    form: str | None = static(None)
    reparameterise: bool = static(True)
    # Stan aims for 0.8. A little more costs few steps, and misses fewer regions of high curvature.
    default_acceptance: ClassVar[float] = 0.85
    # The share of transitions with large energy errors past which warm-up aims for more acceptance.
    tolerated_errors: ClassVar[float] = 0.004

    def __init__(
        self,
        step_size: ArrayLike | None = None,
        *,
        metric: ArrayLike | str | None = None,
        acceptance: ArrayLike | None = None,
        reparameterise: bool = True,
    ) -> None:
        vars(self).update(step_size=None, metric=None, acceptance=None, form=None)
        vars(self).update(reparameterisation=None, reparameterise=bool(reparameterise))
        acceptance = self.default_acceptance if acceptance is None else acceptance
        given = self.replace(step_size=step_size, metric=metric, acceptance=acceptance)
        vars(self).update(vars(given))

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. They are given as to the constructor."""
        metric, step_size, acceptance = map(changes.get, ("metric", "step_size", "acceptance"))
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
        if acceptance is not None:
            changes["acceptance"] = settings.rate(acceptance, "acceptance")
        return super().replace(**changes)

    def transition(
        self, key: jax.Array, target: Target, state: State, overrides: Overrides
    ) -> Transition:
        """One trajectory from `state`, and the choice of where to stay."""
        raise NotImplementedError

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self.transition(key, target, state, Overrides()).state

    def init(self, target: Target, state: State) -> State:
        target = self._moved(target)
        coordinates = target.unconstrain(state.position)
        point, gradient = target.value_and_gradient(coordinates, state.position)
        state = at(state, point._replace(position=state.position), gradient)
        return state.flagged(Fault.BAD_START.when(~jnp.isfinite(gradient).all()))

    def _moved(self, target: Target) -> Target:
        """The target in the coordinates that it moves in."""
        return Reparameterised.of(target, self.reparameterisation)

    def bind(self, target: Target, position: PyTree) -> Self:
        if self.reparameterisation and not self.reparameterisation.fits(target, position):
            return self._untuned().bind(target, position)
        bound, dtype = super().bind(target, position), float_dtype(position)
        if self.metric is not None:
            metric = metrics.fit(self.metric, target.dimension(position), dtype, "metric")
            bound = bound.replace(metric=metric)
        if self.reparameterisation is not None:
            bound = bound.replace(reparameterisation=self.reparameterisation.astype(dtype))
        if self.step_size is not None and self.step_size.dtype != dtype:
            bound = bound.replace(step_size=self.step_size.astype(dtype))
        return bound

    def _untuned(self) -> Self:
        """Without what was learned in a reparameterisation's coordinates."""
        learned = {"reparameterisation", "step_size", "metric", "length", "repeats"}
        return self.replace(**dict.fromkeys(learned & vars(self).keys()))

    def report(self, memory: PyTree) -> Iterable[Check]:
        return self.reparameterisation.report() if self.reparameterisation else ()

    def adapter(self) -> HamiltonianAdapter | None:
        pieces = (
            StepSize("step_size", self.acceptance) if self.step_size is None else None,
            FisherMetric("metric", self.form) if self.metric is None else None,
            self._length_adapter(),
        )
        limits = self.acceptance, self.default_acceptance, self.tolerated_errors
        reparameterises = self.reparameterise and self.step_size is None and self.metric is None
        return HamiltonianAdapter(*pieces, *limits, reparameterises) if any(pieces) else None

    def _length_adapter(self) -> TrajectoryLength | None:
        return None

    def traits(self) -> Traits:
        traits = super().traits()
        form = "" if self.metric is None else f", {self.metric.form} metric"
        statistics = frozenset(["diverging", "n_steps"])
        traits = traits._replace(label=traits.label + form, coordinates=self._moved)
        return traits._replace(uses_gradient=True, statistics=statistics)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        dimension = target.dimension(position)
        affordable = self.form is None and metrics.is_dense_affordable(dimension, target.cost)
        # A dense metric takes several times as many draws as there are dimensions.
        dense = self.metric is None and (self.form == "dense" or affordable)
        return Cost(32, max(300 if chains >= 4 else 600, dense * 10 * dimension // chains))
