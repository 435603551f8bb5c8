"""Cityscapes street scenes (Cordts et al., 2016), as downloaded from cityscapes-dataset.com.

leftImg8bit/<split>/<city>/<name>_leftImg8bit.png
gtFine/<split>/<city>/<name>_gtFine_labelIds.png
"""

from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image, ImageDraw
from pydantic import Field

from datamodules.core.files import find_files, locate
from datamodules.core.holdout import holdout
from datamodules.core.schema import Count, Positive, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.imaging.color import ColorJitter
from datamodules.imaging.decode import Decoder
from datamodules.imaging.demo import grainy
from datamodules.imaging.geometric import RandomFlip
from datamodules.imaging.recipe import Recipe
from datamodules.imaging.source import FileSource, Record
from datamodules.segmentation.labels import relabel
from datamodules.segmentation.module import VOID, SegmentationDataModule

# The publisher's label id, name and colour, in the order of its train ids.
CLASSES = (
    (7, "road", (128, 64, 128)),
    (8, "sidewalk", (244, 35, 232)),
    (11, "building", (70, 70, 70)),
    (12, "wall", (102, 102, 156)),
    (13, "fence", (190, 153, 153)),
    (17, "pole", (153, 153, 153)),
    (19, "traffic light", (250, 170, 30)),
    (20, "traffic sign", (220, 220, 0)),
    (21, "vegetation", (107, 142, 35)),
    (22, "terrain", (152, 251, 152)),
    (23, "sky", (70, 130, 180)),
    (24, "person", (220, 20, 60)),
    (25, "rider", (255, 0, 0)),
    (26, "car", (0, 0, 142)),
    (27, "truck", (0, 0, 70)),
    (28, "bus", (0, 60, 100)),
    (31, "train", (0, 80, 100)),
    (32, "motorcycle", (0, 0, 230)),
    (33, "bicycle", (119, 11, 32)),
)
_IDS = [label_id for label_id, _, _ in CLASSES]
_IMAGE, _MASK = "_leftImg8bit.png", "_gtFine_labelIds.png"


class Cityscapes(FileSource):
    def __init__(self, rows: list[tuple[str, ...]], decoder: Decoder, num_classes: int) -> None:
        super().__init__(*(list(zip(*rows, strict=True)) or [()]), settings=(decoder, num_classes))
        self._decoder, self.mask_dtype = decoder, np.uint8 if rows and len(rows[0]) > 2 else None
        self._table = np.full(max(_IDS) + 1, VOID if num_classes == len(CLASSES) else 0, np.int32)
        self._table[_IDS] = range(num_classes - len(CLASSES), num_classes)

    def read(self, record: int) -> Record:
        image, *masks = self.files(record)
        expected = "Cityscapes' labelIds run from 0 to 33."
        labels = [relabel(self._decoder.labels(mask), self._table, mask, expected) for mask in masks]
        return Record(self._decoder.photograph(image), *labels)


def _list(root: Path, split: str, *, labelled: bool) -> list[tuple[str, ...]]:
    """The name, the image's path and, if `labelled`, the mask's path of each sample."""
    images = locate(locate(root, "leftImg8bit", "Unpack leftImg8bit_trainvaltest.zip there."), split, "")
    names = find_files(images, [_IMAGE])
    if not labelled:
        return [(name, f"{images}/{name}") for name in names]
    masks = locate(locate(root, "gtFine", "Unpack gtFine_trainvaltest.zip there."), split, "")
    found = {name[: -len(_MASK)].lower(): name for name in find_files(masks, [_MASK])}
    rows: list[tuple[str, ...]] = []
    for name in names:
        stem = name[: -len(_IMAGE)]
        if stem.lower() not in found:
            raise MissingDataError(f"{images / name} has no mask. Expected {masks / (stem + _MASK)}.")
        rows.append((name, f"{images}/{name}", f"{masks}/{found[stem.lower()]}"))
    return rows


@datamodule
class CityscapesDataModule(SegmentationDataModule):
    """Trains on scaled crops and evaluates on whole pictures, so that its mIoU is the benchmark's."""

    demo_defaults: ClassVar[dict[str, Any]] = {"crop_shape": (48, 96), "scale_range": (0.75, 1.5)}
    augmentations: ClassVar[Recipe] = (RandomFlip(), ColorJitter(0.5, (0.8, 1.2), (0.8, 1.2), (0.8, 1.2)))

    num_classes: Literal[19, 20] = Field(
        default=19, description="19: the publisher's train ids, with void 255. 20: ModelZoo's, one higher, with void 0."
    )
    crop_shape: tuple[Count, Count] | None = Field(
        default=(512, 1024), description="Train on random patches of [H, W]."
    )
    scale_range: tuple[Positive, Positive] | None = Field(
        default=(0.5, 2.0),
        description="Enlarge each training picture by a random factor in this range before the crop.",
    )

    @property
    def class_names(self) -> list[str]:
        return ["void"] * (self.num_classes - len(CLASSES)) + [name for _, name, _ in CLASSES]

    def build_source(self, split: Split) -> Cityscapes:
        if split == "test":
            raise DataError("Cityscapes publishes no labels for its test split. Use stage=validate or stage=predict.")
        if self.val_roots and self.val_fraction:
            raise ConfigError("Set val_data_dir or val_fraction, not both.")
        held_out = self.val_fraction is not None and split != "predict" and not self.val_roots
        folder = "test" if split == "predict" else "train" if held_out else split
        roots = (split == "val" and self.val_roots) or self.roots
        rows = [row for root in roots for row in _list(root, folder, labelled=split != "predict")]
        if held_out:
            held = holdout([row[0] for row in rows], self.val_fraction or 0.0, self.split_seed)
            rows = [row for row, validates in zip(rows, held, strict=True) if validates == (split == "val")]
        return Cityscapes(rows, self.decoder, self.num_classes)

    def write_demo(self, folder: Path) -> None:
        """Blocks of every class, in about its colour, between sky and road."""
        random, colors = np.random.default_rng(0), np.zeros((max(_IDS) + 1, 3))
        colors[_IDS] = [color for _, _, color in CLASSES]
        for split, city, count in (
            ("train", "aachen", 96),
            ("train", "bochum", 96),
            ("val", "lindau", 24),
            ("test", "berlin", 8),
        ):
            for kind in ("leftImg8bit", "gtFine"):
                (folder / kind / split / city).mkdir(parents=True)
            for number in range(count):
                mask = Image.new("L", (128, 64), 23)
                pen = ImageDraw.Draw(mask)
                pen.rectangle((0, int(random.integers(24, 40)), 128, 64), 7)
                for label_id in random.permutation(_IDS)[:12].tolist():
                    x, y, width, height = random.integers((-8, -4, 14, 12), (120, 52, 34, 28)).tolist()
                    pen.rectangle((x, y, x + width, y + height), label_id)
                pen.rectangle((40, 60, 88, 64), 1)  # The car's own bonnet, which is void.
                name = f"{split}/{city}/{city}_{number:06}_000019"
                Image.fromarray(grainy(colors[np.asarray(mask)], random)).save(folder / "leftImg8bit" / (name + _IMAGE))
                (Image.new("L", mask.size) if split == "test" else mask).save(folder / "gtFine" / (name + _MASK))
