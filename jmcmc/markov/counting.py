"""Count the moves in observed paths. No move is seen into, out of or across a missing value."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jmcmc.markov import checks
from jmcmc.markov.states import States, plain

MOST_STATES = 10_000


class _Path(NamedTuple):
    """The states that were observed, and whether the next step's was too."""

    states: np.ndarray
    goes_on: np.ndarray


def count_moves(sequences: Any, labels: Any) -> tuple[np.ndarray, States]:
    """How often each move was seen, in one sequence of states or in several of any lengths."""
    sequences = sequences.values() if isinstance(sequences, Mapping) else sequences
    is_array = hasattr(sequences, "__array__")
    sequences = sequences if is_array else list(sequences)
    checks.require_concrete(sequences, "The sequences to fit")
    sequences = _as_numpy(sequences) if is_array else sequences
    known = () if labels is None else tuple(map(plain, plain(labels)))
    if len(sequences) and _is_state(sequences[0], known):
        sequences = [sequences]
    paths = [path for path in map(_as_path, sequences) if len(path.states)]
    if not any(path.goes_on.any() for path in paths):
        raise ValueError("fit needs a sequence of at least two states in a row, but got none.")

    alike = len({path.states.dtype.kind == "U" for path in paths}) == 1
    observed = np.concatenate([path.states for path in paths], dtype=None if alike else object)
    if observed.dtype == object:
        seen = list(dict.fromkeys(observed))
        codes = np.fromiter(map({x: i for i, x in enumerate(seen)}.get, observed), np.int64)
    else:
        distinct, codes = np.unique(observed, return_inverse=True)
        seen = distinct.tolist()
    states = States.of(len(seen), seen) if labels is None else States.of(len(known), known)
    if states.size > MOST_STATES:
        raise ValueError(
            f"fit takes at most {MOST_STATES:,} states, but got {states.size:,}. "
            "Continuous values must first be put in bins."
        )
    indices = states.index(seen).astype(np.int64)[codes]
    goes_on = np.concatenate([path.goes_on for path in paths])[:-1]
    moves = (indices[:-1] * states.size + indices[1:])[goes_on]
    return np.bincount(moves, minlength=states.size**2).reshape(states.size, -1), states


def _is_state(item: Any, labels: tuple[Any, ...]) -> bool:
    if isinstance(item, tuple):
        return item in labels
    return not isinstance(item, list | range) and not np.ndim(item)


def _as_numpy(array: Any) -> np.ndarray:
    """With its mask. For the sake of a gap, pandas would make floats of its nullable integers."""
    is_nullable = hasattr(array, "isna") and not isinstance(getattr(array, "dtype", None), np.dtype)
    array = array.astype(object) if is_nullable else array
    return array if np.ma.isMaskedArray(array) else np.asarray(array)


def _as_path(sequence: Any) -> _Path:
    if hasattr(sequence, "__array__"):
        if np.ndim(sequence) != 1:
            raise ValueError(f"Each sequence must have one axis, but got {np.shape(sequence)}.")
        sequence = _as_numpy(sequence)
    if isinstance(sequence, np.ndarray) and sequence.dtype.kind not in "OT":
        data = np.ma.getdata(sequence)
        present = ~np.ma.getmaskarray(sequence) & (data == data)
        states = data[present]
    else:
        items = list(map(plain, sequence))
        present = np.array(list(map(_is_present, items)), bool)
        states = _as_array([item for item, there in zip(items, present, strict=True) if there])
    return _Path(states, np.append(present, False)[1:][present])


def _is_present(item: Any) -> bool:
    """NaN, NaT and pandas' NA do not equal themselves. A masked entry has become `None`."""
    return item is not None and (item == item) is True


def _as_array(items: list[Any]) -> np.ndarray:
    kinds = set(map(type, items))
    alike = kinds == {str} or kinds <= {bool, int, float}
    return np.array(items) if alike else np.fromiter(items, object, len(items))
