"""Cityscapes training on whole pictures: train ids, a mirror and normalisation.

A batch is float32 (4, 3, 1024, 2048) and int64 (4, 1024, 2048).
"""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.contenders import CORES, Ours, dali_batches, stock, textured
from datamodules.segmentation.cityscapes import CLASSES

BATCH = 4
_IDS = [label_id for label_id, _, _ in CLASSES]
MODULE = "cityscapes"
SETTINGS = {"batch_size": BATCH, "crop_shape": None, "scale_range": None, "color_jitter": 0}


def generate(folder: Path) -> None:
    """64 pairs of PNGs at the real size: 8 scenes, copied into each of 8 cities."""
    random = np.random.default_rng(0)
    images, masks = (folder / kind / "train" / "0" for kind in ("leftImg8bit", "gtFine"))
    images.mkdir(parents=True)
    masks.mkdir(parents=True)
    for number in range(8):
        textured(random, 512, 1024, 1).resize((2048, 1024)).save(images / f"{number}_leftImg8bit.png")
        blocks = Image.fromarray(random.integers(0, 34, (16, 32), np.uint8))
        blocks.resize((2048, 1024), Image.Resampling.NEAREST).save(masks / f"{number}_gtFine_labelIds.png")
    for city in range(1, 8):
        for first in (images, masks):
            shutil.copytree(first, first.with_name(str(city)))
    for first in (images, masks):  # A Trainer's `setup` needs it.
        shutil.copytree(first, first.parents[1] / "val" / "8")


def _files(data: Path) -> list[list[str]]:
    patterns = ("leftImg8bit/train/*/*_leftImg8bit.png", "gtFine/train/*/*_labelIds.png")
    return [sorted(map(str, data.glob(pattern))) for pattern in patterns]


class _Pairs(torch.utils.data.Dataset[Any]):
    def __init__(self, data: Path) -> None:
        from torchvision.transforms import v2

        self.images, self.masks = _files(data)
        self.table = torch.full((256,), 255)
        self.table[_IDS] = torch.arange(len(_IDS))
        self.flip = v2.RandomHorizontalFlip()
        self.finish = v2.Compose([v2.ToDtype(torch.float32), v2.Normalize([127.5] * 3, [127.5] * 3, inplace=True)])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        from torchvision.io import decode_image
        from torchvision.tv_tensors import Mask

        image, mask = self.flip(decode_image(self.images[index]), Mask(decode_image(self.masks[index])[0]))
        return self.finish(image), self.table[mask.as_subclass(torch.Tensor).int()]


def _torchvision(data: Path, scratch: Path, batch_size: int = BATCH, **options: Any) -> Iterator[Any]:
    return stock(_Pairs(data), batch_size, **options)


def _dali(data: Path, scratch: Path) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None, exec_dynamic=True)
    def pipeline() -> Any:
        image, mask = (fn.readers.file(files=files, shuffle_after_epoch=True)[0] for files in _files(data))
        mirror = fn.random.coin_flip()
        image = fn.crop_mirror_normalize(fn.decoders.image(image), mean=127.5, std=127.5, mirror=mirror)
        mask = fn.squeeze(fn.flip(fn.decoders.image(mask, output_type=types.GRAY), horizontal=mirror), axes=2)
        return image, fn.lookup_table(mask, keys=_IDS, values=list(range(19)), default_value=255, dtype=types.INT64)

    return dali_batches(pipeline())


OURS = {
    "ours, cache warm": Ours(MODULE, "warm", **SETTINGS),
    "ours, cache off": Ours(MODULE, "off", **SETTINGS),
    "ours, backend=dali": Ours(MODULE, "off", backend="dali", **SETTINGS),
}
PEERS = {"DALI": _dali, "torchvision": _torchvision}
