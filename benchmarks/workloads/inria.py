"""Inria training: random 512x512 patches of 5000x5000 tiles, mirrored, turned and normalised, in batches of 16.

The peer reads only its patch, from a memory map where the TIFF allows one.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch

from benchmarks.contenders import Ours, stock, textured

BATCH, SIDE, PATCH, PATCHES = 16, 5000, 512, 95
_SETTINGS = {"batch_size": BATCH, "augment_data": "overhead", "val_fraction": 0}


def generate(folder: Path) -> None:
    """Six tiles, uncompressed."""
    random = np.random.default_rng(0)
    for part in ("images", "gt"):
        (folder / "train" / part).mkdir(parents=True)
    for number in range(6, 12):
        image = np.tile(np.asarray(textured(random, SIDE // 5, SIDE // 5)), (5, 5, 1))
        mask = (random.random((SIDE // 50, SIDE // 50)) < 0.15).repeat(50, 0).repeat(50, 1) * np.uint8(255)
        tifffile.imwrite(folder / "train" / "images" / f"austin{number}.tif", image, rowsperstrip=1)
        tifffile.imwrite(folder / "train" / "gt" / f"austin{number}.tif", mask, rowsperstrip=1)


@functools.cache
def _open(path: Path) -> Any:
    try:
        return tifffile.memmap(path, mode="r")
    except ValueError:
        return tifffile.imread(path)


class _Patches(torch.utils.data.Dataset[Any]):
    def __init__(self, data: Path) -> None:
        self.tiles = [(path, path.parents[1] / "gt" / path.name) for path in data.glob("train/images/*.tif")]

    def __len__(self) -> int:
        return PATCHES * len(self.tiles)

    def __getitem__(self, index: int) -> Any:
        top, left, turns, mirror = (int(torch.randint(limit, ())) for limit in (SIDE - PATCH, SIDE - PATCH, 4, 2))
        parts = (_open(path)[top : top + PATCH, left : left + PATCH] for path in self.tiles[index // PATCHES])
        image, mask = (torch.from_numpy(np.rot90(part[:, ::-1] if mirror else part, turns).copy()) for part in parts)
        return image.permute(2, 0, 1).contiguous().float().div_(127.5).sub_(1), (mask > 0).long()


def _plain(data: Path, scratch: Path) -> Iterator[Any]:
    return stock(_Patches(data), BATCH)


OURS = {
    "ours, cache warm": Ours("inria", "warm", **_SETTINGS),
    "ours, cache off": Ours("inria", "off", **_SETTINGS),
    "ours, backend=dali": Ours("inria", "warm", backend="dali", **_SETTINGS),
}
PEERS = {"DataLoader": _plain}
