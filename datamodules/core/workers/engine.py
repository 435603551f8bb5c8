"""What a loader keeps running between passes: its batcher, and idle workers."""

import itertools
import logging
import os
import weakref
from collections.abc import Generator, Iterator

from datamodules.core.loader.job import Delivery, Job
from datamodules.core.loader.placement import CPU, Placement
from datamodules.core.loader.spec import LoaderSpec
from datamodules.core.order.blend import Blend
from datamodules.core.order.steps import Order, Step
from datamodules.core.source import Source
from datamodules.core.workers.files_ahead import FilesAhead
from datamodules.core.workers.processes import Processes
from datamodules.core.workers.read_ahead import ReadingBatcher, ReadingStream
from datamodules.core.workers.threads import Stream, ThreadStream
from datamodules.errors import DataModulesError

log = logging.getLogger("datamodules")


class Engine:
    """Runs passes for one placement. A pass takes the idle workers for itself, so passes may overlap."""

    def __init__(self, spec: LoaderSpec, source: Source, placement: Placement) -> None:
        self._spec, self._source, self._placement, self._pid = spec, source, placement, os.getpid()
        self._workers = placement.cores() if spec.num_workers is None else spec.num_workers
        self._in_processes = spec.use_processes and self._workers > 0
        device = CPU if self._in_processes else placement.device
        self._batcher = spec.batcher(source, spec.split, spec.backend, device, self._workers)
        self._files = FilesAhead(self._batcher, only_caches=self._in_processes)
        self._ahead: dict[tuple[int, int, int, str], Stream] = {}
        """The stream that has run on into the next epoch, by its seed, epoch, first step and mixture's schedule."""
        self._idle: list[Processes] = []
        log.info("%s: %d worker %s", spec.split, self._workers, "processes" if self._in_processes else "threads")

    def serves(self, source: Source, placement: Placement) -> bool:
        """False too in a forked child, which inherits no threads."""
        return source is self._source and placement == self._placement and os.getpid() == self._pid

    def run(
        self, order: Order, seed: int, epoch: int, first: int, *, look_ahead: bool
    ) -> Generator[Job | Delivery, None, None]:
        """The finished jobs of one pass. With `look_ahead`, threads go on into the next epoch unasked."""
        self._batcher.follow(order)
        if self._in_processes:
            return self._run_processes(order, seed, epoch, first)
        return self._run_threads(order, seed, epoch, first, look_ahead)

    def _run_threads(
        self, order: Order, seed: int, epoch: int, first: int, look_ahead: bool
    ) -> Generator[Job | Delivery, None, None]:
        schedule = order.sampler.schedule.to_text() if isinstance(order.sampler, Blend) else ""
        stream = None if order.start else self._ahead.pop((seed, epoch, first, schedule), None)
        self._discard_ahead()
        if stream is None:
            later = (order.whole.steps(seed, later) for later in itertools.count(epoch + 1)) if look_ahead else ()
            steps = itertools.chain(order.steps(seed, epoch, first), itertools.chain.from_iterable(later))
            stream = self._stream(steps)
        try:
            for _ in range(first, len(order) - 1):
                yield next(stream)
            last = next(stream)
        except BaseException:
            stream.close()
            raise
        # Before the last batch and not after it, since Lightning stops at `len` and never asks for more.
        if look_ahead:
            self._ahead[seed, epoch + 1, 0, schedule] = stream
        else:
            stream.close()
        yield last

    def _stream(self, steps: Iterator[Step]) -> Stream:
        batcher, workers, prefetch = self._batcher, self._workers, self._spec.prefetch_factor
        if workers and isinstance(batcher, ReadingBatcher) and batcher.reads_ahead:
            return ReadingStream(batcher, steps, workers, prefetch)
        if not self._files.applies:
            return ThreadStream(batcher, steps, workers, prefetch)
        fetched = self._files.steps(steps, prefetch + 2)
        stream = ThreadStream(batcher, fetched, workers, prefetch)
        stream.on_close = weakref.finalize(stream, fetched.close)
        return stream

    def _run_processes(self, order: Order, seed: int, epoch: int, first: int) -> Generator[Delivery, None, None]:
        if not self._idle:
            prefetch, persistent = self._spec.prefetch_factor, self._spec.persistent_workers
            self._idle.append(Processes(self._batcher, self._workers, prefetch, self._placement, persistent=persistent))
        processes = self._idle.pop()
        steps = order.steps(seed, epoch, first)
        fetched = self._files.steps(steps, 2 * self._workers + 2) if self._files.applies else None
        deliveries = processes.run(fetched or steps)
        try:
            yield from itertools.islice(deliveries, len(order) - first - 1)
            (last,) = deliveries
        except (GeneratorExit, DataModulesError):  # After anything else, such as a worker's death, they start afresh.
            self._idle[:] = [processes]
            raise
        finally:
            if fetched is not None:
                fetched.close()
        self._idle[:] = [processes]
        yield last

    def _discard_ahead(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].close()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._discard_ahead()
            self._idle.clear()
            self._batcher.close()
