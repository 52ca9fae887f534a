"""A run's records as Zarr arrays, shaped (chain, draw, ...), which grow along the draws."""

import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import PyTree, is_float, leaf_names
from jmcmc.core.state import Info
from jmcmc.run.checkpoint import outline
from jmcmc.run.checkpoint.folder import flush, reading

# Records up to this size are read into memory. Larger ones stay on disk.
IN_MEMORY_BYTES = 1 << 26
_INFO = ("accepted", "acceptance", "steps", "faults")
# A name that is safe as a folder's on any system, and that Zarr and xarray do not use themselves.
_PLAIN_NAME = re.compile(r"(?!(chain|draw|zarr\.json)$)(?!.*_dim_)[^\W_]([\w.-]{0,58}\w)?", re.I)
# Adding to a part-filled file rewrites it, so all the arrays' last files share a budget.
_LAST_FILES_BYTES, _FILE_BYTES = 1 << 23, (1 << 15, 1 << 20)
_SHORTEST_FILE_DRAWS = 1024


class OnDisk(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that is read when it is used. A slice reads only its own part."""

    def __init__(self, array: Any, dtype: np.dtype, path: Path) -> None:
        self._array, self._path = array, path
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, dtype
        self.size = math.prod(self.shape)
        self.nbytes = self.size * dtype.itemsize

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(map(_is_simple, parts)):
            return np.asarray(self)[index]
        np.broadcast_to(False, self.shape)[index]  # A bad index is no sign of damage.
        with reading(self._path):
            return np.asarray(self._array[index]).astype(self.dtype, copy=False)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, OnDisk) for target in options.get("out", ())):
            raise TypeError("Draws on disk are read-only. Read them with np.asarray first.")
        arrays = (x[...] if isinstance(x, OnDisk) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self[...])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[...], name)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"OnDisk({self.dtype}{list(self.shape)} in {self._path})"


def _is_simple(index: Any) -> bool:
    if isinstance(index, slice):
        return (index.step or 1) > 0
    return index is ... or (isinstance(index, int | np.integer) and not isinstance(index, bool))


def describe(records: Any) -> dict[str, Any]:
    """The facts that `Arrays` needs, from records shaped like one draw of one chain."""
    draws, stats = _grouped(records)
    names: list[str] = []
    taken = set()
    for number, name in enumerate(leaf_names(draws)):
        is_usable = _PLAIN_NAME.fullmatch(name) and name.casefold() not in taken
        names.append(name if is_usable else f"_{number}")
        taken.add(name.casefold())
    paths = [f"posterior/{name}" for name in names]
    paths += [f"sample_stats/{name}" for name in sorted(stats) if stats[name] is not None]
    return {"outline": outline.of((draws, stats)), "paths": paths}


class Arrays:
    """The arrays under `folder`, of which the first `count` draws have been committed."""

    def __init__(self, folder: Path, facts: dict[str, Any], chains: int, count: int) -> None:
        import zarr  # Slow to import.

        self._root, self._facts = folder / "draws.zarr", facts
        self._chains, self.count = chains, count
        self._leaves = jax.tree.leaves(outline.shapes(facts["outline"]))
        self.row_bytes = chains * sum(leaf.size * leaf.dtype.itemsize for leaf in self._leaves)
        self._arrays: list[Any] = []
        for path, leaf in zip(facts["paths"], self._leaves, strict=True) if count else ():
            with reading(self._root / path):
                array = zarr.open_array(self._root, path=path, mode="r")
                _check(array, self._root / path, (chains, count, *leaf.shape), _stored(leaf))
            self._arrays.append(array)

    def append(self, pieces: list[Any], planned: int) -> None:
        """Write pieces of records after the committed draws, over any that a killed run left."""
        import zarr

        columns = list(zip(*(jax.tree.leaves(_grouped(piece)) for piece in pieces), strict=True))
        if not self.count:
            self._create(planned)
        if not self._arrays or self._arrays[0].read_only:
            for leftover in self._root.rglob("*.partial"):
                if leftover.is_file():
                    leftover.unlink()
            paths = self._facts["paths"]
            self._arrays = [zarr.open_array(self._root, path=path, mode="r+") for path in paths]
        end = self.count + sum(block.shape[1] for block in columns[0])
        for array, blocks in zip(self._arrays, columns, strict=True):
            array.resize((self._chains, end, *array.shape[2:]))
            # A file left out because it holds only zeros could not be told from a lost one.
            array = array.with_config({"write_empty_chunks": True})
            array[:, self.count :] = np.concatenate(blocks, 1).astype(array.dtype, copy=False)
            for name in ("zarr.json", *_files(array, self.count, end)):
                flush(self._root / array.path / name)
        self.count = end

    def is_small(self, draws: int) -> bool:
        return draws * self.row_bytes <= IN_MEMORY_BYTES

    def verify(self) -> None:
        """Read every draw, which checks its file's checksum."""
        rows = max(IN_MEMORY_BYTES // 8 // self.row_bytes, 1)
        for array in self._on_disk():
            for first in range(0, self.count, rows):
                array[:, first : first + rows]

    def records(self, convert: Any = np.asarray) -> tuple[PyTree, Info, Any]:
        """All the committed draws, read through `convert` if they are small."""
        leaves: Any = self._on_disk()
        if not self.count:
            leaves = [np.zeros((self._chains, 0, *x.shape), x.dtype) for x in self._leaves]
        if self.is_small(self.count):
            leaves = [convert(np.asarray(leaf)) for leaf in leaves]
        draws, stats = outline.filled(self._facts["outline"], leaves)
        return draws, Info(*(stats[name] for name in _INFO), {}), stats["logdensity"]  # type: ignore[call-arg]

    def _on_disk(self) -> list[OnDisk]:
        import zarr

        def committed(array: Any) -> Any:
            metadata = array.metadata.update_shape((self._chains, self.count, *array.shape[2:]))
            return zarr.Array(zarr.AsyncArray(metadata, array.store_path))

        return [
            OnDisk(committed(array), leaf.dtype, self._root / array.path)
            for array, leaf in zip(self._arrays, self._leaves, strict=False)
        ]

    def _create(self, planned: int) -> None:
        import zarr

        if self._root.exists():
            shutil.rmtree(self._root)  # Nothing in it was committed.
        budget = int(np.clip(_LAST_FILES_BYTES // len(self._leaves), *_FILE_BYTES))
        for path, leaf in zip(self._facts["paths"], self._leaves, strict=True):
            dtype, name = _stored(leaf), path.partition("/")[2]
            fit = budget // max(self._chains * leaf.size * dtype.itemsize, 1)
            length = int(np.clip(fit, 1, max(planned, _SHORTEST_FILE_DRAWS)))
            zarr.create_array(
                self._root,
                name=path,
                shape=(self._chains, 0, *leaf.shape),
                chunks=(self._chains, length, *(max(side, 1) for side in leaf.shape)),
                dtype=dtype,
                fill_value=np.nan if dtype.kind == "f" else None,
                # Draws are noise, which does not compress.
                compressors={"name": "crc32c"},
                chunk_key_encoding={"name": "default", "separator": "."},
                dimension_names=["chain", "draw", *(f"{name}_dim_{n}" for n in range(leaf.ndim))],
            )


def _grouped(records: Any) -> tuple[PyTree, dict[str, Any]]:
    draws, info, logdensity = records
    return draws, {name: getattr(info, name) for name in _INFO} | {"logdensity": logdensity}


def _stored(leaf: Any) -> np.dtype:
    """Zarr has no bfloat16, and float32 holds one exactly."""
    return np.dtype(np.float32) if is_float(leaf) and leaf.dtype.kind != "f" else leaf.dtype


def _files(array: Any, first: int, end: int) -> Iterator[str]:
    """Those that hold draws `first` up to `end`."""
    length = array.chunks[1]
    for number in range(first // length, math.ceil(end / length)) if array.size else ():
        yield array.metadata.encode_chunk_key((0, number, *[0] * (array.ndim - 2)))


def _check(array: Any, path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Zarr would read a missing file as blank draws."""
    chains, count, *rest = array.shape
    if (chains, min(count, shape[1]), *rest) != shape or array.dtype != dtype:
        raise ValueError(f"it should hold {dtype}{list(shape)}")
    expected = math.prod(array.chunks) * dtype.itemsize + 4
    for name in _files(array, 0, shape[1]):
        if (path / name).stat().st_size != expected:
            raise ValueError(f"{name} should have {expected} bytes")
