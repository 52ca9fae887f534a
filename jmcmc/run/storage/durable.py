"""Write files so that a loss of power leaves each one whole, in its old form or its new."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

PARTIAL = ".partial"


def replace(files: Iterable[tuple[Path, bytes]]) -> None:
    """Give each path its bytes. On return, all of them are on the disk."""
    partials: dict[Path, Path] = {}
    for path, content in files:
        make_folder(path.parent)
        partials[path] = path.with_name(path.name + PARTIAL)
        partials[path].write_bytes(content)
    # Syncing after all the writes lets the file system commit them together.
    for partial in partials.values():
        with open(partial, "r+b") as file:
            os.fsync(file.fileno())
    for path, partial in partials.items():
        os.replace(partial, path)
    for folder in dict.fromkeys(path.parent for path in partials):
        _sync_folder(folder)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """A name is on the disk only when its folder is. Windows and some mounts cannot be asked."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
