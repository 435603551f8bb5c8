"""Training from a CSV file of ids and labels: crop to 224x224, mirror and normalise, as float32 (64, 3, 224, 224)."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from benchmarks.contenders import Ours, stock
from benchmarks.workloads import imagenet
from datamodules.imaging.augment.recipe import IMAGENET_MEAN, IMAGENET_STD

BATCH, AREA = 64, (0.5, 1.0)


def generate(folder: Path) -> None:
    """The ImageNet workload's JPEGs. A given folder likewise needs a labels.csv with `path` and `label`."""
    imagenet.generate(folder)
    rows = (f"{path.relative_to(folder)},{path.parent.name}" for path in sorted(folder.rglob("*.JPEG")))
    (folder / "labels.csv").write_text("\n".join(["path,label", *rows]))


class _Rows(Dataset[Any]):
    """The dataset that PyTorch's tutorial writes, with torchvision's fastest decoder and transforms."""

    def __init__(self, data: Path) -> None:
        from torchvision.transforms import v2

        rows = list(csv.DictReader((data / "labels.csv").read_text().splitlines()))
        numbers = {name: number for number, name in enumerate(sorted({row["label"] for row in rows}))}
        self._samples = [(str(data / row["path"]), numbers[row["label"]]) for row in rows]
        geometry = v2.RandomResizedCrop(224, AREA, imagenet.RATIO), v2.RandomHorizontalFlip()
        scale = v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD, inplace=True)
        self._transform = v2.Compose([*geometry, *scale])

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        from torchvision.io import decode_image

        path, label = self._samples[index]
        return self._transform(decode_image(path, "RGB")), label


def _torchvision(data: Path, scratch: Path) -> Iterator[Any]:
    return stock(_Rows(data), BATCH)


OURS = {f"ours, cache {cache}": Ours("table", cache, batch_size=BATCH, val_fraction=0) for cache in ("warm", "off")}
PEERS = {"torchvision": _torchvision}
