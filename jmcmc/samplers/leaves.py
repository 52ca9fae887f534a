"""A position, leaf by leaf."""

from typing import Any

import jax

from jmcmc.core.pytree import PyTree
from jmcmc.core.sampler import Sampler
from jmcmc.core.support import Permutation
from jmcmc.core.target import Block, Target


def named_supports(target: Target, position: PyTree) -> list[tuple[str, Any]]:
    """What to call each leaf in a message, and its support."""
    supports = [support for support, _ in target.leaves(position)]
    return list(zip(target.names(position), supports, strict=True))


def refuse_permutation(sampler: Sampler, name: str, support: Any) -> None:
    """For a sampler that changes entries by themselves, and so could never move one."""
    if isinstance(support, Permutation):
        raise ValueError(
            f"{sampler.describe()} cannot move {name}, which is a permutation. Use jm.Permute() "
            "for it, or your own jm.Metropolis(propose=...)."
        )


def leaf_block(target: Target, position: PyTree, number: int) -> Block:
    """The block that is leaf `number` alone."""
    leaves, structure = jax.tree.flatten(position)

    def put(leaf: jax.Array) -> PyTree:
        return structure.unflatten([*leaves[:number], leaf, *leaves[number + 1 :]])

    support, leaf = target.leaves(position)[number]
    return Block(target.conditional(put, support), leaf, put)
