"""The scan engine: a loop over steps around a `vmap` over chains, on any device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.engines.job import Job
from jmcmc.pytree import PyTree
from jmcmc.tracing.scans import stable_scan


@stable_scan()
def run(job: Job) -> tuple[Any, Any]:
    """Do `job` in plain JAX."""
    step = jax.jit(jax.vmap(job.step, in_axes=(None, 0, None)))
    _, record = step.eval_shape(job.shared, job.carry, jnp.int32(0))

    def advance(index: jax.Array, both: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, records = both
        carry, record = step(job.shared, carry, index)
        return carry, jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, index, 0),
            records,
            record,
        )

    blank = jax.tree.map(lambda row: jnp.zeros((job.capacity, *row.shape), row.dtype), record)
    carry, records = loop(
        jnp.int32(0), jnp.int32(job.steps), advance, (job.carry, blank), job.unroll
    )
    return carry, jax.tree.map(lambda rows: jnp.swapaxes(rows, 0, 1), records)


def loop(first: Any, last: Any, body: Callable[[Any, Any], Any], carry: PyTree, unroll: int) -> Any:
    """`fori_loop` with run-time bounds, unrolled. On a GPU each turn waits for the host."""
    if unroll > 1:
        blocks = (last - first) // unroll

        def block(number: jax.Array, carry: PyTree) -> Any:
            indices = first + number * unroll + np.arange(unroll, dtype=number.dtype)
            return jax.lax.scan(
                lambda c, index: (body(index, c), None), carry, indices, unroll=True
            )[0]

        carry = jax.lax.fori_loop(jnp.zeros_like(blocks), blocks, block, carry)
        first += blocks * unroll
    return jax.lax.fori_loop(first, last, body, carry)
