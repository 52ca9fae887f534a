"""The arrays that sampling changes, under names that tell one sampler's state from another's."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jmcmc.pytree import PyTree, from_bits, to_bits


def flatten(name: str, tree: PyTree) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    _map(name, lambda key, leaf: found.update({key: np.asarray(to_bits(leaf))}), tree)
    return found


def restore(name: str, fresh: PyTree, saved: dict[str, np.ndarray]) -> PyTree | None:
    """`fresh` with the saved values, or `None` if they are of another structure."""
    if {key for key in saved if key.startswith(f"{name}/")} != set(flatten(name, fresh)):
        return None

    def value(key: str, like: Any) -> Any:
        array, kind = saved[key], jax.typeof(like)
        if kind.weak_type and not kind.shape:
            return array.item()  # As an array, it would change the dtypes that it meets.
        return from_bits(array.view(kind.dtype) if array.dtype.kind == "V" else array, like)

    return _map(name, value, fresh)


def _map(name: str, function: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten_with_path(tree)
    paths = " ".join(jax.tree_util.keystr(path) for path, _ in leaves)
    prefix = f"{name}/{zlib.crc32(paths.encode()):x}"
    return structure.unflatten(
        function(f"{prefix}/{number}", leaf) for number, (_, leaf) in enumerate(leaves)
    )
