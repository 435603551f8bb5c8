"""Pictures that Python can already index, such as arrays or a torchvision dataset."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from datamodules.core.manifest import Manifest
from datamodules.core.manifest.strings import Strings
from datamodules.core.schema import datamodule
from datamodules.core.source import LABELLED_SPLITS, Split
from datamodules.errors import ConfigError, DataError, NoLabelsError
from datamodules.imaging.decode.bands import PixelFormat
from datamodules.imaging.depth import Depth
from datamodules.imaging.indexable import Indexable
from datamodules.imaging.labelled.bands import BandsDataModule
from datamodules.imaging.labelled.classes import UNLABELLED
from datamodules.imaging.source import ImageSource, Record

_FOR_DATA_DIR = ("exclude", "table", "max_side")
_FOR_ANY_FILES = ("storage_options", "max_pixels", "full_resolution", "hw_decoder_load")


def _indexed(samples: Any) -> Indexable | None:
    source = samples if samples is None or isinstance(samples, Indexable) else Indexable(samples)
    if source is not None and source.labels is None:
        raise ConfigError("The targets are masks, and classification needs class indices")
    return source


def _numbered_as(train: Indexable, source: Indexable, split: Split) -> Any:
    """A split's labels. Those that were names, or class folders, get the numbers that they have in training."""
    assert source.labels is not None
    if source.numbers:
        names, trained = source.classes, train.classes
    elif set(source.folder_names) & set(train.folder_names):  # Each `ImageFolder` numbers its own folders from 0.
        names, trained = source.folder_names, train.folder_names
    else:
        return source.labels
    numbers = {name: number for number, name in enumerate(trained)}
    if unknown := [names[label] for label in np.unique(source.labels) if names[label] not in numbers]:
        raise DataError(f"{split} has the class '{unknown[0]}', which train lacks.")
    return np.array([numbers.get(name, UNLABELLED) for name in names], np.int64)[source.labels]


Samples = Annotated[Any, AfterValidator(_indexed)]


class ArrayImages(ImageSource):
    """Some of an indexable's samples, under the manifest's class numbers."""

    def __init__(
        self, whole: Indexable, records: Manifest, pixel_format: PixelFormat | None, *, held_out: bool = False
    ) -> None:
        self._whole, self._rows, self.labels = whole, records.optional["part"], records.optional["target"]
        self._is_whole = len(records) == len(whole) and not held_out
        self._format = pixel_format
        if pixel_format is not None:
            self.channels, self.dtype = pixel_format.channels, np.dtype(pixel_format.dtype)

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        return self._whole.name(self._rows.item(index))

    @cached_property
    def fingerprint(self) -> str:
        return self._whole.fingerprint if self._is_whole else super().fingerprint

    def read(self, record: int) -> Record:
        return self._whole.read_as(self._rows.item(record), self._format)


@datamodule
class ArrayDataModule(BandsDataModule):
    """While `train` is set, the samples are those of `train`, `val` and `test`, and not files."""

    train: Samples = Field(
        default=None, description="In place of files: any indexable of (image, class), or a pair of sequences."
    )
    val: Samples = Field(default=None, description="The same, to validate on. Null: a stratified holdout.")
    test: Samples = Field(default=None, description="The same, to test and predict on.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train is None and (self.val is not None or self.test is not None or self.data_dir is None):
            raise ConfigError("Set data_dir to a folder of images, or train to the images themselves.")
        if self.train is not None and (self.data_dir is not None or self.val_data_dir is not None):
            raise ConfigError("Set train, or data_dir and val_data_dir, not both.")
        given = (source for split in LABELLED_SPLITS if (source := getattr(self, split)) is not None)
        if self.needs_labels and any((source.labels == UNLABELLED).any() for source in given):
            raise ConfigError("The samples have no targets. Give (image, class index) pairs, or (images, labels).")
        unused = _FOR_DATA_DIR if getattr(self, "predict_dir", None) else (*_FOR_DATA_DIR, *_FOR_ANY_FILES)
        fields = self.__pydantic_fields__  # type: ignore[attr-defined]
        for name in unused:
            if self.train is not None and name in fields and vars(self)[name] != fields[name].default:
                raise ConfigError(f"{name} is for images in files, and those of train are in none. Remove it.")

    @property
    def roots(self) -> list[Path]:
        return super().roots if self.train is None else []

    def replaced_fields(self) -> dict[str, list[str]]:
        reads_files = self.train is None or getattr(self, "predict_dir", None)
        return super().replaced_fields() | ({} if reads_files else {"train": ["cache_dir", "cache_size"]})

    def reading_notes(self) -> list[str]:
        if self.train is None:
            return super().reading_notes()
        notes = super().reading_notes() or ["Images are read as 8-bit RGB."]
        return [*notes, "The samples are arrays or a dataset's items. Each has the label at its own position."]

    def find_depth(self) -> Depth | None:
        if self.train is None:
            return super().find_depth()
        transformed = self.own_transform("train") is not None or self.own_transform("val") is not None
        depth: Depth | None = self.train.find_depth(
            self.bands, may_be_normalised=not self.has_default_statistics, for_transform=transformed
        )
        return depth

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _indexed(value) if name in LABELLED_SPLITS else value)

    def build_manifest(self) -> Manifest:
        if self.train is None:
            return super().build_manifest()
        given = {split: source for split in LABELLED_SPLITS if (source := getattr(self, split)) is not None}
        if "val" in given and (self.val_fraction or self.folds):
            raise ConfigError(f"Set val or {'folds' if self.folds else 'val_fraction'}, not both.")
        parts, names = [], given["train"].classes
        for split, source in given.items():
            rows, targets = np.arange(len(source)), _numbered_as(given["train"], source, split)
            first = next(number for number, other in enumerate(given.values()) if other.is_over(source))
            part = Manifest.of(list(map(str, rows.tolist())), [split] * len(rows), part=rows, target=targets)
            locations = Strings(f"sample {row}" for row in rows.tolist())
            parts.append(replace(part, locations=locations, identities=rows * len(given) + first))
        manifest = Manifest.join(parts)
        count = int(manifest.optional["target"].max(initial=-1)) + 1
        return replace(manifest, classes=tuple(names if len(names) >= count else map(str, range(count))))

    def build_source(self, split: Split) -> ImageSource:
        if self.train is None or (split == "predict" and self._predict_paths(check=False)):
            return super().build_source(split)
        if split == "test" and self.test is None:
            raise NoLabelsError("There is no test data. Set test, or use stage=validate.")
        records = self.records(split)
        whole = getattr(self, records.splits[0] if len(records) else "train")
        return ArrayImages(whole, records, self.pixel_format, held_out=self.val is None and split in ("train", "val"))
