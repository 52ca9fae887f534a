"""Many small arrays as a few. Each array in or out of a jitted function costs microseconds."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.pytree import Frozen, PyTree, namespace, static


class Flat(Frozen):
    """A tree's leaves, end to end in one array for each dtype. Leading batch axes may be added."""

    arrays: dict[str, Any]
    structure: Any = static()
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = static()

    def unpack(self) -> PyTree:
        xp, used, leaves = namespace(self.arrays), dict.fromkeys(self.arrays, 0), []
        arrays = jax.tree.map(xp.asarray, self.arrays)
        for dtype, shape in self.leaves:
            start, used[dtype] = used[dtype], used[dtype] + math.prod(shape)
            part = arrays[dtype][..., start : used[dtype]]
            leaves.append(part.reshape(part.shape[:-1] + shape))
        return self.structure.unflatten(leaves)


def pack(tree: PyTree) -> Flat:
    xp = namespace(tree)
    leaves, structure = jax.tree.flatten(tree)
    dtypes = [jnp.result_type(leaf).name for leaf in leaves]
    arrays = {
        name: xp.concatenate(
            [
                xp.asarray(x, name).ravel()
                for x, its in zip(leaves, dtypes, strict=True)
                if its == name
            ]
        )
        for name in sorted(set(dtypes))
    }
    return Flat(arrays, structure, tuple(zip(dtypes, map(jnp.shape, leaves), strict=True)))
