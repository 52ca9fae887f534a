"""Hamiltonian Monte Carlo (Duane, Kennedy, Pendleton and Roweth 1987; Neal 2011), and MALA."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.adaptation import trajectory as lengths
from jmcmc.adaptation.hamiltonian import Overrides, Transition
from jmcmc.core import random, settings
from jmcmc.core.accept import accept_ratio
from jmcmc.core.sampler import Cost
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree, is_traced
from jmcmc.samplers.hamiltonian import DIVERGENCE, LARGE_ERROR, Hamiltonian, Leapfrog
from jmcmc.samplers.trajectory import Trajectory, integrate, with_retries

# An energy error this many times the integrator's own comes from a boundary or a discontinuity.
_UNEXPLAINED = 8
# Those shorten trajectories only once they reject more than this share, as a random walk's may.
_TOLERATED_BLOCKING = 0.65


class HMC(Hamiltonian):
    """Follow the gradient with momentum, for a length that is jittered alike in all chains.

    Settings left out are tuned, and settings given are kept. On a small target that is far from
    Gaussian, warm-up may make a step two or three trajectories.

    Args:
        step_size: of the leapfrog integrator.
        steps: leapfrog steps in each trajectory. Given, there is no jitter, retry or repeat.
        metric: the covariance to move with, as variances or a matrix, or the form to learn:
            `"diagonal"`, `"dense"` or `"low_rank"`. With a `step_size` it defaults to the identity.
        acceptance: what the step size is tuned for. Warm-up raises it where curvature varies.
        reparameterise: whether warm-up may learn a change of variables, for funnels and heavy
            tails. It never does if a `step_size` or a covariance is given.
    """

    steps: jax.Array | None = None
    # The mean integration time, if `steps` is left out.
    length: jax.Array = None  # type: ignore[assignment]
    # Trajectories in each step, on a target so cheap that there may be several.
    repeats: jax.Array | None = None
    # Twice as many as for NUTS, since these are retried.
    tolerated_errors: ClassVar[float] = 0.008

    def __init__(
        self,
        step_size: ArrayLike | None = None,
        steps: ArrayLike | None = None,
        *,
        metric: ArrayLike | str | None = None,
        acceptance: ArrayLike | None = None,
        reparameterise: bool = True,
    ) -> None:
        super().__init__(
            step_size, metric=metric, acceptance=acceptance, reparameterise=reparameterise
        )
        if steps is not None and not is_traced(steps):
            steps = np.int32(settings.whole(steps, "steps"))
        vars(self).update(steps=steps, length=None, repeats=None)

    def _steps_and_size(self, count: jax.Array) -> tuple[jax.Array | int, jax.Array]:
        """How many leapfrog steps to take at step `count`, and their size."""
        if self.steps is not None:
            return self.steps, self.step_size
        length = lengths.jittered(self.length, count)
        steps = jnp.clip(jnp.ceil(length / self.step_size), 1, 2 * lengths.MAX_STEPS)
        return steps.astype(np.int32), jnp.minimum(length / steps, self.step_size)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        if (repeats := self.repeats) is None or self.steps is not None:
            return super().step(key, target, state)

        def again(number: jax.Array, before: State) -> State:
            turn = before.replace(count=state.count * repeats + number)
            after = self.transition(random.fold(key, number), target, turn, Overrides()).state
            return after.replace(count=state.count, info=before.info.plus(after.info))

        fresh = state.replace(info=Info.of(False, 0, 0))
        last = jax.lax.fori_loop(np.uint32(0), repeats, again, fresh)
        acceptance = last.info.acceptance / repeats.astype(np.float32)
        return last.replace(info=last.info.replace(acceptance=acceptance))

    def transition(
        self, key: jax.Array, target: Target, state: State, overrides: Overrides
    ) -> Transition:
        steps, size = self._steps_and_size(state.count)
        size, integrator = (
            size * overrides.factor,
            Leapfrog(self._moved(target), self.metric, state),
        )
        start = integrator.sample_momentum(key, overrides.temperature)
        follow = functools.partial(integrate, integrator, overrides.temperature)
        if self.steps is None:
            kept, first, reversible = with_retries(follow, start, steps, size, overrides.retries)
        else:
            kept = first = follow(start, steps, size, DIVERGENCE)
            reversible = True
        divergent = kept.largest_error > DIVERGENCE
        proposal, inside = integrator.proposal(kept.end.point, kept.end.gradient)
        log_ratio = jnp.where(reversible & inside & ~divergent, -kept.error, -np.inf)
        state = accept_ratio(key, state, proposal, log_ratio)
        state = state.replace(info=state.info.replace(steps=kept.steps))
        statistics = _accept_stat(first, size, overrides.target_accept)
        return Transition(state.flagged(Fault.DIVERGENT.when(divergent)), *statistics)

    def _length_adapter(self) -> lengths.TrajectoryLength | None:
        is_left_out = self.steps is None and self.length is None
        return lengths.TrajectoryLength("length", "metric") if is_left_out else None


def _accept_stat(
    trajectory: Trajectory, size: jax.Array, target_accept: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The acceptance to tune the step size by, and whether the energy error was large."""
    _, error, largest_error, largest_force, _ = trajectory
    finished = (largest_error <= DIVERGENCE) & jnp.isfinite(error)
    rejection = jnp.where(finished, -jnp.expm1(-jnp.maximum(error, 0)), 1)
    # The integrator's error is of the order of this. Shorter steps would not mend far more.
    explained = size**2 / 8 * largest_force
    blocked = ~(error <= _UNEXPLAINED * explained) & (largest_error <= DIVERGENCE)
    weight = jnp.where(blocked, (1 - target_accept) / _TOLERATED_BLOCKING, 1)
    return 1 - weight * rejection, (largest_error > LARGE_ERROR) & ~blocked


class MALA(HMC):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996): one leapfrog step.

    The proposal is x + step_size**2 / 2 * gradient + step_size * noise. Arguments are as for `HMC`.
    """

    default_acceptance: ClassVar[float] = 0.574  # Roberts and Rosenthal 1998
    tolerated_errors: ClassVar[float] = 1.0

    def __init__(
        self,
        step_size: ArrayLike | None = None,
        *,
        metric: ArrayLike | str | None = None,
        acceptance: ArrayLike | None = None,
        reparameterise: bool = True,
    ) -> None:
        super().__init__(
            step_size, 1, metric=metric, acceptance=acceptance, reparameterise=reparameterise
        )

    def _steps_and_size(self, count: jax.Array) -> tuple[int, jax.Array]:
        return 1, self.step_size

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        return Cost(3, 4 * super().cost(target, position, chains).warmup)
