"""The stationary laws of many small chains at once, several times faster than the general way."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jmcmc.diagnostics.backend import TRACED

_MOST_STATES = 16
_CACHED_CHAINS = 2048


def with_shortcut(solve: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """`solve`, which under `vmap` runs only if some chain in the batch needs its care."""
    batchable = jax.custom_batching.custom_vmap(solve)

    def solve_small(matrices: jax.Array) -> jax.Array:
        laws = jax.vmap(_unrolled)(matrices)
        # A vanishing pivot, an overflow and an underflow all show as a tiny or NaN probability.
        safe = (laws > jnp.finfo(laws.dtype).tiny ** 0.5).all()
        return jax.lax.cond(safe, lambda: laws, lambda: jax.vmap(solve)(matrices))

    @batchable.def_vmap
    def solve_batch(count: int, _mapped: list[bool], matrices: jax.Array) -> tuple[jax.Array, bool]:
        if matrices.shape[-1] > _MOST_STATES:
            return jax.vmap(solve)(matrices), True
        width = _CACHED_CHAINS if jax.default_backend() == "cpu" else count
        return TRACED.in_blocks(solve_small, matrices, axis=0, width=width), True

    return batchable


def _unrolled(rates: jax.Array) -> jax.Array:
    """Elimination with no loop and no reduction, which XLA runs slowly along short axes."""
    inflows = []
    while len(rates) > 1:
        inflows.append(rates[1:, 0] / sum(rates[0, 1:]))
        rates = rates[1:, 1:] + inflows[-1][:, None] * rates[0, 1:]
    weights = [jnp.where(jnp.isnan(rates[0, 0]), jnp.nan, jnp.ones_like(rates[0, 0]))]
    for inflow in reversed(inflows):
        weights.insert(0, sum(weight * rate for weight, rate in zip(weights, inflow, strict=True)))
    return jnp.stack(weights) / sum(weights)
