"""A change of variables under a Hamiltonian sampler, which warm-up learns and keeps if it helps."""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import laplace
from jmcmc.adaptation.fisher import Draw, finite_or_zero
from jmcmc.adaptation.hierarchy import Layout, Traced, indices, size
from jmcmc.adaptation.metric import root_mean_square
from jmcmc.adaptation.noncentring import Noncentring, joined, split, with_parts
from jmcmc.adaptation.tails import Tails
from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import Array, Frozen, PyTree, select, static

# From a vector to another, with the log Jacobian.
Map = Callable[[jax.Array], tuple[jax.Array, jax.Array]]
import os


class Reparameterisation(Frozen):
    """The map from the coordinates that the sampler moves in to the target's unconstrained ones.

    Attributes:
        noncentres: whether `groups` is in use.
    """

    groups: Noncentring | None
    noncentres: Array
    tails: Tails | None
    layout: Layout = static()

    @classmethod
    def start(cls, target: Target, position: PyTree) -> Self | None:
        """One that has learned nothing, if the target's trace shows anything to learn."""
        layout, dtype = Traced.of(target, position).hierarchy.layout, float_dtype(position)
        groups = Noncentring.blank(layout, dtype) if layout.groups else None
        tails = Tails.blank(size(layout.tails), dtype) if layout.tails else None
        return cls(groups, np.False_, tails, layout) if groups or tails else None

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
        self, traced: Traced, rows: Draw, filled: jax.Array
    ) -> tuple[Self, Draw, jax.Array]:
        """This map fitted to the `filled` rows; all rows in its terms; and the rise in each one's
        log Jacobian. If the fit fails, nothing changes.
        """
        new, filled = self, filled[:, None]
        plain, before = _changed(rows, *(functools.partial(f, traced) for f in (self.forward, self.inverse)))
        draws, after = plain, jnp.zeros_like(before)
        if self.groups:
            x = plain.coordinates
            groups = laplace.fit(traced, x.mean(0, where=filled), x.var(0, where=filled))
            mapped = _changed(plain, *(functools.partial(f, traced) for f in (groups.inverse, groups.forward)))
            helps = _distortion(mapped[0], filled) < _distortion(plain, filled)
            if os.environ.get("DBG"):
                jax.debug.print("{} {}", _distortion(mapped[0], filled), _distortion(plain, filled))
            if os.environ.get("ON"):
                helps = jnp.isfinite(_distortion(mapped[0], filled)) & (os.environ["ON"] == "1")
            draws, after = select(helps, mapped, (plain, after))
            new = new.replace(groups=select(helps, groups, self.groups), noncentres=helps)
        if self.tails:
            heavy = (each[:, indices(self.layout.tails)] for each in draws)
            new = new.replace(tails=Tails.fit(*heavy, filled=filled))
            draws, more = _changed(draws, *(functools.partial(new._tails, f) for f in (Tails.inverse, Tails.forward)))
            after += more
        usable = jnp.isfinite(jnp.where(filled, draws.coordinates + after[:, None], 0)).all()
        return select(usable, (new, draws, after + before), (self, rows, jnp.zeros_like(after)))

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
        coordinates, of_change = self.change.forward(Traced.of(self.original, like), coordinates)
        position, log_jacobian = self.original.constrain(coordinates, like)
        return position, log_jacobian + of_change

    def unconstrain(self, position: PyTree) -> jax.Array:
        traced = Traced.of(self.original, position)
        return self.change.inverse(traced, self.original.unconstrain(position))[0]


def _changed(rows: Draw, there: Map, back: Map) -> tuple[Draw, jax.Array]:
    """Draws and their gradients on the other side of a map, and the log Jacobians of `back`."""

    def change(draw: Draw) -> tuple[Draw, jax.Array]:
        vector, _ = there(draw.coordinates)
        (_, log_jacobian), pull_back = jax.vjp(back, vector)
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
