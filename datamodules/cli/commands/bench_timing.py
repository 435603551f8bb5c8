"""Timing a module's training loader."""

import itertools
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from datamodules.core.cache.memory import preload
from datamodules.core.cache.shard import open_shard
from datamodules.core.loader.placement import CPU, Placement
from datamodules.core.module import DataModule
from datamodules.core.tensors import tensors_in
from datamodules.core.workers.files_ahead import FilesAhead

STAGES = ("choose samples", "read, decode and augment", "assemble and upload", "hand over")
_MOST_WARM_SAMPLES = 1024


class Trials:
    """Cold trials read the whole split without a cache. Warm ones repeat a part of it, cached in `scratch`."""

    def __init__(self, module: DataModule, seconds: float, scratch: Path) -> None:
        self._module, self._seconds, self._scratch = module, seconds, scratch
        self.device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
        self.batch_size = module.train_dataloader().batch_size
        self.cold = self.rate(warm=False)
        self._warm_batches = max(int(min(self.cold * seconds, _MOST_WARM_SAMPLES)) // self.batch_size, 2)
        self.warm = self.rate(warm=True)

    def _variant(self, warm: bool, changes: dict[str, Any]) -> DataModule:
        if warm:
            changes |= {"cache_dir": self._scratch, "cache_size": "auto", "overfit_num_batches": self._warm_batches}
        return self._module.snapshot(for_loading=True, use_worker_cache=warm, **changes)

    def rate(self, *, warm: bool, **changes: Any) -> float:
        """Samples a second, once the workers have started and what they made ahead is used up."""
        module = self._variant(warm, changes)
        with closing(module.train_dataloader().to(self.device)) as loader:
            for _ in loader if warm else ():
                pass
            loader.close()  # Waits for the cache's writer.
            if warm:
                preload(self._scratch)
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            for _ in range(module.prefetch_factor + 2):
                next(batches)
            samples, began = 0, time.perf_counter()
            while not samples or time.perf_counter() - began < self._seconds:
                samples += len(tensors_in(next(batches))[0])
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return samples / (time.perf_counter() - began)

    def stages(self, *, warm: bool) -> list[float]:
        """One thread's seconds for a sample in each of `STAGES`."""
        module, spent, samples = self._variant(warm, {}), [0.0] * len(STAGES), 0
        source = module.source("train")
        order = module.build_order(source, "train", Placement())
        steps = (step for epoch in itertools.count() for step in order.steps(0, epoch))
        with closing(module.build_batcher(source, "train", module.backend, self.device, 1)) as batcher:
            files = FilesAhead(batcher)  # Behind a URL, a loader does not wait for each file in turn.
            for _ in range(len(order) if warm else 1):  # A cached record is verified at its first use.
                with files.fetching(step := next(steps)):
                    batcher.run(step).batch()
            while not samples or sum(spent) < self._seconds / 2:
                marks = [time.perf_counter()]
                job = batcher.start(step := next(steps))
                marks.append(time.perf_counter())
                with files.fetching(step):
                    job.work(slice(0, len(job)))
                marks.append(time.perf_counter())
                for action in (job.stage, job.batch):
                    action()
                    marks.append(time.perf_counter())
                spent = [
                    sum_ + end - start for sum_, (start, end) in zip(spent, itertools.pairwise(marks), strict=True)
                ]
                samples += len(job)
        return [seconds / samples for seconds in spent]

    def decoded_bytes(self) -> float:
        """What the whole split would take in the cache, judged by the part that is there; 0 if none is."""
        shards = [open_shard(path) for path in self._scratch.rglob("*.shard")]
        source, records = self._module.source("train"), sum(len(entries) for _, entries in shards)
        return records and sum(content.nbytes for content, _ in shards) / records * source.record_count
