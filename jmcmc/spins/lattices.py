"""Hypercubic lattices. Neighbours are found by shifting, so nothing is stored."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import PyTree, namespace, static
from jmcmc.samplers import settings
from jmcmc.spins import colouring as colourings
from jmcmc.spins.graphs import MOST_EDGES, Graph, Update, on_device


class Lattice(Graph):
    """Its edges run along axis 0, then axis 1, and so on: from each site to the next."""

    periodic: tuple[bool, ...] = static()
    colour_count: int = static(repr=False)
    given_colouring: Any = None

    def __repr__(self) -> str:
        return f"lattice({self.shape}, periodic={self.periodic})"

    def _bond_shapes(self) -> list[tuple[int, ...]]:
        return [
            tuple(side - (k == axis and not wraps) for k, side in enumerate(self.shape))
            for axis, wraps in enumerate(self.periodic)
        ]

    @property
    def edge_count(self) -> int:
        return sum(map(math.prod, self._bond_shapes()))

    @property
    def edges(self) -> np.ndarray:
        sites = np.arange(self.sites, dtype=np.int32).reshape(self.shape)
        return np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in self.ends(sites)])

    @property
    def colouring(self) -> jax.Array:
        if self.given_colouring is not None:
            return self.given_colouring
        # Rings alternate 0 and 1, and an odd one ends in 2. Sums of ring colourings are proper.
        total = jnp.zeros((), np.int32)
        for axis, (side, wraps) in enumerate(zip(self.shape, self.periodic, strict=True)):
            place = jax.lax.broadcasted_iota(np.int32, self.shape, axis)
            ring = place & 1
            total += jnp.where(place == side - 1, 2, ring) if wraps and side % 2 else ring
        return total & 1 if self.colour_count == 2 else total % 3

    def ends(self, values: Any) -> list[tuple[Any, Any]]:
        def along(axis: int, part: slice) -> Any:
            return values[(slice(None),) * axis + (part,)]

        return [
            (values, namespace(values).roll(values, -1, axis))
            if wraps
            else (along(axis, slice(None, -1)), along(axis, slice(1, None)))
            for axis, wraps in enumerate(self.periodic)
        ]

    def grouped(self, coupling: Any) -> list[Any]:
        shapes = self._bond_shapes()
        if not coupling.ndim:
            return [coupling] * len(shapes)
        stops = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
        return [coupling[a:b].reshape(shape) for (a, b), shape in zip(stops, shapes, strict=True)]

    def couplings(self, coupling: Any) -> Any:
        by_axis = all(self.periodic) and coupling.shape == (len(self.shape), *self.shape)
        return super().couplings(coupling.ravel() if by_axis else coupling)

    def forward(self, coupling: Any) -> list[Any]:
        """For each axis, the coupling from each site to the next, which is 0 at an open end."""

        def padded(values: Any, shape: tuple[int, ...]) -> Any:
            ends = [(0, side - bonds) for side, bonds in zip(self.shape, shape, strict=True)]
            return values if shape == self.shape else jnp.pad(jnp.broadcast_to(values, shape), ends)

        return list(map(padded, self.grouped(coupling), self._bond_shapes()))

    def sweep(
        self,
        key: jax.Array,
        update: Update,
        spins: jax.Array,
        coupling: Any,
        per_site: PyTree,
        backwards: bool,
    ) -> jax.Array:
        bonds = [
            (jnp.roll(weight, 1, axis) if step == 1 and weight.ndim else weight, step, axis)
            for axis, weight in enumerate(self.forward(coupling))
            for step in (-1, 1)
        ]

        def turn(colour: Any, spins: jax.Array) -> jax.Array:
            def total(function: Callable[[jax.Array], jax.Array]) -> jax.Array:
                terms = [w * function(jnp.roll(spins, step, axis)) for w, step, axis in bonds]
                return functools.reduce(operator.add, terms)

            # All colours share the key, as each site keeps its random number in just one of them.
            chosen = self.colouring == (self.colour_count - 1 - colour if backwards else colour)
            return jnp.where(chosen, update(key, spins, total, per_site), spins)

        return jax.lax.fori_loop(0, self.colour_count, turn, spins)


def lattice(shape: Any, periodic: Any = True, *, colouring: Any = None) -> Lattice:
    """A hypercubic lattice in any dimension. Spins on it have this shape.

    Args:
        shape: the number of sites along each axis.
        periodic: whether the ends are joined, for all axes or for each. A periodic axis of two
            sites joins them twice, as the exact solutions assume.
        colouring: your own colour for each site. It is checked.

    >>> lattice((3, 4), periodic=(True, False)).edge_count
    21
    """
    sides = tuple(settings.whole(side, "Each side of a lattice") for side in np.ravel(shape))
    if not sides:
        raise ValueError("A lattice needs at least one axis, such as shape=(64, 64).")
    flags = np.asarray(periodic)
    if flags.dtype != bool or flags.shape not in ((), (len(sides),)):
        raise TypeError(f"periodic must be a bool, or {len(sides)} of them, but got {periodic!r}.")
    if math.prod(sides) * len(sides) > MOST_EDGES:
        raise ValueError(f"A lattice can have {MOST_EDGES:,} edges, and {sides} has more.")
    wraps = flags & (np.array(sides) > 1)
    made = Lattice(sides, tuple(wraps.tolist()), 2 + bool((np.array(sides)[wraps] % 2).any()))
    if colouring is None:
        return made
    colours = colourings.checked(colouring, sides, made.edges)
    return made.replace(colour_count=int(colours.max()) + 1, given_colouring=on_device(colours))
