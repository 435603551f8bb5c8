"""Whole files that are read ahead of their use, within limits of their own on threads and bytes."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from datamodules.core.storage.clients.base import CONNECTIONS
from datamodules.core.storage.connection import MOOD
from datamodules.core.storage.remote import LAST_READ

HELD_BYTES, LARGEST = 256 << 20, 16 << 20
"""Of a larger file, a loader may need only a part."""
_BACKLOG = 8
"""Another thread starts only while over an eighth of the wanted files wait. Each takes the GIL from the decoders."""


class Files(Protocol):
    def read_small(self, path: str, most: int) -> bytes | None: ...

    def is_cached(self, path: str) -> bool: ...


class Wanted:
    """One file. It may be wanted several times, by repeated sampling or across the end of an epoch."""

    __slots__ = ("begun", "content", "done", "kept", "path", "reads", "record", "uses")

    def __init__(self, path: str, record: int) -> None:
        self.path, self.record, self.begun = path, record, False
        self.uses, self.reads = 0, 0
        """The uses that have not been released, and the reads that are still to come."""
        self.done = threading.Lock()
        """Held while the file is being read."""
        self.content: bytes | None = None
        self.kept = False
        """Whether the cache has the file now."""


class Held:
    """With `only_caches`, files are read for other processes, which will find them in the cache."""

    def __init__(self, storage: Files, *, only_caches: bool = False) -> None:
        self._storage, self._only_caches = storage, only_caches
        self._files: dict[str, Wanted] = {}
        self._queue: deque[Wanted] = deque()
        self._changed = threading.Condition()
        self._bytes, self._threads, self._idle, self._closed = 0, 0, 0, False

    def want(self, paths: Iterable[tuple[str, int]]) -> list[Wanted]:
        """Start reading these files of these records, in this order. Each result must be passed to `release`."""
        with self._changed:
            files = [self._add(path, record) for path, record in paths]
            self._recruit()
        return files

    def _recruit(self) -> None:
        """Set one more thread to work, if that is needed. It does the same in turn, before it has to wait."""
        is_behind = self._idle == self._threads or _BACKLOG * len(self._queue) > len(self._files)
        if not (is_behind and self._queue and self._bytes < HELD_BYTES):
            return
        if self._idle:
            self._idle -= 1
            self._changed.notify()
        elif self._threads < CONNECTIONS:
            self._threads += 1
            threading.Thread(target=self._work, name="storage-ahead", daemon=True).start()

    def _add(self, path: str, record: int) -> Wanted:
        if (file := self._files.get(path)) is None:
            self._files[path] = file = Wanted(path, record)
            self._queue.append(file)
        file.uses += 1
        file.reads += 1
        return file

    def _expect(self, file: Wanted, reads: int) -> None:
        """Drop a file once no more reads of it are to come."""
        if file.reads and reads <= 0:
            self._bytes -= len(file.content or b"")
            file.begun, file.content = True, None
            del self._files[file.path]
        file.reads = max(reads, 0)

    def release(self, files: Iterable[Wanted]) -> None:
        with self._changed:
            for file in files:
                file.uses -= 1
                self._expect(file, min(file.reads, file.uses))
            self._recruit()

    def take(self, path: str, *, for_good: bool) -> bytes | None:
        """A file's content, once it has arrived. None if the caller must read it, and meet any error, itself."""
        if (file := self._files.get(path)) is None or self._only_caches:
            return None
        with file.done:
            content = file.content
        if for_good:
            with self._changed:
                self._expect(file, file.reads - 1)
                self._recruit()
        return content

    def _next(self) -> Wanted | None:
        with self._changed:
            while not self._closed:
                if not self._queue or self._bytes >= HELD_BYTES:
                    self._idle += 1
                    self._changed.wait()
                elif not (file := self._queue.popleft()).begun:
                    file.done.acquire()
                    file.begun = True
                    return file
        return None

    def _work(self) -> None:
        MOOD.hasty = True
        while (file := self._next()) is not None:
            with suppress(Exception):
                file.kept = self._storage.is_cached(file.path)
                if not file.kept:
                    self._read(file)
            file.done.release()

    def _read(self, file: Wanted) -> None:
        with self._changed:
            self._recruit()
        LAST_READ.kept = True
        if (content := self._storage.read_small(file.path, LARGEST)) is not None:
            holds = not (self._only_caches or self._storage.is_cached(file.path))
            with self._changed:
                file.kept = LAST_READ.kept
                if file.reads and holds:
                    file.content, self._bytes = content, self._bytes + len(content)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._changed.notify_all()
            for file in list(self._files.values()):
                self._expect(file, 0)
