"""Gibbs sampling by blocks: each moves under its conditional (Gelfand and Smith 1990)."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import jax

from jmcmc.core.sampler import Sampler, check_sampler
from jmcmc.core.target import Block, Target, children
from jmcmc.core.wrapper import Stepped
from jmcmc.pytree import PyTree, leaf_names, static
from jmcmc.samplers.combinator import Combinator, Turn, in_order
from jmcmc.samplers.coordinatewise import Coordinatewise
from jmcmc.samplers.leaves import block_of


class Gibbs(Combinator):
    """Update blocks of the position one after another. One step is a sweep over them all.

    Args:
        blocks: a dict from a name, or a tuple of names, to the sampler for that block. A name is
            a key, field or index of the position, or a dotted path to a leaf. Or one sampler, to
            be applied to each coordinate in turn and tuned for each.
        order: `"systematic"` for the order written, or `"random"` for a new shuffle each sweep.
    """

    names: tuple[Hashable, ...] = static()
    shuffle: bool = static()

    def __new__(cls, blocks: Any = None, order: str = "systematic") -> Any:
        if order not in ("systematic", "random"):
            raise ValueError(f'order must be "systematic" or "random", but got {order!r}.')
        if blocks is None or isinstance(blocks, Mapping):
            return super().__new__(cls)
        check_sampler(blocks)
        return Coordinatewise(blocks, order == "random")

    def __init__(self, blocks: Mapping[Any, Sampler] | Sampler, order: str = "systematic") -> None:
        if not isinstance(blocks, Mapping) or not blocks:
            raise ValueError(f"Gibbs needs a sampler, or a dict of them, but got {blocks!r}.")
        for sampler in blocks.values():
            check_sampler(sampler)
        samplers = tuple(blocks.values())
        vars(self).update(
            samplers=samplers, rows=None, names=tuple(blocks), shuffle=order == "random"
        )

    def labels(self) -> list[str]:
        return [", ".join(map(str, _members(name))) for name in self.names]

    def order(self, key: jax.Array, turns: list[Turn], stepped: Stepped) -> Stepped:
        return in_order(key, turns, stepped, self.shuffle)

    def block(self, index: int, target: Target, position: PyTree) -> Block:
        name = self.names[index]
        structure = jax.tree.structure(position)
        numbers = structure.unflatten(range(structure.num_leaves))
        chosen = {member: _find(numbers, member) for member in _members(name)}
        block = block_of(target, position, chosen if isinstance(name, tuple) else chosen[name])
        return block._replace(target=block.target.replace(name=str(name)))

    def bind(self, target: Target, position: PyTree) -> Self:
        named = jax.tree.structure(position).unflatten(leaf_names(position))
        covered = jax.tree.leaves([block.value for _, block in self.blocks(target, named)])
        if left_out := [name for name in leaf_names(position) if name not in covered]:
            raise ValueError(
                f"{left_out[0]} is in no Gibbs block, so it would never move. Give it a block, "
                "or take it out of the position and close over it."
            )
        return super().bind(target, position)


def _members(name: Hashable) -> tuple[Hashable, ...]:
    return name if isinstance(name, tuple) else (name,)


def _find(numbers: PyTree, name: Hashable) -> PyTree:
    parts, _ = children(numbers)
    if name in parts:
        return parts[name]
    paths = leaf_names(numbers)
    if parts and name in paths:
        return paths.index(name)  # type: ignore[arg-type]
    remedy = "It is one array: use a dict, or Gibbs(sampler) to update it entry by entry."
    raise ValueError(
        f"Gibbs has a block for {name!r}, which is not in the position. "
        + (f"It has {list(parts)}." if parts else remedy)
    )
