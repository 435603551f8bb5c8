"""Keeping in memory the shards that fit there, as other programs take and free memory and disk.

Those shards are mapped, so their memory is the page cache's: ranks share it, and the system can take it back.
"""

import os
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
from numpy.typing import NDArray

from datamodules.core.cache.direct import PAGE
from datamodules.core.cache.directory import Space
from datamodules.core.cache.index import Index, Shard
from datamodules.core.cache.writer import Writer
from datamodules.core.runtime.libc import MADV_POPULATE_READ, advise
from datamodules.core.runtime.limits import free_memory

_SHARE_OF_FREE = 0.85
_SLACK = 1.1  # Free memory wavers, and a shard should not come and go with it.
_SURVEY_SECONDS = 2.0
_SMALL_DATASET = 64 << 20
_LOAD_BYTES = 8 << 20
_SPARE_CORES = 0.5


def _idle_seconds() -> float:
    """Of all this machine's cores, since it started."""
    times = psutil.cpu_times()
    return float(times.idle + getattr(times, "iowait", 0))


def _in_page_cache(shard: Shard) -> bool:
    """Whether another rank or an earlier run has loaded it, judged by a few pages. Only Linux can say."""
    with suppress(OSError, AttributeError), shard.path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # So that asking loads no more than a page.
        places = (int(shard.nbytes * share) for share in np.random.default_rng().random(8))
        return all(os.preadv(file.fileno(), [bytearray(1)], place, os.RWF_NOWAIT) for place in places)
    return False


def _read(shard: Shard, start: int, size: int) -> bool:
    """The way to load before Linux 5.14, and on other systems."""
    with suppress(OSError), shard.path.open("rb", buffering=0) as file:
        return len(os.pread(file.fileno(), size, start)) == size
    return False


class Upkeep:
    """Surveys the disk and the memory while the cache is in use, and loads shards, on a thread that gives way."""

    def __init__(self, space: Space, index: Index, writer: Writer) -> None:
        self._space, self._index, self._writer = space, index, writer
        self._thread: threading.Thread | None = None
        self._lock, self._closed = threading.Lock(), False
        self._allowance, self._surveyed, self._idle = 0.0, 0.0, _idle_seconds()
        self._asked, self._cores_to_spare = False, False
        self._survey()

    def _survey(self) -> None:
        now, idle = time.monotonic(), _idle_seconds()
        self._cores_to_spare = idle - self._idle > _SPARE_CORES * (now - self._surveyed)
        self._surveyed, self._idle = now, idle
        with suppress(OSError):
            own, others = self._space.survey(self._index.folder)
            budget = free_memory() * _SHARE_OF_FREE
            # Open datasets that do not all fit get the same share of their size.
            self._allowance = budget - others * min(budget / max(own + others, 1), 1)
            self._writer.may_buffer = own + others < budget

    def arrange(self) -> None:
        """Map the oldest shards that fit, and no others."""
        shards, total = self._index.oldest_first(), 0
        small = sum(shard.nbytes for shard in shards) < _SMALL_DATASET
        for shard in shards:
            total += shard.nbytes
            if total <= self._allowance:
                if shard not in self._index.mappings:
                    self._index.map(shard)
                    if small or _in_page_cache(shard):
                        self._index.set_loaded(shard)
            elif total > self._allowance * _SLACK:
                self._index.unmap(shard)

    def tick(self, *, load: bool = False) -> None:
        """Call at each use of the cache, with `load` if records had to come from disk though they fit in memory."""
        if (load and not self._asked) or time.monotonic() > self._surveyed + _SURVEY_SECONDS:
            with self._lock:
                self._asked |= load
                if not self._closed and (self._thread is None or not self._thread.is_alive()):
                    self._thread = threading.Thread(target=self._run, name="datamodules-cache-upkeep", daemon=True)
                    self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed, thread = True, self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        if sys.platform == "linux":  # Elsewhere a priority belongs to the whole process.
            with suppress(OSError):
                os.nice(10)
        while not self._closed:
            if time.monotonic() > self._surveyed + _SURVEY_SECONDS:
                self._survey()
                self._index.scan()
                self.arrange()
            waiting = [item for item in self._index.mappings.items() if not item[0].loaded]
            # The first epoch loads too, but only with time that its decoding and writing leave over.
            if not waiting or not (self._asked or (self._cores_to_spare and not self._writer.behind)):
                self._asked = False
                return
            self._load(*waiting[0])

    def _load(self, shard: Shard, content: NDArray[np.uint8]) -> None:
        """Bring a shard into the page cache. Until then its records are read from disk like the others."""
        for start in range(0, shard.nbytes, _LOAD_BYTES):
            piece = content[start : start + _LOAD_BYTES]
            if self._closed:
                return
            if not advise(piece, MADV_POPULATE_READ) and not _read(shard, start, len(piece)):
                self._index.unmap(shard)
                return
            piece[::PAGE].max()  # In a virtual machine, the first touch of a page may cost more than its read.
        self._index.set_loaded(shard)
