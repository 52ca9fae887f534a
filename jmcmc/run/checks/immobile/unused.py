"""Continuous entries that nothing reads, such as the padding in an array of particles."""

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.target import Target
from jmcmc.pytree import Array, PyTree
from jmcmc.tracing.staging import Staged


@jax.jit
def is_unused(target: Target, keep: Staged, states: PyTree, entries: list[Array]) -> jax.Array:
    """Whether moving the marked entries of each leaf changes neither `keep` nor the log-density."""

    def outcome(position: PyTree, stride: jax.Array) -> PyTree:
        leaves = []
        for (support, leaf), marked in zip(target.leaves(position), entries, strict=True):
            if not support.is_discrete:
                z = support.unconstrain(leaf)
                # Unequal steps, since a density may read only differences.
                steps = np.linspace(1, 2, z.size).reshape(z.shape) * stride * (1 + abs(z) / 8)
                moved = support.constrain(z + steps.astype(z.dtype))[0].astype(leaf.dtype)
                leaf = jnp.where(marked.reshape(leaf.shape) & (stride != 0), moved, leaf)
            leaves.append(leaf)
        position = jax.tree.structure(position).unflatten(leaves)
        return keep(position), target(position)

    def is_same(position: PyTree) -> jax.Array:
        outcomes = jax.lax.map(lambda stride: outcome(position, stride), jnp.array([0.0, 1, -1]))
        return jnp.stack([(x == x[0]).all() for x in jax.tree.leaves(outcomes)]).all()

    return jax.lax.map(is_same, states).all()
