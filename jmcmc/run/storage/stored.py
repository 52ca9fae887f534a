"""One Zarr array of committed draws, whose files are checked against the run's own checksums."""

import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jmcmc.run.storage.folder import reading

if TYPE_CHECKING:
    import zarr

_CRC_BYTES = 4


class Stored:
    """The first `shape[1]` draws of the array at `path`, in files of `length` draws.

    A file's own CRC shows that it is whole. `checksums`, which were committed with the chains'
    state, show that it is this run's and up to date. Format 1 has none.
    """

    def __init__(
        self, path: Path, shape: tuple[int, ...], dtype: np.dtype, checksums: np.ndarray | None
    ) -> None:
        import zarr  # Slow to import.

        self.path, self.shape, self._checksums = path, shape, checksums
        with reading(path):
            array = zarr.open_array(path, mode="r")
            chains, count, *rest = array.shape
            if (chains, min(count, shape[1]), *rest) != shape or array.dtype != dtype:
                raise ValueError(f"it should hold {dtype}{list(shape)}")
            committed: Any = array.metadata.update_shape(shape)
            self._array = zarr.Array(zarr.AsyncArray(committed, array.store_path))
            self.length: int = array.chunks[1]
            self._check(range(shape[1]))

    def read(self, index: tuple[int | slice, ...]) -> np.ndarray:
        """`index` has a part for each axis. The files may have changed since they were opened."""
        draws = range(self.shape[1])[index[1]]
        with reading(self.path):
            values = np.asarray(self._array[index])
            self._check(draws if isinstance(draws, range) else range(draws, draws + 1))
        return values

    def _check(self, draws: range) -> None:
        """Zarr would read a missing file as blank draws."""
        size = math.prod(self._array.chunks) * self._array.dtype.itemsize + _CRC_BYTES
        for number in file_numbers(self._array, draws):
            file = self.path / file_name(self._array, number)
            if file.stat().st_size != size:
                raise ValueError(f"{file.name} should have {size} bytes")
            if self._checksums is None:
                continue
            if checksum(self.path, self._array, number) != self._checksums[number]:
                raise ValueError(
                    f"{file.name} does not hold the draws that this run saved, as when it is from "
                    "another run or an older copy"
                )


def file_numbers(array: "zarr.Array", draws: range) -> range:
    """The files of a Zarr array from the first of `draws` to the last."""
    if not draws or not array.size:
        return range(0)
    return range(draws[0] // array.chunks[1], draws[-1] // array.chunks[1] + 1)


def file_name(array: "zarr.Array", number: int) -> str:
    return array.metadata.encode_chunk_key((0, number, *[0] * (array.ndim - 2)))


def checksum(path: Path, array: "zarr.Array", number: int) -> int:
    """Of the draws that one file holds of `array`. Draws added after them do not change it."""
    chains, length = array.chunks[:2]
    draws = array.shape[1] - number * length
    with open(path / file_name(array, number), "rb") as file:
        if draws >= length:
            # The file's own CRC, which Zarr compares with the rest whenever it reads them.
            file.seek(-_CRC_BYTES, 2)
            return int.from_bytes(file.read(), "little")
        content = np.frombuffer(file.read(), np.uint8)[:-_CRC_BYTES]
    return zlib.crc32(content.reshape(chains, length, -1)[:, :draws].tobytes())
