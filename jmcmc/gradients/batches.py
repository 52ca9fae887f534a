"""Sum or map a costly function over many draws, in bounded memory, under any derivative."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.pytree import PyTree, take

# Scalar operations in a batch: few enough for a CPU's cache, and enough to fill an accelerator.
_CPU_BATCH, _ACCELERATOR_BATCH = 1 << 22, 1 << 28


def batch_size(cost: int) -> int:
    """How many draws to evaluate at once, if each takes `cost` scalar operations."""
    budget = _CPU_BATCH if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH
    return max(1, budget // max(cost, 1))


def sum_groups(
    total: Callable[[PyTree, jax.Array, jax.Array], PyTree],
    draws: PyTree,
    edges: np.ndarray,
    cost: int,
) -> PyTree:
    """For each group, the sum over its batches of `total(batch, counted, group)`.

    Group g is rows `edges[g]` up to `edges[g + 1]` of `draws`. A batch is padded with repeats,
    where `counted` is false. Reverse mode recomputes each batch, and so keeps nothing from any.
    """
    groups, longest, room = len(edges) - 1, int(np.diff(edges).max()), batch_size(cost)
    abreast = room >= groups
    batches = -(-longest // (room // groups if abreast else room))
    width = -(-longest // batches)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_batch(group: jax.Array, start: jax.Array, end: jax.Array) -> PyTree:
        rows = start + jnp.arange(width)
        return total(take(draws, jnp.minimum(rows, end - 1)), rows < end, group)

    def of_group(bounds: tuple[jax.Array, ...]) -> PyTree:
        group, start, end = bounds
        if batches == 1:
            return of_batch(group, start, end)

        def add(sums: PyTree, number: jax.Array) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, sums, of_batch(group, start + number * width, end)), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_batch, *bounds))
        return jax.lax.scan(add, zeros, jnp.arange(batches))[0]

    bounds = jnp.arange(groups), jnp.asarray(edges[:-1]), jnp.asarray(edges[1:])
    return jax.vmap(of_group)(bounds) if abreast else jax.lax.map(of_group, bounds)


def map_in_batches(function: Callable[..., PyTree], cost: int, *arguments: PyTree) -> PyTree:
    """`vmap`, in equal batches, so that `function` is compiled once."""
    count = len(jax.tree.leaves(arguments)[0])
    batches = -(-count // batch_size(cost))
    if batches == 1:
        return jax.vmap(function)(*arguments)
    rows = np.arange(batches * -(-count // batches)).reshape(batches, -1) % count
    stacked = take(arguments, rows)
    results = jax.lax.map(lambda batch: jax.vmap(function)(*batch), stacked)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], results)
