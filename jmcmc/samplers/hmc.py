"""Hamiltonian Monte Carlo (Duane, Kennedy, Pendleton and Roweth 1987; Neal 2011), and MALA."""

import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import fisher, trajectory
from jmcmc.core.accept import accept_ratio
from jmcmc.core.pytree import PyTree, is_traced, select
from jmcmc.core.sampler import Window
from jmcmc.core.state import Fault, State
from jmcmc.core.target import Target, float_dtype
from jmcmc.samplers import settings
from jmcmc.samplers.hamiltonian import (
    DIVERGENCE,
    ROUGH_ERROR,
    Hamiltonian,
    Notes,
    Phase,
    Trial,
    arrive,
    heat_of,
)

# A rough trajectory is retried with steps this many times halved, and again, up to `_FINEST` times.
_HALVINGS = 2
_FINEST = 2
_UNEXPLAINED = 8
# Walls and jumps shorten trajectories only once they reject more than this share.
_TOLERATED_BLOCKING = 0.65


class Path(NamedTuple):
    """Where a trajectory ended, its last and its largest energy error, and the steps it took.

    `push` is the largest squared force that it met.
    """

    end: Phase
    error: jax.Array
    worst: jax.Array
    push: jax.Array
    steps: jax.Array

    @classmethod
    def starting_at(cls, start: Phase) -> Self:
        zero = jnp.zeros_like(start.energy_above(start))
        return cls(start, zero, zero, (start.force**2).sum(), jnp.int32(0))


class Search(NamedTuple):
    """Levels of refinement go up to the one `found`, and then up again to check the way back."""

    path: Path
    level: jax.Array
    found: jax.Array
    reversible: Any


class HMC(Hamiltonian):
    """Follow the gradient with momentum, for a length that is jittered alike in all chains.

    Settings left out are tuned, and settings given are kept.

    Args:
        step_size: of the leapfrog integrator.
        steps: leapfrog steps in each trajectory. Given, there is no jitter and no retry.
        metric: the covariance to move with, as variances or a matrix, or the form to learn:
            `"diagonal"`, `"dense"` or `"low_rank"`. With a `step_size` it defaults to the identity.
        acceptance: what the step size is tuned for. Warm-up raises it where curvature varies.
    """

    steps: Any = None
    length: Any = None
    tolerated_roughness: ClassVar[float] = 0.008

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
        length = trajectory.jittered(self.length, count)
        steps = jnp.clip(jnp.ceil(length / self.step_size), 1, 2 * trajectory.MAX_STEPS)
        return steps.astype(np.int32), jnp.minimum(length / steps, self.step_size)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        if self.steps is not None:
            return super().step(key, target, state)
        start = self.launch(key, state)
        return _decide(key, state, *self._refined(target, start, *self.plan(state.count)))

    def move(self, key: jax.Array, target: Target, state: State, multiple: Any, heat: Any) -> Trial:
        steps, size = self.plan(state.count)
        start = self.launch(key, state, heat)
        path = self._follow(target, start, steps, size * multiple, DIVERGENCE * heat)
        path = path._replace(error=path.error / heat, worst=path.worst / heat)
        state = _decide(key, state, path, True)
        # The integrator's error is of the order of this. Far more comes from a wall or a jump,
        # which shorter steps would not mend.
        explained = (size * multiple) ** 2 / 8 * path.push / heat
        blocked = ~(path.error <= _UNEXPLAINED * explained) & (path.worst <= DIVERGENCE)
        weight = jnp.where(blocked, (1 - self.goal) / _TOLERATED_BLOCKING, 1)
        acceptance = 1 - weight * (1 - state.info.acceptance)
        return Trial(state, acceptance, (path.worst > ROUGH_ERROR) & ~blocked)

    def _follow(self, target: Target, start: Phase, steps: Any, size: Any, limit: Any) -> Path:
        """Integrate, until the energy error passes `limit`."""

        def leap(path: Path) -> Path:
            end = self.leapfrog(target, path.end, size)
            error = end.energy_above(start)
            # Where there is no density the path may pass, and only its end must be possible.
            worst = jnp.where((error > path.worst) & (error < np.inf), error, path.worst)
            push = jnp.maximum(path.push, (end.force**2).sum())
            return Path(end, error, worst, push, path.steps + 1)

        path = Path.starting_at(start)
        if isinstance(steps, int):
            return functools.reduce(lambda path, _: leap(path), range(steps), path)
        return jax.lax.while_loop(
            lambda path: (path.steps < steps) & (path.worst <= limit), leap, path
        )

    def _refined(self, target: Target, start: Phase, steps: Any, size: Any) -> tuple[Path, Any]:
        """Follow a trajectory with the longest of a few step sizes that keeps its energy.

        So a chain does not stick where curvature is high. The move is reversible if the way back
        would choose the same step size, which the second result says. This is delayed rejection
        (Modi, Barnett and Carpenter 2023) with a retry that is certain.
        """

        def attempt(search: Search) -> Search:
            returning = search.level < search.found
            back = search.path.end._replace(momentum=-search.path.end.momentum)
            parts = 1 << (_HALVINGS * search.level)
            finest = search.level == _FINEST
            limit = jnp.where(finest, DIVERGENCE, ROUGH_ERROR)
            origin = select(returning, back, start)
            path = self._follow(
                target, origin, steps * parts, size / parts.astype(size.dtype), limit
            )
            smooth = finest | ((path.worst <= limit) & ~jnp.isnan(path.error))
            settled = smooth & ~returning
            smooth_back = finest | ~(path.worst - path.error > limit)
            kept = select(settled, path, search.path)._replace(steps=search.path.steps + path.steps)
            level = jnp.where(settled, 0, search.level + 1)
            found = jnp.where(settled, search.level, search.found)
            return Search(kept, level, found, jnp.where(smooth, settled & smooth_back, True))

        search = jax.lax.while_loop(
            lambda search: search.reversible & (search.level != search.found),
            attempt,
            Search(Path.starting_at(start), jnp.int32(0), jnp.int32(-1), True),
        )
        return search.path, search.reversible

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
        width = trajectory.width(estimate.white, estimate.widest, window)
        length = trajectory.length(width / jnp.sqrt(heat_of(window, notes.gradient.shape[1])))
        # The last window is the shortest of the late ones, so it only confirms the one before.
        length = jnp.where(window.end >= 1, jnp.maximum(length, self.length), length)
        force = jnp.sqrt((jax.vmap(self.metric.pull)(notes.gradient) ** 2).sum(1).mean())
        limit = trajectory.step_limit(length, force, window)
        return self.replace(length=jnp.minimum(length, limit * self.step_size).astype(length.dtype))


def _decide(key: jax.Array, state: State, path: Path, reversible: Any) -> State:
    divergent = path.worst > DIVERGENCE
    proposal = arrive(state, path.end.point, path.end.gradient)
    log_ratio = jnp.where(reversible & ~divergent, -path.error, -np.inf)
    state = accept_ratio(key, state, proposal, log_ratio)
    state = state.replace(info=state.info.replace(steps=path.steps))
    return state.flagged(Fault.DIVERGENT.when(divergent))


class MALA(HMC):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996): one leapfrog step.

    The proposal is x + step_size**2 / 2 * gradient + step_size * noise. Arguments are as for `HMC`.
    """

    default_goal: ClassVar[float] = 0.574
    tolerated_roughness: ClassVar[float] = 1.0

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
