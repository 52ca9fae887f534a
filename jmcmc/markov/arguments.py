"""Whether an argument lists states, or has an entry for each state: a mask, or a law."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jmcmc.markov import checks, labelled
from jmcmc.markov.arrays import Array
from jmcmc.markov.states import States, plain
from jmcmc.pytree import is_traced


def as_mask(targets: Any, states: States) -> Array | None:
    """The boolean for each state that `targets` holds, or `None` if it lists states."""
    entries = _vector(targets, states, "targets")
    is_boolean = entries is not None and entries.dtype == bool
    if isinstance(targets, Mapping) and not is_boolean:
        raise TypeError(f"A dict of targets must hold booleans, but got {targets!r}.")
    if entries is None:
        return None
    is_keyed = _is_keyed(targets, states)
    if is_boolean and (is_keyed or not states.has(bool)):
        mask = labelled.by_state(targets, states, "targets", False)
        return checks.per_state(checks.as_array(mask, "targets"), states.size, "A mask of targets")
    if is_boolean and len(entries) == states.size:
        raise ValueError(
            "This chain's labels are booleans, so these targets could be states or a mask. Give "
            "a set of states."
        )
    could_be_mask = is_keyed or len(entries) == states.size > 2
    if could_be_mask and not is_traced(entries) and np.isin(entries, (0, 1)).all():
        raise ValueError(
            "targets has a 0 or a 1 for each state, which could be states or a mask. Give a mask "
            "as booleans, or states as a set."
        )
    return None


def is_law(start: Any, states: States, chains: int | None) -> bool:
    """Whether `start` is a law to draw from, and not one state or one for each chain."""
    entries = _vector(start, states, "start")
    if isinstance(start, Mapping) or entries is None:
        return isinstance(start, Mapping)
    if entries.dtype == bool:
        return not states.has(bool)
    is_float, is_full = entries.dtype.kind == "f", len(entries) == states.size
    if is_traced(entries):
        return is_float and is_full and not states.has(float)
    if is_float and not all(map(states.holds, np.unique(entries).tolist())):
        return is_full or bool(labelled.axes(start)) or not states.has(float)
    if entries.min() < 0 or abs(entries.sum() - 1) > checks.SUM_TOLERANCE:
        return False
    if _is_keyed(start, states) or (is_full and is_float and not states.has(float)):
        return True
    if not is_full or chains is not None:
        return is_full and chains != states.size
    # An array of integers is what a path ends in, and [0, 1] is both states of a two-state chain.
    if is_float or (isinstance(start, list | tuple) and states.size > 2):
        raise ValueError(
            f"start could be a law, or a state for each of {states.size} chains. For states, pass "
            f"chains={states.size}. For a law, give a dict from each state to its probability."
        )
    return False


def _is_keyed(value: Any, states: States) -> bool:
    """Whether `value` has labels that were chosen, and that name states."""
    labels = labelled.axes(value)
    is_chosen = bool(labels) and (isinstance(value, Mapping) or not labelled.is_default(labels[0]))
    return is_chosen and labelled.are_states(labels[0], states)


def _vector(value: Any, states: States, name: str) -> Array | None:
    """The entries of `value`, if it is a vector of numbers or booleans."""
    value = labelled.values(value)
    if states.is_one(value):
        is_boolean = value.dtype == bool if is_traced(value) else isinstance(plain(value), bool)
        if is_boolean and not states.has(bool):
            raise ValueError(
                f"{name} is one boolean, which is not a state of this chain. For a mask, compare "
                "an array, as in np.array(chain.labels) == label."
            )
        return None
    if isinstance(value, set | frozenset | range):
        return None
    is_listed = isinstance(value, list | tuple) and not is_traced(value)
    if is_listed and not all(isinstance(plain(entry), int | float) for entry in value):
        return None
    array = checks.as_array(value, name)
    is_vector = array.ndim == 1 and array.size and array.dtype.kind in "biuf"
    return array if is_vector else None
