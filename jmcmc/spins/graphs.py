"""What a spin model needs of its graph."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.pytree import Frozen, PyTree, is_traced

# Sums over sites and edges are counted in 32 bits.
MOST_EDGES = 2**31 - 1


class Graph(Frozen):
    """Sites, and the edges between them. Make one with `lattice` or `graph`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the spins."""
        raise NotImplementedError

    @property
    def sites(self) -> int:
        """How many there are."""
        return math.prod(self.shape)

    @property
    def edge_count(self) -> int:
        """How many edges there are."""
        raise NotImplementedError

    @property
    def edges(self) -> Any:
        """Pairs of indices into the flattened spins, in the order that couplings are given."""
        raise NotImplementedError

    @property
    def colouring(self) -> Any:
        """A number for each site that differs across every edge."""
        raise NotImplementedError

    def ends(self, values: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """A flat array's entries at the two ends of every edge, in a few groups of edges.

        :meta private:
        """
        raise NotImplementedError

    def grouped(self, coupling: ArrayLike) -> list[Any]:
        """One number, or one for each edge, arranged as `ends` is.

        :meta private:
        """
        raise NotImplementedError

    def couplings(self, coupling: Any) -> Any:
        """What the user gave, as one number or a vector with one for each edge.

        :meta private:
        """
        if coupling.shape not in ((), (self.edge_count,)):
            raise ValueError(
                f"coupling must be one number, or one for each of the {self.edge_count} edges in "
                f"the order of graph.edges, but got shape {coupling.shape}."
            )
        return coupling


def look_up(values: jax.Array, indices: jax.Array) -> jax.Array:
    """Index the last axis, with indices that are known to be in range."""
    entries = jnp.asarray(values).at[..., indices]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)


def on_device(tree: PyTree) -> PyTree:
    """Copies that are arguments of compiled programs, not constants, yet stay readable."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else jax.device_put(np.array(x)), tree
        )


def whole_numbers(values: Any, what: str) -> np.ndarray:
    if is_traced(values):
        raise TypeError(f"{what} must be known before tracing. Build the graph outside jit.")
    if np.ma.is_masked(values):
        raise ValueError(f"{what} has masked entries. Leave them out, or fill them.")
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "biu":
        raise TypeError(f"{what} must hold whole numbers, but got {array.dtype}.")
    return array.astype(np.int64)
