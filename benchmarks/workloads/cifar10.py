"""CIFAR-10 training: a crop with 4 pixels of padding, a mirror and normalisation, as float32 (128, 3, 32, 32)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import datamodules
from benchmarks.contenders import Ours, stock

BATCH = 128


def generate(folder: Path) -> None:
    """Noise at the real size, in the binary format."""
    random = np.random.default_rng(0)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        rows = random.integers(0, 256, (10_000, 3073), np.uint8)
        rows[:, 0] %= 10
        rows.tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_text("\n".join("abcdefghij"))


def in_torchvision(name: str, data: Path, *augmentations: Any) -> Iterator[Any]:
    """torchvision's own dataset and the usual transforms. Its constructor would refuse generated files."""
    import torch
    from torchvision import datasets, transforms

    module = datamodules.create(name, data_dir=data, val_fraction=0)
    source, kind = module.source("train"), getattr(datasets, name.upper())
    images = np.stack([source.read(index).image for index in range(len(source))])
    dataset = kind.__new__(kind)
    dataset.data = torch.from_numpy(images[..., 0]) if name == "mnist" else images
    dataset.targets, dataset.target_transform = source.labels.tolist(), None
    scale = transforms.ToTensor(), transforms.Normalize(module.mean, module.std, inplace=True)
    dataset.transform = transforms.Compose([*augmentations, *scale])
    return stock(dataset, BATCH)


def cropped_in_torchvision(name: str, data: Path, scratch: Path) -> Iterator[Any]:
    from torchvision import transforms

    return in_torchvision(name, data, transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip())


OURS = {f"ours, cache {cache}": Ours("cifar10", cache, batch_size=BATCH, val_fraction=0) for cache in ("warm", "off")}
PEERS = {"torchvision": partial(cropped_in_torchvision, "cifar10")}
