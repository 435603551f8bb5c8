"""Building blocks for workloads."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import datamodules
from datamodules.core.cache.memory import preload
from datamodules.core.runtime.limits import usable_cores

Contender = Callable[[Path, Path], Iterator[Any]]
"""From a dataset's folder and an empty scratch folder to endless batches."""

CORES = usable_cores()


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


class Ours:
    """Training batches of a named module, with the cache `off` or `warm`."""

    def __init__(self, name: str, cache: str, **settings: Any) -> None:
        self.name, self.warm, self.settings = name, cache == "warm", settings

    def module(self, data: Path, scratch: Path, **changes: Any) -> Any:
        options = {"data_dir": data, "cache_dir": scratch, "use_worker_cache": self.warm}
        return datamodules.create(self.name, **options | self.settings | changes)

    def __call__(self, data: Path, scratch: Path) -> Iterator[Any]:
        module = self.module(data, scratch)
        return endless(warmed(module) if self.warm else module.train_dataloader())


def warmed(module: Any) -> Any:
    """A training loader whose cache has taken all that it can, and is in memory."""
    used = -1
    for epoch in itertools.count():
        loader = module.train_dataloader()
        loader.set_epoch(epoch)
        for _ in loader:
            pass
        loader.close()
        before, used = used, sum(path.stat().st_size for path in Path(module.cache_dir).rglob("*.shard"))
        if used == before:
            break
    preload(Path(module.cache_dir))
    os.sync()
    return module.train_dataloader()


class Idle(LightningModule):
    """A model that costs nothing, so that a Trainer's rate is the loader's."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.weight * 0

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.1)


def quiet_trainer(**options: Any) -> Trainer:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(accelerator="cpu", **quiet | options)


def stock(dataset: Dataset[Any], batch_size: int, **options: Any) -> Iterator[Any]:
    """A dataset in a `DataLoader`, tuned as PyTorch's performance guide advises."""
    tuned = {"num_workers": CORES, "persistent_workers": True, "shuffle": True, "drop_last": True}
    return endless(DataLoader(dataset, batch_size, **tuned | options))


def dali_batches(pipeline: Any) -> Iterator[Any]:
    """A hand-written pipeline's outputs as tensors, without a copy."""
    pipeline.build()
    while True:
        yield [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]


def textured(random: np.random.Generator, height: int, width: int, grain: float = 6.0) -> Image.Image:
    """A picture with detail at every scale, which compresses about as a photograph does."""
    total = np.zeros((height, width, 3), np.float32)
    for cell, strength in ((128, 0.5), (24, 0.3), (5, 0.2)):
        coarse = random.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        total += strength * np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    total += grain * random.standard_normal((height, width, 1), np.float32)
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))
