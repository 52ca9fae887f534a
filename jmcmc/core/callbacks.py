"""Stage the functions that users give to samplers, and check what they return."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.core import random
from jmcmc.core.target import Target, Undeclared, as_float
from jmcmc.pytree import PyTree, as_arrays, is_float, leaf_names
from jmcmc.tracing.staging import Staged, stage


def require_callable(function: Callable[..., PyTree], what: str) -> None:
    if not callable(function):
        raise TypeError(f"{what} must be a function, but got {function!r}.")


def require_keywords(function: Callable[..., Any], what: str, *names: str) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**dict.fromkeys(names))
    except TypeError:
        raise TypeError(
            f"{what} is called by keyword, so its parameters must be named {' and '.join(names)}, "
            f"but they are {signature}."
        ) from None


def with_position(function: Callable[..., Any], arity: int) -> Callable[..., Any]:
    """`function`, taking the whole position first and handing it on if it asks for `position=`.

    One of its first `arity` parameters may be named `position` and still mean the block's value.
    """
    wanted = "position" in list(inspect.signature(function).parameters)[arity:]

    def call(whole: PyTree, *arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options, **({"position": whole} if wanted else {}))

    return call


def stage_once(
    function: Callable[..., PyTree], adapt: Callable[[Any], Any], *examples: PyTree
) -> Staged:
    """Stage `adapt(function)`, unless `function` is a tuned sampler's and is staged already."""
    return function if isinstance(function, Staged) else stage(adapt(function), *examples)


def stage_keep(keep: Callable[[PyTree], PyTree] | None, position: PyTree) -> Staged | None:
    if keep is None:
        return None
    staged = stage_once(keep, lambda f: lambda x: as_arrays(f(x), "What keep returns"), position)
    if not sum(leaf.size for leaf in jax.tree.leaves(staged.shape())):
        raise ValueError("keep must return at least one number.")
    return staged


def conform(value: PyTree, like: PyTree, what: str, root: str = "x") -> PyTree:
    """`value` as a position like `like`, or an error that says how it differs."""
    structure = jax.tree.structure(like)
    try:
        leaves = [jnp.asarray(leaf) for leaf in structure.flatten_up_to(value)]
    except (TypeError, ValueError):
        raise ValueError(
            f"{what} must return a value with the structure {structure}, but returned "
            f"{jax.tree.structure(value)}."
        ) from None
    for name, new, old in zip(leaf_names(like, root), leaves, jax.tree.leaves(like), strict=True):
        if new.shape != old.shape:
            raise ValueError(f"{what} returned shape {new.shape} for {name}, not {old.shape}.")
        if is_float(new) and not is_float(old):
            raise TypeError(
                f"{what} returned {new.dtype} for {name}, which is {old.dtype}. "
                "Return whole numbers with .astype(int), or start that leaf at a float."
            )
    return jax.tree.map(lambda old, new: new.astype(old.dtype), like, structure.unflatten(leaves))


def promote_to_match(target: Target, position: PyTree, move: Callable[..., PyTree]) -> PyTree:
    """Make floats of the undeclared integer leaves for which a user's move returns floats."""
    undeclared = [isinstance(support, Undeclared) for support, _ in target.leaves(position)]
    if isinstance(move, Staged):
        return position
    moved = jax.tree.leaves(
        jax.eval_shape(move, target.whole(position), random.example(), position)[0]
    )
    leaves, structure = jax.tree.flatten(position)
    if len(moved) != len(leaves):
        return position  # Staging will say what is wrong.
    return structure.unflatten(
        as_float(leaf) if free and is_float(new) else leaf
        for leaf, new, free in zip(leaves, moved, undeclared, strict=True)
    )
