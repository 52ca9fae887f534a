"""What the built-in moves share: they work in unconstrained coordinates, under a metric."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jmcmc.adaptation import metric as metrics
from jmcmc.core.accept import accept
from jmcmc.core.pytree import PyTree, namespace
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.core.target import Point, Target, Undeclared, as_float, float_dtype
from jmcmc.samplers.leaves import named_supports, refuse_permutation


class Unconstrained(Sampler):
    """The base class for a sampler that moves one vector of real numbers, whatever the supports.

    In `step`, `self.coordinates(state)` is that vector, and `self.offer(key, target, state,
    coordinates, log_correction)` accepts or rejects a new one, with the Jacobian. Integer starts
    become floats, and discrete leaves are refused. It uses `state.cache` for itself.
    """

    moves_discrete: ClassVar[bool] = False

    def promote(self, target: Target, position: PyTree) -> PyTree:
        def promote(leaf: Any, support: Any) -> Any:
            return as_float(leaf) if isinstance(support, Undeclared) else leaf

        return jax.tree.map(promote, position, target.support)

    def roams(self, target: Target, position: PyTree) -> PyTree:
        return jax.tree.map(lambda _, support: not support.is_discrete, position, target.support)

    def bind(self, target: Target, position: PyTree) -> Self:
        for name, support in named_supports(target, position):
            refuse_permutation(self, name, support)
            if support.is_discrete and not self.moves_discrete:
                raise ValueError(
                    f"{type(self).__name__} moves continuous leaves, but {name} is discrete. Give "
                    "it a jm.Gibbs block of its own, with jm.Enumerate() or jm.Metropolis()."
                )
        return super().bind(target, position)

    def init(self, target: Target, state: State) -> State:
        return at(state, target.locate(state.position, state.logdensity))

    def coordinates(self, state: State) -> jax.Array:
        """The position as one vector of unconstrained coordinates."""
        return here(state).coordinates

    def offer(
        self,
        key: jax.Array,
        target: Target,
        state: State,
        coordinates: jax.Array,
        log_correction: Any = 0.0,
    ) -> State:
        """Accept or reject a move to `coordinates`. `log_correction` is as for `jm.accept`."""
        proposal = target.point(coordinates, state.position)
        log_jacobian = proposal.log_jacobian - here(state).log_jacobian
        return accept(key, state, at(state, proposal), log_jacobian + log_correction)


def at(state: State, point: Point) -> State:
    """`state`, moved to `point`."""
    cache = point.coordinates, point.log_jacobian
    return state.replace(position=point.position, logdensity=point.logdensity, cache=cache)


def here(state: State) -> Point:
    """The point that `state` is at."""
    return Point(state.cache[0], state.position, state.logdensity, state.cache[1])


def per_coordinate(value: PyTree, target: Target, position: PyTree, what: str) -> Any:
    """A scalar, a vector or a tree like the position, as a scalar or a vector of coordinates."""
    xp, dtype = namespace(value), float_dtype(position)
    shapes = [support.free_shape(leaf.shape) for support, leaf in target.leaves(position)]
    if getattr(value, "shape", None) in ((), (target.dimension(position),)):
        return xp.asarray(value, dtype)
    try:
        parts = jax.tree.leaves(jax.tree.broadcast(value, position))
        parts = [xp.broadcast_to(part, shape) for part, shape in zip(parts, shapes, strict=True)]
    except ValueError:
        raise ValueError(
            f"{what} must be a number, or shaped like the position, whose unconstrained shapes "
            f"are {shapes}, but got shapes {jax.tree.map(jnp.shape, value)}."
        ) from None
    return xp.concatenate([part.ravel() for part in parts]).astype(dtype)


def first_metric(target: Target, position: PyTree, otherwise: str) -> metrics.Metric:
    """The identity: dense where that is affordable, else in the form `otherwise`."""
    dimension = target.dimension(position)
    form = "dense" if metrics.is_dense_affordable(dimension, target.cost) else otherwise
    return metrics.identity(form, dimension, float_dtype(position), target.cost)
