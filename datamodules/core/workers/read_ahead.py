"""The fast engine for batches that are little more than a read: threads fetch records, and the consumer lays them out.

Such a batch is several times larger than its records. Made just before use, it is written to memory that the processor
still has at hand, which a queue of finished batches would not be.
"""

import itertools
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.core.loader.job import Batcher, Job
from datamodules.core.order.samplers import Indices
from datamodules.core.order.steps import Step
from datamodules.core.workers.threads import Stream, room_ahead, settle

_READ_SECONDS = 10e-3  # Steps are read together until they take this long, which pays for handing them to a thread.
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
        self._found: list[tuple[Any, int] | None] = []
        """For each step, its records and its first sample's number there."""
        self.seconds: float | None = None
        """None if the read failed, which says nothing of what reads cost."""
        self._begun, self.done = threading.Lock(), threading.Event()

    def run(self) -> None:
        """Do the read, unless another thread has begun it."""
        if not self._begun.acquire(blocking=False):
            return
        began = time.perf_counter()
        try:
            self._found = self._read(self.steps)
            if all(self._found):
                self.seconds = time.perf_counter() - began
            elif len(self.steps) > 1:
                self._found = [self._read([step])[0] for step in self.steps]
        finally:
            self.done.set()

    def _read(self, steps: list[Step]) -> list[tuple[Any, int] | None]:
        try:
            records = self._batcher.read(np.concatenate([step.indices for step in steps]))
        except Exception:  # The step's job reads for itself, so the error surfaces at its own batch.
            return [None] * len(steps)
        return [(records, first) for first in itertools.accumulate((len(s.indices) for s in steps[:-1]), initial=0)]

    def jobs(self) -> Iterator[Job]:
        for step, found in zip(self.steps, self._found, strict=True):
            yield (self._batcher.start_from(step, *found) if found else self._batcher.start(step)).finish()


class ReadingStream(Stream):
    """The consumer counts as one of the workers: rather than wait for a read, it does one that no thread has begun."""

    _pending: deque[_Read]

    def __init__(self, batcher: ReadingBatcher, steps: Iterator[Step], workers: int, prefetch: int) -> None:
        super().__init__(workers - 1)
        self._batcher, self._steps, self._most = batcher, steps, min(prefetch, 2 * workers)
        self._jobs: Iterator[Job] = iter(())
        self._batches, self._step_seconds = 1, _READ_SECONDS

    def __next__(self) -> Job:
        if (job := next(self._jobs, None)) is None:
            self._jobs = self._take().jobs()
            job = next(self._jobs)
            self._batches = room_ahead(job)
            self._submit()
        return job

    def _submit(self) -> None:
        depth = min(self._most, self._batches)
        together = min(max(int(_READ_SECONDS / self._step_seconds), 1), self._batches // depth, _MOST_STEPS)
        while len(self._pending) < depth and (steps := list(itertools.islice(self._steps, together))):
            self._pending.append(read := _Read(self._batcher, steps))
            self._pool.submit(read.run)

    def _take(self) -> _Read:
        self._submit()
        if not self._pending:
            raise StopIteration
        read = self._pending[0]
        for other in self._pending:
            if read.done.is_set():
                break
            other.run()
        read.done.wait()
        self._pending.popleft()
        if read.seconds is not None:
            self._step_seconds = settle(self._step_seconds, read.seconds / len(read.steps))
        return read
