"""Slice sampling by stepping out and shrinking (Neal 2003, "Slice sampling")."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import Covariance
from jmcmc.adaptation import metric as metrics
from jmcmc.core import random, settings
from jmcmc.core.accept import faults_of
from jmcmc.core.adapter import Adapter, Settings
from jmcmc.core.sampler import Cost, Sampler
from jmcmc.core.state import Info, State
from jmcmc.core.target import Point, Target, float_dtype
from jmcmc.pytree import Array, PyTree, select
from jmcmc.samplers.unconstrained import Unconstrained, at, here, per_coordinate

# Neal's m. With a learned width, it reaches 100 sds.
_MAX_WIDTHS = 32
# Enough to shrink across the whole range of float32. Giving up leaves the target invariant.
_MAX_SHRINKS = 200
# About the mean width of a normal's slices, which is 3.2.
_WIDTH_IN_SDS = 3.0


class Slice(Unconstrained):
    """Draw uniformly from under the density, along each axis in turn. It never rejects.

    Args:
        width: of the first bracket, in unconstrained coordinates: a number, or shaped like the
            position. Left out, warm-up learns it, and axes along which the target is uncorrelated.
    """

    width: PyTree = None
    metric: metrics.Metric | None = None

    def __init__(self, width: PyTree = None) -> None:
        vars(self).update(width=settings.positive(width, "width"), metric=None)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        coordinates = self.coordinates(state)

        def update(axis: jax.Array, state: State) -> State:
            unit = (jnp.arange(len(coordinates)) == axis).astype(coordinates.dtype)
            direction = self.width * (unit if self.metric is None else self.metric.matvec(unit))
            return _slice_along(random.fold(key, axis), target, state, direction)

        state = state.replace(info=Info.of(False, 1, 0))
        return jax.lax.fori_loop(0, len(coordinates), update, state)

    def bind(self, target: Target, position: PyTree) -> Self:
        bound = super().bind(target, position)
        if self.width is None:
            return bound
        return bound.replace(width=per_coordinate(self.width, target, position, "width"))

    def adapter(self) -> tuple[Adapter, ...]:
        return (_Width(), Covariance("metric")) if self.width is None else ()

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        return Cost(6 * target.dimension(position))


class _Width(Adapter):
    """The width is a fixed number of the learned metric's sds."""

    width: Array | None = None

    def settings(self) -> Settings:
        return {"width": self.width}

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        return type(self)(np.asarray(_WIDTH_IN_SDS, float_dtype(position)))


class _End(NamedTuple):
    """One end of a bracket, in widths from the present point, and the steps that it has left."""

    distance: jax.Array
    steps: jax.Array


def _slice_along(key: jax.Array, target: Target, state: State, direction: jax.Array) -> State:
    current = here(state)
    depth = random.exponential(key, dtype=current.logdensity.dtype)

    def probe(distance: jax.Array) -> tuple[Point, jax.Array]:
        point = target.point(current.coordinates + distance * direction, current.position)
        return point, point.above(current) + depth

    # Each end steps out until it leaves the slice or has used its random share of the steps.
    # One loop does the left end and then the right, so the density is compiled once for both.
    def step_out(loop: tuple[_End, _End, Info]) -> tuple[_End, _End, Info]:
        left, right, info = loop
        leftwards = left.steps > 0
        end = select(leftwards, left, right)
        _, margin = probe(end.distance)
        inside = margin >= 0
        outwards = jnp.where(leftwards, end.distance - inside, end.distance + inside)
        end = _End(outwards, (end.steps - 1) * inside)
        left, right = select(leftwards, (end, right), (left, end))
        return left, right, info.plus(Info.of(0, 0, 1, faults_of(margin)))

    offset, share = random.uniform(key, (), direction.dtype), random.below(key, _MAX_WIDTHS)
    start = _End(-offset, share), _End(1 - offset, _MAX_WIDTHS - 1 - share), state.info
    left, right, info = jax.lax.while_loop(
        lambda loop: loop[0].steps + loop[1].steps > 0, step_out, start
    )
    return shrink(key, state.replace(info=info), probe, left.distance, right.distance)


def shrink(
    key: jax.Array,
    state: State,
    probe: Callable[[jax.Array], tuple[Point, jax.Array]],
    left: jax.Array,
    right: jax.Array,
    first: jax.Array | None = None,
) -> State:
    """Draw from (left, right), closing in on 0, until `probe` gives a margin of at least zero."""

    def between(attempt: jax.Array | int, left: jax.Array, right: jax.Array) -> jax.Array:
        return left + (right - left) * random.uniform(key, (), left.dtype, attempt + 1)

    def attempt(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        tries, _, distance, left, right, state = loop
        point, margin = probe(distance)
        found = (margin >= 0) & (margin < np.inf)
        left, right = select(distance < 0, (distance, right), (left, distance))
        info = state.info.plus(Info.of(found, 0, 1, faults_of(margin)))
        state = select(found, at(state, point), state).replace(info=info)
        return tries + 1, found, between(tries + 1, left, right), left, right, state

    first = between(0, left, right) if first is None else first
    return jax.lax.while_loop(
        lambda loop: ~loop[1] & (loop[0] < _MAX_SHRINKS),
        attempt,
        (jnp.int32(0), jnp.zeros((), bool), first, left, right, state),
    )[-1]
