"""Which devices a run's chains are shared between, and how arrays get there and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jmcmc.core.blackbox import boxes_in
from jmcmc.core.kernel import Kernel
from jmcmc.engines.sharded import chain_sharding
from jmcmc.pytree import PyTree, from_bits, is_traced, to_bits
from jmcmc.run.setup import Setup
from jmcmc.tracing.staging import is_deferred


class Devices(NamedTuple):
    """With no `mesh`, or under a trace, arrays stay wherever JAX has them."""

    mesh: Mesh | None
    chains: int

    @property
    def span_hosts(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files and shows progress."""
        return self.mesh is None or self.mesh.devices[0].process_index == jax.process_index()

    @property
    def shards(self) -> int:
        """Between how many devices the draws are divided."""
        if self.mesh is None or chain_sharding(self.mesh, self.chains).is_fully_replicated:
            return 1
        return self.mesh.size

    def share(self, tree: PyTree) -> PyTree:
        """A copy on every device."""
        return tree if self.mesh is None else _put(tree, NamedSharding(self.mesh, PartitionSpec()))

    def split(self, tree: PyTree) -> PyTree:
        """Arrays with a leading chain axis, as an engine leaves them: one program serves all."""
        return tree if self.mesh is None else _put(tree, chain_sharding(self.mesh, self.chains))

    def fetch(self, tree: PyTree) -> PyTree:
        """Results that this process can read, and compute with alone."""
        if not self.span_hosts or is_traced(tree):
            return tree
        assert self.mesh is not None
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        return self.unpin(jax.jit(_same, out_shardings=everywhere)(tree))

    def unpin(self, tree: PyTree) -> PyTree:
        """As ordinary arrays, which JAX will move to wherever they are used."""
        return tree if self.mesh is None else jax.tree.map(_unpinned, tree)

    def gather(self, values: Any) -> np.ndarray:
        """Every process's `values`, in rows. All wait here for each other."""
        values = np.asarray(values)[None]
        if self.mesh is None or not self.span_hosts:
            return values
        by_device = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        shape = self.mesh.size, *values.shape[1:]
        return np.asarray(
            self.fetch(jax.make_array_from_callback(shape, by_device, lambda _: values))
        )


def choose(setup: Setup, traced: bool) -> Devices:
    """The user's devices; or by default all, unless the user has already placed the work."""
    devices, kernel = setup.devices, setup.start.kernel
    if devices is None:
        # A process with no device in the mesh could not take part.
        devices = tuple(jax.devices()[: None if jax.process_count() > 1 else setup.chains])
        if len(devices) == 1 or traced or boxes_in(kernel) or _is_placed(kernel):
            return Devices(None, setup.chains)
    elif boxes_in(kernel):
        raise ValueError("A black box runs on the host, so leave mesh out. Give it workers=.")
    elif _has_own_mesh(kernel):
        raise ValueError(
            "mesh= shares out the chains, and copies the data itself. Make the call outside "
            "jax.set_mesh, with data that is on no mesh; or leave mesh= out."
        )
    chosen = Devices(Mesh(np.array(devices), ("chain",)), setup.chains)
    if chosen.span_hosts and not traced:
        _refuse_different_runs(chosen, setup)
    return chosen


def _unpinned(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array) or is_traced(leaf) or not leaf.committed:
        return leaf
    return from_bits(jnp.asarray(np.asarray(to_bits(leaf))), leaf)


def _same(tree: PyTree) -> PyTree:
    return tree


def _put(tree: PyTree, sharding: NamedSharding) -> PyTree:
    if is_deferred(tree):
        return tree
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    # Unlike `device_put`, this does not send every array to every other process to compare them.
    def put(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and leaf.sharding == sharding:
            return leaf
        whole = np.asarray(to_bits(jnp.asarray(leaf)))
        copies = jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])
        return from_bits(copies, leaf)

    return jax.tree.map(put, tree)


def _is_placed(kernel: Kernel) -> bool:
    pinned = any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(kernel))
    return pinned or jax.default_device.value is not None or _has_own_mesh(kernel)


def _has_own_mesh(kernel: Kernel) -> bool:
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(kernel)]
    return not all(mesh.empty for mesh in (*meshes, jax.sharding.get_abstract_mesh()))


def _refuse_different_runs(devices: Devices, setup: Setup) -> None:
    parts = setup.identity()
    digests = devices.gather([list(bytes.fromhex(digest)) for digest in parts.values()])
    differs = (digests != digests[0]).any((0, 2))
    if differs.any():
        names = " and ".join(np.array(list(parts))[differs])
        raise ValueError(
            f"The processes share one run, but differ in its {names}. Make the same call in each. "
            "For a separate run in each, give mesh=jax.local_devices()."
        )
