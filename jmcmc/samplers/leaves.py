"""A position, leaf by leaf."""

import jax

from jmcmc.core.sampler import Sampler
from jmcmc.core.support import Permutation, Support
from jmcmc.core.target import Block, Target
from jmcmc.pytree import PyTree


def named_supports(target: Target, position: PyTree) -> list[tuple[str, Support]]:
    """What to call each leaf in a message, and its support."""
    supports = [support for support, _ in target.leaves(position)]
    return list(zip(target.names(position), supports, strict=True))


def refuse_permutation(sampler: Sampler, name: str, support: Support) -> None:
    """For a sampler that changes entries by themselves, and so could never move one."""
    if isinstance(support, Permutation):
        raise ValueError(
            f"{sampler.traits().label} cannot move {name}, which is a permutation. Use "
            "jm.Permute() for it, or your own jm.Metropolis(propose=...)."
        )


def block_of(target: Target, position: PyTree, numbers: PyTree) -> Block:
    """The block whose value is `numbers`, with the position's leaf in place of each number."""
    leaves, structure = jax.tree.flatten(position)
    supports = structure.flatten_up_to(target.support)

    def put(value: PyTree) -> PyTree:
        new = dict(zip(jax.tree.leaves(numbers), jax.tree.leaves(value), strict=True))
        return structure.unflatten(new.get(number, leaf) for number, leaf in enumerate(leaves))

    support, value = (jax.tree.map(own.__getitem__, numbers) for own in (supports, leaves))
    return Block(target.conditional(put, support), value, put)


def leaf_blocks(target: Target, position: PyTree) -> list[Block]:
    """Each leaf as a block."""
    return [block_of(target, position, n) for n in range(len(jax.tree.leaves(position)))]
