"""Hamiltonian Monte Carlo (Duane, Kennedy, Pendleton and Roweth 1987; Neal 2011), and MALA."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import fisher, trajectory
from jmcmc.core import random
from jmcmc.core.accept import accept_ratio
from jmcmc.core.pytree import PyTree, is_traced, select, static
from jmcmc.core.sampler import Window
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.target import Target, float_dtype
from jmcmc.samplers import settings
from jmcmc.samplers.hamiltonian import (
    DIVERGENCE,
    ROUGH_ERROR,
    Hamiltonian,
    Manner,
    Notes,
    Phase,
    Slope,
    Trial,
    arrive,
    slope_of,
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

    end: Any
    error: jax.Array
    worst: jax.Array
    push: jax.Array
    steps: jax.Array

    @classmethod
    def starting_at(cls, start: Phase) -> Self:
        zero = jnp.zeros_like(start.energy_above(start))
        return cls(start, zero, zero, (start.force**2).sum(), jnp.int32(0))


class Search(NamedTuple):
    """Levels of refinement go up to the one `found`, and then up again to check the way back.

    `first` is the path at the plain step size, without its end.
    """

    path: Path
    first: Path
    level: jax.Array
    found: jax.Array
    reversible: Any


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
    """

    steps: Any = None
    length: Any = None
    # Trajectories in each step, on a target so cheap that there may be several.
    repeats: Any = None
    # In warm-up, the operations in one leapfrog step.
    leap_cost: int = static(0, repr=False)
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
        vars(self).update(steps=steps, length=None, repeats=None, leap_cost=0)

    def plan(self, count: jax.Array) -> tuple[Any, jax.Array]:
        """How many leapfrog steps to take at step `count`, and their size."""
        if self.steps is not None:
            return self.steps, self.step_size
        length = trajectory.jittered(self.length, count)
        steps = jnp.clip(jnp.ceil(length / self.step_size), 1, 2 * trajectory.MAX_STEPS)
        return steps.astype(np.int32), jnp.minimum(length / steps, self.step_size)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        if self.repeats is None or self.steps is not None:
            return super().step(key, target, state)

        def again(number: jax.Array, before: State) -> State:
            turn = before.replace(count=state.count * self.repeats + number)
            after = self.move(random.fold(key, number), target, turn, Manner()).state
            return after.replace(count=state.count, info=before.info.plus(after.info))

        fresh = state.replace(info=Info.of(False, 0, 0))
        last = jax.lax.fori_loop(np.uint32(0), self.repeats, again, fresh)
        acceptance = last.info.acceptance / self.repeats.astype(np.float32)
        return last.replace(info=last.info.replace(acceptance=acceptance))

    def move(self, key: jax.Array, target: Target, state: State, manner: Manner) -> Trial:
        steps, size = self.plan(state.count)
        size, heat = size * manner.multiple, manner.heat
        start = self.launch(key, state, heat)
        follow = functools.partial(self._follow, slope_of(target, state), heat)
        if self.steps is None:
            path, first, reversible = _refined(follow, start, steps, size, manner.thorough)
        else:
            path = first = follow(start, steps, size, DIVERGENCE)
            reversible = True
        divergent = path.worst > DIVERGENCE
        proposal, inside = arrive(target, state, path.end.point, path.end.gradient)
        log_ratio = jnp.where(reversible & inside & ~divergent, -path.error, -np.inf)
        state = accept_ratio(key, state, proposal, log_ratio)
        state = state.replace(info=state.info.replace(steps=path.steps))
        return Trial(state.flagged(Fault.DIVERGENT.when(divergent)), *self._lesson(first, size))

    def _follow(
        self, slope: Slope, heat: Any, start: Phase, steps: Any, size: Any, limit: Any
    ) -> Path:
        """Integrate, until the energy error passes `limit`. All is in units of `heat`."""

        def leap(path: Path) -> Path:
            end = self.leapfrog(slope, path.end, size)
            error = end.energy_above(start) / heat
            # Where there is no density the path may pass, and only its end must be possible.
            worst = jnp.where((error > path.worst) & (error < np.inf), error, path.worst)
            push = jnp.maximum(path.push, (end.force**2).sum() / heat)
            return Path(end, error, worst, push, path.steps + 1)

        path = Path.starting_at(start)
        path = path._replace(push=path.push / heat)
        if isinstance(steps, int):
            return functools.reduce(lambda path, _: leap(path), range(steps), path)
        return jax.lax.while_loop(
            lambda path: (path.steps < steps) & (path.worst <= limit), leap, path
        )

    def _lesson(self, path: Path, size: Any) -> tuple[jax.Array, jax.Array]:
        """The acceptance to tune the step size by, and whether the path met rough ground."""
        finished = (path.worst <= DIVERGENCE) & jnp.isfinite(path.error)
        rejection = jnp.where(finished, -jnp.expm1(-jnp.maximum(path.error, 0)), 1)
        # The integrator's error is of the order of this. Far more comes from a wall or a jump,
        # which shorter steps would not mend.
        explained = size**2 / 8 * path.push
        blocked = ~(path.error <= _UNEXPLAINED * explained) & (path.worst <= DIVERGENCE)
        weight = jnp.where(blocked, (1 - self.acceptance) / _TOLERATED_BLOCKING, 1)
        return 1 - weight * rejection, (path.worst > ROUGH_ERROR) & ~blocked

    def unset(self) -> tuple[str, ...]:
        return super().unset() + (("steps",) if self.steps is None and self.length is None else ())

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        tuning = super().begin_tuning(target, position)
        if "steps" not in tuning.tuning:
            return tuning
        cost = trajectory.leap_cost(target.cost, target.dimension(position))
        return tuning.replace(
            length=(2 * tuning.step_size).astype(float_dtype(position)),
            repeats=np.uint32(1) if trajectory.may_repeat(cost) else None,
            leap_cost=cost,
        )

    def pool_length(self, estimate: fisher.Estimate, notes: Notes, window: Window) -> Self:
        if "steps" not in self.tuning:
            return self
        assert self.metric is not None
        length = trajectory.length(trajectory.width(estimate, window))
        # The last window is the shortest of the late ones, so it only confirms the one before.
        length = jnp.where(window.end >= 1, jnp.maximum(length, self.length), length)
        force = jnp.sqrt((jax.vmap(self.metric.pull)(notes.gradient) ** 2).sum(1).mean())
        limit = trajectory.step_limit(length, force, window)
        new = self.replace(length=jnp.minimum(length, limit * self.step_size).astype(length.dtype))
        if self.repeats is None:
            return new
        work = self.leap_cost * len(notes.gradient) * jnp.ceil(new.length / self.step_size)
        return new.replace(
            repeats=trajectory.repeats(length, work, self.acceptance > self.default_acceptance)
        )

    def end_tuning(self) -> Self:
        return super().end_tuning().replace(leap_cost=0)


def _refined(
    follow: Callable[..., Path], start: Phase, steps: Any, size: Any, thorough: Any
) -> tuple[Path, Path, Any]:
    """Follow a trajectory with the longest of a few step sizes that keeps its energy.

    So a chain does not stick where curvature is high. This is delayed rejection (Modi, Barnett and
    Carpenter 2023) with a retry that is certain. Unless `thorough`, there is no retry.

    Returns that path, the first one tried, and whether the move is reversible: whether the way
    back would choose the same step size.
    """

    def attempt(search: Search) -> Search:
        returning = search.level < search.found
        back = search.path.end._replace(momentum=-search.path.end.momentum)
        parts = 1 << (_HALVINGS * search.level)
        finest = search.level == _FINEST * thorough
        limit = jnp.where(finest, DIVERGENCE, ROUGH_ERROR)
        origin = select(returning, back, start)
        path = follow(origin, steps * parts, size / parts.astype(size.dtype), limit)
        smooth = finest | ((path.worst <= limit) & ~jnp.isnan(path.error))
        settled = smooth & ~returning
        smooth_back = finest | ~(path.worst - path.error > limit)
        kept = select(settled, path, search.path)._replace(steps=search.path.steps + path.steps)
        first = select(search.path.steps == 0, path._replace(end=None), search.first)
        level = jnp.where(settled, 0, search.level + 1)
        found = jnp.where(settled, search.level, search.found)
        return Search(kept, first, level, found, jnp.where(smooth, settled & smooth_back, True))

    path = Path.starting_at(start)
    search = jax.lax.while_loop(
        lambda search: search.reversible & (search.level != search.found),
        attempt,
        Search(path, path._replace(end=None), jnp.int32(0), jnp.int32(-1), True),
    )
    return search.path, search.first, search.reversible


class MALA(HMC):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996): one leapfrog step.

    The proposal is x + step_size**2 / 2 * gradient + step_size * noise. Arguments are as for `HMC`.
    """

    default_acceptance: ClassVar[float] = 0.574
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
