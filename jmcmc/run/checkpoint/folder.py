"""A checkpoint folder: its lock, and the one file that says what has been saved.

That file is replaced in one step, after the draws that it counts are on disk. So whenever a run is
killed, the folder holds a whole earlier state.
"""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jmcmc.core.errors import CheckpointError

FORMAT = 1
_STATE, _PARTIAL, _LOCK = "jmcmc.npz", "jmcmc.partial", "jmcmc.lock"
_HARMLESS = {_PARTIAL, _LOCK, ".DS_Store", ".gitkeep"}


class Saved(NamedTuple):
    """`facts` is anything that JSON can hold."""

    facts: dict[str, Any]
    arrays: dict[str, np.ndarray]


def as_folder(path: Any) -> Path:
    """An absolute path, which still holds if the working directory changes."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f'A checkpoint is the path of a folder, such as "run", but got {path!r}.')
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(f"A checkpoint is a folder on a mounted file system, but got {path!r}.")
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Be the only writer. The system drops the lock if this process is killed."""
    import filelock

    _holds_a_run(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise CheckpointError(
            f"Another run is writing to {folder}. Wait for it, look at it with jm.load, or give "
            "this one a folder of its own."
        ) from None
    with held:
        yield


def read(folder: Path) -> Saved | None:
    """What was last saved, or `None` if nothing has been."""
    if not _holds_a_run(folder):
        return None
    with reading(folder / _STATE), np.load(folder / _STATE, allow_pickle=False) as archive:
        if archive.zip.testzip():
            raise zipfile.BadZipFile("a checksum does not match")
        arrays = dict(archive)
        facts = json.loads(arrays.pop("facts").tobytes())
        if facts["format"] == FORMAT and set(facts["arrays"]) != set(arrays):
            raise zipfile.BadZipFile("an array is missing")
    if facts["format"] != FORMAT:
        raise CheckpointError(
            f"{folder} has format {facts['format']}, and this jmcmc reads {FORMAT}. Upgrade jmcmc."
        )
    return Saved(facts, arrays)


def write(folder: Path, saved: Saved) -> None:
    facts = json.dumps({**saved.facts, "format": FORMAT, "arrays": list(saved.arrays)})
    arrays: Any = {"facts": np.frombuffer(facts.encode(), np.uint8), **saved.arrays}
    with open(folder / _PARTIAL, "wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    flush(folder / _PARTIAL)
    os.replace(folder / _PARTIAL, folder / _STATE)


def flush(path: Path) -> None:
    """Wait until a file would outlast the machine's loss of power."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Readers of damaged bytes raise nearly anything. Give it one name."""
    try:
        yield
    except (PermissionError, MemoryError, CheckpointError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"{path} is damaged ({error}). Restore it from a copy, or start again in a new folder."
        ) from error


def _holds_a_run(folder: Path) -> bool:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"A checkpoint is a folder, but {folder} is a file.")
    names = {path.name for path in folder.iterdir()} - _HARMLESS if folder.exists() else set()
    if names and _STATE not in names:
        raise CheckpointError(
            f"{folder} holds {min(names)} but no {_STATE}, so it is not a checkpoint, or it is a "
            "damaged one. A run needs a new or empty folder."
        )
    return bool(names)
