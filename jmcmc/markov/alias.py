"""Walker's (1977) alias tables, with which a draw from any row costs the same.

Each of a row's n entries owns a slot of mass 1/n. An entry lighter than that lends the rest of its
slot to a heavier one, its alias. Filling the slots from left to right (Hübschle-Schneider and
Sanders 2019) needs only running sums and binary searches, so all rows are built at once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.markov.arrays import Array, constant, is_sparse, numeric, search_sorted
from jmcmc.pytree import is_traced, namespace

_COIN_BITS = 31
_NARROW = 16
_BLOCK_ENTRIES = 2**16


class Tables(NamedTuple):
    """Slots in row order. A slot gives its own state if a coin is below its threshold."""

    # The last axis holds the threshold, the alias and, when sparse, the slot's own state. Side by
    # side they cost one cache miss, which is most of a step in a large chain.
    slots: Array
    starts: Array | None = None  # of each row's slots, when sparse

    def draw(self, key: jax.Array, row: jax.Array) -> jax.Array:
        """The next state. The two words of `key` are the randomness, so it must be fresh."""
        place, coin = jax.random.key_data(key)
        if self.starts is None:
            width = self.slots.shape[1]
            own = random.high_word(place, np.uint32(width)).astype(np.int32)
            slot: tuple[jax.Array, ...] = (row, own)
        else:
            first = _read(self.starts, row)
            degree = (_read(self.starts, row + 1) - first).astype(np.uint32)
            slot = (first + random.high_word(place, degree).astype(np.int32),)
            own = _read(self.slots, (*slot, 2)).astype(np.int32)
        keep = coin >> (32 - _COIN_BITS) < _read(self.slots, (*slot, 0))
        return jnp.where(keep, own, _read(self.slots, (*slot, 1)).astype(np.int32))


def build(matrix: Any) -> Tables:
    """Tables for the rows of a dense or sparse matrix."""
    if not is_sparse(matrix):
        if is_traced(matrix):
            return Tables(_fill_slots(matrix))
        blocks = np.array_split(matrix, min(len(matrix), matrix.size // _BLOCK_ENTRIES + 1))
        return Tables(np.concatenate([_fill_slots(block) for block in blocks]))
    slots = np.empty((matrix.nnz, 3), np.uint32)
    slots[:, 2] = matrix.indices
    degrees = np.diff(matrix.indptr)
    for degree in np.unique(degrees):
        places = matrix.indptr[:-1][degrees == degree, None] + np.arange(degree)
        filled = _fill_slots(matrix.data[places])
        slots[places, 0] = filled[..., 0]
        slots[places, 1] = matrix.indices[places[:, :1] + filled[..., 1]]
    return Tables(slots, matrix.indptr.astype(np.int32))


def _read(table: Array, index: Any) -> jax.Array:
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@numeric
def _fill_slots(rows: Array) -> Array:
    xp, width = namespace(rows), rows.shape[1]
    mass = constant(rows) * width
    light = mass < 1
    lent = _running_total(xp.where(light, 1 - mass, 0))
    spare = _running_total(xp.where(light, 0, mass - 1))
    lent_before, spare_before = (xp.pad(x[:, :-1], ((0, 0), (1, 0))) for x in (lent, spare))

    # A light slot is topped up by the heavy entry then in use. A heavy entry gives until it is
    # itself light, and is topped up by the next.
    aliases = _search(spare, xp.where(light, lent_before, spare), "right")
    last_loan = xp.minimum(_search(lent, spare, "left"), width - 1)
    overdrawn = xp.take_along_axis(lent, last_loan, axis=1) - spare
    own = xp.where(light, mass, xp.where(spare > spare_before, 1 - overdrawn, 1))
    # Rounding can exhaust the heavy entries early. The heaviest makes up the difference.
    aliases = xp.where(aliases == width, xp.argmax(mass, axis=1, keepdims=True), aliases)
    thresholds = xp.clip(own, 0, 1) * 2.0**_COIN_BITS
    return xp.stack([thresholds.astype(np.uint32), aliases.astype(np.uint32)], axis=-1)


def _running_total(rows: Array) -> Array:
    if not is_traced(rows):
        return rows.cumsum(1)
    # A parallel sum's rounding could step where a term is zero, or step down.
    return jax.lax.cummax(jnp.where(rows > 0, rows.cumsum(1), 0), axis=1)


def _search(rows: Array, values: Array, side: Any) -> Array:
    """`searchsorted`, row by row."""
    if rows.shape[1] <= _NARROW:
        passed = rows.T[:, :, None] <= values if side == "right" else rows.T[:, :, None] < values
        return passed.sum(0, dtype=np.int32)
    if is_traced(rows):
        return jax.vmap(lambda row, wanted: search_sorted(row, wanted, side))(rows, values)
    return np.array([row.searchsorted(x, side) for row, x in zip(rows, values, strict=True)])
