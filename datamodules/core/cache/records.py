"""One dataset's cached records."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import get_worker_info

from datamodules.core.cache.checksum import checksum
from datamodules.core.cache.directory import CacheSettings, Space
from datamodules.core.cache.index import Index, Variants
from datamodules.core.cache.memory import Upkeep
from datamodules.core.cache.reads import Disk
from datamodules.core.cache.shard import FORMAT, Bytes, Entries, Ints
from datamodules.core.cache.writer import Writer
from datamodules.core.order.rng import key

log = logging.getLogger("datamodules")

_RESCAN_SECONDS = 0.1
_WORTH_SAYING = 1e9
_announced: set[Path] = set()


def _release(parts: tuple[Any, ...], claim: BaseFileLock) -> None:
    """Wait for the cache's threads. The collector may call this inside Numba's lock, so they must never compile."""
    for part in parts:
        part.close()
    with suppress(OSError):
        claim.release()
        Path(claim.lock_file).unlink(missing_ok=True)


def _announce(place: Path, message: str) -> None:
    if place not in _announced and getattr(get_worker_info(), "id", 0) == 0:
        _announced.add(place)
        rank_zero_info(message)


class Found(NamedTuple):
    rows: Entries
    """Each record's row of the index. It is in memory if it has an `address`, else on disk if it is `current`."""
    owner: object
    """The addresses are valid as long as this lives."""
    in_memory: bool = False
    """True if that is known of them all."""


class RecordCache:
    """Records of one or two (H, W, C) arrays, by number, shared by threads. It belongs to the process that opened it.

    A record is served only if its files still have its stamp, which is checked once each time the cache is opened.
    """

    def __init__(self, space: Space, dataset: str, count: int) -> None:
        checksum(0, 0)  # Compiled here for the cache's threads: see `_release`.
        name, claim = space.open(dataset)
        self._space, self._count, self._index = space, count, Index(name, count)
        self.writer, self.disk = Writer(space, name, count), Disk(self._index)
        self._upkeep = Upkeep(space, self._index, self.writer)
        self._scanned, self._published = 0.0, 0
        self._offered, self._offered_bytes = 0, 0
        # Unlike `atexit`, this also runs when a worker process ends, and never in a forked child.
        self.close = Finalize(self, _release, ((self._upkeep, self.writer), claim), exitpriority=0)

    @classmethod
    def open(cls, settings: CacheSettings, label: str, identity: str, count: int) -> "RecordCache | None":
        """The cache of `count` records that `identity` fully describes, or None if the disk will not have it."""
        try:
            space = Space(settings)
            cache = cls(space, f"{label}-{key(FORMAT, identity, count):016x}", count)
        except OSError as error:
            log.warning("Going on without a cache, since %s cannot hold one: %s", settings.parent, error)
            return None
        why = " (a quarter of the free disk)" * (settings.size is None)
        _announce(
            space.root,
            f"Caching decoded data in {space.root}, up to {space.limit / 1e9:,.3g} GB{why}. "
            "Set use_worker_cache=false to turn this off.",
        )
        return cache

    def find(self, records: Ints, stamp: Callable[[int], int], variants: Variants | None, *, whole: bool) -> Found:
        """Look records up.

        A caller that needs `whole` records gets those that fit in memory from there even before they are loaded.
        """
        index = self._index
        index.check_shards()
        self._upkeep.tick()
        look = partial(index.rows, records, variants)
        rows, owner = look()
        if rows["address"][:, 0].all():
            return Found(rows, owner, in_memory=True)
        if not rows["number"].all():
            self._catch_up(records[rows["number"] == 0])
            rows, owner = look()
        if (unchecked := (rows["number"] > 0) & ~rows["current"]).any():
            index.check_files(rows[unchecked], stamp)
            rows, owner = look()
        unverified = rows["current"] & (rows["mapped"] != 0) & (rows["address"][:, 0] == 0)
        if (ready := unverified & (rows["loaded"] | whole)).any():
            index.check_mapped(rows[ready])
            rows, owner = look()
        if (unverified & ~ready).any():
            self._upkeep.load()
        return Found(rows, owner)

    def absent(self, records: Ints) -> Ints:
        """Those of the records that no shard holds."""
        if not self._scanned:
            self._catch_up(records)
        return records[~self._index.holds(records)]

    def _catch_up(self, missing: Ints) -> None:
        """Look for new shards, which may hold the missing records."""
        if self.writer.unpublished[missing].any():  # A second epoch has begun.
            self.writer.publish()
        published, now = self.writer.published, time.monotonic()
        pause = _RESCAN_SECONDS * (1 + len(self._index.shards) / 100)  # A long listing is made less often.
        if published != self._published or now > self._scanned + pause:
            if self._index.scan():
                self._upkeep.arrange()
            self._published, self._scanned = published, now

    def keep(self, entries: Entries, addresses: Ints, within: Bytes | None = None) -> None:
        """Put distinct records into the cache, unless it has no room or no time for them."""
        self.writer.offer(entries, addresses, within)
        self._offered += len(entries)
        self._offered_bytes += int(entries["size"].sum())
        if self._offered_bytes > _WORTH_SAYING / 4 and self._index.folder not in _announced:
            needed = self._offered_bytes / self._offered * self._count
            if needed > _WORTH_SAYING:
                taken = "all of it" if needed < self._space.limit else "a part of it. Raise cache_size for more"
                _announce(self._index.folder, f"This split decodes to about {needed / 1e9:,.1f} GB: caching {taken}.")
