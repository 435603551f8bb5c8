"""Keeping in memory the shards that fit there, as other programs take and free memory and disk.

Those shards are mapped, so their memory is the page cache's: ranks share it, and the system can take it back.
A thread loads them, and their records are read from disk until it has.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from mmap import MADV_WILLNEED, PAGESIZE
from pathlib import Path

import numpy as np

from datamodules.core.cache.directory import Space
from datamodules.core.cache.index import Index, Shard
from datamodules.core.cache.shard import Bytes, open_shard
from datamodules.core.cache.writer import Writer
from datamodules.core.runtime.jit import kernel
from datamodules.core.runtime.libc import madvise
from datamodules.core.runtime.limits import free_memory, usable_cores

_SHARE_OF_FREE = 0.85
_LIBRARY_BYTES = 400 << 20  # The code of torch and the like counts as free memory, but is in constant use.
_SLACK = 1.1  # Free memory wavers, and a shard should not come and go with it.
_SURVEY_SECONDS = 2.0
_SMALL_DATASET = 64 << 20
_LOAD_BYTES = 1 << 20  # Little at a time, so that the workers' reads do not queue behind it.
_ADVICE_BYTES = 128 << 10  # The system reads no more than its read-ahead size for one call.
_LOADING_DELAY = 1.0
"""Seconds. Loading would slow the workers' first reads, and a brief run needs none."""
_LOADING_SHARE = 0.2
"""The most of the cores' time that loading takes. A virtual machine is slow to provide memory that is new to it."""
_NO_CONTENT = np.frombuffer(b"", np.uint8)


@kernel
def _load(content: Bytes) -> int:
    """Bring mapped bytes into memory, and nothing around them. The result means nothing."""
    for start in range(0, len(content), _ADVICE_BYTES):
        madvise(content.ctypes.data + start, min(len(content) - start, _ADVICE_BYTES), MADV_WILLNEED)
    return int(content[::PAGESIZE].sum())


def preload(folder: Path) -> None:
    """Bring all shards below a folder into memory now. A loader does so only gradually, which would spoil a timing."""
    for path in folder.rglob("*.shard"):
        _load(open_shard(path)[0])


def _in_page_cache(shard: Shard) -> bool:
    """Whether another rank or an earlier run has loaded it, judged by a few pages. Only Linux can say."""
    with suppress(OSError, AttributeError), shard.path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # So that asking loads no more than a page.
        places = (int(shard.nbytes * share) for share in np.random.default_rng().random(8))
        return all(os.preadv(file.fileno(), [bytearray(1)], place, os.RWF_NOWAIT) for place in places)
    return False


class Upkeep:
    """Surveys the disk and the memory while the cache is in use, and loads mapped shards. Each job has a thread."""

    def __init__(self, space: Space, index: Index, writer: Writer) -> None:
        self._space, self._index, self._writer = space, index, writer
        self._threads: dict[str, threading.Thread] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._allowance, self._surveyed = 0.0, 0.0
        self._survey()

    def _survey(self) -> None:
        self._surveyed = time.monotonic()
        with suppress(OSError):
            own, others = self._space.survey(self._index.folder)
            budget = max(free_memory() - _LIBRARY_BYTES, 0) * _SHARE_OF_FREE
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
                        self._index.mark_loaded(shard)
            elif total > self._allowance * _SLACK:
                self._index.unmap(shard)

    def tick(self) -> None:
        """Call at each use of the cache."""
        if time.monotonic() > self._surveyed + _SURVEY_SECONDS:
            self._start("upkeep", self._look_around)

    def load(self) -> None:
        """Call when a record of a mapped shard has to be read from disk."""
        if "load" not in self._threads:
            _load(_NO_CONTENT)  # The thread must not compile: see `_release` in records.py.
        self._start("load", self._load_shards)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        for thread in self._threads.values():
            if thread is not threading.current_thread():
                thread.join()

    def _start(self, job: str, target: Callable[[], None]) -> None:
        with self._lock:
            if not self._closed.is_set() and not (job in self._threads and self._threads[job].is_alive()):
                self._threads[job] = threading.Thread(target=target, name=f"datamodules-cache-{job}", daemon=True)
                self._threads[job].start()

    def _look_around(self) -> None:
        self._survey()
        self._index.scan()
        self.arrange()

    def _pause(self, seconds: float) -> bool:
        """True if the cache has been closed."""
        return self._closed.wait(seconds)

    def _load_shards(self) -> None:
        if self._pause(_LOADING_DELAY):
            return
        cores = _LOADING_SHARE * usable_cores()
        for shard in self._index.unloaded():
            for start in range(0, 0 if _in_page_cache(shard) else shard.nbytes, _LOAD_BYTES):
                if (content := self._index.mappings.get(shard)) is None or not shard.is_unchanged():
                    break
                began, used = time.perf_counter(), time.thread_time()
                _load(content[start : start + _LOAD_BYTES])
                if self._pause((time.thread_time() - used) / cores - (time.perf_counter() - began)):
                    return
            else:
                self._index.mark_loaded(shard)
