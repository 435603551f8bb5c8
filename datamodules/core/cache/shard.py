"""The shard file: records' arrays, then a table of entries, then a footer. Once published it never changes."""

import struct
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

FORMAT = 1
ARRAYS, AXES = 2, 4
ENTRY = np.dtype(
    [
        ("record", "i8"),
        ("stamp", "i8"),
        ("checksum", "u8"),
        ("start", "i8", ARRAYS),  # 0 where the record has no such array.
        ("shape", "i4", (ARRAYS, AXES)),  # 0 beyond the last axis.
        ("dtype", "S1", ARRAYS),
    ],
    align=True,
)
_MAGIC = b"dmshard" + bytes([FORMAT])
_FOOTER = struct.Struct("=QQQ")  # Entries, their checksum, the file's length.
_ALIGNMENT = 64
EMPTY_BYTES = _ALIGNMENT + _FOOTER.size

Arrays = Sequence[NDArray[Any]]


def checksum(arrays: Iterable[NDArray[Any]]) -> int:
    digest = xxhash.xxh3_64()
    for array in arrays:
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.intdigest()


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def stored_bytes(arrays: Arrays) -> int:
    """What a record adds to a shard."""
    return sum(_padded(array.nbytes) for array in arrays) + ENTRY.itemsize


def open_shard(path: Path) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """A shard's bytes, mapped, and its entries. Raises `ValueError` if it is cut, damaged or of another format."""
    with path.open("rb") as file:
        length = file.seek(0, 2)
        if length < EMPTY_BYTES:
            raise ValueError("too short")
        file.seek(length - _FOOTER.size)
        count, expected, written = _FOOTER.unpack(file.read())
        file.seek(0)
        if file.read(len(_MAGIC)) != _MAGIC or written != length or count * ENTRY.itemsize > length - EMPTY_BYTES:
            raise ValueError("cut, or of another format")
        file.seek(length - _FOOTER.size - count * ENTRY.itemsize)
        entries = np.frombuffer(file.read(count * ENTRY.itemsize), ENTRY)
    if checksum([entries]) != expected:
        raise ValueError("damaged entries")
    try:  # Unlike `mmap.mmap`, this keeps no descriptor open, and a large dataset has thousands of shards.
        content = torch.from_file(str(path), shared=False, size=length, dtype=torch.uint8, device="cpu").numpy()
    except RuntimeError as error:
        raise OSError(str(error)) from None
    content.flags.writeable = False
    return content, entries


def arrays_of(entry: Any, content: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """A record's arrays, as read-only views of its shard."""
    return [
        np.ndarray([size for size in shape if size], dtype.decode(), content, start)
        for start, shape, dtype in zip(entry["start"].tolist(), entry["shape"].tolist(), entry["dtype"], strict=True)
        if start
    ]


class Draft:
    """A shard being written into a file of `capacity` bytes."""

    def __init__(self, part: Path, capacity: int) -> None:
        self._part, self._file = part, part.open("r+b")
        self._entries: list[tuple[Any, ...]] = []
        self._end = _ALIGNMENT
        self.room = capacity - EMPTY_BYTES

    def add(self, record: int, stamp: int, arrays: Arrays) -> None:
        starts, shapes, dtypes = [0] * ARRAYS, [(0,) * AXES] * ARRAYS, [""] * ARRAYS
        for i, array in enumerate(arrays):
            starts[i], shapes[i], dtypes[i] = self._end, array.shape + (0,) * (AXES - array.ndim), array.dtype.char
            self._file.seek(self._end)
            self._file.write(array.data)
            self._end += _padded(array.nbytes)
        self._entries.append((record, stamp, checksum(arrays), starts, shapes, dtypes))
        self.room -= stored_bytes(arrays)

    def publish(self) -> Path:
        """Give the shard its final name. A power cut may still damage it, which the checksums then show."""
        entries = np.zeros(len(self._entries), ENTRY)
        entries[:] = self._entries
        with self._file as file:
            file.seek(0)
            file.write(_MAGIC)
            file.seek(self._end)
            file.write(entries.tobytes())
            file.write(_FOOTER.pack(len(entries), checksum([entries]), file.tell() + _FOOTER.size))
            file.truncate()
        return self._part.rename(self._part.with_name(f"{time.time_ns()}-{self._part.stem}.shard"))

    def abandon(self) -> None:
        try:
            self._file.close()
        finally:
            self._part.unlink(missing_ok=True)
