"""A pytree's containers, shapes and dtypes in JSON, so that it opens without the user's classes."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.pytree import PyTree

_CONTAINERS = {"list": list, "tuple": tuple}


def of(tree: PyTree) -> Any:
    """Any container but a list, a tuple or a plain dict becomes a dict of its fields."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return {"shape": list(tree.shape), "dtype": tree.dtype.name}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [of(child) for child in tree]}
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return {"dict": [[key, of(child)] for key, child in tree.items()]}
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    names = [jax.tree_util.keystr(path, simple=True) for path, _ in children]
    if len(set(names)) < len(names):
        return of([child for _, child in children])
    return {"fields": [[name, of(child)] for name, (_, child) in zip(names, children, strict=True)]}


def shapes(outline: Any) -> PyTree:
    """A tree of shapes and dtypes, whose leaves are in the order of the original's."""
    if outline is None:
        return None
    if "shape" in outline:
        return jax.ShapeDtypeStruct(tuple(outline["shape"]), jnp.dtype(outline["dtype"]))
    ((kind, children),) = outline.items()
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](map(shapes, children))
    # JAX sorts a plain dict's keys, and keeps the order of an OrderedDict's.
    return (dict if kind == "dict" else OrderedDict)((key, shapes(x)) for key, x in children)


def filled(outline: Any, leaves: Any) -> PyTree:
    return jax.tree.structure(shapes(outline)).unflatten(leaves)
