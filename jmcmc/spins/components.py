"""Connected components, under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.spins.networks import look_up


def components(sites: int, first: jax.Array, second: jax.Array) -> jax.Array:
    """The lowest site that each is connected to, by the edges from `first` to `second`.

    Each round hooks every tree under the lowest that it touches, and then flattens the trees by
    pointer jumping (Shiloach and Vishkin 1982). Pointers only ever fall, so the loops end.
    """

    def jump(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        parents = look_up(loop[0], loop[0])
        further = look_up(parents, parents)
        return further, (further != parents).any()

    def merge(loop: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        roots, one, other = loop
        hooked = roots.at[jnp.maximum(one, other)].min(
            jnp.minimum(one, other), mode="promise_in_bounds", wrap_negative_indices=False
        )
        roots, _ = jax.lax.while_loop(lambda loop: loop[1], jump, (hooked, jnp.ones((), bool)))
        return roots, look_up(roots, one), look_up(roots, other)

    start = jnp.arange(sites, dtype=np.int32), first, second
    return jax.lax.while_loop(lambda loop: (loop[1] != loop[2]).any(), merge, start)[0]
