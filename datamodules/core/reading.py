"""The fast engine for batches that are little more than a read: threads fetch records, and the consumer lays them out.

Such a batch is several times larger than its records. Made just before use, it is written to memory that the processor
still has at hand, which a queue of finished batches would not be.
"""

import itertools
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np

from datamodules.core.job import Batcher, Job
from datamodules.core.order import Step
from datamodules.core.samplers import Indices
from datamodules.core.threads import PREFETCH_BYTES, Stream, settle
from datamodules.errors import DataError

_READ_SECONDS = 6e-3  # Steps are read together until they take this long, which pays for handing them to a thread.
_MOST_STEPS = 64


class ReadingBatcher(Batcher):
    """A batcher that can read the records of several steps in one go."""

    reads_ahead: bool
    """Whether the rest of a job is cheap enough for the consumer."""

    @abstractmethod
    def read(self, indices: Indices) -> Any:
        """The records of these samples."""

    @abstractmethod
    def start_from(self, step: Step, records: Any, first: int) -> Job:
        """The job of a step whose samples are in `records`, from number `first` on."""


class _Read:
    """The records of consecutive steps."""

    def __init__(self, batcher: ReadingBatcher, steps: list[Step]) -> None:
        self._batcher, self.steps = batcher, steps
        self._indices = np.concatenate([step.indices for step in steps])
        self._records, self.seconds = None, 0.0

    def run(self) -> None:
        began = time.perf_counter()
        with suppress(DataError):  # Each step then reads for itself, so the error surfaces at its own batch.
            self._records = self._batcher.read(self._indices)
        self.seconds = time.perf_counter() - began

    def jobs(self) -> Iterator[Job]:
        batcher, records, first = self._batcher, self._records, 0
        for step in self.steps:
            yield (batcher.start(step) if records is None else batcher.start_from(step, records, first)).finish()
            first += len(step.indices)


class ReadingStream(Stream):
    """The consumer counts as one of the workers: rather than wait for a read, it does one that no thread has begun."""

    _pending: deque[tuple[_Read, Future[None]]]

    def __init__(self, batcher: ReadingBatcher, steps: Iterator[Step], workers: int, prefetch: int) -> None:
        super().__init__(workers - 1)
        self._batcher, self._steps, self._most = batcher, steps, min(prefetch, 2 * workers)
        self._jobs: Iterator[Job] = iter(())
        self._depth, self._step_seconds = 1, _READ_SECONDS

    def __next__(self) -> Job:
        if (job := next(self._jobs, None)) is None:
            self._jobs = self._take().jobs()
            job = next(self._jobs)
            self._depth = min(self._most, max(PREFETCH_BYTES // max(job.nbytes, 1), 1))
            self._submit()
        return job

    def _submit(self) -> None:
        together = min(max(int(_READ_SECONDS / self._step_seconds), 1), _MOST_STEPS)
        while len(self._pending) < self._depth and (steps := list(itertools.islice(self._steps, together))):
            read = _Read(self._batcher, steps)
            self._pending.append((read, self._pool.submit(read.run)))

    def _take(self) -> _Read:
        self._submit()
        if not self._pending:
            raise StopIteration
        read, future = self._pending[0]
        for other, unbegun in self._pending:
            if future.done():
                break
            if not unbegun.cancelled() and unbegun.cancel():
                other.run()
        if not future.cancelled():
            future.result()
        self._pending.popleft()
        self._step_seconds = settle(self._step_seconds, read.seconds / len(read.steps))
        return read
