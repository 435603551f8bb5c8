"""Training on COCO polygons: a random 384x384 crop, a mirror and normalisation.

A batch is float32 (16, 3, 384, 384) and int64 (16, 384, 384). Given data has `images/` and `annotations.json`.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import Ours, stock, textured

BATCH, CROP = 16, (384, 384)
_SETTINGS = {"batch_size": BATCH, "crop_shape": CROP, "patches_per_image": 1, "annotations": "annotations.json"}


def generate(folder: Path) -> None:
    """512 JPEGs of 480x640, from 16 scenes, each with seven polygons of 24 points."""
    random, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 24, endpoint=False)
    (folder / "images").mkdir()
    scenes, images, annotations = [textured(random, 480, 640) for _ in range(16)], [], []
    for number in range(512):
        scenes[number % 16].save(folder / "images" / f"{number}.jpg", quality=90)
        images.append({"id": number, "file_name": f"{number}.jpg", "height": 480, "width": 640})
        for _ in range(7):
            radii = random.uniform(20, 100) * random.uniform(0.7, 1, (24, 1))
            points = random.uniform((0, 0), (640, 480)) + radii * np.c_[np.cos(angles), np.sin(angles)]
            shape = {"category_id": int(random.integers(1, 81)), "segmentation": [points.round(2).ravel().tolist()]}
            annotations.append({"id": len(annotations), "image_id": number, **shape})
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))


class _Masks(torch.utils.data.Dataset[Any]):
    def __init__(self, data: Path) -> None:
        from pycocotools.coco import COCO
        from torchvision.transforms import v2

        self.coco, self.folder = COCO(data / "annotations.json"), data / "images"
        self.images = list(self.coco.imgs.values())
        self.crop = v2.Compose([v2.RandomCrop(CROP, pad_if_needed=True), v2.RandomHorizontalFlip()])
        self.finish = v2.Compose([v2.ToDtype(torch.float32), v2.Normalize([127.5] * 3, [127.5] * 3, inplace=True)])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        from torchvision.io import decode_image
        from torchvision.tv_tensors import Mask

        entry = self.images[index]
        labels = np.zeros((entry["height"], entry["width"]), np.uint8, order="F")
        for annotation in self.coco.imgToAnns[entry["id"]]:
            np.copyto(labels, np.uint8(annotation["category_id"]), where=self.coco.annToMask(annotation).view(np.bool_))
        image, mask = self.crop(decode_image(str(self.folder / entry["file_name"]), "RGB"), Mask(labels))
        return self.finish(image), mask.as_subclass(torch.Tensor).long()


def _pycocotools(data: Path, scratch: Path) -> Iterator[Any]:
    return stock(_Masks(data), BATCH)


OURS = {
    "ours, cache warm": Ours("mask_folder", "warm", **_SETTINGS),
    "ours, cache off": Ours("mask_folder", "off", **_SETTINGS),
}
PEERS = {"pycocotools": _pycocotools}
