"""Copies of a sampler, for coordinates or rungs, held as one with a row of settings for each."""

from typing import Any

import jax

from jmcmc.core.pytree import PyTree, namespace
from jmcmc.core.sampler import Sampler, Window


def repeated(sampler: Sampler, rows: int) -> Sampler:
    """`sampler` with so many copies of each setting."""
    xp = namespace(sampler)
    return jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (rows, *xp.shape(leaf))), sampler)


def with_row(tree: PyTree, row: Any, new: PyTree) -> PyTree:
    """`tree`, with that row of each leaf set from `new`."""
    return jax.tree.map(lambda rows, leaf: rows.at[row].set(leaf), tree, new)


def pool_rows(sampler: Sampler, notes: Any, history: Any, window: Window) -> tuple[Any, Any]:
    """`pool` for each row. The rows of `notes` and `history` come after their usual axes."""
    if not jax.tree.leaves(notes):
        return sampler, notes
    pool = jax.vmap(lambda one, *own: one.pool(*own, window), (0, 1, 2), (0, 1))  # type: ignore[misc]
    return pool(sampler, notes, history)
