"""Hamiltonian Monte Carlo (Duane, Kennedy, Pendleton and Roweth 1987; Neal 2011), and MALA."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import fisher, trajectory
from jmcmc.core.accept import accept_ratio
from jmcmc.core.pytree import PyTree, is_traced
from jmcmc.core.sampler import Window
from jmcmc.core.state import Fault, State
from jmcmc.core.target import Target, float_dtype
from jmcmc.samplers import settings
from jmcmc.samplers.hamiltonian import DIVERGENCE, Hamiltonian, Notes, Phase, arrive


class HMC(Hamiltonian):
    """Follow the gradient with momentum, for a length that is jittered alike in all chains.

    Settings left out are tuned, and settings given are kept.

    Args:
        step_size: of the leapfrog integrator.
        steps: leapfrog steps in each trajectory. Given, there is no jitter.
        metric: the covariance to move with, as variances or a matrix, or the form to learn:
            `"diagonal"`, `"dense"` or `"low_rank"`. With a `step_size` it defaults to the identity.
        acceptance: what the step size is tuned for. Warm-up raises it where curvature varies.
    """

    steps: Any
    length: Any

    def __init__(
        self,
        step_size: Any = None,
        steps: Any = None,
        *,
        metric: Any = None,
        acceptance: Any = None,
    ) -> None:
        super().__init__(step_size, metric=metric, acceptance=acceptance)
        if steps is not None and not is_traced(steps):
            steps = np.int32(settings.whole(steps, "steps"))
        vars(self).update(steps=steps, length=None)

    def plan(self, count: jax.Array) -> tuple[Any, jax.Array]:
        """How many leapfrog steps to take at step `count`, and their size."""
        if self.steps is not None:
            return self.steps, self.step_size
        length = self.length * (0.5 + trajectory.jitter(count))
        steps = jnp.clip(jnp.ceil(length / self.step_size), 1, 2 * trajectory.MAX_STEPS)
        return steps.astype(np.int32), jnp.minimum(length / steps, self.step_size)

    def move(
        self, key: jax.Array, target: Target, state: State, multiple: Any
    ) -> tuple[State, jax.Array]:
        steps, size = self.plan(state.count)
        start = self.launch(key, state)

        def leap(_: Any, loop: tuple[Phase, jax.Array, jax.Array]) -> tuple[Any, ...]:
            phase, worst, _ = loop
            # After a blow-up, stand still: the user's density may be slow on wild values.
            phase = self.leapfrog(target, phase, jnp.where(worst > DIVERGENCE, 0, size * multiple))
            error = phase.energy_above(start)
            # Where there is no density the path may pass, and only its end must be possible.
            return phase, jnp.where((error > worst) & (error < np.inf), error, worst), error

        zero = jnp.zeros_like(start.energy_above(start))
        end, worst, error = jax.lax.fori_loop(0, steps, leap, (start, zero, zero))
        divergent = worst > DIVERGENCE
        proposal = arrive(state, end.point, end.gradient)
        state = accept_ratio(key, state, proposal, jnp.where(divergent, -np.inf, -error))
        state = state.replace(info=state.info.replace(steps=jnp.asarray(steps, np.int32)))
        return state.flagged(Fault.DIVERGENT.when(divergent)), worst

    def unset(self) -> tuple[str, ...]:
        return super().unset() + (("steps",) if self.steps is None and self.length is None else ())

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        tuning = super().begin_tuning(target, position)
        if "steps" not in tuning.tuning:
            return tuning
        return tuning.replace(length=(2 * tuning.step_size).astype(float_dtype(position)))

    def pool_length(self, estimate: fisher.Estimate, notes: Notes, window: Window) -> Self:
        if "steps" not in self.tuning:
            return self
        assert self.metric is not None
        length = trajectory.quarter_period(estimate.white, estimate.widest, window)
        # The last window is the shortest of the late ones, so it only confirms the one before.
        length = jnp.where(window.end >= 1, jnp.maximum(length, self.length), length)
        force = jnp.sqrt((jax.vmap(self.metric.pull)(notes.gradient) ** 2).sum(1).mean())
        limit = trajectory.step_limit(length, force, window)
        return self.replace(length=jnp.minimum(length, limit * self.step_size).astype(length.dtype))


class MALA(HMC):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996): one leapfrog step.

    The proposal is x + step_size**2 / 2 * gradient + step_size * noise. Arguments are as for `HMC`.
    """

    default_goal: ClassVar[float] = 0.574

    def __init__(
        self, step_size: Any = None, *, metric: Any = None, acceptance: Any = None
    ) -> None:
        super().__init__(step_size, 1, metric=metric, acceptance=acceptance)

    def plan(self, count: jax.Array) -> tuple[Any, jax.Array]:
        return 1, self.step_size

    def effort(self, target: Target, position: PyTree) -> int:
        return 3

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        return 4 * super().warmup_steps(target, position, chains)
