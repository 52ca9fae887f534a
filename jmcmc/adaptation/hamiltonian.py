"""Tune the step size, metric and trajectory length of MALA, HMC and NUTS, from one history."""

from typing import NamedTuple, Protocol, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.adaptation import fisher, schedule, trajectory
from jmcmc.adaptation.fisher import Draw, FisherMetric
from jmcmc.adaptation.metric import Metric
from jmcmc.adaptation.reparameterisation import Reparameterisation
from jmcmc.adaptation.step_size import RobbinsMonro, StepSize
from jmcmc.adaptation.traced import Traced
from jmcmc.adaptation.trajectory import TrajectoryLength
from jmcmc.core.adapter import Recorded, Reparameterising, Settings, Window
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import Coordinates, State
from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import Array, PyTree, static, take

# Heating adds about this many nats of energy, and at most makes this temperature. That is enough
# to leave the shallow modes of the Lotka-Volterra posterior: see docs/warmup.md.
_EXTRA_ENERGY, _HIGHEST_TEMPERATURE = 10.0, 4.0
# What users of Stan commonly raise `adapt_delta` to, where curvature varies.
_HIGHEST_TARGET = 0.95
# Chains that cannot enter a funnel do not see it. So a map that seems this much worse gets a trial.
_BENEFIT_OF_DOUBT = 1.5


class Overrides(NamedTuple):
    """How a transition of warm-up differs from a draw's.

    Attributes:
        factor: of the step size.
        temperature: of the momentum.
        retries: whether a large energy error may be retried with shorter steps.
        target_accept: what the acceptance statistic will be compared with.
    """

    factor: ArrayLike = 1.0
    temperature: ArrayLike = 1.0
    retries: ArrayLike = True
    target_accept: ArrayLike = 1.0


class Transition(NamedTuple):
    """A step, with its acceptance statistic, and whether its energy error was large."""

    state: State
    accept_stat: jax.Array
    large_error: jax.Array


class Dynamics(Protocol):
    """What this adapter needs of its sampler."""

    step_size: jax.Array
    metric: Metric

    def transition(
        self, key: jax.Array, target: Target, state: State, overrides: Overrides
    ) -> Transition: ...


class HamiltonianState(NamedTuple):
    """`large_errors` were in so many `steps`. `highest` is the chain's best log-density so far."""

    draw: Draw
    step_size: RobbinsMonro
    large_errors: jax.Array
    steps: jax.Array
    highest: jax.Array


class HamiltonianAdapter(Reparameterising):
    """Each piece is `None` if its setting was given.

    Attributes:
        target_accept: what the step size is tuned for. It rises while over a share of
            `tolerated_errors` of the transitions have large energy errors.
        default_accept: the sampler's usual target. A higher one shows that curvature varies.
        reparameterises: whether to look for a `reparameterisation` to learn.
        repeats: trajectories in each step, on a target so cheap that there may be several.
        leapfrog_cost: the operations in one leapfrog step.
    """

    step_size: StepSize | None
    metric: FisherMetric | None
    length: TrajectoryLength | None
    target_accept: jax.Array
    default_accept: float = static()
    tolerated_errors: float = static()
    reparameterises: bool = static(False)
    reparameterisation: Reparameterisation | None = None
    repeats: jax.Array | None = None
    leapfrog_cost: int = static(0)

    def settings(self) -> Settings:
        pieces = filter(None, (self.step_size, self.metric, self.length))
        learned = {name: x for piece in pieces for name, x in piece.settings().items()}
        extras = {"repeats": self.repeats, "reparameterisation": self.reparameterisation}
        return learned | {name: x for name, x in extras.items() if x is not None}

    def missing(self, sampler: Sampler) -> list[str]:
        return [name.replace("length", "steps") for name in super().missing(sampler)]

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        dimension, dtype = target.dimension(position), float_dtype(position)
        step_size: Array = cast(Dynamics, sampler).step_size
        new = self.replace(metric=self.metric and self.metric.start(sampler, target, position))
        if self.reparameterises:
            new = new.replace(reparameterisation=Reparameterisation.start(target, position))
        if self.step_size:
            step_size = np.asarray(_usual_step(dimension), dtype)
            new = new.replace(step_size=self.step_size.replace(value=step_size))
        if not self.length:
            return new
        cost = trajectory.leapfrog_cost(target.cost, dimension)
        return new.replace(
            length=self.length.replace(value=(2 * step_size).astype(dtype)),
            repeats=np.uint32(1) if trajectory.may_repeat(cost) else None,
            leapfrog_cost=cost,
        )

    def init(self, sampler: Sampler, target: Target, state: State) -> HamiltonianState:
        draw, zero = Draw.at(target, state), jnp.zeros((), np.float32)
        step_size = RobbinsMonro.fresh(draw.coordinates.dtype)
        return HamiltonianState(draw, step_size, zero, zero, _logdensity(state))

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: HamiltonianState,
        window: Window,
    ) -> tuple[State, HamiltonianState]:
        draw, step_size, large_errors, steps, highest = adaptation
        highest = jnp.maximum(highest, _logdensity(state))
        temperature = _temperature(window, len(draw.gradient), highest - _logdensity(state))
        retries = window.start >= schedule.POOLED_FROM
        overrides = Overrides(step_size.factor, temperature, retries, self.target_accept)
        new = cast(Dynamics, sampler).transition(key, target, state, overrides)
        if self.step_size:
            step_size = step_size.update(new.accept_stat, self.target_accept)
        settled = window.start >= schedule.UNSETTLED_UNTIL
        counts = large_errors + (settled & new.large_error), steps + settled
        return new.state, HamiltonianState(Draw.at(target, new.state), step_size, *counts, highest)

    def reparameterise(
        self, sampler: Sampler, target: Target, chains: Recorded, window: Window
    ) -> tuple[Self, Recorded]:
        if (old := self.reparameterisation) is None:
            return self, chains
        example, cache, adaptation, history = chains
        # The chains' present draws follow their histories, so that one pass changes both.
        draws = jax.tree.map(
            lambda past, now: jnp.concatenate([past, now[:, None]], 1),
            history.draw,
            adaptation.draw,
        )
        shape = draws.coordinates.shape
        rows = jax.tree.map(lambda x: x.reshape(-1, shape[-1]), draws)
        filled = jnp.tile(jnp.append(window.filled, True), shape[0])
        first, trials, last = schedule.REPARAMETERISING
        tolerance = jnp.where(window.end <= trials, _BENEFIT_OF_DOUBT, 1.0)
        new, rows, rise = jax.lax.cond(
            (window.end >= first) & (window.end <= last),
            lambda: old.refitted(cast(Traced, Traced.of(target, example)), rows, filled, tolerance),
            lambda: (old, rows, jnp.zeros_like(rows.coordinates[:, 0])),
        )
        draws, rise = jax.tree.map(lambda x: x.reshape(shape), rows), rise.reshape(shape[:2])[:, -1]
        now = take(draws, np.s_[:, -1])
        adaptation = adaptation._replace(draw=now, highest=adaptation.highest + rise)
        history = history._replace(draw=take(draws, np.s_[:, :-1]))
        cache = cache and Coordinates(now.coordinates, cache.log_jacobian + rise, now.gradient)
        return self.replace(reparameterisation=new), Recorded(example, cache, adaptation, history)

    def end_window(
        self,
        sampler: Sampler,
        adaptation: HamiltonianState,
        history: HamiltonianState,
        window: Window,
    ) -> tuple[Self, HamiltonianState]:
        new, dynamics = self, cast(Dynamics, sampler)
        step_size, metric = dynamics.step_size, dynamics.metric
        chains = fisher.without_outliers(metric, history.draw, window)
        factor, factors = adaptation.step_size.pool(window, chains)
        step_size, draws = step_size * factor, take(history.draw, chains)
        if self.metric:
            fit = fisher.learn(metric, step_size, draws, window)
            new = new.replace(metric=(taken := self.metric.taking(fit, window)))
            metric = taken.value
        else:
            fit = fisher.measure(metric, draws, window)
        if self.step_size:
            if self.metric:  # Early on, a new metric makes the old step size meaningless.
                early = (window.start == 0) | (window.end < schedule.UNSETTLED_UNTIL)
                usual = _usual_step(draws.gradient.shape[-1])
                step_size = jnp.where(early & fit.usable, usual, step_size)
            new = new.replace(
                step_size=self.step_size.replace(value=step_size),
                target_accept=self._raised_target(adaptation),
            )
        if self.length:
            forces = jax.vmap(metric.rmatvec)(adaptation.draw.gradient)
            new = new._with_length(self.length.taking(fit, window), step_size, forces, window)
        return new, adaptation._replace(step_size=factors)

    def _raised_target(self, adaptation: HamiltonianState) -> jax.Array:
        """Each window that finds large energy errors halves the rejections that are aimed for."""
        share = adaptation.large_errors.sum() / jnp.maximum(adaptation.steps.sum(), 1)
        old = self.target_accept
        raised = jnp.maximum(old, jnp.minimum((1 + old) / 2, _HIGHEST_TARGET))
        return jnp.where(share > self.tolerated_errors, raised, old)

    def _with_length(
        self, wanted: TrajectoryLength, step_size: jax.Array, forces: jax.Array, window: Window
    ) -> Self:
        """With as much of that length as is worth its steps, and the repeats that then are."""
        limit = trajectory.step_limit(wanted.value, jnp.sqrt((forces**2).sum(1).mean()), window)
        length = jnp.minimum(wanted.value, limit * step_size).astype(wanted.value.dtype)
        new = self.replace(length=wanted.replace(value=length))
        if self.repeats is None:
            return new
        work = self.leapfrog_cost * len(forces) * jnp.ceil(length / step_size)
        varies = self.target_accept > self.default_accept
        return new.replace(repeats=trajectory.repeats(wanted.value, work, varies))


def _temperature(window: Window, dimension: int, below_highest: jax.Array) -> jax.Array:
    """It scales the momentum alone, so the step size and metric still fit."""
    hot = (window.start >= schedule.HEATING[0]) & (window.end <= schedule.HEATING[1])
    temperature = jnp.where(hot, min(1 + 2 * _EXTRA_ENERGY / dimension, _HIGHEST_TEMPERATURE), 1.0)
    # Heated, a heavy tail is improper. So a chain far below its best is left to cool.
    return jnp.where(below_highest < temperature * dimension / 2 + 2, temperature, 1)


def _logdensity(state: State) -> jax.Array:
    return state.logdensity + state.coordinates.log_jacobian


def _usual_step(dimension: int) -> float:
    """On a standard normal, the best step falls so (Beskos and others 2013)."""
    return dimension**-0.25
