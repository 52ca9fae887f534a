"""Connected components, under `jit`. Trees point to lower sites only, so every loop ends."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.spins.graphs import look_up


def components(sites: int, first: jax.Array, second: jax.Array) -> jax.Array:
    """The lowest site that each is connected to, by the edges from `first` to `second`."""
    alone = jnp.arange(sites, dtype=np.int32)
    if not len(first):
        return alone
    return (edge_by_edge if jax.default_backend() == "cpu" else all_at_once)(alone, first, second)


@jax.custom_batching.sequential_vmap
def edge_by_edge(alone: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """Union-find with splicing (Patwary, Blair and Manne 2010), in passes that do not branch.

    An edge either hooks a root, or is replaced by one between lower sites for the next pass.
    """

    def put(array: jax.Array, index: Any, value: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(
            array, value, index, 0, allow_negative_indices=False
        )

    def get(array: jax.Array, index: Any) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)

    def read(edge: Any, parents: jax.Array, first: jax.Array, second: jax.Array) -> tuple[Any, ...]:
        one, other = get(parents, get(first, edge)), get(parents, get(second, edge))
        high = jnp.maximum(one, other)
        return jnp.minimum(one, other), high, get(parents, high)

    def splice(edge: jax.Array, loop: tuple[Any, ...]) -> tuple[Any, ...]:
        parents, first, second, left, (low, high, above) = loop
        parents = put(parents, high, jnp.minimum(above, low))
        first, second = put(first, left, above), put(second, left, low)
        left += (high != low) & (above != high) & (above != low)
        # Reading an edge ahead lets XLA see that the arrays can be written in place.
        return parents, first, second, left, read(edge + 1, parents, first, second)

    def one_pass(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        start = *loop[:3], np.int32(0), read(0, *loop[:3])
        return jax.lax.fori_loop(np.int32(0), loop[3], splice, start)[:4]

    def flatten(site: jax.Array, parents: jax.Array) -> jax.Array:
        return put(parents, site, get(parents, get(parents, site)))

    start = alone, first, second, np.int32(len(first))
    parents = jax.lax.while_loop(lambda loop: loop[3] > 0, one_pass, start)[0]
    return jax.lax.fori_loop(np.int32(0), np.int32(len(alone)), flatten, parents)


def all_at_once(alone: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """Hook trees under the lowest they touch, then flatten them (Shiloach and Vishkin 1982)."""

    def jump(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        parents = look_up(loop[0], loop[0])
        further = look_up(parents, parents)
        return further, (further != parents).any()

    def merge(loop: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        roots, one, other = loop
        hooked = roots.at[jnp.maximum(one, other)].min(
            jnp.minimum(one, other), mode="promise_in_bounds", wrap_negative_indices=False
        )
        roots, _ = jax.lax.while_loop(lambda loop: loop[1], jump, (hooked, jnp.ones((), bool)))
        return roots, look_up(roots, one), look_up(roots, other)

    start = alone, first, second
    return jax.lax.while_loop(lambda loop: (loop[1] != loop[2]).any(), merge, start)[0]
