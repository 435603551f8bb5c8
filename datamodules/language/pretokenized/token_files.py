"""Arrays in many files, read as one, within the limit on open files."""

import math
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.hdf5.btree import CONTIGUOUS, INDIRECT, pieces_of, read_pieces
from datamodules.core.hdf5.stamps import Stamp, sizes_and_times
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices
from datamodules.core.runtime.buffers import BufferPool
from datamodules.core.runtime.limits import files_to_keep, usable_cores
from datamodules.core.runtime.lru import OPEN_FILES
from datamodules.core.storage import storage
from datamodules.errors import DataError, reading

_DIGESTED_TOKENS = 32
HDF5_FAULTS = (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError)
"""What h5py raises for a damaged file."""


class ChunkLayout(NamedTuple):
    address: int = 0
    """Of the first item, or of the B-tree of chunks."""
    chunk: int = CONTIGUOUS
    axes: int = 1
    deflated: bool = False
    shuffled: bool = False


@dataclass(frozen=True, eq=False)
class Shard:
    """An array in a file. Its items lie along the first axis."""

    path: Path
    stamp: Stamp
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    layout: ChunkLayout
    dataset: str | None = None
    """Its name, in an HDF5 file."""
    values: NDArray[Any] | None = None
    """The array itself, where no file holds it."""
    by_ranges: bool = False
    """Whether it lies behind a URL or in an archive, where the storage reads it, and notices a change."""

    @classmethod
    def in_memory(cls, values: NDArray[Any]) -> "Shard":
        layout = ChunkLayout(chunk=INDIRECT)
        return cls(Path("memory"), Stamp(-1, -1, -1, 0), values.dtype, values.shape, layout, values=values)


class Handle:
    """An open shard. It closes with its last reference, so the pool may drop one that a thread is still reading."""

    descriptor, _dataset = -1, None

    def __init__(self, shard: Shard) -> None:
        self._shard, self.stamp = shard, shard.stamp
        if shard.values is None:
            with reading(shard.path), storage.open(shard.path, buffering=0) as file:
                self.descriptor = os.dup(file.fileno())
            self.require_unchanged()

    def require_unchanged(self) -> None:
        with reading(self._shard.path):
            self.stamp = self.stamp.confirmed(self.descriptor, self._shard.path)

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    def read_slowly(self, start: int, out: NDArray[Any]) -> None:
        shard = self._shard
        if shard.values is not None:
            out[:] = shard.values[start : start + len(out)]
            return
        self.require_unchanged()
        if shard.dataset is None:
            raise DataError(f"Cannot read token {start:,} of {shard.path}. Its disk may have failed.")
        if self._dataset is None:
            with reading(shard.path):
                dataset = h5py.File(storage.local_path(shard.path), "r")[shard.dataset]
            Handle(shard)  # h5py opens by name, so see that the name still leads to the same file.
            self._dataset = dataset
        try:
            self._dataset.read_direct(out, np.s_[start : start + len(out)])
        except HDF5_FAULTS as error:
            self.require_unchanged()
            raise DataError(f"{shard.path} is damaged at row {start:,}, or needs a missing filter: {error}") from None


class Shards:
    """Shards of one type and item shape, end to end."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        first = shards[0]
        for shard in shards:
            if (shard.dtype, shard.shape[1:]) != (first.dtype, first.shape[1:]):
                raise DataError(
                    f"{shard.path} holds {shard.dtype} {shard.shape}, but {first.path} holds {first.dtype} "
                    f"{first.shape}. The files of one source must agree in type, and in all axes but the first."
                )
        self.shards, self.dtype, self.item_shape = list(shards), first.dtype, first.shape[1:]
        self.ends = np.cumsum([shard.shape[0] for shard in shards], dtype=np.int64)
        self._layouts = np.array([shard.layout for shard in shards], np.int64)
        self._by_ranges = np.array([shard.by_ranges for shard in shards])
        self._has_ranges = bool(self._by_ranges.any())
        self._item = math.prod(self.item_shape) * self.dtype.itemsize
        self._at_once = max(files_to_keep() // usable_cores(), 2)
        # In the files' order, a file is opened and a chunk is unpacked once for all its pieces.
        self._sorts = len(shards) > self._at_once or any(shard.layout.chunk not in (CONTIGUOUS, 1) for shard in shards)
        self._buffers = BufferPool()
        weakref.finalize(self, OPEN_FILES.discard, self.shards).atexit = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        weakref.finalize(self, OPEN_FILES.discard, self.shards).atexit = False

    def __len__(self) -> int:
        return self.ends.item(-1)

    def name(self, item: int) -> str:
        file = int(self.ends.searchsorted(item, "right"))
        path, offset = self.shards[file].path, item - self.ends.item(file) + self.shards[file].shape[0]
        return f"{path.parent.name}/{path.name} {'row' if self.item_shape else 'token'} {offset}"

    @property
    def listing(self) -> str:
        """The files' names and sizes. Checkpoints hold a hash of this."""
        return repr([(shard.path.name, shard.shape, shard.stamp.size) for shard in self.shards])

    @property
    def counts(self) -> Indices:
        """The items in each file."""
        return np.diff(self.ends, prepend=0)

    def digests(self, starts: Indices, counts: Indices, *, offset: int = 0, flag: int = 0) -> list[int]:
        """For each run: a hash of its first sample, or of its first few tokens less `flag`. 0 if unreadable."""
        found, room = [0] * len(starts), 1 if self.item_shape else _DIGESTED_TOKENS
        counts, at_once = np.minimum(counts, room), max((1 << 22) // (room * self._item), 1)
        runs = np.flatnonzero(counts)
        groups = [runs[first : first + at_once] for first in range(0, len(runs), at_once)]
        while groups:
            group = groups.pop()
            try:
                items = self.read(starts[group] + offset, counts[group], room).astype(np.int64) & ~flag
            except DataError:  # The loader reports it, or skips it.
                groups += np.array_split(group, 2) if len(group) > 1 else []
                continue
            for run, values in zip(group.tolist(), items, strict=True):
                found[run] = xxhash.xxh3_64_intdigest(values[: counts[run]].tobytes()) >> 1
        return found

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each file's first, middle and last items, which tells apart files of one name and size."""
        counts = self.counts
        last = np.minimum(counts, 1 if self.item_shape else _DIGESTED_TOKENS)
        lengths = np.stack([counts, counts - counts // 2, last], axis=1)
        return f"{key(*self.digests((counts.cumsum()[:, None] - lengths).ravel(), lengths.ravel())):x}"

    def read(self, starts: Indices, counts: Indices, room: int) -> NDArray[Any]:
        """Runs of items, as `(runs, room, *item_shape)`. What lies beyond a run's count is not initialised."""
        runs = 1 << (len(starts) - 1).bit_length()  # Buffers of few sizes can be recycled.
        out = self._buffers.take((runs, room, *self.item_shape), self.dtype)[: len(starts)]
        pieces = self._pieces(starts, counts, room)
        if self._has_ranges:
            self._read_ranges(pieces[far := self._by_ranges[pieces[:, 0]]], out.reshape(-1, *self.item_shape))
            pieces = pieces[~far]
        if self._sorts:
            pieces = pieces[np.lexsort((pieces[:, 1], pieces[:, 0]))]
        step = max(len(pieces), 1) if len(self.shards) <= self._at_once else self._at_once
        for first in range(0, len(pieces), step):
            self._read(pieces[first : first + step], out.reshape(-1, *self.item_shape))
        return out

    def _pieces(self, starts: Indices, counts: Indices, room: int) -> NDArray[np.int64]:
        pieces: NDArray[np.int64] = pieces_of(self.ends, starts, counts, room)
        return pieces

    def _handle(self, shard: Shard) -> Handle:
        handle: Handle = OPEN_FILES.get(shard, partial(Handle, shard))
        return handle

    def _read_ranges(self, pieces: NDArray[np.int64], out: NDArray[Any]) -> None:
        ranges = [
            (self.shards[file].path, self.shards[file].layout.address + start * self._item, count * self._item)
            for file, start, count, _ in pieces.tolist()
        ]
        for content, (*_, count, place) in zip(storage.read_ranges(ranges), pieces.tolist(), strict=True):
            out[place : place + count] = np.frombuffer(content, self.dtype).reshape(count, *self.item_shape)

    def _read(self, pieces: NDArray[np.int64], out: NDArray[Any]) -> None:
        handles = {file: self._handle(self.shards[file]) for file in set(pieces[:, 0].tolist())}
        used = np.array([handle.descriptor for handle in handles.values()], np.int32)
        descriptors = np.empty(len(self.shards), np.int32)
        descriptors[list(handles)] = used
        flat = out.reshape(-1).view(np.uint8)
        for piece in read_pieces(pieces, descriptors, self._layouts, self._item, self.dtype.itemsize, flat).tolist():
            file, start, count, place = pieces[piece].tolist()
            handles[file].read_slowly(start, out[place : place + count])
        # A write moves a file's times before its bytes, so a look after the read misses nothing.
        for handle, found in zip(handles.values(), sizes_and_times(used), strict=True):
            if found != handle.stamp[:3]:
                handle.require_unchanged()
