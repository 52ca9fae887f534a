"""What the built-in moves share: they work in unconstrained coordinates, under a metric."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmcmc.core.accept import accept
from jmcmc.core.sampler import Sampler, Traits
from jmcmc.core.state import Coordinates, State
from jmcmc.core.target import Point, Target, float_dtype
from jmcmc.pytree import PyTree, namespace
from jmcmc.samplers.leaves import named_supports, refuse_permutation


class Unconstrained(Sampler):
    """The base class for a sampler that moves one vector of real numbers, whatever the supports.

    In `step`, `self.coordinates(state)` is that vector, and `self.offer(key, target, state,
    coordinates, log_correction)` accepts or rejects a new one, with the Jacobian. Integer starts
    become floats, and discrete leaves are refused. It uses `state.cache` for itself.
    """

    moves_discrete: ClassVar[bool] = False

    def traits(self) -> Traits:
        return super().traits()._replace(unconstrained=True)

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
        return state.coordinates.vector

    def offer(
        self,
        key: jax.Array,
        target: Target,
        state: State,
        coordinates: jax.Array,
        log_correction: ArrayLike = 0.0,
    ) -> State:
        """Accept or reject a move to `coordinates`. `log_correction` is as for `jm.accept`."""
        proposal = target.point(coordinates, state.position)
        log_jacobian = proposal.log_jacobian - here(state).log_jacobian
        return accept(key, state, at(state, proposal), log_jacobian + log_correction)


def at(state: State, point: Point, gradient: jax.Array | None = None) -> State:
    """`state`, moved to `point`."""
    cache = Coordinates(point.coordinates, point.log_jacobian, gradient)
    return state.replace(position=point.position, logdensity=point.logdensity, cache=cache)


def here(state: State) -> Point:
    """The point that `state` is at."""
    vector, log_jacobian, _ = state.coordinates
    return Point(vector, state.position, state.logdensity, log_jacobian)


def per_coordinate(value: PyTree, target: Target, position: PyTree, what: str) -> jax.Array:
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
