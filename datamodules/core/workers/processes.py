"""The stock engine: a `DataLoader`'s worker processes do whole jobs."""

import itertools
import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.core.loader.job import Batcher, Delivery
from datamodules.core.loader.placement import Placement
from datamodules.core.order.steps import Step
from datamodules.core.runtime.limits import usable_memory
from datamodules.core.storage.access import Handover
from datamodules.core.tensors import host_bytes, map_tensors
from datamodules.core.workers.files_ahead import FilesAhead
from datamodules.core.workers.shared_memory import Mappings, Packer, Parcel
from datamodules.errors import DataModulesError

_SHARE_OF_MEMORY = 1 / 8  # A process makes whole batches, so the threads' lower bound would leave many of them idle.


class _Jobs(Dataset[Parcel | DataModulesError | None]):
    def __init__(self, batcher: Batcher, packer: Packer) -> None:
        self._batcher, self._packer = batcher, packer
        self._handover, self._files = Handover(), FilesAhead(batcher)

    def __getitem__(self, step: Step | None) -> Parcel | DataModulesError | None:
        if step is None:
            return None
        try:
            with self._files.fetching(step):
                job = self._batcher.run(step)
            return self._packer.pack(Delivery(job.batch(), job.kept, job.skipped))
        except DataModulesError as error:
            return error  # Raised here, it would arrive with a traceback pasted into its message.


class _Feed:
    """The `DataLoader`'s sampler. Steps carry their epoch, so persistent workers have no state to go stale.

    A `DataLoader` always has `slots` requests open. Only the first `room` of them get a step, and the others None.
    """

    steps: Iterator[Step]

    def __init__(self, slots: int) -> None:
        self._slots, self.room = slots, 1

    def __iter__(self) -> Iterator[Step | None]:
        for slot in itertools.cycle(range(self._slots)):
            if slot >= self.room:
                yield None
            elif (step := next(self.steps, None)) is None:
                return
            else:
                yield step


def _unchanged(item: Any) -> Any:
    return item


def _ignore_interrupts(_: int) -> None:
    """A terminal sends Ctrl-C to the workers too. They end with their parent, and outlive an interrupted cell."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class Processes:
    """Worker processes that serve one pass at a time."""

    def __init__(
        self, batcher: Batcher, workers: int, prefetch: int, placement: Placement, *, persistent: bool
    ) -> None:
        each = min(max(prefetch // workers, 1), 2)
        self._feed, self._mappings, self._device = _Feed(workers * each), Mappings(), placement.device
        self._bytes_ahead, self._largest = int(usable_memory() * _SHARE_OF_MEMORY / placement.neighbours), 1
        self._loader = DataLoader(
            _Jobs(batcher, Packer(self._mappings, workers)),
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=each,
            persistent_workers=persistent,
            pin_memory=self._device.type == "cuda",
            worker_init_fn=_ignore_interrupts,
            generator=torch.Generator(),  # Without one, each pass draws from the global generator.
        )

    def _moved(self, delivery: Delivery) -> Delivery:
        content = map_tensors(lambda tensor: tensor.to(self._device, non_blocking=True), delivery.content)
        return delivery._replace(content=content)

    def run(self, steps: Iterator[Step]) -> Iterator[Delivery]:
        self._feed.steps = steps
        try:
            for result in self._loader:
                if result is None:
                    continue
                if isinstance(result, DataModulesError):
                    raise result
                self._largest = max(self._largest, host_bytes(result.content))
                self._feed.room = max(self._bytes_ahead // self._largest, 1)
                yield result if self._device.type == "cpu" else self._moved(result)
        finally:
            if not self._loader.persistent_workers:
                self._mappings.blocks.clear()
