"""A checkpoint folder: its lock, and the one file that says what has been saved.

That file is replaced in one step, after the draws that it counts are on disk. So whenever a run is
killed, or the power fails, the folder holds a whole earlier state.
"""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jmcmc.core.errors import CheckpointError
from jmcmc.run.storage import durable

FORMAT = 2
DRAWS, _STATE, _LOCK = "draws.zarr", "jmcmc.npz", "jmcmc.lock"
_HARMLESS = {_STATE + durable.PARTIAL, "jmcmc.partial", _LOCK, ".DS_Store", ".gitkeep"}


class Saved(NamedTuple):
    """`facts` is anything that JSON can hold."""

    facts: dict[str, Any]
    arrays: dict[str, np.ndarray]


def as_folder(path: str | os.PathLike[str]) -> Path:
    """An absolute path, which still holds if the working directory changes."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f'A checkpoint is the path of a folder, such as "run", but got {path!r}.')
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(f"A checkpoint is a folder on a mounted file system, but got {path!r}.")
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def claimed(folder: Path, earlier: Saved | None) -> Iterator[None]:
    """Be the only writer of a folder that was read as `earlier`."""
    import filelock

    durable.make_folder(folder)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise CheckpointError(
            f"Another run is writing to {folder}. Wait for it, look at it with jm.load, or give "
            f"this one a folder of its own. If no run is, delete {folder / _LOCK}: on a file "
            "system with no locks of its own, a run that is killed leaves it behind."
        ) from None
    with held:
        now = read(folder)
        if (now and now.facts) != (earlier and earlier.facts):
            raise CheckpointError(
                f"Another run wrote to {folder} while this one was starting. Make the call again."
            )
        yield


def read(folder: Path) -> Saved | None:
    """What was last saved, or `None` if nothing has been."""
    if not _holds_a_run(folder):
        return None
    with reading(folder / _STATE), np.load(folder / _STATE, allow_pickle=False) as archive:
        if archive.zip.testzip():
            raise zipfile.BadZipFile("a checksum does not match")
        facts = json.loads(archive["facts"].tobytes())
        if facts["format"] > FORMAT:
            raise CheckpointError(
                f"{folder} has format {facts['format']}, and this jmcmc reads up to {FORMAT}. "
                "Upgrade jmcmc."
            )
        # Only those listed: under NumPy 2.0 and 2.1, format 1 has a stray `allow_pickle` too.
        return Saved(facts, {name: archive[name] for name in facts["arrays"]})


def write(folder: Path, saved: Saved) -> None:
    facts = json.dumps({**saved.facts, "format": FORMAT, "arrays": list(saved.arrays)})
    arrays: Any = {"facts": np.frombuffer(facts.encode(), np.uint8), **saved.arrays}
    content = io.BytesIO()
    np.savez(content, **arrays)
    durable.replace([(folder / _STATE, content.getvalue())])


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
