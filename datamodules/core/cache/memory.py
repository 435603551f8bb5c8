"""Keeping in memory the shards that fit there, as other programs take and free memory and disk.

Those shards are mapped, so their memory is the page cache's: ranks share it, and the system can take it back.
Each record is loaded at its first use.
"""

import os
import threading
import time
from contextlib import suppress

import numpy as np

from datamodules.core.cache.directory import Space
from datamodules.core.cache.index import Index, Shard
from datamodules.core.cache.writer import Writer
from datamodules.core.runtime.limits import free_memory

_SHARE_OF_FREE = 0.85
_LIBRARY_BYTES = 400 << 20  # The code of torch and the like counts as free memory, but is in constant use.
_SLACK = 1.1  # Free memory wavers, and a shard should not come and go with it.
_SURVEY_SECONDS = 2.0
_SMALL_DATASET = 64 << 20


def _in_page_cache(shard: Shard) -> bool:
    """Whether another rank or an earlier run has loaded it, judged by a few pages. Only Linux can say."""
    with suppress(OSError, AttributeError), shard.path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # So that asking loads no more than a page.
        places = (int(shard.nbytes * share) for share in np.random.default_rng().random(8))
        return all(os.preadv(file.fileno(), [bytearray(1)], place, os.RWF_NOWAIT) for place in places)
    return False


class Upkeep:
    """Surveys the disk and the memory while the cache is in use, on a thread of its own."""

    def __init__(self, space: Space, index: Index, writer: Writer) -> None:
        self._space, self._index, self._writer = space, index, writer
        self._thread: threading.Thread | None = None
        self._lock, self._closed = threading.Lock(), False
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
                    self._index.map(shard, loaded=small or _in_page_cache(shard))
            elif total > self._allowance * _SLACK:
                self._index.unmap(shard)

    def tick(self) -> None:
        """Call at each use of the cache."""
        if time.monotonic() > self._surveyed + _SURVEY_SECONDS:
            with self._lock:
                if not self._closed and (self._thread is None or not self._thread.is_alive()):
                    self._thread = threading.Thread(target=self._run, name="datamodules-cache-upkeep", daemon=True)
                    self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed, thread = True, self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        self._survey()
        self._index.scan()
        self.arrange()
