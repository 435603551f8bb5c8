"""The fetched ranges of a remote object, in a sparse file that all processes of a node share.

The file begins with a checksum for each block, which is 0 until the block is there. So a crash can lose blocks, but
cannot leave wrong ones.
"""

import fcntl
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from datamodules.core.runtime.jit import kernel
from datamodules.core.runtime.libc import pread, pwrite
from datamodules.core.storage.scratch import Scratch

BLOCK = 4096
_ROOM_PER_BLOCK = BLOCK + 8
Bytes = NDArray[np.uint8]
Fetch = Callable[[int, int], Sequence[bytes | memoryview]]
"""From a range's start and end to its bytes, in pieces. All but the last are whole blocks."""


@kernel
def _checksum(block: Bytes) -> np.uint64:
    return max(np.uint64(block.view(np.uint64).sum() + np.uint64(1)), np.uint64(1))


@kernel
def _read(descriptor: int, content_at: int, first: int, into: Bytes, missing: NDArray[np.bool_]) -> bool:
    """Read blocks from `first`, and mark those that are missing or damaged. True if none is."""
    stored = np.zeros(len(missing), np.uint64)
    pread(descriptor, stored.ctypes.data, stored.nbytes, 8 * first)
    came = pread(descriptor, into.ctypes.data, len(into), content_at + first * BLOCK) if stored.any() else 0
    for number in range(len(missing)):
        end = (number + 1) * BLOCK
        missing[number] = end > came or _checksum(into[end - BLOCK : end]) != stored[number]
    return not missing.any()


@kernel
def _gaps(descriptor: int, low: int, high: int, first: int, missing: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The starts and ends of the runs of blocks from `low` to `high` that were never stored, or are `missing`."""
    stored, lacking = np.zeros(high - low, np.uint64), np.zeros(high - low + 2, np.bool_)
    pread(descriptor, stored.ctypes.data, stored.nbytes, 8 * low)
    lacking[1:-1] = stored == 0
    lacking[first - low + 1 : first - low + 1 + len(missing)] = missing
    edges: NDArray[np.int64] = np.flatnonzero(lacking[1:] != lacking[:-1]) + low
    return edges.reshape(-1, 2)


@kernel
def _write(descriptor: int, content_at: int, first: int, content: Bytes) -> bool:
    """Store blocks from `first`. False if the disk will not have them."""
    sums, last = np.empty(-(-len(content) // BLOCK), np.uint64), np.zeros(BLOCK, np.uint8)
    whole = len(content) // BLOCK
    for number in range(whole):
        sums[number] = _checksum(content[number * BLOCK : (number + 1) * BLOCK])
    at = content_at + first * BLOCK
    written = pwrite(descriptor, content.ctypes.data, whole * BLOCK, at)
    if whole < len(sums):
        last[: len(content) % BLOCK] = content[whole * BLOCK :]
        sums[whole] = _checksum(last)
        written += pwrite(descriptor, last.ctypes.data, BLOCK, at + whole * BLOCK)
    if written < len(sums) * BLOCK:
        return False
    return bool(pwrite(descriptor, sums.ctypes.data, sums.nbytes, 8 * first) == sums.nbytes)


@contextmanager
def _locked(descriptor: int, first: int, count: int) -> Iterator[None]:
    """Keep other threads and processes from fetching these blocks too. Only Linux can lock less than the file."""

    def lock(take: bool) -> None:
        if hasattr(fcntl, "F_OFD_SETLKW"):
            kind = fcntl.F_WRLCK if take else fcntl.F_UNLCK
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, struct.pack("hhqqi4x", kind, os.SEEK_SET, first, count, 0))
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX if take else fcntl.LOCK_UN)

    lock(True)
    try:
        yield
    finally:
        lock(False)


class Blocks:
    """One version of one object. `expected` is how much the whole dataset will add to the cache.

    What is missing is fetched out to multiples of `stretch` bytes.
    """

    def __init__(self, scratch: Scratch, path: str, size: int, fetch: Fetch, expected: int, stretch: int) -> None:
        self._scratch, self._path, self._size, self._fetch, self._expected = scratch, path, size, fetch, expected
        self._stretch = max(stretch // BLOCK, 1)
        self._content_at = 8 * -(-size // BLOCK)
        if size > 64 * BLOCK:  # Aligned, so that a block takes one block of the disk.
            self._content_at += -self._content_at % BLOCK
        self._stored = bytearray(-(-size // (self._stretch * BLOCK)))
        """1 for each stretch that this process has seen whole in the cache."""

    def _stretches(self, start: int, stop: int) -> tuple[int, int]:
        each = self._stretch * BLOCK
        return start // each, min(-(-stop // each), len(self._stored))

    def has(self, start: int, stop: int) -> bool:
        """Whether a range is known to need no request. It asks the system nothing."""
        return self._stored.find(0, *self._stretches(start, stop)) < 0

    def read(self, start: int, stop: int, keep: bool) -> bytes | None:
        """A range from the cache. With `keep`, it is put there first. None if it is not there, and cannot be."""
        keep = keep and not self._scratch.is_full
        if (descriptor := self._open(keep)) is None:
            return None
        try:
            first, count = start // BLOCK, -(-stop // BLOCK) - start // BLOCK
            content, missing = np.empty(count * BLOCK, np.uint8), np.empty(count, np.bool_)
            if not _read(descriptor, self._content_at, first, content, missing):
                low, high = self._stretches(start, stop)
                around = low * self._stretch, min(high * self._stretch, -(-self._size // BLOCK))
                if not (keep and self._fill(descriptor, *around, first, content, missing)):
                    return None
                self._stored[low:high] = b"\1" * (high - low)
            return content[start - first * BLOCK : stop - first * BLOCK].tobytes()
        finally:
            os.close(descriptor)

    def _open(self, create: bool) -> int | None:
        with suppress(OSError):
            try:
                return os.open(self._path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
            except FileNotFoundError:
                if create:
                    os.makedirs(os.path.dirname(self._path), exist_ok=True)
                    return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        return None

    def _fill(self, descriptor: int, low: int, high: int, first: int, into: Bytes, missing: NDArray[np.bool_]) -> bool:
        """Fetch and store what is lacking of blocks `low` to `high`, and so complete those from `first` in `into`.

        False if there is no room.
        """
        with _locked(descriptor, low, high - low):
            _read(descriptor, self._content_at, first, into, missing)  # Another thread may have fetched them meanwhile.
            gaps = _gaps(descriptor, low, high, first, missing).tolist()
            room = sum([end - begin for begin, end in gaps]) * _ROOM_PER_BLOCK
            if room and not self._scratch.take(room, self._expected):
                return False
            try:
                for begin, end in gaps:
                    at = begin * BLOCK
                    for fetched in self._fetch(at, min(end * BLOCK, self._size)):
                        piece = np.frombuffer(fetched, np.uint8)
                        if not _write(descriptor, self._content_at, at // BLOCK, piece):
                            self._scratch.note_full()
                            return False
                        source, target = piece[max(first * BLOCK - at, 0) :], into[max(at - first * BLOCK, 0) :]
                        target[: len(source)] = source[: len(target)]
                        at += len(piece)
                        room -= -(-len(piece) // BLOCK) * _ROOM_PER_BLOCK
            finally:
                if room:
                    self._scratch.take(-room)
        return True
