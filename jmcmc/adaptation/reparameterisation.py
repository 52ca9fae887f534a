"""A change of variables under a Hamiltonian sampler, which warm-up learns and keeps if it helps."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import laplace
from jmcmc.adaptation.fisher import Draw, finite_or_zero
from jmcmc.adaptation.hierarchy import Layout
from jmcmc.adaptation.metric import root_mean_square
from jmcmc.adaptation.noncentring import Noncentring
from jmcmc.adaptation.tails import Tails
from jmcmc.adaptation.traced import Traced, leaf_coordinates
from jmcmc.core.check import FACT, Check, check
from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import Array, Frozen, PyTree, select, static
from jmcmc.tracing.ranges import indices, joined, overlap, size, split, with_parts

# From a vector to another, with the log Jacobian.
Map = Callable[[Traced, jax.Array], tuple[jax.Array, jax.Array]]
_MOST_NAMED = 8


class Reparameterisation(Frozen):
    """The map from the coordinates that the sampler moves in to the target's unconstrained ones.

    Attributes:
        noncentres: whether `groups` is in use.
        names: for the summary: of the groups' leaves, of their scales', and of the tails'.
    """

    groups: Noncentring | None
    noncentres: Array
    tails: Tails | None
    layout: Layout = static()
    names: tuple[str, str, str] = static()

    @classmethod
    def start(cls, target: Target, position: PyTree) -> Self | None:
        """One that has learned nothing, if the target's trace shows anything to learn."""
        traced = Traced.of(target, position)
        if traced is None or not any(layout := traced.hierarchy.layout):
            return None
        dtype = float_dtype(position)
        groups = Noncentring.blank(layout, dtype) if layout.groups else None
        tails = Tails.blank(size(layout.tails), dtype) if layout.tails else None
        scales = [each for group in traced.hierarchy.groups for each in group.scales]
        name = functools.partial(_names, target, position)
        names = name(layout.groups), name(scales), name(layout.tails)
        return cls(groups, np.zeros((), bool), tails, layout, names)

    def fits(self, target: Target, position: PyTree) -> bool:
        """Whether it can be used on this target, which may not be the one it was learned on."""
        traced = Traced.of(target, position)
        return traced is not None and traced.hierarchy.layout == self.layout

    def astype(self, dtype: np.dtype) -> Self:
        return jax.tree.map(lambda x: x if x.dtype in (bool, dtype) else x.astype(dtype), self)

    def report(self) -> Iterator[Check]:
        groups, scales, tails = self.names
        if self.groups:
            text = f"Warm-up reparameterised {groups}, standardising by the scales in {scales}."
            yield check("reparameterised", FACT, self.noncentres, text)
        if self.tails:
            text = f"Warm-up reparameterised {tails}, shortening heavy tails."
            yield check("reparameterised", FACT, self.tails.is_bent.any(), text)

    def forward(self, traced: Traced, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Unconstrained coordinates, and the log Jacobian."""
        vector, of_tails = self._tails(Tails.forward, vector)
        vector, of_groups = self._groups(Noncentring.forward, traced, vector)
        return vector, of_tails + of_groups

    def inverse(self, traced: Traced, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The sampler's coordinates, and the log Jacobian."""
        vector, of_groups = self._groups(Noncentring.inverse, traced, vector)
        vector, of_tails = self._tails(Tails.inverse, vector)
        return vector, of_tails + of_groups

    def refitted(
        self, traced: Traced, rows: Draw, filled: jax.Array, tolerance: jax.Array
    ) -> tuple[Self, Draw, jax.Array]:
        """This map fitted to the `filled` rows; all rows in it; and their log Jacobians' rise.

        The groups' map, and then the whole fit, are each taken unless they leave `tolerance` times
        the distortion, or more.
        """
        new, filled = self, filled[:, None]
        plain, before = _changed(rows, traced, self.forward, self.inverse)
        draws, after = plain, jnp.zeros_like(before)

        def helps(changed: Draw, unchanged: Draw) -> jax.Array:
            return _distortion(changed, filled) < tolerance * _distortion(unchanged, filled)

        if self.groups:
            x, gradient = plain
            mean, information = (each.mean(0, where=filled) for each in (x, gradient**2))
            groups = laplace.fit(traced, laplace.Moments(mean, x.var(0, where=filled), information))
            mapped = _changed(plain, traced, groups.inverse, groups.forward)
            noncentres = helps(mapped[0], plain)
            draws, after = select(noncentres, mapped, (plain, after))
            new = new.replace(groups=select(noncentres, groups, self.groups), noncentres=noncentres)
        if self.tails:
            x, gradient = (each[:, indices(self.layout.tails)] for each in draws)
            new = new.replace(tails=Tails.fit(x, gradient, filled))
            alone = new.replace(groups=None)
            draws, more = _changed(draws, traced, alone.inverse, alone.forward)
            after += more
        is_taken = helps(draws, rows) & jnp.isfinite(after.sum(where=filled[:, 0]))
        return select(is_taken, (new, draws, after + before), (self, rows, jnp.zeros_like(after)))

    def _groups(
        self, direction: Callable[..., PyTree], traced: Traced, vector: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        unchanged = vector, jnp.zeros((), vector.dtype)
        if self.groups is None:
            return unchanged
        return jax.lax.cond(
            self.noncentres, lambda: direction(self.groups, traced, vector), lambda: unchanged
        )

    def _tails(
        self, direction: Callable[..., PyTree], vector: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if self.tails is None:
            return vector, jnp.zeros((), vector.dtype)
        values, log_jacobian = direction(self.tails, joined(self.layout.tails, vector))
        return with_parts(vector, split(self.layout.tails, values)), log_jacobian


class Reparameterised(Target):
    """A target whose coordinates are those of a reparameterisation."""

    original: Target = None  # type: ignore[assignment]
    change: Reparameterisation = None  # type: ignore[assignment]

    @staticmethod
    def of(target: Target, change: Reparameterisation | None) -> Target:
        if change is None:
            return target
        return Reparameterised(**vars(target), original=target, change=change)

    def constrain(self, coordinates: jax.Array, like: PyTree) -> tuple[PyTree, jax.Array]:
        coordinates, of_change = self.change.forward(self._traced(like), coordinates)
        position, log_jacobian = self.original.constrain(coordinates, like)
        return position, log_jacobian + of_change

    def unconstrain(self, position: PyTree) -> jax.Array:
        return self.change.inverse(self._traced(position), self.original.unconstrain(position))[0]

    def _traced(self, like: PyTree) -> Traced:
        return cast(Traced, Traced.of(self.original, like))


def _names(target: Target, position: PyTree, ranges: Sequence[range]) -> str:
    """The leaves that hold these coordinates."""
    pairs = zip(target.names(position), leaf_coordinates(target, position), strict=True)
    names = [name for name, own in pairs if own and overlap([own], ranges)]
    return ", ".join(names[:_MOST_NAMED] + ["others"] * (len(names) > _MOST_NAMED))


def _changed(rows: Draw, traced: Traced, there: Map, back: Map) -> tuple[Draw, jax.Array]:
    """Draws and their gradients on the other side of a map, and the log Jacobians of `back`."""

    def change(draw: Draw) -> tuple[Draw, jax.Array]:
        vector, _ = there(traced, draw.coordinates)
        (_, log_jacobian), pull_back = jax.vjp(functools.partial(back, traced), vector)
        (gradient,) = pull_back((draw.gradient, jnp.ones_like(log_jacobian)))
        return Draw(vector, finite_or_zero(gradient)), log_jacobian

    return jax.vmap(change)(rows)


def _distortion(draws: Draw, filled: jax.Array) -> jax.Array:
    """A high power mean, over coordinates, of the draws' sd times that of their gradient.

    That product is 1 for independent normals. It is a coordinate's width in units of the steps
    that it allows, and the widest sets the cost of HMC.
    """
    x, g = (jnp.where(filled, each - each.mean(0, where=filled), 0) for each in draws)
    products = root_mean_square(x, filled.sum()) * root_mean_square(g, filled.sum())
    return (products**4).sum() ** 0.25
