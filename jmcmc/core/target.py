"""A log-density over a pytree, with each leaf's support and its unconstrained coordinates."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import dependent
from jmcmc.core import support as supports
from jmcmc.core.model import Model
from jmcmc.core.support import Support
from jmcmc.pytree import Array, Frozen, PyTree, computed_once, is_float, leaf_names, select, static
from jmcmc.tracing.nan_gradients import dropping_nan_terms
from jmcmc.tracing.staging import Staged, stage_logdensity


class Undeclared(supports.Integer):
    """An integer leaf with no declared support. It may be a real number that starts at 0."""


class Point(NamedTuple):
    """A place in unconstrained coordinates, whose log-density there is the sum of the last two."""

    coordinates: jax.Array
    position: PyTree
    logdensity: jax.Array
    log_jacobian: jax.Array

    def above(self, other: "Point") -> jax.Array:
        """The log ratio of the unconstrained density here to that at `other`."""
        return (self.logdensity - other.logdensity) + (self.log_jacobian - other.log_jacobian)


class Target(Frozen):
    """What a sampler samples: all of the user's density, or one block's conditional.

    `support` has the position's structure. `embed` puts a block's value into the whole position.
    `drops_nan` has `value_and_gradient` leave out the terms of the gradient that are not finite.
    `has_copies` says that it only stands in for several, such as the rungs of a ladder.
    `root` is the user's log-density, if `logdensity` is one made from that.
    """

    logdensity: Any
    support: PyTree
    embed: Callable[[PyTree], PyTree] | None = static(None)
    cost: int = static(0)
    name: str = static("x")
    drops_nan: bool = static(False)
    has_copies: bool = static(False)
    root: Any = None

    def __call__(self, position: PyTree) -> Any:
        """The log-density in the user's units, or `None` if the user gave none."""
        return None if self.logdensity is None else self.logdensity(position)

    def names(self, position: PyTree) -> list[str]:
        """What to call each leaf in a message."""
        return leaf_names(position, self.name)

    def whole(self, position: PyTree) -> PyTree:
        """The user's whole position, with this block set to `position`."""
        return position if self.embed is None else self.embed(position)

    def conditional(self, put: Callable[[PyTree], PyTree], support: PyTree) -> "Target":
        """The target of a block, which `put` makes into a position of this one."""
        logdensity = None if self.logdensity is None else lambda value: self(put(value))
        block = self.replace(support=support, embed=lambda x: self.whole(put(x)), name="x")
        return block.derived(logdensity)

    def derived(self, logdensity: Any) -> "Target":
        """This target with a log-density that was made from its own.

        :meta private:
        """
        return self.replace(logdensity=logdensity, root=self.root or self.logdensity)

    def entry(self, position: PyTree, number: int, index: jax.Array) -> "Block":
        """The block of one scalar: entry `index` of leaf `number`, flattened."""
        leaves, structure = jax.tree.flatten(position)
        support, leaf = self.leaves(position)[number]

        def put(value: jax.Array) -> PyTree:
            flat = jax.lax.dynamic_update_index_in_dim(leaf.ravel(), value, index, 0)
            new = flat.reshape(leaf.shape)
            return structure.unflatten([*leaves[:number], new, *leaves[number + 1 :]])

        value = jax.lax.dynamic_index_in_dim(leaf.ravel(), index, keepdims=False)
        return Block(self.conditional(put, support.entry(leaf.shape, index)), value, put)

    def leaves(self, position: PyTree) -> list[tuple[Support, Any]]:
        """Each leaf with its support."""
        leaves, structure = jax.tree.flatten(position)
        return list(zip(structure.flatten_up_to(self.support), leaves, strict=True))

    def contains(self, position: PyTree) -> jax.Array:
        """Whether every leaf is on its support."""
        inside = jnp.ones((), bool)
        for support, leaf in self.leaves(position):
            inside &= support.contains(leaf)
        return inside

    def evaluate(
        self, proposal: PyTree, current: PyTree, allowed: ArrayLike = True
    ) -> tuple[PyTree, jax.Array]:
        """`proposal` and its log-density. Off the support, `current` and minus infinity."""
        inside = computed_once(self.contains(proposal) & allowed, proposal)
        proposal = select(inside, proposal, current)
        return proposal, jnp.where(inside, self(proposal), -np.inf)

    def dimension(self, position: PyTree) -> int:
        """How many unconstrained coordinates there are."""
        return sum(math.prod(s.free_shape(leaf.shape)) for s, leaf in self.leaves(position))

    def unconstrain(self, position: PyTree) -> jax.Array:
        """The position as one vector of unconstrained coordinates."""
        dtype = float_dtype(position)
        pairs = self.leaves(position)
        parts = [support.unconstrain(leaf) for support, leaf in pairs]
        for n, support in dependent.in_order(pairs):
            parts[n] = support.given(self.whole(position)).unconstrain(parts[n])
        return jnp.concatenate([part.astype(dtype).ravel() for part in parts])

    def constrain(self, coordinates: jax.Array, like: PyTree) -> tuple[PyTree, jax.Array]:
        """The position at `coordinates`, shaped and typed like `like`, and the log Jacobian."""
        pairs = self.leaves(like)
        shapes = [support.free_shape(leaf.shape) for support, leaf in pairs]
        parts = jax.lax.split(coordinates, [math.prod(shape) for shape in shapes])
        leaves, log_jacobian = [], jnp.zeros((), coordinates.dtype)
        for (support, leaf), shape, part in zip(pairs, shapes, parts, strict=True):
            value, log_slope = support.constrain(part.reshape(shape))
            leaves.append(value.astype(leaf.dtype))
            log_jacobian += log_slope
        structure = jax.tree.structure(like)
        for n, support in dependent.in_order(pairs):
            bounds = support.given(self.whole(structure.unflatten(leaves)))
            leaves[n], log_slope = bounds.constrain(leaves[n])
            log_jacobian += log_slope
        return structure.unflatten(leaves), log_jacobian

    def whole_where_discrete(self, jump: jax.Array, position: PyTree) -> jax.Array:
        """A jump in unconstrained coordinates, rounded on the discrete ones. It stays symmetric."""
        pairs = self.leaves(position)
        if not any(support.is_discrete for support, _ in pairs):
            return jump
        discrete = [np.full(s.free_shape(leaf.shape), s.is_discrete).ravel() for s, leaf in pairs]
        return jnp.where(np.concatenate(discrete), jnp.round(jump), jump)

    def point(self, coordinates: jax.Array, current: PyTree) -> Point:
        """Evaluate the target at `coordinates`. Rounding can put even these off the support."""
        proposal, log_jacobian = self.constrain(coordinates, current)
        allowed = jnp.isfinite(log_jacobian)
        position, logdensity = self.evaluate(proposal, current, allowed)
        return Point(coordinates, position, logdensity, jnp.where(allowed, log_jacobian, 0))

    def value_and_gradient(
        self, coordinates: jax.Array, current: PyTree
    ) -> tuple[Point, jax.Array]:
        """`point`, without its position, and the gradient of the unconstrained log-density."""

        def logdensity(coordinates: jax.Array) -> tuple[jax.Array, Point]:
            point = self.point(coordinates, current)
            return point.logdensity + point.log_jacobian, point._replace(position=None)

        function = dropping_nan_terms(logdensity) if self.drops_nan else logdensity
        return jax.grad(function, has_aux=True)(coordinates)[::-1]

    def locate(self, position: PyTree, logdensity: jax.Array) -> Point:
        """The point of a position whose log-density is known."""
        coordinates = self.unconstrain(position)
        return Point(coordinates, position, logdensity, self.constrain(coordinates, position)[1])


class Block(NamedTuple):
    """Part of a position: its conditional, its value, and the position with another value."""

    target: Target
    value: PyTree
    put: Callable[[PyTree], PyTree]


def float_dtype(position: PyTree) -> np.dtype:
    """The widest float among the leaves, and at least float32."""
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(position)}
    return jax.dtypes.canonicalize_dtype(np.float64 if np.dtype(float) in dtypes else np.float32)


def children(node: PyTree) -> tuple[dict[Any, PyTree], Callable[[Any], PyTree]]:
    """The named parts of a container, and a function from new parts, in order, to a new one."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda part: part is not node)
    names = [
        next(getattr(path[0], kind) for kind in ("key", "name", "idx") if hasattr(path[0], kind))
        for path, _ in pairs
        if path
    ]
    return dict(zip(names, (part for _, part in pairs), strict=False)), structure.unflatten


def resolve_support(declared: PyTree, position: PyTree, where: str = "the position") -> PyTree:
    """A support for every leaf, from a prefix of the position in which names are optional."""
    if declared is None or isinstance(declared, Undeclared):
        return jax.tree.map(_default_support, position)
    if isinstance(declared, Support):
        return jax.tree.map(lambda _: declared, position)
    given, (parts, rebuild) = children(declared)[0], children(position)
    if not given and not isinstance(declared, dict):
        raise TypeError(
            f"The support of {where} must be one such as jm.positive or jm.interval(0, 1), or a "
            f"dict of those, but got {declared!r}."
        )
    if unknown := [name for name in given if name not in parts]:
        remedy = f"It has {list(parts)}." if parts else "It is one array: give its support alone."
        raise ValueError(f"support names {unknown[0]!r}, which is not in {where}. {remedy}")
    if not parts:
        return resolve_support(None, position)
    return rebuild([resolve_support(given.get(n), part, repr(n)) for n, part in parts.items()])


def fit_dtypes(support: PyTree, position: PyTree) -> PyTree:
    """The position, with integer leaves made floats wherever their support holds fractions."""

    def fit(leaf: Array, support: Support) -> Array:
        fractional = isinstance(support, supports.Discrete) and is_float(support.values)
        return as_float(leaf) if fractional or not support.is_discrete else support.widened(leaf)

    return jax.tree.map(fit, position, support)


def as_float(leaf: Array) -> Array:
    return leaf if is_float(leaf) else leaf.astype(jnp.result_type(float))


def bind_target(logdensity: Any, support: PyTree, position: PyTree) -> Target:
    """Check a user's log-density and resolved support against a position, and stage it."""
    if isinstance(logdensity, Model):
        logdensity.check(position)
    unstaged = Target(None, support)
    for name, (leaf_support, leaf) in zip(
        leaf_names(position), unstaged.leaves(position), strict=True
    ):
        leaf_support.check(name, leaf)
    if logdensity is None:
        return unstaged
    if isinstance(logdensity, Model):
        return Target(logdensity, support, cost=logdensity.cost)
    if not callable(logdensity):
        raise TypeError(f"logdensity must be a function of the position, but got {logdensity!r}.")
    if not isinstance(logdensity, Staged):
        logdensity = stage_logdensity(lambda x: scalar(logdensity(x), "logdensity", x), position)
    return Target(logdensity, support, cost=logdensity.program.cost)


def scalar(value: object, what: str, position: PyTree) -> jax.Array:
    """A user's function's result as a float scalar."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{what} must return one number, but returned {value!r}.")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(
            f"{what} must return one number, but returned shape {value.shape}. "
            "Sum over the entries, as in logpdf(x).sum()."
        )
    if value.dtype == bool or jnp.iscomplexobj(value):
        raise TypeError(f"{what} must return a real number, the log, but returned {value.dtype}.")
    own = value.dtype if is_float(value) and not value.weak_type else np.float32
    return value.astype(jnp.promote_types(own, float_dtype(position)))


def _default_support(leaf: Array) -> Support:
    if leaf.dtype == bool:
        return supports.Discrete(np.array([False, True]))
    return supports.real if is_float(leaf) else Undeclared(None, None)
