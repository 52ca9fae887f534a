"""The No-U-Turn sampler (Hoffman and Gelman 2014), multinomial (Betancourt 2017), iterative."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.accept import faults_of
from jmcmc.core.pytree import select, static
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.target import Point, Target
from jmcmc.samplers import settings
from jmcmc.samplers.hamiltonian import (
    DIVERGENCE,
    ROUGH_ERROR,
    Hamiltonian,
    Manner,
    Phase,
    Slope,
    Trial,
    arrive,
    slope_of,
)


class Mark(NamedTuple):
    """What the U-turn criterion needs of a point."""

    momentum: jax.Array
    travel: jax.Array


class End(NamedTuple):
    """An end of a trajectory. `travel` is its displacement in white coordinates, in steps."""

    phase: Phase
    travel: jax.Array

    @property
    def mark(self) -> Mark:
        return Mark(self.phase.momentum, self.travel)


class Tree(NamedTuple):
    """A stretch of trajectory, grown from `tip`, with one of its points chosen by weight."""

    tip: End
    chosen: tuple[Point, jax.Array]
    log_weight: jax.Array
    stop: jax.Array
    worst: jax.Array
    info: Info


class NUTS(Hamiltonian):
    """Double a trajectory until it turns back, and draw from all its points.

    Args:
        max_depth: the most doublings. `info.hit_max_depth` says when that was not enough.

    The other arguments are as for `HMC`.
    """

    max_depth: int = static(10)

    def __init__(
        self,
        step_size: Any = None,
        *,
        metric: Any = None,
        acceptance: Any = None,
        max_depth: int = 10,
    ) -> None:
        super().__init__(step_size, metric=metric, acceptance=acceptance)
        vars(self).update(max_depth=settings.whole(max_depth, "max_depth", most=20))

    def move(self, key: jax.Array, target: Target, state: State, manner: Manner) -> Trial:
        multiple, heat, _ = manner
        start, slope = self.launch(key, state, heat), slope_of(target, state)
        forwards = random.bits(key)

        def double(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            depth, tail, heading, tree = loop
            sign = jnp.where((forwards >> depth.astype(np.uint32)) & 1, 1, -1).astype(heading.dtype)
            tip, tail = select(sign == heading, (tree.tip, tail), (tail, tree.tip))
            step = sign * self.step_size * multiple
            new, first = self._grow(key, slope, start, tree._replace(tip=tip), depth, step, heat)
            # Favouring the new half moves further than a uniform draw, and is as valid.
            margin = random.exponential(key, (), new.log_weight.dtype, depth)
            jump = ~new.stop & (new.log_weight - tree.log_weight + margin > 0)
            turned = _any_turned(tail.mark, tip.mark, first, new.tip.mark, sign)
            tree = new._replace(
                chosen=select(jump, new.chosen, tree.chosen),
                log_weight=jnp.logaddexp(tree.log_weight, new.log_weight),
                stop=new.stop | turned,
                info=new.info.replace(accepted=tree.info.accepted | jump),
            )
            return depth + 1, tail, sign, tree

        origin = End(start, jnp.zeros_like(start.momentum))
        zero = jnp.zeros_like(start.energy_above(start))
        chosen = start.point, start.gradient
        tree = Tree(origin, chosen, zero, jnp.zeros((), bool), zero, Info.of(False, 0, 0))
        *_, tree = jax.lax.while_loop(
            lambda loop: ~loop[-1].stop & (loop[0] < self.max_depth),
            double,
            (jnp.int32(0), origin, jnp.ones((), start.momentum.dtype), tree),
        )
        info = tree.info.replace(acceptance=tree.info.acceptance / tree.info.steps)
        moved, inside = arrive(target, state, *tree.chosen)
        state = select(info.accepted & inside, moved, state).replace(info=info)
        faults = Fault.DIVERGENT.when(tree.worst > DIVERGENCE) | Fault.TREE_DEPTH.when(~tree.stop)
        return Trial(state.flagged(faults), info.acceptance, tree.worst > ROUGH_ERROR)

    def _grow(
        self,
        key: jax.Array,
        slope: Slope,
        start: Phase,
        tree: Tree,
        depth: jax.Array,
        step: Any,
        heat: Any,
    ) -> tuple[Tree, Mark]:
        """The next 2**depth points, or fewer if they diverge or a subtree turns; and the first.

        A stack holds the first point of each subtree that is still open, with the momentum just
        before it. Point n opens one if n is even, and closes as many as n has trailing ones.
        """
        sign = jnp.sign(step)

        def leap(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            number, height, stack, tree = loop
            before = tree.tip
            phase = self.leapfrog(slope, before.phase, step)
            tip = End(phase, before.travel + _stride(before.phase.momentum, phase.momentum, sign))
            error = phase.energy_above(start) / heat
            faults = faults_of(-error)
            log_weight = jnp.where(faults == 0, -error, -np.inf)
            total = jnp.logaddexp(tree.log_weight, log_weight)
            margin = random.exponential(key, (), total.dtype, self.max_depth + tree.info.steps)
            take = log_weight - total + margin > 0
            stack = tuple(
                jax.lax.dynamic_update_index_in_dim(rows, row, height, 0)
                for rows, row in zip(stack, (*tip.mark, before.phase.momentum), strict=True)
            )

            def close(check: tuple[Any, ...]) -> tuple[Any, ...]:
                closed, turned = check
                first = Mark(*(rows[height - 1 - closed] for rows in stack[:2]))
                momentum, travel, earlier = (rows[height - closed] for rows in stack)
                middle = Mark(earlier, travel - _stride(earlier, momentum, sign))
                marks = first, middle, Mark(momentum, travel), tip.mark
                return closed + 1, turned | _any_turned(*marks, sign)

            closed, turned = jax.lax.while_loop(
                lambda check: (number >> check[0]) & 1 == 1, close, (jnp.int32(0), False)
            )
            worst = jnp.where((error > tree.worst) & (error < np.inf), error, tree.worst)
            acceptance = jnp.exp(jnp.minimum(log_weight, 0))
            tree = Tree(
                tip,
                select(take, (phase.point, phase.gradient), tree.chosen),
                total,
                turned | (worst > DIVERGENCE) | (log_weight == -np.inf),
                worst,
                tree.info.plus(Info.of(False, acceptance, 1, faults)),
            )
            return number + 1, height + 1 - closed, stack, tree

        rows = jnp.zeros((self.max_depth + 1, len(start.momentum)), start.momentum.dtype)
        tree = tree._replace(log_weight=jnp.full_like(tree.log_weight, -np.inf))
        *_, stack, tree = jax.lax.while_loop(
            lambda loop: ~loop[-1].stop & (loop[0] < 1 << depth),
            leap,
            (jnp.int32(0), jnp.int32(0), (rows, rows, rows), tree),
        )
        return tree, Mark(stack[0][0], stack[1][0])


def _stride(before: jax.Array, after: jax.Array, sign: jax.Array) -> jax.Array:
    """The travel in one step, from the momenta at its two ends."""
    return sign * (before + after) / 2


def _any_turned(first: Mark, middle: Mark, following: Mark, last: Mark, sign: jax.Array) -> Any:
    """Whether two joined subtrees have turned: together, or either with the other's nearest point.

    Two that each go half way round an orbit would together seem to go straight on.
    """
    return (
        _turned(first, last, sign) | _turned(first, following, sign) | _turned(middle, last, sign)
    )


def _turned(first: Mark, last: Mark, sign: jax.Array) -> jax.Array:
    """Whether either end of a stretch has begun to move back towards the other."""
    span = sign * (last.travel - first.travel)
    return ((span * last.momentum).sum() <= 0) | ((span * first.momentum).sum() <= 0)
