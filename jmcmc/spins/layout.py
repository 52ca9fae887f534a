"""Where each site of a lattice lies among the bits of its words (multi-spin coding).

The lattice is cut into up to 32 equal blocks, and bit k of every word belongs to block k. A site's
neighbour is then the same bit of the next word, except at the seams between blocks. The words of
the two colours of the checkerboard are kept apart, so a half-sweep wastes nothing.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.spins.lattices import coordinate, shift

BITS = 32
# The words of each colour.
Words = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Layout:
    """`blocks` is how many cuts each axis has. Every block has even sides."""

    shape: tuple[int, ...]
    blocks: tuple[int, ...]

    @staticmethod
    @functools.cache
    def of(shape: tuple[int, ...]) -> "Layout":
        """The fullest words for a lattice with even sides. Early axes are cut first."""
        cuts: dict[int, tuple[int, ...]] = {1: ()}
        for side in shape:
            options = [count for count in range(1, BITS + 1) if side % (2 * count) == 0]
            longer = sorted((*old, new) for old, new in itertools.product(cuts.values(), options))
            cuts = {math.prod(cut): cut for cut in longer if math.prod(cut) <= BITS}
        return Layout(shape, cuts[max(cuts)])

    @property
    def bits(self) -> int:
        return math.prod(self.blocks)

    @property
    def used(self) -> np.uint32:
        """The bits that hold sites. The rest stay zero."""
        return np.uint32(2**self.bits - 1)

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(side // count for side, count in zip(self.shape, self.blocks, strict=True))

    def _shifts(self) -> jax.Array:
        """Each block's bit, on axes that alternate between blocks and sites within them."""
        shape = [size for count in self.blocks for size in (count, 1)]
        return jnp.arange(self.bits, dtype=np.uint32).reshape(shape)

    @property
    def grid(self) -> tuple[int, ...]:
        """How the words of one colour are arranged. They are stored flat."""
        return (*self.block[:-1], self.block[-1] // 2)

    def _odd_rows(self) -> jax.Array:
        """For each word, whether its row along the last axis starts with colour 1."""
        places = [coordinate(self.grid, axis) for axis in range(len(self.grid) - 1)]
        return (sum(places, jnp.zeros((), np.uint32)) & 1) == 1

    def pack(self, flags: jax.Array) -> Words:
        """A bit for each site."""
        cut = [size for pair in zip(self.blocks, self.block, strict=True) for size in pair]
        bits = flags.reshape(cut).astype(np.uint32) << self._shifts()
        even, odd = bits.sum(tuple(range(0, len(cut), 2)), np.uint32).reshape(-1, 2).T
        swapped = self._odd_rows()
        return jnp.where(swapped, odd, even), jnp.where(swapped, even, odd)

    def unpack(self, words: Words) -> jax.Array:
        swapped = self._odd_rows()
        pairs = jnp.stack([jnp.where(swapped, *words[::-1]), jnp.where(swapped, *words)], -1)
        grid = pairs.reshape([size for side in self.block for size in (1, side)])
        return ((grid >> self._shifts()) & 1).astype(bool).reshape(self.shape)

    def neighbours(self, other: jax.Array, colour: int, axis: int, step: int) -> jax.Array:
        """For the sites of `colour`, the bits of the `other` colour one `step` along `axis`."""
        moved = shift(other, self.grid, axis, step, lambda x: self._across_seam(x, axis, step))
        if axis < len(self.shape) - 1:
            return moved
        # Each word of a row has one of its two neighbours in the row at its own index.
        return jnp.where(self._odd_rows() ^ (bool(colour) == (step == 1)), moved, other)

    def _across_seam(self, words: jax.Array, axis: int, step: int) -> jax.Array:
        """Give each block the bits of the next block along `axis`, or of the one before."""
        count, stride = self.blocks[axis], math.prod(self.blocks[axis + 1 :])
        if count == 1:
            return words
        ahead = step % count
        inside = sum(1 << bit for bit in range(self.bits) if bit // stride % count + ahead < count)
        near, wrapped = words >> (ahead * stride), words << ((count - ahead) * stride)
        return (near & np.uint32(inside)) | (wrapped & (self.used ^ np.uint32(inside)))
