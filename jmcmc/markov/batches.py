"""The stationary laws of many small chains at once, several times faster than the general way."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jmcmc import engines
from jmcmc.diagnostics.backend import TRACED
from jmcmc.tracing.scans import stable_scan

_MOST_STATES = 16
_BLOCK_CHAINS = 1024


def with_shortcut(solve: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """`solve`, which under `vmap` runs only if some chain in the batch needs its care."""
    batchable = jax.custom_batching.custom_vmap(solve)

    def solve_in_blocks(matrices: jax.Array) -> jax.Array:
        # Scratch memory is mapped for both branches, and a lot of it costs more than the shortcut.
        width = _BLOCK_CHAINS if jax.default_backend() == "cpu" else len(matrices)
        return TRACED.in_blocks(jax.vmap(solve), matrices, axis=0, width=width)

    @batchable.def_vmap
    @stable_scan()
    def solve_batch(_size: int, _mapped: list[bool], matrices: jax.Array) -> tuple[jax.Array, bool]:
        if matrices.shape[-1] > _MOST_STATES or not matrices.size:
            return jax.vmap(solve)(matrices), True
        # To an engine, each matrix is a chain that takes one step and records its law.
        job = engines.Job(lambda _, matrix, __: (matrix, _unrolled(matrix)), None, matrices, 1, 1)
        laws = engines.run(job)[1][:, 0]
        # A vanishing pivot, an overflow and an underflow all show as a tiny or NaN probability.
        safe = (laws > jnp.finfo(laws.dtype).tiny ** 0.5).all()
        return jax.lax.cond(safe, lambda _: laws, solve_in_blocks, matrices), True

    return batchable


def _unrolled(rates: jax.Array) -> jax.Array:
    """Elimination with no loop and no reduction, which XLA runs slowly along short axes."""
    inflows = []
    while len(rates) > 1:
        inflows.append(rates[1:, 0] / sum(rates[0, 1:]))
        rates = rates[1:, 1:] + inflows[-1][:, None] * rates[0, 1:]
    weights: list[Any] = [jnp.where(jnp.isnan(rates[0, 0]), jnp.nan, jnp.ones_like(rates[0, 0]))]
    for inflow in reversed(inflows):
        weights.insert(0, sum(weight * rate for weight, rate in zip(weights, inflow, strict=True)))
    return jnp.stack(weights) / sum(weights)
