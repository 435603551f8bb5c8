"""Which shard holds each of a dataset's records, and whether it is in memory."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from datamodules.core.cache.checksum import SUM_BYTES, intact
from datamodules.core.cache.shard import ARRAYS, ENTRY, Entries, Ints, map_shard, read_tables
from datamodules.core.runtime.jit import kernel

VARIANTS = 5
_SECONDS_PER_SHARD = 2e-3  # Between checks of the files, which then take a few thousandths of the time.
ROW = np.dtype(
    [
        *ENTRY.descr,
        ("path", "i8"),  # The address of the shard's name; 0 for a record that no shard holds.
        ("sums", "i8"),  # The address of the shard's checksums.
        ("mapped", "i8"),  # The address of the shard's content, if that is mapped.
        ("address", "i8", ARRAYS),  # Of the arrays in that mapping, once they have been verified there.
        ("number", "i4"),  # The row's own.
        ("shard", "i4"),
        ("loaded", "?"),  # Whether the mapping can be read without waiting for the disk.
        ("current", "?"),  # Whether the record's files are known to have its stamp.
    ],
    align=True,
)


class Variants(Protocol):
    """Says which copy of each record is wanted."""

    def matters(self, pixels: int) -> bool:
        """False if the original is wanted for every picture of up to so many pixels."""

    def of(self, sizes: NDArray[Any]) -> Ints:
        """From the originals' heights and widths."""


@dataclass(eq=False)
class Shard:
    path: Path
    nbytes: int
    modified: int
    rows: slice
    name: NDArray[np.uint8]
    """`path` as a C string."""
    sums: NDArray[np.uint32]
    stale: int = 0

    def is_unchanged(self) -> bool:
        with suppress(OSError):
            state = self.path.stat()
            return (state.st_size, state.st_mtime_ns) == (self.nbytes, self.modified)
        return False


@kernel
def _verified(rows: Entries) -> Ints:
    """The addresses of mapped records' arrays; 0 for a record that is damaged."""
    addresses = np.zeros((len(rows), ARRAYS), np.int64)
    for number in range(len(rows)):
        row = rows[number]
        for part in range(ARRAYS):
            address = row.mapped + row.start[part]
            if not intact(address, 0, row.size[part], row.sums + row.band[part] * SUM_BYTES):
                addresses[number] = 0
                break
            addresses[number, part] = address if row.size[part] else 0
    return addresses


class Index:
    """A table with a row for each entry of each shard. Row 0 is blank, and stands for a record that is not cached.

    `name` is this run's own in the dataset's folder. The records that it wrote need no look at their files.
    """

    def __init__(self, name: Path, count: int) -> None:
        self.folder, self._own = name.parent, f"{name.name}.shard"
        self._table, self._used = np.zeros(1, ROW), 1
        self._row_of = np.zeros((VARIANTS, count), np.int32)
        self._all: list[Shard] = []  # Dropped ones too, since a read in progress uses their names and checksums.
        self._seen: set[str] = set()
        self._checked = 0.0
        self._lock, self._scanning = threading.RLock(), threading.Lock()
        self.shards: dict[str, Shard] = {}
        self.mappings: dict[Shard, NDArray[np.uint8]] = {}
        """Replaced and never changed, so that holding it keeps the addresses valid that were found with it."""
        self.full = np.zeros((count, 2), np.int32)
        """Each cached record's original height and width."""
        self.most_pixels = 0
        """Of any of those."""

    def rows(self, records: Ints, variants: Variants | None) -> tuple[Entries, object]:
        """A copy of the records' rows, and what keeps their addresses valid."""
        with self._lock:
            if variants is not None and variants.matters(self.most_pixels):
                numbers = self._row_of[variants.of(self.full[records]), records]
            else:
                numbers = self._row_of[0].take(records)
            return self._table.take(numbers), self.mappings

    def holds(self, records: Ints) -> NDArray[np.bool_]:
        return np.asarray(self._row_of[:, records].any(axis=0))

    def scan(self) -> bool:
        """Take in the shards that any run has published since the last look, and say whether there were any."""
        with self._scanning:
            try:
                names = {name for name in os.listdir(self.folder) if name.endswith(".shard")}
            except FileNotFoundError:
                names = set()
            except OSError:
                return False
            with self._lock:
                for name in self.shards.keys() - names:
                    self._drop(self.shards[name])
            new = sorted(names - self._seen)
            self._seen.update(new)
            for name in new:
                with suppress(OSError):
                    try:
                        self._adopt(self.folder / name)
                    except ValueError:
                        (self.folder / name).unlink()
            return bool(new)

    def _adopt(self, path: Path) -> None:
        modified = path.stat().st_mtime_ns
        entries, sums, length = read_tables(path)
        name = np.frombuffer(os.fsencode(path) + b"\0", np.uint8)
        with self._lock:
            rows = slice(self._used, self._used + len(entries))
            if rows.stop > len(self._table):
                self._table = np.append(self._table, np.zeros(max(len(entries), self._used // 4), ROW))
            new = self._table[rows]
            new[list(ENTRY.names or ())] = entries
            new["path"], new["sums"], new["shard"] = name.ctypes.data, sums.ctypes.data, len(self._all)
            new["number"] = np.arange(rows.start, rows.stop)
            new["current"] = path.name.endswith(self._own)
            self._used, self.shards[path.name] = rows.stop, Shard(path, length, modified, rows, name, sums)
            self._all.append(self.shards[path.name])
            slots = entries["variant"], entries["record"]
            before = self._row_of[slots]
            older = self._table.take(before)
            same = (before > 0) & (older["stamp"] == entries["stamp"])
            self._expire(before[(before > 0) & ~same])
            self._row_of[slots] = np.where(same, before, np.arange(rows.start, rows.stop))
            self.full[entries["record"]] = entries["full"]
            self.most_pixels = max(self.most_pixels, int(entries["full"].prod(axis=1, dtype=np.int64).max()))

    def check_files(self, rows: Entries, stamp: Callable[[int], int]) -> None:
        """Forget those of the records whose files have changed."""
        current = rows["stamp"] == [stamp(record) for record in rows["record"].tolist()]
        with self._lock:
            self._table["current"][rows["number"][current]] = True
            self._expire(rows["number"][~current])

    def check_mapped(self, rows: Entries) -> Ints:
        """Verify mapped records, which are then read by address. Returns those addresses, or 0 for damage."""
        numbers, addresses = rows["number"], _verified(rows)
        with self._lock:
            still = self._table["mapped"][numbers] == rows["mapped"]
            self._table["address"][numbers[still]] = addresses[still]
        self.discard(rows["shard"][addresses[:, 0] == 0])
        return addresses

    def check_shards(self) -> None:
        """Remove mapped shards that have been written to, since their records are not verified a second time."""
        if (now := time.monotonic()) > self._checked + _SECONDS_PER_SHARD * len(self.mappings):
            self._checked = now
            for shard in self.mappings:
                if not shard.is_unchanged():
                    self.discard(self._table["shard"][shard.rows][:1])

    def _expire(self, numbers: NDArray[np.int32]) -> None:
        """Stale records would hold their room for ever, so a shard goes once they are half of it."""
        if len(numbers):
            shards = self._table["shard"][self._forget(np.unique(numbers))]
            for number, count in zip(*np.unique(shards, return_counts=True), strict=True):
                shard = self._all[number]
                shard.stale += count
                if 2 * shard.stale >= shard.rows.stop - shard.rows.start:
                    self.discard(np.array([number]))

    def _forget(self, numbers: Ints) -> Ints:
        """Stop serving rows, and return those that were served until now."""
        slots = self._table["variant"][numbers], self._table["record"][numbers]
        served = self._row_of[slots] == numbers
        self._row_of[slots[0][served], slots[1][served]] = 0
        forgotten: Ints = numbers[served]
        return forgotten

    def discard(self, shards: NDArray[np.int32]) -> None:
        """Remove shards that are damaged or stale. Their records are decoded again."""
        for number in set(shards.tolist()):
            with suppress(OSError):
                self._all[number].path.unlink()
            self._drop(self._all[number])

    def _drop(self, shard: Shard) -> None:
        with self._lock:
            self._forget(np.arange(shard.rows.start, shard.rows.stop))
            self.unmap(shard)
            self.shards.pop(shard.path.name, None)

    def oldest_first(self) -> list[Shard]:
        """In the same order for every rank."""
        with self._lock:
            return [self.shards[name] for name in sorted(self.shards)]

    def map(self, shard: Shard) -> None:
        with self._lock, suppress(OSError):
            if shard not in self.mappings and shard.path.name in self.shards:
                content = map_shard(shard.path, shard.nbytes)
                self.mappings = self.mappings | {shard: content}
                self._table["mapped"][shard.rows] = content.ctypes.data

    def unloaded(self) -> list[Shard]:
        """The mapped shards that are not yet in memory, oldest first."""
        with self._lock:
            loaded = self._table["loaded"]
            return [each for each in self.oldest_first() if each in self.mappings and not loaded[each.rows.start]]

    def mark_loaded(self, shard: Shard) -> None:
        with self._lock:
            if shard in self.mappings:
                self._table["loaded"][shard.rows] = True

    def unmap(self, shard: Shard) -> None:
        with self._lock:
            if shard in self.mappings:
                self.mappings = {other: content for other, content in self.mappings.items() if other is not shard}
                rows = self._table[shard.rows]
                rows["mapped"] = rows["address"] = rows["loaded"] = False
