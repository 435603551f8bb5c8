"""smallNORB training: the first camera repeated as RGB and normalised, as float32 (128, 3, 96, 96)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.contenders import Ours, stock
from datamodules.classification.norb_format import read_matrix, write_matrix

BATCH, COUNT = 128, 24_300
_STEM = "smallnorb-5x46789x9x18x6x2x96x96-training"


def generate(folder: Path) -> None:
    """Noise at the real size, since nothing is compressed."""
    random = np.random.default_rng(0)
    write_matrix(folder / f"{_STEM}-dat.mat", random.integers(0, 256, (COUNT, 2, 96, 96), np.uint8))
    write_matrix(folder / f"{_STEM}-cat.mat", random.integers(0, 5, COUNT, np.int32))
    write_matrix(folder / f"{_STEM}-info.mat", np.zeros((COUNT, 4), np.int32))


class _Plain(Dataset[Any]):
    """All in memory, and no Pillow in between: the fastest plain way."""

    def __init__(self, data: Path) -> None:
        pairs, self._labels = (
            read_matrix(next(data.rglob(f"{_STEM}-{kind}.mat*")), 1 << 30) for kind in ("dat", "cat")
        )
        self._pictures = torch.tensor(pairs[:, :1])

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._pictures[index].div(127.5).sub_(1).expand(3, -1, -1), int(self._labels[index])


def _plain(data: Path, scratch: Path) -> Iterator[Any]:
    return stock(_Plain(data), BATCH)


OURS = {f"ours, cache {cache}": Ours("smallnorb", cache, batch_size=BATCH, val_fraction=0) for cache in ("warm", "off")}
PEERS = {"plain Dataset": _plain}
