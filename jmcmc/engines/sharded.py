"""Share a job's chains out between devices, each of which runs an engine by itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmcmc.engines.job import Engine, Job
from jmcmc.pytree import PyTree


def chain_sharding(mesh: Mesh, chains: int) -> NamedSharding:
    """How arrays with a leading chain axis lie between jobs.

    JAX cannot hold uneven shards, and every process has to read the whole. So in those cases
    each device has a copy, and only the work is shared.
    """
    split = chains % mesh.size == 0 and not mesh.is_multi_process
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names) if split else PartitionSpec())


def run(
    on_one: Callable[[Job], tuple[Any, Any, Engine]], job: Job, mesh: Mesh
) -> tuple[Any, Any, Engine]:
    """Do `job` with `on_one` on each device. They communicate only before and after it."""
    chains = len(jax.tree.leaves(job.carry)[0])
    by_chain, whole = PartitionSpec(mesh.axis_names), PartitionSpec()

    def on_shard(shared: PyTree, carry: PyTree, steps: jax.Array) -> tuple[Any, Any, Engine]:
        return on_one(job._replace(shared=shared, carry=carry, steps=steps))

    def padded(rows: jax.Array) -> jax.Array:
        spare = jnp.broadcast_to(rows[:1], (-chains % mesh.size, *rows.shape[1:]))
        return at_rest(jnp.concatenate([rows, spare]))

    def at_rest(arrays: Any) -> Any:
        return jax.lax.with_sharding_constraint(arrays, chain_sharding(mesh, chains))

    *results, engine = jax.shard_map(
        on_shard, mesh=mesh, in_specs=(whole, by_chain, whole), out_specs=by_chain, check_vma=False
    )(job.shared, jax.tree.map(padded, at_rest(job.carry)), jnp.int32(job.steps))
    carry, records = jax.tree.map(lambda rows: at_rest(at_rest(rows)[:chains]), results)
    return carry, records, Engine(engine.name, engine.reason, mesh.size)
