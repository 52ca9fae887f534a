"""Refuse a start from which sampling cannot work, and say why."""

from collections.abc import Callable

import jax
import numpy as np

from jmcmc.core.blackbox import boxes_in
from jmcmc.core.errors import GradientStartError, StartError
from jmcmc.core.state import Fault, State
from jmcmc.core.target import Target
from jmcmc.pytree import Array, PyTree, describe, is_float, is_traced, leaf_names, take

_MOST_LEAVES_TRIED = 16
_NAN_BRANCH = (
    "A branch that is not taken can do that: in a jnp.where, or in a library's log-density at a "
    "probability of exactly 0 or 1. Keep such values out of that branch, start elsewhere, or use "
    "a kernel from jm.warmup, which leaves such terms out of the gradient."
)
_UNMASKED = " Masking the terms afterwards, as nansum and jnp.where do, leaves NaN in the gradient."


def check_start(target: Target, position: PyTree, state: State, chain: int | None = None) -> None:
    """Raise if one chain's start is off the support or has no finite density. Needs real values."""
    if is_traced((target, position, state)):
        return
    start = "The start" if chain is None else f"The start of chain {chain}"
    for name, (support, leaf) in zip(leaf_names(position), target.leaves(position), strict=True):
        if not support.contains(jax.numpy.asarray(leaf)):
            raise StartError(
                f"{start} is off the support of {name}, which is {support}: "
                f"{describe({name: leaf})}. Start strictly inside it, at finite values."
            )
    if state.logdensity is not None and not np.isfinite(state.logdensity):
        raise StartError(
            f"{start} has log-density {state.logdensity}, at {describe(position)}. "
            + _remedy(target, position, state.logdensity)
        )
    if Fault.BAD_START.among(state.info.faults):
        names = _without_gradient(target, position)
        remedy = (
            _bad_data(target, lambda mended: not _without_gradient(mended, position))
            if names
            else None
        )
        raise (StartError if remedy else GradientStartError)(
            f"{start} has a gradient that is not finite, in {', '.join(names) or 'its coordinates'}"
            f", at {describe(position)}. " + (remedy + _UNMASKED if remedy else _NAN_BRANCH)
        )


def check_starts(target: Target, positions: PyTree, states: State, valid: jax.Array) -> None:
    """The same for many chains, given which are valid."""
    if not is_traced(valid) and not np.all(valid):
        chain = int(np.argmin(valid))
        position, state = take(jax.device_get((positions, states)), chain)
        check_start(target, position, state, chain)


def _without_gradient(target: Target, position: PyTree) -> list[str]:
    """The leaves in which the gradient is not finite."""
    logdensity, pull_back = jax.vjp(target, position)
    (gradient,) = pull_back(np.ones_like(logdensity))
    pairs = zip(leaf_names(position), jax.tree.leaves(gradient), strict=True)
    return [name for name, leaf in pairs if is_float(leaf) and not np.isfinite(leaf).all()]


def _remedy(target: Target, position: PyTree, logdensity: jax.Array) -> str:
    """A cause is named only if changing it makes the log-density finite."""
    if not boxes_in(target):
        if advice := _bad_data(target, lambda mended: _is_finite(mended, position)):
            return advice
        if name := _bad_leaf(target, position):
            return (
                f"It is finite with another value of {name}. Start {name} elsewhere, and declare "
                "any constraint on it with support=."
            )
    if logdensity == np.inf:
        return "A density cannot be +inf: start away from the pole, and exclude it with support=."
    return "Start where the density is positive, and declare any constraints with support=."


_evaluate = jax.jit(Target.__call__)


def _is_finite(target: Target, position: PyTree) -> bool:
    try:
        return bool(np.isfinite(_evaluate(target, position)))
    except RuntimeError:  # A solver may refuse these made-up values, which must not hide the error.
        return False


def _bad_data(target: Target, is_mended: Callable[[Target], bool]) -> str | None:
    """Advice on an array whose NaN or inf is to blame. Libraries hold harmless ones."""
    arrays, structure = jax.tree.flatten(target.logdensity)
    suspects = [n for n, x in enumerate(arrays) if is_float(x) and not np.isfinite(x).all()]

    def works_with(filled: list[int]) -> bool:
        new = [_filled(x) if n in filled else x for n, x in enumerate(arrays)]
        return is_mended(target.replace(logdensity=structure.unflatten(new)))

    alone = (n for n in suspects if works_with([n]))
    needed = (n for n in suspects if not works_with([other for other in suspects if other != n]))
    culprit = next(alone, None)
    if culprit is None and len(suspects) > 1 and works_with(suspects):
        culprit = next(needed, suspects[0])
    if culprit is None:
        return None
    array = np.asarray(arrays[culprit])
    index = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
    value = "NaN" if np.isnan(array[index]) else array[index]
    return (
        f"Its data of shape {array.shape} holds {value}, first at index {list(index)}: remove or "
        "fill those entries."
    )


def _filled(array: Array) -> np.ndarray:
    """With one of its finite values in place of the others, since that is likely to be valid."""
    array = np.asarray(array)
    finite = np.isfinite(array)
    return np.where(finite, array, array[finite][0] if finite.any() else 1).astype(array.dtype)


def _bad_leaf(target: Target, position: PyTree) -> str | None:
    """A continuous leaf whose start is to blame, such as a scale at 0."""
    leaves, structure = jax.tree.flatten(position)
    pairs = zip(leaf_names(position), target.leaves(position), strict=True)
    for number, (name, (support, leaf)) in enumerate(pairs):
        if support.is_discrete or number >= _MOST_LEAVES_TRIED:
            continue
        for coordinates in (support.unconstrain(leaf) + 0.5, 0 * support.unconstrain(leaf) + 0.5):
            moved = support.constrain(coordinates)[0].astype(leaf.dtype)
            if _is_finite(
                target, structure.unflatten([*leaves[:number], moved, *leaves[number + 1 :]])
            ):
                return name
    return None
