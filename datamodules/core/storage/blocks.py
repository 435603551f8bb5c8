"""The fetched ranges of a remote object, in a sparse file that all processes of a node share.

The file begins with a checksum for each block, which is 0 until the block is there. So a crash can lose blocks, but
cannot leave wrong ones.
"""

import fcntl
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from datamodules.core.storage.scratch import Scratch

BLOCK = 4096
Fetch = Callable[[int, int], bytes]
"""From a range's start and end to its bytes."""


def _checksums(content: bytes | bytearray) -> NDArray[np.uint64]:
    sums: NDArray[np.uint64] = np.frombuffer(content, np.uint64).reshape(-1, BLOCK // 8).sum(axis=1)
    return np.maximum(sums + np.uint64(1), np.uint64(1))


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
            first = start // BLOCK
            content, missing = self._held(descriptor, first, -(-stop // BLOCK))
            if missing.any():
                low, high = self._stretches(start, stop)
                first, last = low * self._stretch, min(high * self._stretch, -(-self._size // BLOCK))
                if not keep or (filled := self._filled(descriptor, first, last)) is None:
                    return None
                content, self._stored[low:high] = filled, b"\1" * (high - low)
            return content[start - first * BLOCK : stop - first * BLOCK]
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

    def _held(self, descriptor: int, first: int, last: int) -> tuple[bytes, NDArray[np.bool_]]:
        """What the file has of some blocks, and which of them are missing or damaged."""
        count = last - first
        stored = np.frombuffer(os.pread(descriptor, 8 * count, 8 * first).ljust(8 * count, b"\0"), np.uint64)
        if not stored.any():
            return b"", stored == 0
        content = os.pread(descriptor, count * BLOCK, self._content_at + first * BLOCK).ljust(count * BLOCK, b"\0")
        return content, _checksums(content) != stored

    def _filled(self, descriptor: int, first: int, last: int) -> bytes | None:
        """Some blocks, after fetching and storing the missing ones. None if there is no room for those."""
        with _locked(descriptor, first, last - first):
            content, missing = self._held(descriptor, first, last)
            if (room := int(missing.sum()) * (BLOCK + 8)) and not self._scratch.take(room, self._expected):
                return None
            return self._completed(descriptor, first, content, missing)

    def _completed(self, descriptor: int, first: int, content: bytes, missing: NDArray[np.bool_]) -> bytes:
        pieces, done = [], 0
        for low, high in np.flatnonzero(np.diff(missing, prepend=False, append=False)).reshape(-1, 2).tolist():
            start, stop = (first + low) * BLOCK, (first + high) * BLOCK
            try:
                fetched = self._fetch(start, min(stop, self._size)).ljust(stop - start, b"\0")
            except BaseException:
                self._scratch.take(-int(missing[low:].sum()) * (BLOCK + 8))
                raise
            with suppress(OSError):  # A full disk costs speed only.
                os.pwrite(descriptor, fetched, self._content_at + start)
                os.pwrite(descriptor, _checksums(fetched).tobytes(), 8 * (first + low))
            pieces += [content[done * BLOCK : low * BLOCK], fetched]
            done = high
        return b"".join(filter(None, [*pieces, content[done * BLOCK :]]))
