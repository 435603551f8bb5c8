"""Reading parts of records from disk, on threads of their own, so that a worker renders while the disk works."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from mmap import MADV_WILLNEED, PAGESIZE
from typing import NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from datamodules.core.cache import direct
from datamodules.core.cache.checksum import BAND, SUM_BYTES, intact
from datamodules.core.cache.direct import PAGE, READING, read
from datamodules.core.cache.index import Index
from datamodules.core.cache.queued import INTO, OFFSET, PATH, SIZE, disk_queue, read_queued
from datamodules.core.cache.shard import ARRAYS, MASK, SMALL_MASK, Entries, Ints
from datamodules.core.runtime.buffers import BufferPool
from datamodules.core.runtime.jit import brief, kernel, pointer
from datamodules.core.runtime.libc import madvise
from datamodules.core.runtime.limits import usable_cores

_UNREADABLE, _DAMAGED = 1, 2
_ADVICE_BYTES = 128 << 10  # The system reads no more than its read-ahead size for one call.
_BYTES = np.zeros(1, np.uint8)  # A type, for pointers.
_LARGE_BYTES = 6 << 20  # Such a read keeps a disk busy by itself.
_THREADS_PER_CORE = 3  # At most, of readers and workers together.


class Fetched(NamedTuple):
    addresses: Ints
    """`(records, 2)`: where each array would start, if all of it had been read."""
    failed: NDArray[np.bool_]
    owner: object
    loading_seconds: float
    """How long the CPU work of loading mapped records may have lasted. On some virtual machines that is much."""


@brief
def _ranges(rows: Entries, lines: Ints) -> tuple[Ints, int]:
    """For each array, its whole bands around `lines` and the whole pages of the file around those; and their total."""
    ranges, total = np.zeros((len(rows), ARRAYS, 4), np.int64), 0
    for number in range(len(rows)):
        row = rows[number]
        if row.mapped:
            continue
        # Unpacking all of a mask costs about as much as reading a quarter of it.
        small = row.size[SMALL_MASK] > 0 and 4 * (lines[number, 1] - lines[number, 0]) > row.shape[MASK, 0]
        for part in (0, SMALL_MASK if small else MASK):
            if row.size[part]:
                start, stop = 0, row.size[part]
                if part != SMALL_MASK:
                    pitch = row.size[part] // row.shape[part, 0]
                    start = lines[number, 0] * pitch // BAND * BAND
                    stop = min(-(-lines[number, 1] * pitch // BAND) * BAND, stop)
                first, last = (row.start[part] + start) // PAGE * PAGE, -(-(row.start[part] + stop) // PAGE) * PAGE
                for column, value in enumerate((start, stop, first, last)):
                    ranges[number, part, column] = value
                total += last - first
    return ranges, total


@kernel
def _read(rows: Entries, ranges: Ints, into: int, flags: int, queue: int) -> tuple[Ints, NDArray[np.int8]]:
    addresses, faults = np.zeros((len(rows), ARRAYS), np.int64), np.zeros(len(rows), np.int8)
    arrays = [(number, part) for number in range(len(rows)) for part in range(ARRAYS) if ranges[number, part, 1]]
    requests = np.empty((len(arrays), OFFSET + 1), np.int64)
    for request, (number, part) in zip(requests, arrays):  # noqa: B905
        first, last = ranges[number, part, 2:]
        request[PATH], request[INTO], request[SIZE], request[OFFSET] = rows[number].path, into, last - first, first
        addresses[number, part] = into + rows[number].start[part] - first
        into += last - first
    counts = read_queued(queue, requests, READING | flags)
    for at, (number, part) in enumerate(arrays):
        request, count, row = requests[at], counts[at], rows[number]
        if count < request[SIZE]:
            count = read(request[PATH], request[OFFSET], request[SIZE], request[INTO], flags)
        start, stop = ranges[number, part, :2]
        sums = row.sums + row.band[part] * SUM_BYTES
        if count < 0:
            faults[number] = max(faults[number], _UNREADABLE)
        elif count < request[SIZE] or not intact(addresses[number, part], start, stop, sums):
            faults[number] = _DAMAGED
    return addresses, faults


@kernel
def _load(rows: Entries) -> int:
    """Have the system read mapped records into the page cache, and nothing around them. The result means nothing."""
    mapped, total = [number for number in range(len(rows)) if rows[number].mapped], 0
    for number in mapped:
        row = rows[number]
        first, end = row.start[0] // PAGESIZE * PAGESIZE, row.start[-1] + row.size[-1]
        for start in range(first, end, _ADVICE_BYTES):
            madvise(row.mapped + start, min(end - start, _ADVICE_BYTES), MADV_WILLNEED)
    for number in mapped:  # Touching an image's last byte waits for it.
        row = rows[number]
        total += pointer(row.mapped + row.start[0], _BYTES)[row.size[0] - 1]
    return total


class DiskReads:
    """Every byte that is served has just been checked against its band's checksum.

    A record of a mapped shard is read whole, and stays in memory. Of the others, only the lines that are asked for.
    """

    def __init__(self, index: Index) -> None:
        self._index, self._buffers, self._compiled = index, BufferPool(), False
        # Few enough that reads end in the order of their use. More would have all workers wait, and then all render.
        self._threads = ThreadPoolExecutor(usable_cores() + 2, "datamodules-cache-read")
        self._large_reads = threading.Semaphore(usable_cores() // 2 + 1)

    def start(self, rows: Entries, lines: Ints, mappings: object) -> Future[Fetched]:
        """Begin to read each record's arrays from line `lines[:, 0]` up to `lines[:, 1]`.

        `mappings` is what keeps the addresses in `rows` valid.
        """
        if not self._compiled:  # Here, or that would count as the disk's time.
            _read(rows[:0], _ranges(rows[:0], lines)[0], 0, 0, 0)
            _load(rows[:0])
            self._compiled = True
        try:
            return self._threads.submit(self._fetch, rows, lines, mappings)
        except RuntimeError:  # The cache is closed, or the interpreter is shutting down.
            done: Future[Fetched] = Future()
            done.set_result(self._fetch(rows, lines, mappings))
            return done

    def _fetch(self, rows: Entries, lines: Ints, mappings: object) -> Fetched:
        began = time.thread_time()
        _load(rows)
        loading_seconds = (time.thread_time() - began) * _THREADS_PER_CORE
        ranges, size = _ranges(rows, lines)
        buffer = direct.aligned(self._buffers, size)
        with self._large_reads if size > _LARGE_BYTES else nullcontext(), disk_queue() as queue:
            addresses, faults = _read(rows, ranges, buffer.ctypes.data, direct.DIRECT, queue)
        if faults.any():
            self._index.discard(rows["shard"][faults == _DAMAGED])
            self._index.scan()
        owners = [buffer, mappings]
        for number in np.flatnonzero((addresses[:, SMALL_MASK] != 0) & (faults == 0)).tolist():
            at, (_, whole, small) = addresses.item(number, SMALL_MASK) - buffer.ctypes.data, rows["size"][number]
            owners.append(mask := direct.aligned(self._buffers, int(whole)))
            imagecodecs.lz4_decode(buffer[at : at + small].tobytes(), out=mask.data)
            addresses[number, MASK] = mask.ctypes.data
        return Fetched(addresses[:, :2], faults > 0, owners, loading_seconds)

    def finish(self, rows: Entries, fetched: Fetched) -> Fetched:
        """Verify the mapped records of a read. The caller does this, since it is work for a core and not a wait."""
        if (mapped := rows["mapped"] != 0).any():
            fetched.addresses[mapped] = self._index.check_mapped(rows[mapped])[:, :2]
            fetched.failed[mapped] = fetched.addresses[mapped, 0] == 0
        return fetched

    def close(self) -> None:
        self._threads.shutdown(wait=False)
