"""The shard file: records' arrays, then a table of entries, then a footer. Once published it never changes."""

import os
import struct
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.core.cache.checksum import checksum, checksums

FORMAT = 2
ARRAYS, AXES = 2, 4
ENTRY = np.dtype(
    [
        ("record", "i8"),
        ("stamp", "i8"),
        ("checksum", "u8"),
        ("start", "i8", ARRAYS),  # 0 where the record has no such array.
        ("size", "i8", ARRAYS),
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
Item = tuple[int, int, Arrays]
"""A record's number, stamp and arrays."""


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
        self._part, self._file = part, part.open("r+b", buffering=0)
        self._write([_MAGIC.ljust(_ALIGNMENT, b"\0")])
        self._entries: list[bytes] = []
        self._end = _ALIGNMENT
        self.room = capacity - EMPTY_BYTES

    def add(self, items: Sequence[Item]) -> None:
        """Append records with two calls that release the GIL, however many records there are."""
        entries, blocks = np.zeros(len(items), ENTRY), []
        addresses = np.zeros((len(items), ARRAYS), np.int64)
        for row, (record, stamp, arrays) in enumerate(items):
            entry = entries[row]
            entry["record"], entry["stamp"] = record, stamp
            for i, array in enumerate(arrays):
                entry["start"][i], entry["size"][i], entry["dtype"][i] = self._end, array.nbytes, array.dtype.char
                entry["shape"][i, : array.ndim], addresses[row, i] = array.shape, array.ctypes.data
                blocks += [array.data.cast("B"), bytes(-array.nbytes % _ALIGNMENT)]
                self._end += _padded(array.nbytes)
            self.room -= stored_bytes(arrays)
        entries["checksum"] = checksums(addresses, np.ascontiguousarray(entries["size"]))
        self._write(blocks)
        self._entries.append(entries.tobytes())

    def _write(self, blocks: list[Any]) -> None:
        written = os.writev(self._file.fileno(), blocks) if hasattr(os, "writev") else 0
        for block in blocks:  # What one call did not take.
            rest, written = memoryview(block)[written:], max(written - len(block), 0)
            while rest:
                rest = rest[self._file.write(rest) :]

    def publish(self) -> Path:
        """Give the shard its final name. A power cut may still damage it, which the checksums then show."""
        table = b"".join(self._entries)
        length, expected = self._end + len(table) + _FOOTER.size, checksum([np.frombuffer(table, np.uint8)])
        with self._file as file:
            self._write([table, _FOOTER.pack(len(table) // ENTRY.itemsize, expected, length)])
            file.truncate()
        return self._part.rename(self._part.with_name(f"{time.time_ns()}-{self._part.stem}.shard"))

    def abandon(self) -> None:
        try:
            self._file.close()
        finally:
            self._part.unlink(missing_ok=True)
