"""Put dicts, and pandas' and xarray's arrays, in the order of a chain's states by their labels."""

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jmcmc.markov.states import States, plain

Labels = Iterable[Any] | None


def axes(value: Any) -> list[list[Any]]:
    """The labels along each axis. It is empty for a value that has none."""
    if isinstance(value, Mapping):
        return [list(map(plain, value))]
    return [axis.tolist() for axis in value.axes] if _is_pandas(value := _pandas(value)) else []


def values(value: Any) -> Any:
    """`value` without its labels."""
    if isinstance(value, Mapping):
        return list(value.values())
    if not _is_pandas(value := _pandas(value)):
        return value
    array = value.to_numpy()
    # Nullable dtypes come as objects.
    is_boxed = array.dtype == object and all(isinstance(plain(x), int | float) for x in array.flat)
    return np.array(array.tolist()) if is_boxed else array


def is_default(keys: Sequence[Any]) -> bool:
    """Whether an axis is numbered 0, 1, 2 ..., as pandas does when it is given no labels."""
    return all(type(key) is int and key == number for number, key in enumerate(keys))


def by_state(value: Any, states: States, name: str, absent: float | None = None) -> Any:
    """An array over states in the matrix's order. A state that is left out gets `absent`."""
    labels = axes(value)
    array = values(value)
    if len(labels) == 1:
        entries = dict(zip(_places(labels[0], states, name, absent is None), array, strict=True))
        return [entries.get(place, absent) for place in range(states.size)]
    if labels:
        return array[np.ix_(*(np.argsort(_places(keys, states, name)) for keys in labels))]
    return value


def square(matrix: Any, name: str) -> tuple[Any, Labels]:
    """A matrix with its columns in the order of its rows, and their labels if it has any."""
    if isinstance(matrix, list | tuple) and any(map(axes, matrix)):
        raise TypeError(
            f"The rows of {name} have labels, but the list of them has none. Make it a "
            "pandas.DataFrame whose index and columns name the states."
        )
    labels = axes(matrix)
    if len(labels) != 2:
        return matrix, None
    rows, columns = labels
    named = columns if is_default(rows) and _find(columns, rows) is None else rows
    if len(rows) != len(columns) or len(set(named)) < len(named):
        raise ValueError(
            f"{name} must have a row and a column for each state, but its index is "
            f"{_preview(rows)} and its columns are {_preview(columns)}. If a column holds the "
            "labels, make it the index with set_index."
        )
    return by_state(matrix, States.of(len(named), named), name), named


def relabelled(matrix: Any, own: Labels, labels: Labels, name: str) -> tuple[Any, Labels]:
    """A matrix whose states are `own`, as `labels` put them in another order or rename them."""
    if own is None:
        return matrix, labels
    own = list(own)
    if labels is None:
        return matrix, None if is_default(own) else own
    wanted = States.of(len(own), labels).labels
    if (order := _find(wanted, own)) is not None:
        return matrix[np.array(order)][:, np.array(order)], wanted
    if set(own) & set(wanted) and not is_default(own):
        raise ValueError(
            f"labels must hold all of the states of {name}, {_preview(own)}, to reorder them, or "
            f"none, to rename them, but got {_preview(wanted)}."
        )
    return matrix, wanted


def of_cells(table: Any) -> Labels:
    """A label for each entry of a table, in `ravel`'s order, if its axes have labels."""
    labels = axes(table)
    if all(map(is_default, labels)):
        return None
    return labels[0] if len(labels) == 1 else list(itertools.product(*labels))


def states_of(weights: Any, size: int, labels: Labels) -> States:
    """Those with `labels`; or else with the labels of `weights`, unless they are indices."""
    keys = axes(weights)
    takes_keys = labels is None and len(keys) == 1 and len(keys[0]) == size
    return States.of(
        size, keys[0] if takes_keys and not are_states(keys[0], States(size)) else labels
    )


def are_states(keys: Sequence[Any], states: States) -> bool:
    return _find(keys, states.labels) is not None


def _places(keys: list[Any], states: States, name: str, needs_all: bool = True) -> list[int]:
    places = _find(keys, states.labels)
    if places is None and len(keys) == states.size and is_default(keys) and not states.has(int):
        places = keys
    if places is None or len(set(places)) < len(places):
        raise ValueError(
            f"{name} is read by its labels, which must be different states of {states.preview()}, "
            f"but are {_preview(keys)}. To go by position, give a plain array."
        )
    if needs_all and len(places) < states.size:
        lacking = states.labels[min(set(range(states.size)) - set(places))]
        raise ValueError(f"{name} is read by its labels, and has no entry for {lacking!r}.")
    return places


def _find(keys: Sequence[Any], labels: Sequence[Any]) -> list[int] | None:
    """The place of each key, if all have one. A file's header has "1" where its index has 1."""
    for spell in (lambda label: label, str):
        places = {spell(label): place for place, label in enumerate(labels)}
        if len(places) == len(labels) and all(spell(key) in places for key in keys):
            return [places[spell(key)] for key in keys]
    return None


def _preview(labels: Sequence[Any]) -> str:
    return States(len(labels), tuple(labels)).preview()


def _pandas(value: Any) -> Any:
    xarray = sys.modules.get("xarray")
    is_table = xarray is not None and isinstance(value, xarray.DataArray) and value.ndim in (1, 2)
    return value.to_pandas() if is_table else value


def _is_pandas(value: Any) -> bool:
    """Nobody can hold one without having imported pandas, which jmcmc does not need."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)
