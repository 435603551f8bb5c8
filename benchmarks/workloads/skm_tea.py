"""SKM-TEA training: one standardised echo and five classes, as float32 (1, 1, 160, 512, 512) and int64 labels."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from benchmarks.contenders import Ours, stock

SHAPE = (512, 512, 160)
_SETTINGS = {"batch_size": 1, "augment_data": False}


def generate(folder: Path) -> None:
    """Four copies of one scan, uncompressed."""
    (scans := folder / "image_files").mkdir()
    (annotations := folder / "annotations" / "v1.0.0").mkdir(parents=True)
    seg = np.zeros((*SHAPE, 6), np.bool_)
    for tissue in range(6):
        seg[70 * tissue : 70 * tissue + 20, 100:400, 40:120, tissue] = True
    with h5py.File(scans / "MTR_000.h5", "w") as file:
        file.update(echo1=np.random.default_rng(0).integers(0, 4000, SHAPE, np.int16), seg=seg)
    for split, numbers in (("train", (0, 1, 2)), ("val", (3,))):  # A Trainer's `setup` needs the second.
        names = [f"MTR_{number:03}.h5" for number in numbers]
        for name in set(names) - {"MTR_000.h5"}:
            shutil.copy(scans / "MTR_000.h5", scans / name)
        (annotations / f"{split}.json").write_text(json.dumps({"images": [{"file_name": name} for name in names]}))


class _Volumes(torch.utils.data.Dataset[Any]):
    def __init__(self, data: Path) -> None:
        listed = json.loads((data / "annotations" / "v1.0.0" / "train.json").read_text())["images"]
        self.paths = [data / "image_files" / entry["file_name"] for entry in listed]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        with h5py.File(self.paths[index]) as file:
            echo, seg = file["echo1"][()], file["seg"][()]
        labels = np.zeros(echo.shape, np.uint8)
        for tissue, label in reversed(list(enumerate((1, 2, 3, 3, 4, 4)))):
            labels[seg[..., tissue]] = label
        image, mask = (torch.from_numpy(part).permute(2, 0, 1).contiguous() for part in (echo, labels))
        spread, mean = torch.std_mean(image := image.float())
        return image.sub_(mean).div_(spread)[None], mask.long()


def _plain(data: Path, scratch: Path) -> Iterator[Any]:
    return stock(_Volumes(data), 1, prefetch_factor=1)


OURS = {
    "ours, cache warm": Ours("skm_tea", "warm", **_SETTINGS),
    "ours, cache off": Ours("skm_tea", "off", **_SETTINGS),
    "ours, backend=dali": Ours("skm_tea", "warm", backend="dali", **_SETTINGS),
}
PEERS = {"DataLoader": _plain}
