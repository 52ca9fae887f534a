"""Integrate a trajectory of a given length, with shorter steps where its energy error is large."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.pytree import select
from jmcmc.samplers.hamiltonian import DIVERGENCE, LARGE_ERROR, IntegratorState, Leapfrog

# A retry halves the step this many times, and there are at most so many retries. A step of a
# sixteenth follows a funnel over 5.5 in its log variance, at up to 26 times the work.
_HALVINGS, _RETRIES = 2, 2


class Trajectory(NamedTuple):
    """Where it ended, its last and its largest energy error, and the steps it took.

    `largest_force` is the largest squared force that it met.
    """

    end: IntegratorState
    error: jax.Array
    largest_error: jax.Array
    largest_force: jax.Array
    steps: jax.Array

    @classmethod
    def starting_at(cls, start: IntegratorState) -> Self:
        zero = jnp.zeros_like(start.energy_above(start))
        return cls(start, zero, zero, (start.force**2).sum(), jnp.int32(0))

    def without_end(self) -> Self:
        return self._replace(end=None)  # type: ignore[arg-type]


def integrate(
    integrator: Leapfrog,
    temperature: ArrayLike,
    start: IntegratorState,
    steps: jax.Array | int,
    size: jax.Array,
    limit: ArrayLike,
) -> Trajectory:
    """Take `steps`, or stop once the energy error passes `limit`, in units of `temperature`."""

    def extend(old: Trajectory) -> Trajectory:
        end = integrator.step(old.end, size)
        error = end.energy_above(start) / temperature
        # Where there is no density the path may pass, and only its end must be possible.
        largest = jnp.where(
            (error > old.largest_error) & (error < np.inf), error, old.largest_error
        )
        force = jnp.maximum(old.largest_force, (end.force**2).sum() / temperature)
        return Trajectory(end, error, largest, force, old.steps + 1)

    empty = Trajectory.starting_at(start)
    empty = empty._replace(largest_force=empty.largest_force / temperature)
    if isinstance(steps, int):
        return functools.reduce(lambda old, _: extend(old), range(steps), empty)
    return jax.lax.while_loop(
        lambda old: (old.steps < steps) & (old.largest_error <= limit), extend, empty
    )


class _Refinement(NamedTuple):
    """Levels of refinement go up to the one `found`, and then up again to check the way back."""

    kept: Trajectory
    first: Trajectory
    level: jax.Array
    found: jax.Array
    reversible: ArrayLike


def with_retries(
    follow: Callable[..., Trajectory],
    start: IntegratorState,
    steps: jax.Array | int,
    size: jax.Array,
    retries: ArrayLike,
) -> tuple[Trajectory, Trajectory, ArrayLike]:
    """Follow a trajectory with the longest of a few step sizes that keeps its energy.

    So a chain does not stick where curvature is high. This is delayed rejection (Modi, Barnett and
    Carpenter 2023) with a retry that is certain, unless `retries` is false.

    Returns that trajectory, the first one tried, and whether the move is reversible: whether the
    way back would choose the same step size.
    """

    def attempt(search: _Refinement) -> _Refinement:
        returning = search.level < search.found
        back = search.kept.end._replace(momentum=-search.kept.end.momentum)
        parts = 1 << (_HALVINGS * search.level)
        finest = search.level == _RETRIES * retries
        limit = jnp.where(finest, DIVERGENCE, LARGE_ERROR)
        origin = select(returning, back, start)
        new = follow(origin, steps * parts, size / parts.astype(size.dtype), limit)
        stable = finest | ((new.largest_error <= limit) & ~jnp.isnan(new.error))
        settled = stable & ~returning
        stable_back = finest | ~(new.largest_error - new.error > limit)
        kept = select(settled, new, search.kept)._replace(steps=search.kept.steps + new.steps)
        first = select(search.kept.steps == 0, new.without_end(), search.first)
        level = jnp.where(settled, 0, search.level + 1)
        found = jnp.where(settled, search.level, search.found)
        return _Refinement(
            kept, first, level, found, jnp.where(stable, settled & stable_back, True)
        )

    empty = Trajectory.starting_at(start)
    search = jax.lax.while_loop(
        lambda search: search.reversible & (search.level != search.found),
        attempt,
        _Refinement(empty, empty.without_end(), jnp.int32(0), jnp.int32(-1), True),
    )
    return search.kept, search.first, search.reversible
