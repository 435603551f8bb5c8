"""Reading the needed lines of records from disk, ahead of their use, and checking every byte that is served."""

import time
from typing import NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from datamodules.core.cache import direct
from datamodules.core.cache.checksum import BAND, SUM_BYTES, intact
from datamodules.core.cache.direct import PAGE, read
from datamodules.core.cache.index import Index
from datamodules.core.cache.pace import Pace
from datamodules.core.cache.queued import COUNT, INTO, OFFSET, PATH, SIZE, Queue
from datamodules.core.cache.shard import MASK, SMALL_MASK, Bytes, Entries, Ints
from datamodules.core.runtime.buffers import BufferPool
from datamodules.core.runtime.jit import brief, kernel
from datamodules.core.workers.pool import about_to_wait

_RECORD, _PART, _START, _STOP = range(COUNT + 1, COUNT + 5)
"""A request's other columns: whose array it reads, and the range of that array's bytes."""
_UNREADABLE, _DAMAGED = 1, 2
_SHORT_WAIT = 2e-4  # Not worth handing the core to another thread.


class Fetched(NamedTuple):
    addresses: Ints
    """`(records, 2)`: where each array would start, if all of it had been read. 0 for a record that failed."""
    failed: bool
    """Whether any did."""
    owner: object


@brief
def _requests(rows: Entries, lines: Ints, edges: Ints) -> tuple[Ints, Ints, Ints]:
    """For each array, a request for the whole pages around its whole bands around `lines`.

    Also returns the edges of the pieces among the requests, and each piece's bytes. `INTO` counts from its first.
    """
    requests, count = np.zeros((2 * len(rows), _STOP + 1), np.int64), 0
    firsts, sizes = np.zeros(len(edges), np.int64), np.zeros(len(edges) - 1, np.int64)
    for piece in range(len(edges) - 1):
        size = 0
        for number in range(edges[piece], edges[piece + 1]):
            row, (top, bottom) = rows[number], lines[number]
            # Unpacking all of a mask costs about as much as reading a quarter of it.
            small = row.size[SMALL_MASK] > 0 and 4 * (bottom - top) > row.shape[MASK, 0]
            for part in (0, SMALL_MASK if small else MASK):
                if not row.size[part]:
                    continue
                start, stop, request = 0, row.size[part], requests[count]
                if part != SMALL_MASK:
                    pitch = stop // row.shape[part, 0]
                    start, stop = top * pitch // BAND * BAND, min(-(-bottom * pitch // BAND) * BAND, stop)
                first, last = (row.start[part] + start) // PAGE * PAGE, -(-(row.start[part] + stop) // PAGE) * PAGE
                request[PATH], request[INTO], request[SIZE], request[OFFSET] = row.path, size, last - first, first
                request[_RECORD], request[_PART], request[_START], request[_STOP] = number, part, start, stop
                size, count = size + last - first, count + 1
        firsts[piece + 1], sizes[piece] = count, size
    return requests[:count], firsts, sizes


@kernel
def _verify(rows: Entries, requests: Ints, flags: int, addresses: Ints, faults: NDArray[np.int8]) -> tuple[bool, bool]:
    """Fill in the addresses and faults of ended requests. Says whether any failed, and whether any is compressed."""
    failed = compressed = False
    for request in requests:
        number, part, count = request[_RECORD], request[_PART], request[COUNT]
        if count < request[SIZE]:
            count = read(request[PATH], request[OFFSET], request[SIZE], request[INTO], flags)
        row = rows[number]
        address, sums = request[INTO] + row.start[part] - request[OFFSET], row.sums + row.band[part] * SUM_BYTES
        addresses[number, min(part, MASK)] = address
        compressed |= part == SMALL_MASK
        if count < request[SIZE] or not intact(address, request[_START], request[_STOP], sums):
            faults[number], failed = max(faults[number], _UNREADABLE if count < 0 else _DAMAGED), True
    return failed, compressed


def _waited() -> float:
    """A clock that stands still while this thread works, as it does on checksums and on a buffer's first use."""
    return time.perf_counter() - time.thread_time()


class Disk:
    """What one dataset's reads share."""

    def __init__(self, index: Index) -> None:
        self.index, self.buffers, self.pace = index, BufferPool(), Pace()
        self.compiled = False


class Reads:
    """Each record's arrays from line `lines[:, 0]` up to `lines[:, 1]`, for one thread. It must be closed.

    Piece `i` is the records from `edges[i]` up to `edges[i + 1]`. Pieces are taken in order, and each is read while
    the caller uses the one before.
    """

    def __init__(self, disk: Disk, rows: Entries, lines: Ints, edges: Ints) -> None:
        self._disk, self._rows, self._edges = disk, rows, edges.tolist()
        self._requests, firsts, sizes = _requests(rows, lines, edges)
        self._firsts, self._sizes = firsts.tolist(), sizes.tolist()
        self._addresses, self._faults = np.zeros((len(rows), 2), np.int64), np.zeros(len(rows), np.int8)
        self._buffers: dict[int, Bytes] = {}
        self._queue, self._prepared, self._held_up = Queue(self._requests, self._buffers), 0, 0.0
        if not disk.compiled:  # Now, or that would count as the disk's time.
            self._queue.advance(0, 0, 0, 0)
            _verify(rows, self._requests[:0], 0, self._addresses, self._faults)
            disk.compiled = True

    def begin(self, piece: int) -> None:
        """Set the disk to work on a piece, for a caller that has other work to do first."""
        ahead, began = self._prepare(piece), _waited()
        self._queue.advance(0, 0, ahead, 0)
        self._held_up += _waited() - began  # Some file systems do the whole read at once.

    def take(self, piece: int) -> Fetched:
        """Wait for a piece. All its records fail if the disk is so slow that decoding them is better."""
        pace, queue, ahead = self._disk.pace, self._queue, self._prepare(piece + 1)
        (start, stop), records = self._firsts[piece : piece + 2], slice(*self._edges[piece : piece + 2])
        addresses, began, self._held_up = self._addresses[records], _waited() - self._held_up, 0.0
        ended = queue.advance(start, stop, ahead, _SHORT_WAIT)
        if not (ended and queue.overlaps):
            about_to_wait()
        if not (ended or queue.advance(start, stop, ahead, pace.patience(len(addresses)))):
            pace.waited(len(addresses), _waited() - began)
            return Fetched(addresses, True, None)
        requests = self._requests[start:stop]
        failed, compressed = _verify(self._rows, requests, direct.DIRECT, self._addresses, self._faults)
        pace.waited(len(addresses), _waited() - began)
        if failed:
            addresses[self._faults[records] > 0] = 0
            self._disk.index.discard(self._rows["shard"][records][self._faults[records] == _DAMAGED])
            self._disk.index.scan()
        buffer = self._buffers.pop(piece)
        return Fetched(addresses, failed, [buffer, self._unpack_masks(requests, buffer)] if compressed else buffer)

    def close(self) -> None:
        self._queue.close()

    def _prepare(self, last: int) -> int:
        """Give buffers to the pieces up to `last`. Returns the first request that has none."""
        while (piece := self._prepared) <= last and piece < len(self._sizes):
            if size := self._sizes[piece]:
                self._buffers[piece] = buffer = direct.aligned(self._disk.buffers, size)
                self._requests[self._firsts[piece] : self._firsts[piece + 1], INTO] += buffer.ctypes.data
            self._prepared += 1
        return int(self._firsts[piece])

    def _unpack_masks(self, requests: Ints, buffer: Bytes) -> list[Bytes]:
        masks = []
        for number in requests[requests[:, _PART] == SMALL_MASK, _RECORD].tolist():
            if not self._faults[number]:
                at = self._addresses.item(number, MASK) - buffer.ctypes.data
                _, whole, small = self._rows["size"][number].tolist()
                masks.append(mask := direct.aligned(self._disk.buffers, whole))
                imagecodecs.lz4_decode(buffer[at : at + small].tobytes(), out=mask.data)
                self._addresses[number, MASK] = mask.ctypes.data
        return masks
