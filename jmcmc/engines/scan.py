"""The scan engine: a loop over steps around a `vmap` over chains, on any device."""

from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.engines.job import Job


def run(job: Job) -> tuple[Any, Any]:
    """Do `job` in plain JAX."""
    step = jax.jit(jax.vmap(job.step, in_axes=(None, 0, None)))
    _, record = step.eval_shape(job.shared, job.carry, jnp.int32(0))

    def advance(index: jax.Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, records = loop
        carry, record = step(job.shared, carry, index)
        return carry, jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, index, 0),
            records,
            record,
        )

    blank = jax.tree.map(lambda row: jnp.zeros((job.capacity, *row.shape), row.dtype), record)
    carry, records = jax.lax.fori_loop(
        jnp.int32(0), jnp.int32(job.count), advance, (job.carry, blank)
    )
    return carry, jax.tree.map(lambda rows: jnp.swapaxes(rows, 0, 1), records)
