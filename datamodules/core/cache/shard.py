"""The shard file: records' arrays, a table of entries, the bands' checksums and a footer. It never changes."""

import ctypes
import os
import struct
import time
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.core.cache import direct
from datamodules.core.cache.checksum import BAND, SUM_BYTES, checksum
from datamodules.core.cache.direct import PAGE, padded
from datamodules.core.runtime.buffers import BufferPool
from datamodules.core.runtime.jit import kernel
from datamodules.core.runtime.libc import memcpy

FORMAT = 4
ARRAYS = 3
MASK, SMALL_MASK = 1, 2
"""After the image come its mask, and a compressed copy of a large mask, which is quicker to read from disk."""
ENTRY = np.dtype(
    [
        ("record", "i8"),
        ("stamp", "i8"),  # The version of the record's files.
        ("start", "i8", ARRAYS),
        ("size", "i8", ARRAYS),  # 0 where the record has no such array.
        ("shape", "i4", (2, 3)),
        ("band", "i4", ARRAYS),  # Where the array's checksums begin among the shard's.
        ("full", "i4", 2),  # The height and width of the original.
        ("variant", "i4"),  # 0 for the original; else which of its smaller copies this is.
    ],
    align=True,
)
Entries = NDArray[Any]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
_MAGIC = b"dmshard" + bytes([FORMAT])
_FOOTER = struct.Struct("=QQQQ8s")  # Entries, bands, the checksum of both tables, the file's length, the magic.
ALIGNMENT = 64
_LARGE_MASK, _LEAST_SAVING = 256 << 10, 8


def _bands(sizes: Any) -> Any:
    return -(-sizes // BAND)


def most_bytes(size: Any) -> Any:
    """What a shard may need at most to hold one record of `size` bytes."""
    size = size + (size >= _LARGE_MASK) * size // _LEAST_SAVING
    return size + 2 * PAGE + ARRAYS * ALIGNMENT + (_bands(size) + ARRAYS) * SUM_BYTES + ENTRY.itemsize + _FOOTER.size


@kernel
def _copy(entries: Entries, addresses: Ints, into: int, sums: NDArray[np.uint32]) -> None:
    for row in range(len(entries)):
        entry = entries[row]
        for part in range(ARRAYS):
            for at in range(0, entry.size[part], BAND):
                source, size = addresses[row, part] + at, min(BAND, entry.size[part] - at)
                sums[entry.band[part] + at // BAND] = checksum(source, size)
                if source != into + entry.start[part] + at:
                    memcpy(into + entry.start[part] + at, source, size)


def _compress_masks(entries: Entries, addresses: Ints) -> tuple[Ints, list[Bytes]]:
    """Add the copies' sizes to `entries`. Returns the addresses of all three arrays, and the copies."""
    addresses, copies = np.hstack([addresses, np.zeros((len(addresses), 1), np.int64)]), []
    for row in np.flatnonzero(entries["size"][:, MASK] >= _LARGE_MASK).tolist():
        size = entries["size"].item(row, MASK)
        mask: Any = np.asarray((ctypes.c_uint8 * size).from_address(addresses.item(row, MASK)))
        copy = imagecodecs.lz4_encode(mask)
        if len(copy) * _LEAST_SAVING < size:
            copies.append(np.frombuffer(copy, np.uint8))
            entries["size"][row, SMALL_MASK], addresses[row, SMALL_MASK] = len(copy), copies[-1].ctypes.data
    return addresses, copies


class Packed(NamedTuple):
    """Records that are ready to be written, one after the other. Their `start` and `band` count from this data."""

    entries: Entries
    sums: NDArray[np.uint32]
    data: NDArray[np.uint8]

    @classmethod
    def of(cls, entries: Entries, addresses: Ints, pool: BufferPool, within: Bytes | None) -> "Packed":
        """The arrays at `addresses`: a copy, unless they lie `within` a buffer just as a copy would have them.

        The `start` and `band` of `entries` are filled in.
        """
        addresses, _copies = _compress_masks(entries, addresses)
        lengths, bands = padded(entries["size"], ALIGNMENT), _bands(entries["size"])
        for name, sizes in (("start", lengths), ("band", bands)):
            entries[name] = sizes.cumsum().reshape(sizes.shape) - sizes
        used = int(lengths.sum())
        sums, in_place = np.empty(bands.sum(), np.uint32), False
        if within is not None and len(within) >= padded(used):
            data = within[: padded(used)]
            in_place = (addresses - entries["start"] == data.ctypes.data)[lengths > 0].all()
        if not in_place:
            data = direct.aligned(pool, padded(used))
            data[used:] = 0
        _copy(entries, addresses, data.ctypes.data, sums)
        return cls(entries, sums, data)

    def costs(self) -> Ints:
        """What the first record, the first two and so on add to a shard."""
        entries, sizes = self.entries, self.entries["size"]
        tables = (_bands(sizes).sum(axis=1) * SUM_BYTES + ENTRY.itemsize).cumsum()
        costs: Ints = padded(entries["start"][:, -1] + sizes[:, -1]) + tables
        return costs

    def part(self, rows: slice) -> "Packed":
        entries = self.entries[rows].copy()
        first, last = entries[0], entries[-1]
        start, stop = first["start"][0] // PAGE * PAGE, padded(last["start"][-1] + last["size"][-1])
        bands = slice(first["band"][0], last["band"][-1] + _bands(last["size"][-1]))
        entries["start"] -= start
        entries["band"] -= bands.start
        return Packed(entries, self.sums[bands], self.data[start:stop])


def read_tables(path: Path) -> tuple[Entries, NDArray[np.uint32], int]:
    """A shard's entries, checksums and length. Raises `ValueError` if it is cut, damaged or of another format."""
    with path.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        if length < _FOOTER.size:
            raise ValueError("too short")
        file.seek(length - _FOOTER.size)
        count, bands, expected, written, magic = _FOOTER.unpack(file.read())
        size = count * ENTRY.itemsize + bands * SUM_BYTES
        if magic != _MAGIC or written != length or size > length - _FOOTER.size:
            raise ValueError("cut, or of another format")
        file.seek(length - _FOOTER.size - size)
        tables = np.frombuffer(file.read(size), np.uint8)
    if checksum(tables.ctypes.data, len(tables)) != expected:
        raise ValueError("damaged tables")
    return tables[: count * ENTRY.itemsize].view(ENTRY), tables[count * ENTRY.itemsize :].view(np.uint32).copy(), length


def map_shard(path: Path, length: int) -> NDArray[np.uint8]:
    try:  # Unlike `mmap.mmap`, this keeps no descriptor open, and a large dataset has thousands of shards.
        content = torch.from_file(str(path), shared=False, size=length, dtype=torch.uint8, device="cpu").numpy()
    except RuntimeError as error:
        raise OSError(str(error)) from None
    content.flags.writeable = False
    return content


def open_shard(path: Path) -> tuple[NDArray[np.uint8], Entries]:
    """A shard's bytes, mapped, and its entries."""
    entries, _, length = read_tables(path)
    return map_shard(path, length), entries


class Draft:
    """A shard being written into a file of `capacity` bytes."""

    OVERHEAD = _FOOTER.size

    def __init__(self, part: Path, capacity: int) -> None:
        self._part, self._file = part, part.open("r+b", buffering=0)
        self._entries: list[bytes] = []
        self._sums: list[bytes] = []
        self._end, self._bands = 0, 0
        self.room = capacity - self.OVERHEAD

    def add(self, packed: Packed, buffered: bool) -> None:
        direct.write(self._file.fileno(), packed.data, self._end, direct=not buffered)
        entries = packed.entries.copy()
        entries["start"] += self._end
        entries["band"] += self._bands
        self._entries.append(entries.tobytes())
        self._sums.append(packed.sums.tobytes())
        self._end += len(packed.data)
        self._bands += len(packed.sums)
        self.room -= len(packed.data) + entries.nbytes + packed.sums.nbytes

    def publish(self) -> Path:
        """Give the shard its final name. A power cut may still damage it, which the checksums then show."""
        tables = np.frombuffer(b"".join(self._entries + self._sums), np.uint8)
        count, length = sum(map(len, self._entries)) // ENTRY.itemsize, self._end + len(tables) + _FOOTER.size
        footer = _FOOTER.pack(count, self._bands, checksum(tables.ctypes.data, len(tables)), length, _MAGIC)
        with self._file as file:
            direct.write(file.fileno(), np.append(tables, np.frombuffer(footer, np.uint8)), self._end, direct=False)
            file.truncate(length)
        return self._part.rename(self._part.with_name(f"{time.time_ns()}-{self._part.stem}.shard"))

    def abandon(self) -> None:
        try:
            self._file.close()
        finally:
            self._part.unlink(missing_ok=True)
