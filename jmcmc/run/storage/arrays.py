"""A run's records as Zarr arrays, shaped (chain, draw, ...), which grow along the draws."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jmcmc.core.errors import CheckpointError
from jmcmc.core.state import Info
from jmcmc.pytree import PyTree, is_float, leaf_names
from jmcmc.run.storage import durable, outline
from jmcmc.run.storage.folder import DRAWS, Saved, reading
from jmcmc.run.storage.ondisk import OnDisk
from jmcmc.run.storage.stored import Stored, checksum, file_numbers

# Records up to this size are read into memory. Larger ones stay on disk.
IN_MEMORY_BYTES = 1 << 26
_INFO = ("accepted", "acceptance", "steps", "faults")
# A name that is safe as a folder's on any system, and that Zarr and xarray do not use themselves.
_PLAIN_NAME = re.compile(r"(?!(chain|draw|zarr\.json)$)(?!.*_dim_)[^\W_]([\w.-]{0,58}\w)?", re.I)
# Adding to a part-filled file rewrites it, so all the arrays' last files share a budget.
_LAST_FILES_BYTES, _FILE_BYTES = 1 << 23, (1 << 15, 1 << 20)
_SHORTEST_FILE_DRAWS = 1024


def describe(records: PyTree) -> dict[str, Any]:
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
    """The arrays under `folder`, of which `saved` has committed the first `count` draws."""

    def __init__(self, folder: Path, saved: Saved) -> None:
        facts = saved.facts
        self._root, self._run = folder / DRAWS, facts.get("run")
        self._outline, self._paths = facts["records"]["outline"], facts["records"]["paths"]
        self._chains, self.count = facts["chains"], facts["progress"][-1]
        self._leaves = jax.tree.leaves(outline.shapes(self._outline))
        self.row_bytes = self._chains * sum(x.size * x.dtype.itemsize for x in self._leaves)
        self.checksums = {n: x for n, x in saved.arrays.items() if n.startswith("checksums/")}
        self._refuse_another_run()
        self._stored = self._open() if self.count else []
        self._lengths = [stored.length for stored in self._stored]
        # For each array that is being written, the draws in its last file.
        self._unfilled: list[np.ndarray] = []

    def append(self, chunks: list[Any], planned: int) -> None:
        """Write chunks of records after the committed draws, over any that a killed run left."""
        if not self._unfilled:
            self._prepare(planned)
        columns = list(zip(*(jax.tree.leaves(_grouped(chunk)) for chunk in chunks), strict=True))
        end = self.count + sum(block.shape[1] for block in columns[0])
        arrays: list[Any] = []

        def files() -> Iterator[tuple[Path, bytes]]:
            for number, blocks in enumerate(columns):
                array, encoded = self._encode(number, blocks, end)
                arrays.append(array)
                while encoded:
                    name, content = encoded.popitem()
                    # The groups' files are written with the first draws, and never change.
                    if name.startswith(f"{array.path}/") or not self.count:
                        yield self._root / name, content.to_bytes()

        durable.replace(files())
        for array in arrays:
            name, numbers = f"checksums/{array.path}", file_numbers(array, range(self.count, end))
            new = [checksum(self._root / array.path, array, number) for number in numbers]
            old = self.checksums.get(name, ())[: numbers.start]
            self.checksums[name] = np.array([*old, *new], np.uint32)
        self.count, self._stored = end, []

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
        draws, stats = outline.filled(self._outline, leaves)
        return draws, Info(*(stats[name] for name in _INFO), {}), stats["logdensity"]  # type: ignore[call-arg]

    def _on_disk(self) -> list[OnDisk]:
        if self.count and not self._stored:
            self._stored = self._open()
        return [OnDisk(x, leaf.dtype) for x, leaf in zip(self._stored, self._leaves, strict=False)]

    def _open(self) -> list[Stored]:
        return [
            Stored(
                self._root / path,
                (self._chains, self.count, *leaf.shape),
                _stored_dtype(leaf),
                self.checksums.get(f"checksums/{path}"),
            )
            for path, leaf in zip(self._paths, self._leaves, strict=True)
        ]

    def _refuse_another_run(self) -> None:
        """Even before this run has committed a draw, or it would write over the other's."""
        group = self._root / "zarr.json"
        with reading(group):
            is_own = not group.exists() or self._run == _run_of(group)
        if not is_own:
            raise CheckpointError(
                f"{self._root} holds the draws of another run. Put back this run's, or start again "
                "in a new folder."
            )

    def _prepare(self, planned: int) -> None:
        """Clear away what was never committed, and settle how many draws a file holds."""
        for leftover in self._root.rglob(f"*{durable.PARTIAL}"):
            if leftover.is_file():
                leftover.unlink()
        if self.count:
            self._unfilled = list(map(_unfilled, self._on_disk(), self._lengths))
            return
        if self._root.exists():
            shutil.rmtree(self._root)
        budget = int(np.clip(_LAST_FILES_BYTES // len(self._leaves), *_FILE_BYTES))
        rows = [self._chains * x.size * _stored_dtype(x).itemsize for x in self._leaves]
        longest = max(planned, _SHORTEST_FILE_DRAWS)
        self._lengths = [int(np.clip(budget // max(row, 1), 1, longest)) for row in rows]
        self._unfilled = [np.zeros((self._chains, 0, *x.shape), x.dtype) for x in self._leaves]

    def _encode(self, number: int, blocks: Any, end: int) -> tuple[Any, dict[str, Any]]:
        """An array and the files that new draws change, in memory, as Zarr would not sync them."""
        import zarr  # Slow to import.

        path, leaf, length = self._paths[number], self._leaves[number], self._lengths[number]
        dtype, name = _stored_dtype(leaf), path.partition("/")[2]
        files: dict[str, Any] = {}
        store = zarr.storage.MemoryStore(files)
        if not self.count:
            zarr.create_group(store, attributes={"run": self._run})
        array = zarr.create_array(
            store,
            name=path,
            shape=(self._chains, end, *leaf.shape),
            chunks=(self._chains, length, *(max(side, 1) for side in leaf.shape)),
            dtype=dtype,
            fill_value=np.nan if dtype.kind == "f" else None,
            # Draws are noise, which does not compress.
            compressors={"name": "crc32c"},
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=["chain", "draw", *(f"{name}_dim_{n}" for n in range(leaf.ndim))],
            # A file left out because it holds only zeros could not be told from a lost one.
            config={"write_empty_chunks": True},
        )
        draws = np.concatenate([self._unfilled[number], *blocks], 1)
        array[:, end - draws.shape[1] :] = draws.astype(dtype, copy=False)
        self._unfilled[number] = _unfilled(draws, length)
        return array, files


def _run_of(group: Path) -> str | None:
    return json.loads(group.read_bytes()).get("attributes", {}).get("run")


def _unfilled(draws: np.ndarray | OnDisk, length: int) -> np.ndarray:
    """The draws of the last file, if it has room for more. `draws` begin where a file does."""
    return np.array(draws[:, draws.shape[1] // length * length :])


def _grouped(records: PyTree) -> tuple[PyTree, dict[str, Any]]:
    draws, info, logdensity = records
    return draws, {name: getattr(info, name) for name in _INFO} | {"logdensity": logdensity}


def _stored_dtype(leaf: Any) -> np.dtype:
    """Zarr has no bfloat16, and float32 holds one exactly."""
    return np.dtype(np.float32) if is_float(leaf) and leaf.dtype.kind != "f" else leaf.dtype
