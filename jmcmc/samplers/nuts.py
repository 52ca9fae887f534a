"""The No-U-Turn sampler (Hoffman and Gelman 2014), multinomial (Betancourt 2017), iterative."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.adaptation.hamiltonian import Overrides, Transition
from jmcmc.core import random, settings
from jmcmc.core.accept import faults_of
from jmcmc.core.sampler import Traits
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.target import Point, Target
from jmcmc.pytree import select, static
from jmcmc.samplers.hamiltonian import (
    DIVERGENCE,
    LARGE_ERROR,
    Hamiltonian,
    IntegratorState,
    Leapfrog,
)


class Edge(NamedTuple):
    """What the U-turn criterion needs of a point."""

    momentum: jax.Array
    displacement: jax.Array


class End(NamedTuple):
    """An end of a trajectory. `displacement` is in white coordinates, in steps."""

    state: IntegratorState
    displacement: jax.Array

    @property
    def edge(self) -> Edge:
        return Edge(self.state.momentum, self.displacement)


class Tree(NamedTuple):
    """A stretch of trajectory, grown from `tip`, with one of its points chosen by weight."""

    tip: End
    chosen: tuple[Point, jax.Array]
    log_weight: jax.Array
    stop: jax.Array
    largest_error: jax.Array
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
        step_size: ArrayLike | None = None,
        *,
        metric: ArrayLike | str | None = None,
        acceptance: ArrayLike | None = None,
        max_depth: int = 10,
        reparameterise: bool = True,
    ) -> None:
        super().__init__(
            step_size, metric=metric, acceptance=acceptance, reparameterise=reparameterise
        )
        vars(self).update(max_depth=settings.whole(max_depth, "max_depth", most=20))

    def traits(self) -> Traits:
        traits = super().traits()
        return traits._replace(statistics=traits.statistics | {"reached_max_treedepth"})

    def transition(
        self, key: jax.Array, target: Target, state: State, overrides: Overrides
    ) -> Transition:
        integrator = Leapfrog(self._moved(target), self.metric, state)
        temperature = overrides.temperature
        start = integrator.sample_momentum(key, temperature)
        forwards = random.bits(key)

        def double(
            loop: tuple[jax.Array, End, jax.Array, Tree],
        ) -> tuple[jax.Array, End, jax.Array, Tree]:
            depth, tail, direction, tree = loop
            sign = jnp.where((forwards >> depth.astype(np.uint32)) & 1, 1, -1).astype(
                direction.dtype
            )
            tip, tail = select(sign == direction, (tree.tip, tail), (tail, tree.tip))
            step = sign * self.step_size * overrides.factor
            new, first = self._grow(
                key, integrator, start, tree._replace(tip=tip), depth, step, temperature
            )
            # Favouring the new half moves further than a uniform draw, and is as valid.
            margin = random.exponential(key, (), new.log_weight.dtype, depth)
            jump = ~new.stop & (new.log_weight - tree.log_weight + margin > 0)
            turned = _any_turned(tail.edge, tip.edge, first, new.tip.edge, sign)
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
        moved, inside = integrator.proposal(*tree.chosen)
        state = select(info.accepted & inside, moved, state).replace(info=info)
        faults = Fault.DIVERGENT.when(tree.largest_error > DIVERGENCE) | Fault.TREE_DEPTH.when(
            ~tree.stop
        )
        return Transition(state.flagged(faults), info.acceptance, tree.largest_error > LARGE_ERROR)

    def _grow(
        self,
        key: jax.Array,
        integrator: Leapfrog,
        start: IntegratorState,
        tree: Tree,
        depth: jax.Array,
        step: jax.Array,
        temperature: ArrayLike,
    ) -> tuple[Tree, Edge]:
        """The next 2**depth points, or fewer if they diverge or a subtree turns; and the first.

        A stack holds the first point of each subtree that is still open, with the momentum just
        before it. Point n opens one if n is even, and closes as many as n has trailing ones.
        """
        sign = jnp.sign(step)

        def extend(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            number, height, stack, tree = loop
            before = tree.tip
            state = integrator.step(before.state, step)
            tip = End(
                state, before.displacement + _stride(before.state.momentum, state.momentum, sign)
            )
            error = state.energy_above(start) / temperature
            faults = faults_of(-error)
            log_weight = jnp.where(faults == 0, -error, -np.inf)
            total = jnp.logaddexp(tree.log_weight, log_weight)
            margin = random.exponential(key, (), total.dtype, self.max_depth + tree.info.steps)
            take = log_weight - total + margin > 0
            stack = tuple(
                jax.lax.dynamic_update_index_in_dim(rows, row, height, 0)
                for rows, row in zip(stack, (*tip.edge, before.state.momentum), strict=True)
            )

            def close(check: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                closed, turned = check
                first = Edge(*(rows[height - 1 - closed] for rows in stack[:2]))
                momentum, displacement, earlier = (rows[height - closed] for rows in stack)
                middle = Edge(earlier, displacement - _stride(earlier, momentum, sign))
                edges = first, middle, Edge(momentum, displacement), tip.edge
                return closed + 1, turned | _any_turned(*edges, sign)

            closed, turned = jax.lax.while_loop(
                lambda check: (number >> check[0]) & 1 == 1, close, (jnp.int32(0), jnp.bool_(False))
            )
            largest_error = jnp.where(
                (error > tree.largest_error) & (error < np.inf), error, tree.largest_error
            )
            acceptance = jnp.exp(jnp.minimum(log_weight, 0))
            tree = Tree(
                tip,
                select(take, (state.point, state.gradient), tree.chosen),
                total,
                turned | (largest_error > DIVERGENCE) | (log_weight == -np.inf),
                largest_error,
                tree.info.plus(Info.of(False, acceptance, 1, faults)),
            )
            return number + 1, height + 1 - closed, stack, tree

        rows = jnp.zeros((self.max_depth + 1, len(start.momentum)), start.momentum.dtype)
        tree = tree._replace(log_weight=jnp.full_like(tree.log_weight, -np.inf))
        *_, stack, tree = jax.lax.while_loop(
            lambda loop: ~loop[-1].stop & (loop[0] < 1 << depth),
            extend,
            (jnp.int32(0), jnp.int32(0), (rows, rows, rows), tree),
        )
        return tree, Edge(stack[0][0], stack[1][0])


def _stride(before: jax.Array, after: jax.Array, sign: jax.Array) -> jax.Array:
    """The displacement in one step, from the momenta at its two ends."""
    return sign * (before + after) / 2


def _any_turned(
    first: Edge, middle: Edge, following: Edge, last: Edge, sign: jax.Array
) -> jax.Array:
    """Whether two joined subtrees have turned: together, or either with the other's nearest point.

    Two that each go half way round an orbit would together seem to go straight on.
    """
    return (
        _turned(first, last, sign) | _turned(first, following, sign) | _turned(middle, last, sign)
    )


def _turned(first: Edge, last: Edge, sign: jax.Array) -> jax.Array:
    """Whether either end of a stretch has begun to move back towards the other."""
    span = sign * (last.displacement - first.displacement)
    return ((span * last.momentum).sum() <= 0) | ((span * first.momentum).sum() <= 0)
