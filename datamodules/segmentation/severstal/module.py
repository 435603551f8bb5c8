"""Severstal's steel defects (Kaggle, 2019): 256x1600 grey pictures, with run-length masks in a table.

Download it from kaggle.com/c/severstal-steel-defect-detection:

train.csv, with the columns ImageId, ClassId and EncodedPixels, or the older ImageId_ClassId and EncodedPixels
{train,test}_images/<name>.jpg
"""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from PIL import Image
from pydantic import Field

from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.listing import joined, parent_of
from datamodules.core.manifest.roots import Root
from datamodules.core.manifest.strings import Strings
from datamodules.core.order.rng import key
from datamodules.core.schema import Count, Share, datamodule
from datamodules.core.source import Split
from datamodules.core.storage import storage
from datamodules.core.table import read_table
from datamodules.errors import DataError, MissingDataError, NoLabelsError
from datamodules.imaging.augment.geometric import RandomFlip
from datamodules.imaging.augment.recipe import Recipe
from datamodules.imaging.decode.decoder import Decoder, MaskHeader
from datamodules.imaging.files import images_below
from datamodules.imaging.source import Pixels
from datamodules.segmentation.demo import scene
from datamodules.segmentation.module import MILD_JITTER, Limit, SegmentationDataModule
from datamodules.segmentation.samples.labels import PLAIN, Labeling
from datamodules.segmentation.samples.pairs import ImageFormat, Pairs, rows_of
from datamodules.segmentation.severstal.rle import encode_runs, is_empty, paint_runs
from datamodules.segmentation.severstal.submission import DEFECTS, write_submission

log = logging.getLogger("datamodules")
_CLASS = re.compile(r"0*([1-4])(?:[.,]0+)?")
_REMEDY = "Set data_dir to the unpacked download, which holds train.csv and train_images."


Defects = list[tuple[str, str]]
"""For each class in turn: where the table gives an image's runs, and their code. Both are empty if it has none."""


class Sheets(Pairs):
    def __init__(self, records: Manifest, decoder: Decoder, image_format: ImageFormat, labeling: Labeling) -> None:
        defects = [defect for own in records.column("defects") for defect in own]
        codes = [code.replace("\0", "?") for _, code in defects]
        self._places, self._codes, self._digest = Strings(place for place, _ in defects), Strings(codes), key(*codes)
        super().__init__(rows_of(records), decoder, image_format, labeling, self._digest)
        self._each = len(labeling.classes) - 1

    def label_digests(self) -> list[int]:
        return [self._digest]

    def stored_mask(self, record: int) -> tuple[Pixels, MaskHeader]:
        mask = np.zeros(self.stored_shape(record), np.uint8)
        for label, at in enumerate(range(record * self._each, (record + 1) * self._each), 1):
            paint_runs(self._codes[at], label, mask, self._places[at])
        return mask[:, :, None], PLAIN


def _read_defects(
    files: Listing, found: ManifestBuilder, table: str, folder: str, wanted: Sequence[int]
) -> dict[str, Defects]:
    """By path, in the table's order: the images that have one of the `wanted` defects."""
    paths = {path.lower(): path for path in (*images_below(files, folder), *files.excluded)}
    runs: dict[str, dict[int, tuple[str, str]]] = {}
    layouts = ("ImageId", "ClassId", "EncodedPixels"), ("ImageId_ClassId", "EncodedPixels")
    for line, row in read_table(files.location(table), *layouts):
        if is_empty(code := row["EncodedPixels"]):
            continue
        image, number = (
            (row["ImageId"], row["ClassId"]) if "ClassId" in row else row["ImageId_ClassId"].rpartition("_")[::2]
        )
        place, path = f"{files.location(table)}, line {line} ({image})", joined(folder, image)
        with found.reading("train"):
            if not (match := _CLASS.fullmatch(number)):
                raise DataError(f"{place}: the class is '{number}', not 1, 2, 3 or 4.")
            if (defect := int(match[1])) not in wanted or files.excludes(path := paths.get(path.lower(), path)):
                continue
            if path not in files.files:
                raise MissingDataError(f"{place}: {files.location(path)} does not exist.")
            earlier = runs.setdefault(path, {}).setdefault(defect, (place, code))
            if earlier[1] != code:
                raise DataError(f"{place}: class {defect} already has other runs, in {earlier[0]}. Keep one row.")
    if not runs:
        classes = " or ".join(map(str, wanted))
        raise DataError(f"{files.location(table)} has no runs for class {classes}. Check class_id and the table.")
    return {path: [own.get(defect, ("", "")) for defect in wanted] for path, own in runs.items()}


@datamodule
class SeverstalDataModule(SegmentationDataModule):
    """One kind of defect against the background, or all four."""

    augmentations: ClassVar[Recipe] = (RandomFlip(0.5, 0.5), MILD_JITTER)

    class_id: Annotated[Count, Field(le=4)] | None = Field(
        default=3, description="The defect to find, from 1 to 4. Null: all four, as classes 1 to 4."
    )
    train_test_split: Share = Field(
        default=0.85, description="The share of the table's rows, from its top, that trains. The rest validates."
    )
    include_negatives: bool = Field(
        default=False, description="Add the pictures without that defect, shared out in the same proportion."
    )
    max_image_shape: Limit = Field(
        default=(256, 1600), description="Resize to at most this [H, W], and repeat the picture to fill `image_shape`."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_classes(self.infer_num_classes(), f"class_id={self.class_id}")

    @property
    def _defects(self) -> tuple[int, ...]:
        return DEFECTS if self.class_id is None else (self.class_id,)

    def infer_num_classes(self) -> int:
        return 1 + len(self._defects)

    @property
    def class_names(self) -> list[str]:
        return ["background", *(f"defect {defect}" for defect in self._defects)]

    @property
    def customary_holdout(self) -> str:
        return f"train_test_split={self.train_test_split}"

    @property
    def val_roots(self) -> list[Path]:
        """Empty if `val_data_dir` is the same download as `data_dir`, as in ModelZoo's params. It is split as usual."""

        def tables(roots: list[Path]) -> set[int]:
            listings = (Listing(Root(root)) for root in roots)
            return {storage.digest(each.location(each.locate("", "train.csv", _REMEDY))) for each in listings}

        roots = super().val_roots
        apart = bool(roots) and self.remember("apart", lambda: tables(roots) != tables(self.roots))
        return roots if apart else []

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        found.expected = "Severstal's images are in train_images and test_images."
        with found.reading("train"):
            self._add_labelled(files, found)
        with suppress(MissingDataError):
            folder = files.locate("", "test_images", _REMEDY)
            for path in images_below(files, folder):
                found.add(path, key=path[len(folder) + 1 :], split="test")

    def _add_labelled(self, files: Listing, found: ManifestBuilder) -> None:
        found.use(table := files.locate("", "train.csv", _REMEDY))
        folder = files.locate(parent_of(table), "train_images", _REMEDY)
        images = images_below(files, folder)
        found.leave_out(images, "without that defect, which include_negatives adds")
        positives = _read_defects(files, found, table, folder, self._defects)
        negatives = {path: [("", "")] * len(self._defects) for path in images if path not in positives}
        if negatives and not self.include_negatives:
            log.info(
                "As in ModelZoo, the %d images with that defect are used. include_negatives=true adds the other %d.",
                *(len(positives), len(negatives)),
            )
        # Each kind is divided on its own, so that adding the negatives moves no other picture.
        for stratum, kind in enumerate([positives, negatives][: 1 + self.include_negatives]):
            cut = math.floor(self.train_test_split * len(kind))
            for number, (path, defects) in enumerate(kind.items()):
                name = path[len(folder) + 1 :]
                own: dict[str, Any] = {"public_id": name.lower(), "stratum": stratum, "validates": number >= cut}
                found.add(path, key=name, split="train", defects=defects, **own)

    def build_pairs(self, split: Split) -> Pairs:
        if split == "test":
            raise NoLabelsError(
                "Severstal publishes no labels for its test split. Use stage=validate or stage=predict."
            )
        labeling = self.labeling({k: k for k in range(self.class_count)}, "")
        if split == "predict":
            return self.pairs(split, 1, labeling)
        return Sheets(self.records(split), self.decoder, self.image_format(1), labeling)

    def save_predictions(self, folder: Path, maps: Iterable[tuple[str, Pixels]]) -> None:
        sample = None
        with suppress(MissingDataError):
            files = Listing(Root(self.roots[0]))
            sample = files.location(files.locate("", "sample_submission.csv", _REMEDY))
        write_submission(folder / "submission.csv", maps, self._defects, sample)

    def write_demo(self, folder: Path) -> None:
        """Stains of four shades on grey strips."""
        random, shades = np.random.default_rng(0), [(value,) * 3 for value in (120, 15, 65, 235, 175)]
        lines = ["ImageId,ClassId,EncodedPixels"]
        for part, count in (("train_images", 240), ("test_images", 8)):
            (folder / part).mkdir()
            for number in range(count):
                defects = [defect for defect in DEFECTS if number % 6 and random.random() < 0.6]
                (image, mask), name = scene(random, (32, 160), shades, defects * 2), f"{key(part, number):016x}"[-9:]
                Image.fromarray(image[:, :, [0, 0, 0]]).save(folder / part / f"{name}.jpg", quality=90)
                if part == "train_images":
                    lines += [f"{name}.jpg,{k},{encode_runs(mask == k)}" for k in defects if (mask == k).any()]
        (folder / "train.csv").write_text("\n".join([*lines, ""]), encoding="utf-8")
