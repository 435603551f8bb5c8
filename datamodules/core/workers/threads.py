"""The fast engine: a pool of threads works ahead on parts of the next batches."""

import threading
import time
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from datamodules.core.loader.job import Batcher, Delivery, Job
from datamodules.core.order.steps import Step
from datamodules.core.tensors import host_bytes
from datamodules.core.workers.pool import Pool

PREFETCH_BYTES = 512 << 20
_PART_SECONDS = 4e-3  # A smaller part spends too much of its time in Python.
# A training step begins by launching kernels at an idle GPU, and that is when workers' bids for the GIL cost most.
# So where batches are ready and steps are long, new work waits a little.
_HEAD_START_SECONDS = 8e-3
_INLINE_SECONDS = 250e-6  # A batch this cheap costs less than handing it to a thread and back.


def room_ahead(job: Job, extra_bytes: int = 0) -> int:
    """How many jobs of this size may be prefetched."""
    return max(PREFETCH_BYTES // max(job.nbytes + extra_bytes, 1), 1)


def settle(estimate: float, seconds: float) -> float:
    """An estimate that falls at once and rises slowly, since waiting for the GIL only ever inflates a timing."""
    return min(seconds, 0.9 * estimate + 0.1 * seconds)


class Stream:
    """Finished jobs in the order of their steps, from a pool of threads. An error surfaces at its own batch."""

    def __init__(self, threads: int) -> None:
        self._pool = Pool(max(threads, 1))
        self._pending: deque[Any] = deque()
        self.on_close: Callable[[], object] = lambda: None
        weakref.finalize(self, self._pool.close).atexit = False

    @abstractmethod
    def __next__(self) -> Job | Delivery: ...

    def close(self) -> None:
        self._pool.stop()
        self.on_close()
        self._pool.close()
        self._pending.clear()


class _Pending:
    """A job whose parts are with the pool. The thread that finishes the last part stages it."""

    def __init__(self, job: Job, parts: int) -> None:
        self.job, self.parts, self.seconds = job, parts, 0.0
        self._left, self._lock, self.done = parts, threading.Lock(), threading.Event()
        self._errors: dict[int, BaseException] = {}

    def work(self, rows: slice) -> None:
        began = time.perf_counter()
        try:
            self.job.work(rows)
        except BaseException as error:
            self._errors[rows.start] = error
        with self._lock:
            self.seconds += time.perf_counter() - began
            self._left -= 1
            if self._left:
                return
        began = time.perf_counter()
        try:
            if not self._errors:
                self.job.stage()
        except BaseException as error:
            self._errors[0] = error
        self.seconds += time.perf_counter() - began
        self.done.set()

    def result(self) -> Job:
        self.done.wait()
        if self._errors:
            raise self._errors[min(self._errors)]
        return self.job


def _hand_out(pool: Pool, pending: _Pending, delay: float) -> None:
    if delay:
        time.sleep(delay)
    count, parts = len(pending.job), pending.parts
    for part in range(parts):
        pool.submit(partial(pending.work, slice(part * count // parts, (part + 1) * count // parts)))


class ThreadStream(Stream):
    """Threads do whole jobs."""

    _pending: deque[_Pending]

    def __init__(self, batcher: Batcher, steps: Iterator[Step], workers: int, prefetch: int) -> None:
        super().__init__(workers)
        self._batcher, self._steps, self._workers, self._prefetch = batcher, steps, workers, prefetch
        self._depth = 1 if workers else 0
        self._sample_seconds = _PART_SECONDS
        self._returned, self._unhurried = time.perf_counter(), False
        self._measured_epoch: int | None = None
        self._extra_bytes = 0
        """What a batch in host memory takes beyond its job's own count, such as one-hot targets."""

    def __next__(self) -> Job | Delivery:
        self._unhurried = time.perf_counter() - self._returned > 3 * _HEAD_START_SECONDS
        self._submit()
        if self._pending:
            pending = self._pending.popleft()
            job, seconds = pending.result(), pending.seconds
        else:
            began = time.perf_counter()
            job = self._batcher.run(next(self._steps))
            seconds = time.perf_counter() - began
        result: Job | Delivery = job
        if self._workers:
            if job.step.epoch != self._measured_epoch:
                result = self._measure(job)
            self._sample_seconds = settle(self._sample_seconds, seconds / len(job))
            cheap = self._sample_seconds * len(job) < _INLINE_SECONDS
            self._depth = 0 if cheap else min(self._prefetch, room_ahead(job, self._extra_bytes))
            self._submit()
        self._returned = time.perf_counter()
        return result

    def _measure(self, job: Job) -> Delivery:
        batch = job.batch()
        self._measured_epoch, self._extra_bytes = job.step.epoch, max(host_bytes(batch) - job.nbytes, 0)
        return Delivery(batch, job.kept, job.skipped)

    def _submit(self) -> None:
        while len(self._pending) < self._depth and (step := next(self._steps, None)) is not None:
            job = self._batcher.start(step)
            # Each part costs some Python, so there are no more than keep the workers busy twice over.
            enough = min(self._workers, -(-2 * self._workers // self._depth))
            parts = max(min(enough, len(job), int(len(job) * self._sample_seconds / _PART_SECONDS)), 1)
            self._pending.append(pending := _Pending(job, parts))
            if self._unhurried and len(self._pending) > 2 and self._pending[1].done.is_set():
                self._pool.submit(partial(_hand_out, self._pool, pending, _HEAD_START_SECONDS))
            else:
                _hand_out(self._pool, pending, 0)
