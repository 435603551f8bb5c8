"""Severstal training: 256x1600 grey pictures and run-length masks, mirrored and normalised, in batches of 16."""

import csv
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.contenders import Ours, stock, textured

BATCH, HEIGHT, WIDTH = 16, 256, 1600
_SETTINGS = {"batch_size": BATCH, "train_test_split": 1, "color_jitter": 0}


def generate(folder: Path) -> None:
    """640 JPEGs, copies of 40, each with a defect 250 columns wide."""
    random, images = np.random.default_rng(0), folder / "train_images"
    images.mkdir()
    lines = ["ImageId,ClassId,EncodedPixels"]
    for number in range(640):
        if number < 40:
            textured(random, HEIGHT, WIDTH).convert("L").convert("RGB").save(images / f"{number}.jpg", quality=90)
        else:
            shutil.copy(images / f"{number % 40}.jpg", images / f"{number}.jpg")
        columns = random.integers(WIDTH - 250) + np.arange(250)
        runs = (f"{column * HEIGHT + random.integers(40, 50)} 100" for column in columns)
        lines.append(f"{number}.jpg,3,{' '.join(runs)}")
    (folder / "train.csv").write_text("\n".join(lines))


class _Sheets(torch.utils.data.Dataset[Any]):
    def __init__(self, data: Path) -> None:
        csv.field_size_limit(1 << 24)
        with (data / "train.csv").open() as file:
            self.data, self.rows = data, [row for row in csv.DictReader(file) if row["ClassId"] == "3"]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        row, mask = self.rows[index], np.zeros(HEIGHT * WIDTH, np.uint8)
        image = np.array(Image.open(self.data / "train_images" / row["ImageId"]).convert("L"))
        for start, length in np.array(row["EncodedPixels"].split(), np.int64).reshape(-1, 2).tolist():
            mask[start - 1 : start - 1 + length] = 1
        axes = [axis for axis in (0, 1) if torch.rand(()) < 0.5]
        picture, labels = (torch.from_numpy(part).flip(axes) for part in (image, mask.reshape(WIDTH, HEIGHT).T.copy()))
        return picture[None].float().div_(127.5).sub_(1), labels.long()


def _plain(data: Path, scratch: Path) -> Iterator[Any]:
    return stock(_Sheets(data), BATCH)


OURS = {
    "ours, cache warm": Ours("severstal", "warm", **_SETTINGS),
    "ours, cache off": Ours("severstal", "off", **_SETTINGS),
    "ours, backend=dali": Ours("severstal", "warm", backend="dali", **_SETTINGS),
}
PEERS = {"DataLoader": _plain}
