"""Hypercubic lattices. Neighbours are found by shifting, so nothing is stored."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import settings
from jmcmc.pytree import static
from jmcmc.spins import colouring as colourings
from jmcmc.spins.graphs import MOST_EDGES, Graph, on_device


class Lattice(Graph):
    """Its edges run along axis 0, then axis 1, and so on: from each site to the next."""

    sides: tuple[int, ...] = static()
    periodic: tuple[bool, ...] = static()
    colour_count: int = static(repr=False)
    given_colouring: Any = None

    def __repr__(self) -> str:
        return f"lattice({self.shape}, periodic={self.periodic})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sides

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
        groups = [
            np.stack([sites, np.roll(sites, -1, axis)], -1)[tuple(map(slice, shape))]
            for axis, shape in enumerate(self._bond_shapes())
        ]
        return np.concatenate([group.reshape(-1, 2) for group in groups])

    @property
    def colouring(self) -> jax.Array:
        return self.colours().reshape(self.shape)

    def colours(self) -> jax.Array:
        """The colouring, flattened."""
        if self.given_colouring is not None:
            return self.given_colouring
        # Rings alternate 0 and 1, and an odd one ends in 2. Sums of ring colourings are proper.
        total = jnp.zeros((), np.int32)
        for axis, (side, wraps) in enumerate(zip(self.shape, self.periodic, strict=True)):
            place = coordinate(self.shape, axis).astype(np.int32)
            total += jnp.where(place == side - 1, 2, place & 1) if wraps and side % 2 else place & 1
        return total & 1 if self.colour_count == 2 else total % 3

    def ends(self, values: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        return [(values, shift(values, self.shape, axis, 1)) for axis in range(len(self.shape))]

    def grouped(self, coupling: Any) -> list[Any]:
        """For each axis, the coupling from each site to the next, which is 0 at an open end."""
        groups, first = [], 0
        for axis, shape in enumerate(self._bond_shapes()):
            if coupling.ndim:
                values = coupling[first : (first := first + math.prod(shape))].reshape(shape)
                ends = [(0, side - bonds) for side, bonds in zip(self.shape, shape, strict=True)]
                groups.append(jnp.pad(values, ends).ravel())
            elif self.periodic[axis]:
                groups.append(coupling)
            else:
                groups.append(jnp.where(coordinate(self.shape, axis) < shape[axis], coupling, 0))
        return groups

    def couplings(self, coupling: Any) -> Any:
        by_axis = all(self.periodic) and coupling.shape == (len(self.shape), *self.shape)
        return super().couplings(coupling.ravel() if by_axis else coupling)


def coordinate(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Each site's place along `axis`, flattened."""
    sites = jax.lax.iota(np.uint32, math.prod(shape))
    return sites // math.prod(shape[axis + 1 :]) % shape[axis]


def shift(
    values: jax.Array,
    shape: tuple[int, ...],
    axis: int,
    step: int,
    wrap: Callable[[jax.Array], jax.Array] = lambda values: values,
) -> jax.Array:
    """For each site, the value one `step` along `axis`, after `wrap` if that is round the end.

    Lattices are kept flat, so that every loop over one is long and contiguous whatever its shape.
    """
    stride, side = math.prod(shape[axis + 1 :]), shape[axis]
    near = jnp.roll(values, -step * stride)
    far = near if axis == 0 else jnp.roll(values, step * stride * (side - 1))
    return jnp.where(coordinate(shape, axis) == (side - 1 if step == 1 else 0), wrap(far), near)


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
    return made.replace(
        colour_count=int(colours.max()) + 1, given_colouring=on_device(colours.ravel())
    )
