"""What is committed is on the disk first, so that it outlasts a loss of power."""

import os
from pathlib import Path

import numpy as np

from jmcmc.run.storage import checkpoint
from tests.long import model


def test_nothing_is_replaced_or_committed_before_it_is_synced(tmp_path, monkeypatch):
    replace, mkdir = os.replace, os.mkdir
    synced_sizes, unsynced_folders, replaced = {}, set(), []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced_sizes[status.st_ino] = status.st_size
        unsynced_folders.discard(status.st_ino)

    def watched_mkdir(path, *arguments):
        mkdir(path, *arguments)
        unsynced_folders.add(Path(path).parent.stat().st_ino)

    def watched_replace(source, target):
        status = os.stat(source)
        assert synced_sizes.pop(status.st_ino) == status.st_size
        assert Path(target).name != "jmcmc.npz" or not unsynced_folders
        replace(source, target)
        unsynced_folders.add(Path(target).parent.stat().st_ino)
        replaced.append(Path(target))

    model.sample(progress=True)  # The compiler's own files are no concern here.
    path = tmp_path / "new" / "run"
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "_SAVE_SECONDS", 0)
        patch.setattr(checkpoint, "_SAVING_SHARE", np.inf)
        patch.setattr(os, "fsync", fsync)
        patch.setattr(os, "mkdir", watched_mkdir)
        patch.setattr(os, "replace", watched_replace)
        model.sample(checkpoint=path)
    files = {file for file in path.rglob("*") if file.is_file() and file.suffix != ".lock"}
    assert files == set(replaced) and not unsynced_folders
    assert replaced.count(path / "draws.zarr/posterior/shift/c.0.0") > 1
