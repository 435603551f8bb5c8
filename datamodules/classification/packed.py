"""Datasets whose publishers pack many small images into a few files, such as CIFAR and MNIST."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import Field

from datamodules.classification.module import ClassificationDataModule
from datamodules.core.demo import DEMO
from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.roots import as_list
from datamodules.core.schema import Count, Paths, Share, Whole, datamodule
from datamodules.core.source import Split
from datamodules.core.storage import is_url, located
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.imaging.augment.fields import Ratios, changed
from datamodules.imaging.augment.geometric import RandomShift
from datamodules.imaging.augment.recipe import Normalization, Recipe
from datamodules.imaging.demo import labelled_shapes
from datamodules.imaging.files import images_below
from datamodules.imaging.source import ImageSource, Pixels, Record

_BASE = ClassificationDataModule


class Pack(NamedTuple):
    """The images of one of the publisher's files."""

    path: str
    """The file in the listing."""
    name: str
    """What the publisher calls it, whatever its format."""
    split: Split
    images: Pixels
    """(N, H, W, C)."""
    labels: NDArray[Any]


class PackedImages(ImageSource):
    def __init__(self, records: Manifest, channels: int) -> None:
        self._names, self.labels, self.channels = records.keys, records.optional["target"], channels
        images = records.column("image").tolist()
        self._images = np.stack(images) if images else np.zeros(0, np.uint8)

    def __len__(self) -> int:
        return len(self._names)

    def name(self, index: int) -> str:
        return self._names[index]

    @cached_property
    def identity(self) -> str:
        return f"{self._images.shape} {xxhash.xxh3_128_hexdigest(self._images.data)}"

    def read(self, record: int) -> Record:
        return Record(self._images[record])


def demo_images(split: str, side: int, mode: str) -> tuple[Pixels, NDArray[np.uint8]]:
    """The demo shapes, at one size, and their classes."""
    shapes = [
        (name, picture) for own, name, _, picture, _ in labelled_shapes() if (own == "train") == (split == "train")
    ]
    images = np.stack([np.atleast_3d(np.asarray(picture.resize((side, side)).convert(mode))) for _, picture in shapes])
    return images, np.unique([name for name, _ in shapes], return_inverse=True)[1].astype(np.uint8)


@datamodule
class PackedDataModule(ClassificationDataModule):
    """A dataset writes `packs` and `fetch`. A tenth of each class validates, and the publisher's test set tests."""

    demo_defaults: ClassVar[dict[str, Any]] = {"batch_size": 32}
    demo_epochs: ClassVar[int] = 6
    channels: ClassVar[int] = 3

    download: bool = Field(default=False, description="Fetch the files into `data_dir` through torchvision, if needed.")
    predict_dir: Paths | None = Field(default=None, description="Image files to predict on. Null: the test set.")
    crop_padding: Whole = Field(default=0, description="Train on random crops of the image padded by so many pixels.")
    batch_size: Count = changed(_BASE, "batch_size", 128)
    full_crop: bool = changed(_BASE, "full_crop", True)
    min_area: Share = changed(_BASE, "min_area", 1.0)
    aspect_ratio: Ratios = changed(_BASE, "aspect_ratio", (1.0, 1.0))

    def packs(self, files: Listing, found: ManifestBuilder) -> Iterator[Pack]:
        """Read the publisher's files, and set `found.classes`."""
        raise NotImplementedError

    def has_files(self, files: Listing) -> bool:
        raise NotImplementedError

    def fetch(self, folder: Path) -> None:
        raise NotImplementedError

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_data_dir is not None or (isinstance(self.data_dir, list) and len(self.data_dir) > 1):
            raise ConfigError("This dataset is one set of files. Give one data_dir, and val_fraction or folds.")
        if self.download and is_url(str(as_list(self.data_dir)[0])):
            raise ConfigError("download writes into data_dir, so that must be a local folder.")

    def _is_readable(self) -> bool:
        try:
            return bool(len(self.snapshot().splits.manifest))
        except DataError:
            return False

    def prepare_data(self) -> None:
        """A download that was cut short is made again."""
        self._follow_trainer()
        if self.download and self.data_dir != DEMO and not self.predicts_new_files and not self._is_readable():
            folder = located(as_list(self.data_dir)[0])
            try:
                self.fetch(folder)
            except (OSError, RuntimeError) as error:
                raise DataError(f"Cannot download the dataset into {folder}: {error}") from None
            self._forget()
        super().prepare_data()

    def could_be_data(self, path: Path) -> bool:
        return path.name.endswith((".bin", ".gz", "-ubyte")) or super().could_be_data(path)

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        if found.role == "predict":
            for path in images_below(files):
                found.add(path)
            return
        found.leave_out(files.files)  # Those that are not the publisher's may belong to other datasets.
        if not self.has_files(files):
            error = MissingDataError(f"{files.root} lacks this dataset's files. Set download=true to fetch them.")
            found.fault(error)
            return
        for pack in self.packs(files, found):
            if len(pack.images) != len(pack.labels) or pack.labels.max(initial=0) >= len(found.classes):
                raise DataError(f"{files.location(pack.path)} is damaged: its labels do not fit its images.")
            for row, (image, label) in enumerate(zip(pack.images, pack.labels.tolist(), strict=True)):
                key = f"{pack.name} row {row}"
                found.add(pack.path, key=key, split=pack.split, part=key, image=image, target=label)

    def labelled(self, manifest: Manifest) -> Manifest:
        """Once the publisher's files are found, the faults of other files, such as a damaged archive, do not matter."""
        if not len(manifest):
            raise manifest.faults[0].error
        targets = manifest.column("target").astype(np.int64)
        return super().labelled(replace(manifest, faults=()).with_columns(target=targets))

    def build_source(self, split: Split) -> ImageSource:
        if split == "predict" and self.predict_dir is not None:
            return super().build_source(split)
        return PackedImages(self.records(split), self.channels)

    def normalization(self, source: ImageSource) -> Normalization:
        """Padding is black, as in torchvision's `RandomCrop`."""
        usual = super().normalization(source)
        return replace(usual, fill=np.zeros_like(usual.fill))

    def _recipes(self, split: Split, epoch: int) -> list[Recipe]:
        recipes = super()._recipes(split, epoch)
        if split != "train" or not self.crop_padding or "train" in self._chains:
            return recipes
        return [(resize, RandomShift(self.crop_padding), *others) for resize, *others in recipes]
