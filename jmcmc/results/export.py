"""A run as ArviZ's data tree."""

import importlib
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import xarray
from arviz_base import dict_to_dataset
from xarray.core import indexing

from jmcmc.core.sampler import moves
from jmcmc.core.state import Fault
from jmcmc.pytree import PyTree, leaf_names

if TYPE_CHECKING:
    from jmcmc.results.result import Result

_SAMPLE_DIMS = ["chain", "draw"]


def to_arviz(result: "Result", dims: Any, coords: Any) -> xarray.DataTree:
    dims, coords = _as_dict(dims, "dims"), _as_dict(coords, "coords")
    leaves = jax.tree.leaves(result.draws)
    draws = dict(zip(_variable_names(result.draws), leaves, strict=True))
    dims = _dimension_names(draws, dims)
    _check_lengths(draws, dims, coords)

    def dataset(variables: dict[str, Any], **options: Any) -> xarray.Dataset:
        return dict_to_dataset(
            variables,
            coords=coords,
            sample_dims=_SAMPLE_DIMS,
            inference_library=importlib.import_module("jmcmc"),
            check_conventions=False,  # It takes more chains than draws for a mistake.
            **options,
        )

    posterior = {name: _array(leaf) for name, leaf in draws.items()}
    groups = {
        "posterior": dataset(posterior, dims=dims, attrs={"problems": " ".join(result.problems)}),
        "sample_stats": dataset(_sample_statistics(result)),
    }
    return xarray.DataTree.from_dict(groups)


def _sample_statistics(result: "Result") -> dict[str, Any]:
    """Those of ArviZ's schema that mean the same for this sampler."""
    info = result.info
    assert info is not None
    names = result.kernel.sampler.traits().statistics
    stats = {"acceptance_rate": _array(info.acceptance)}
    if result.logdensity is not None:
        stats["lp"] = _array(result.logdensity)
    diverged = any(check.failed for check in result.checks if check.topic == Fault.DIVERGENT.name)
    if "diverging" in names or diverged:
        stats["diverging"] = _array(info.faults, Fault.DIVERGENT.among)
    if "reached_max_treedepth" in names:
        stats["reached_max_treedepth"] = _array(info.faults, Fault.TREE_DEPTH.among)
    if "n_steps" in names:
        stats["n_steps"] = _array(info.steps)
    settings = [vars(part) for _, part in moves(result.kernel.sampler)]
    sizes = [own["step_size"] for own in settings if own.get("step_size") is not None]
    if len(sizes) == 1 and np.ndim(sizes[0]) == 0:
        stats["step_size"] = np.broadcast_to(np.asarray(sizes[0]), info.steps.shape)
    return stats


def _variable_names(draws: PyTree) -> list[str]:
    """A data tree takes `/` for a path, and silently drops a variable named like a dimension."""
    given = leaf_names(draws)
    names: list[str] = []
    taken, wanted = set(_SAMPLE_DIMS), set(given)
    for name in given:
        names.append(_unused(name.replace("/", "."), taken | wanted - {name}))
        taken.add(names[-1])
    return names


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _dimension_names(draws: dict[str, Any], given: dict[str, Any]) -> dict[str, list[str]]:
    if unknown := [name for name in given if name not in draws]:
        raise ValueError(f"dims names {unknown[0]!r}, but the variables are {list(draws)}.")
    dims = {}
    for name, leaf in draws.items():
        axes = given.get(name, [None] * (leaf.ndim - 2))
        axes = [axes] if isinstance(axes, str) else axes
        if not isinstance(axes, list | tuple) or not all(isinstance(a, str | None) for a in axes):
            raise TypeError(f"dims[{name!r}] must be a list of names, but got {axes!r}.")
        if len(axes) != leaf.ndim - 2:
            raise ValueError(
                f"One draw of {name!r} has shape {leaf.shape[2:]}, but its dims are {list(axes)}. "
                "Name each of those axes, and leave out chain and draw."
            )
        dims[name] = [axis or _unused(f"{name}_dim_{n}", draws) for n, axis in enumerate(axes)]
        for axis in dims[name]:
            if axis in draws or "/" in axis or [*_SAMPLE_DIMS, *dims[name]].count(axis) > 1:
                raise ValueError(
                    f"An axis of {name!r} cannot be called {axis!r}. It needs a name with no slash "
                    "that differs from the variables', its other axes', 'chain' and 'draw'."
                )
    return dims


def _check_lengths(draws: dict[str, Any], dims: dict[str, Any], coords: dict[str, Any]) -> None:
    """xarray would pad axes of one name to one length, with NaN."""
    lengths: dict[str, int] = {}
    for name, leaf in draws.items():
        for axis, length in zip(_SAMPLE_DIMS + dims[name], leaf.shape, strict=True):
            if lengths.setdefault(axis, length) != length:
                raise ValueError(
                    f"The axis {axis!r} has length {length} in {name!r}, but {lengths[axis]} "
                    "elsewhere. Give them different names."
                )
    for axis, labels in coords.items():
        if axis not in lengths:
            raise ValueError(
                f"coords names {axis!r}, but the axes are {list(lengths)}. Name it in dims."
            )
        if np.shape(labels) != (lengths[axis],):
            raise ValueError(
                f"coords[{axis!r}] must hold {lengths[axis]} labels, but has shape "
                f"{np.shape(labels)}."
            )
        if isinstance(labels, tuple | range | jax.Array):
            coords[axis] = np.asarray(labels)


def _as_dict(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{what} must be a dict from names to lists, but got {value!r}.")
    return dict(value or {})


def _array(leaf: Any, convert: Callable[[Any], Any] = np.asarray) -> Any:
    """`convert(leaf)`. What is on disk stays there until it is read."""
    if isinstance(leaf, np.ndarray | jax.Array):
        return convert(np.asarray(leaf))
    return indexing.LazilyIndexedArray(_OnDisk(leaf, convert))


class _OnDisk(xarray.backends.BackendArray):
    def __init__(self, leaf: Any, convert: Callable[[Any], Any]) -> None:
        self.leaf, self.convert = leaf, convert
        self.shape, self.dtype = leaf.shape, convert(np.zeros(0, leaf.dtype)).dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, lambda k: self.convert(self.leaf[k])
        )
