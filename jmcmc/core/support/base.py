"""What every support can do."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.pytree import Array, Frozen, as_array, is_traced

Shape = tuple[int, ...]


class Support(Frozen):
    """The set that one leaf lies in. By itself, all finite values."""

    is_discrete: ClassVar[bool] = False
    # Whether each entry is constrained apart from the others.
    is_entrywise: ClassVar[bool] = True

    def check(self, name: str, leaf: Array) -> None:
        """Raise if a leaf of this shape and dtype cannot lie in the set."""
        for bound in jax.tree.leaves(self):
            if not _broadcasts(bound.shape, leaf.shape):
                raise ValueError(
                    f"The bounds for {name} have shape {bound.shape}, which does not broadcast "
                    f"to its shape {leaf.shape}."
                )

    def contains(self, x: jax.Array) -> jax.Array:
        """Whether the whole leaf lies in the set."""
        return jnp.isfinite(x).all()

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained coordinates of a leaf."""
        return shape

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The point at coordinates `z`, and the map's log Jacobian determinant there."""
        return z, jnp.zeros((), z.dtype)

    def unconstrain(self, x: jax.Array) -> jax.Array:
        """The coordinates of `x`: the inverse of `constrain`."""
        return x

    def member(self, like: jax.Array) -> jax.Array:
        """Some point of the set, with the shape and dtype of `like`."""
        return self.constrain(jnp.zeros(self.free_shape(like.shape)))[0].astype(like.dtype)

    def at_edge(self, x: jax.Array) -> jax.Array:
        """Whether `x` is so near the boundary that floats cannot hold what lies beyond it."""
        return jnp.zeros((), bool)

    def resolution(self, x: Any) -> Any:
        """About how far apart the values near `x` lie that float coordinates can stand for."""
        return jnp.finfo(x.dtype).eps * abs(x)

    def widened(self, leaf: Array) -> Any:
        """`leaf`, in a wider dtype if its own would cut the set short."""
        return leaf

    def movable(self, shape: Shape) -> np.ndarray:
        """Which entries can take more than one value."""
        return np.ones(shape, bool)

    def entry(self, shape: Shape, index: jax.Array) -> Self:
        """The support of one entry of the flattened leaf."""
        return jax.tree.map(
            lambda bound: jnp.broadcast_to(bound, shape).ravel()[index] if bound.ndim else bound,
            self,
        )


def as_bound(value: Any, open_end: float, what: str) -> Any:
    """`value` as an array, or `None` if it leaves that end open."""
    if value is None:
        return None
    bound = as_array(value, what)
    if is_traced(bound) or np.isfinite(bound).all():
        return bound
    if (np.asarray(bound) == open_end).all():
        return None
    raise ValueError(
        f"{what} must be finite in every entry or {open_end} in every entry, but got {value}. "
        "Give entries with different kinds of bound leaves of their own."
    )


def _broadcasts(small: Shape, large: Shape) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(a in (1, b) for a, b in pairs)
