"""Fetching the files of coming steps, where each read has to wait: behind a URL, or on a network or spinning disk."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from datamodules.core.loader.job import Batcher
from datamodules.core.order.steps import Step
from datamodules.core.storage import is_url, storage
from datamodules.core.storage.access import access_to
from datamodules.core.storage.held import Held, Wanted
from datamodules.errors import DataModulesError

_SAMPLES_AHEAD, _STEPS_BETWEEN_LOOKS = 1024, 64
_SLOW_SECONDS = 1e-3
# The first of these counts to be reached decides. While every core is busy, a third of quick reads seem slow.
_SLOW_FILES, _QUICK_FILES = 13, 4


@runtime_checkable
class _InFiles(Protocol):
    """A source whose samples come from records, and those from files."""

    @property
    def record_count(self) -> int: ...

    def locate(self, indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], Any]: ...

    def files(self, record: int) -> Sequence[str]: ...


def _has_to_wait(path: str) -> bool:
    began, worked = time.perf_counter(), time.thread_time()
    with suppress(OSError, DataModulesError):
        storage.read(path, 0, 1)
    return time.perf_counter() - began - (time.thread_time() - worked) > _SLOW_SECONDS


class FilesAhead:
    """One loader's knowledge of which files are worth fetching early.

    With `only_caches` it serves worker processes, which get nothing from this one's memory.
    """

    def __init__(self, batcher: Batcher, *, only_caches: bool = False) -> None:
        source: Any = batcher.source
        self._batcher, self._source, self._only_caches = batcher, source, only_caches
        has_files = isinstance(source, _InFiles) and source.record_count > 0 and len(source.files(0)) > 0
        ends = (0, source.record_count - 1) if has_files else ()
        self._is_remote = any(is_url(path) for record in ends for path in source.files(record))
        self.applies = self._is_remote if only_caches else has_files
        self._first = source.files(0)[0] if has_files else ""
        self._fetches = not only_caches or (self._is_remote and access_to(self._first).keeps_bytes)
        self._near = np.zeros(source.record_count if self._is_remote else 0, np.bool_)
        """The records whose bytes are known to be in this node's cache."""
        self._is_slow, self._steps_to_look, self._waited = self._is_remote, 0, Counter[bool]()

    def records(self, step: Step) -> list[int]:
        """Those of a step that should be fetched early."""
        if self._is_remote:
            storage.find(self._first)  # It raises if an index has proved out of date, though all may be cached.
        self._steps_to_look -= 1
        looks = self._steps_to_look < 0 and not self._is_remote
        if not (self._fetches and (looks or self._is_slow)):
            return []
        records = self._source.locate(step.indices)[0]
        records = records[~self._near[records]] if self._is_remote else records
        if len(records) and not self._only_caches:
            records = self._batcher.uncached(records)
        if looks:
            self._look(records.tolist())
        return list(records.tolist()) if self._is_slow else []

    def _look(self, records: list[int]) -> None:
        """Time reads of local files. With too few to decide, the next step goes on."""
        for record in records:
            self._waited[_has_to_wait(self._source.files(record)[0])] += 1
            if self._waited[True] == _SLOW_FILES or self._waited[False] == _QUICK_FILES:
                self._is_slow = self._waited[True] == _SLOW_FILES
                self._waited.clear()
                break
        if not (records and self._waited):
            self._steps_to_look = _STEPS_BETWEEN_LOOKS * (16 if self._is_slow else 1)

    def steps(self, steps: Iterator[Step], in_progress: int) -> "StepsAhead":
        return StepsAhead(self, steps, in_progress, min(_SAMPLES_AHEAD, len(self._source) // 2))

    def held(self) -> Held:
        held = Held(storage, only_caches=self._only_caches)
        storage.held = [*storage.held, held]
        return held

    def want(self, held: Held, records: list[int]) -> list[Wanted]:
        files = [(path, record) for record in records for path in self._source.files(record)]
        if self._is_remote:  # Most members of a shard have come along with others, and need no thread.
            files = [(path, record) for path, record in files if not storage.is_cached(path)]
            self._near[records] = True
            self._near[[record for _, record in files]] = False
        return held.want(files)

    def release(self, held: Held, files: list[Wanted]) -> None:
        if self._is_remote and files:
            self._near[[file.record for file in files if file.kept]] = True
            self._near[[file.record for file in files if not file.kept]] = False
        held.release(files)

    @contextmanager
    def fetching(self, step: Step) -> Iterator[None]:
        """For a worker that knows only its next step: fetch that one's files side by side."""
        if not self.applies or not (records := self.records(step)):
            yield
            return
        files = self.want(held := self.held(), records)
        try:
            yield
        finally:
            self.release(held, files)
            _close(held)


def _close(held: Held) -> None:
    storage.held = [other for other in storage.held if other is not held]
    held.close()


class StepsAhead(Iterator[Step]):
    """The same steps, each some time after its files were asked for. The last `in_progress` of them keep theirs."""

    def __init__(self, files: FilesAhead, steps: Iterator[Step], in_progress: int, samples: int) -> None:
        self._files, self._steps, self._in_progress, self._samples = files, steps, in_progress, samples
        self._coming: deque[tuple[Step, list[Wanted]]] = deque()
        self._given: deque[list[Wanted]] = deque()
        self._held: Held | None = None

    def __next__(self) -> Step:
        while not self._coming or self._looks_further():
            if (step := next(self._steps, None)) is None:
                break
            if (records := self._files.records(step)) and self._held is None:
                self._held = self._files.held()
            self._coming.append((step, self._files.want(self._held, records) if self._held and records else []))
        if not self._coming:
            raise StopIteration
        step, files = self._coming.popleft()
        if self._held is not None:
            self._given.append(files)
            if len(self._given) > self._in_progress:
                self._files.release(self._held, self._given.popleft())
        return step

    def _looks_further(self) -> bool:
        return self._held is not None and (len(self._coming) - 1) * len(self._coming[0][0].indices) < self._samples

    def close(self) -> None:
        if (held := self._held) is not None:
            self._held = None
            for files in self._given:
                self._files.release(held, files)
            _close(held)
