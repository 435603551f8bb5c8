"""Filling the cache in the background."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.core.cache.directory import Space
from datamodules.core.cache.shard import Bytes, Draft, Entries, Ints, Packed, most_bytes
from datamodules.core.runtime.buffers import BufferPool

log = logging.getLogger("datamodules")

_SHARD_BYTES = 256 << 20, 1 << 30  # The least and the most, unless the cache is small or one record is larger.
_QUEUE_BYTES = 256 << 20
_IDLE_SECONDS = 5.0
_PUBLISH_SECONDS = 0.25
_FREE_HURRIES = 20


class Writer:
    """Writes offered records to shards on a thread of its own, which lives only while there is work.

    It never makes a worker wait for room: a record that does not fit the queue is offered again in a later epoch.
    """

    def __init__(self, space: Space, name: Path, count: int) -> None:
        self._space, self._part, self._pool = space, name.with_suffix(".part"), BufferPool()
        self._queue: deque[Packed] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._draft: Draft | None = None
        self._drafted: list[Ints] = []
        self._promised: dict[int, int] = {}
        self._queued_bytes, self._hurry, self._closed, self._prompt = 0, False, False, True
        self._began, self._hurried = time.monotonic(), 0
        self.unpublished = np.zeros(count, np.bool_)
        self.published = 0
        """Counts shards, so that the reader knows when to look again."""
        self.may_buffer = False
        """Whether there is memory to spare for writes that the disk cannot keep up with."""

    def takes(self, records: Any, sizes: Any) -> Any:
        """Whether each of `records` would be written now, if it had so many bytes."""
        draft, accepting = self._draft, not self._closed and self._queued_bytes < _QUEUE_BYTES
        room = max(self._space.room, 0 if draft is None else draft.room + Draft.OVERHEAD) * accepting
        return (most_bytes(sizes) <= room) & ~self.unpublished[records]

    @contextmanager
    def promise(self, record: int, size: int) -> Iterator[bool]:
        """Whether to decode all of a large record. Those that are being decoded count as queued already."""
        with self._changed:
            ahead = self._queued_bytes + sum(self._promised.values())
            if granted := record not in self._promised and ahead < _QUEUE_BYTES and self.takes(record, size + ahead):
                self._promised[record] = size
        try:
            yield bool(granted)
        finally:
            if granted:
                with self._changed:
                    del self._promised[record]

    def offer(self, entries: Entries, addresses: Ints, within: Bytes | None = None) -> None:
        """Take the arrays of distinct records, to be written soon. A buffer that they lie `within` must not change."""
        with self._changed:
            taken = self.takes(entries["record"], entries["size"].sum(axis=1))
            entries = entries[taken]
            self.unpublished[entries["record"]] = True
        if not len(entries):
            return
        packed = Packed.of(entries, addresses[taken], self._pool, within)
        with self._changed:
            if self._closed:
                return
            self._queue.append(packed)
            self._queued_bytes += len(packed.data)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="datamodules-cache", daemon=True)
                self._thread.start()

    def publish(self) -> None:
        """Publish what has been offered. This waits a moment for it, unless the disk has proved too slow for that."""
        with self._changed:
            if not self._hurry:
                # Where samples repeat within an epoch this is asked for all the time, and would make tiny shards.
                if self._hurried > _FREE_HURRIES + (time.monotonic() - self._began) / _IDLE_SECONDS:
                    return
                self._hurried += 1
            self._hurry = self._thread is not None
            self._changed.notify_all()
            if self._prompt and not self._changed.wait_for(lambda: not self._hurry, _PUBLISH_SECONDS):
                self._prompt = False

    def close(self) -> None:
        """Write and publish what has been offered, and take no more."""
        with self._changed:
            self._closed, thread = True, self._thread
            self._changed.notify_all()
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                if self._draft is not None:
                    self._changed.wait_for(lambda: self._queue or self._hurry or self._closed, _IDLE_SECONDS)
                if not self._queue and self._draft is None:
                    self._thread, self._hurry, self._pool = None, False, BufferPool()
                    self._changed.notify_all()
                    return
            try:
                if self._queue:
                    self._write(self._queue[0])
                    with self._changed:
                        self._queued_bytes -= len(self._queue.popleft().data)
                else:
                    self._publish()
                    with self._changed:
                        self._hurry = False
                        self._changed.notify_all()
            except OSError as error:
                log.warning("The cache in %s takes no more records: %s", self._space.root, error)
                self._give_up()

    def _write(self, packed: Packed) -> None:
        """Write records into as many shards as they need, or as far as there is room."""
        costs = packed.costs()
        if self._draft is not None and self._draft.room < costs[0]:
            self._publish()
        if self._draft is None and not self._begin(costs.item(0) + Draft.OVERHEAD):
            self.unpublished[packed.entries["record"]] = False
            return
        assert self._draft is not None
        count = int(costs.searchsorted(self._draft.room, "right"))
        behind = self._queued_bytes - len(packed.data) > _QUEUE_BYTES // 2
        self._draft.add(packed if count == len(costs) else packed.part(slice(count)), behind and self.may_buffer)
        self._drafted.append(packed.entries["record"][:count])
        if count < len(costs):
            self._write(packed.part(slice(count, None)))

    def _begin(self, least: int) -> bool:
        # A small limit is handed out in small parts, so that other ranks and splits get their share.
        usual = min(int(np.clip(self._space.limit // 512, *_SHARD_BYTES)), self._space.limit // 8)
        if capacity := self._space.reserve(self._part, least, max(usual, least)):
            self._draft = Draft(self._part, capacity)
        return bool(capacity)

    def _publish(self) -> None:
        if self._draft is not None:
            self._draft.publish()
            self._draft = None
            self.published += 1
            self.unpublished[np.concatenate(self._drafted)] = False
            self._drafted.clear()

    def _give_up(self) -> None:
        """Drop all that is not yet published."""
        if self._draft is not None:
            with suppress(OSError):
                self._draft.abandon()
        with self._changed:
            self._closed, self._draft, self._drafted, self._queued_bytes = True, None, [], 0
            self._queue.clear()
            self.unpublished[:] = False
