"""Pictures sorted into a folder for each class."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from datamodules.core.files import child, find_files, subfolders
from datamodules.core.holdout import holdout
from datamodules.core.schema import Count, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.imaging.decode import IMAGE_ENDINGS, Decoder
from datamodules.imaging.fixed import within
from datamodules.imaging.module import ImageDataModule
from datamodules.imaging.source import FileSource, Record

_HOLDOUT = 0.1


class Listing(NamedTuple):
    names: list[str]
    paths: list[str]
    labels: NDArray[np.int64]

    def where(self, chosen: NDArray[np.bool_]) -> "Listing":
        rows = np.flatnonzero(chosen).tolist()
        return Listing([self.names[row] for row in rows], [self.paths[row] for row in rows], self.labels[chosen])


class Photographs(FileSource):
    def __init__(self, listing: Listing, decoder: Decoder, max_side: int | None) -> None:
        super().__init__(listing.names, listing.paths, settings=(decoder, max_side))
        self.labels, self.photographs = listing.labels, max_side is None
        self._decoder, self._max_side = decoder, max_side

    def read(self, record: int) -> Record:
        picture = self._decoder.photograph(self.files(record)[0])
        return Record(picture if self._max_side is None else within(picture, self._max_side))


def _list(folders: Sequence[Path], classes: Sequence[str]) -> Listing:
    names, paths, labels = [], [], []
    numbers = {name: number for number, name in enumerate(classes)}
    for folder in folders:
        for name in find_files(folder, IMAGE_ENDINGS):
            group, inside, _ = name.partition("/")
            if not inside:
                raise DataError(f"{folder / name} is in no class folder, so it has no label. Move it into one.")
            if group not in numbers:
                raise DataError(f"{folder / group} is not one of the training classes. Rename or remove it.")
            names.append(name)
            paths.append(f"{folder}/{name}")
            labels.append(numbers[group])
    return Listing(names, paths, np.array(labels, np.int64))


@datamodule
class FolderDataModule(ImageDataModule):
    """`data_dir/{train,val,test}/<class>/`, or class folders alone. The training classes number every split."""

    max_side: Count | None = Field(
        default=None, description="Shrink larger pictures to this longer side once, so that more fit the cache."
    )

    @property
    def class_names(self) -> list[str]:
        def find() -> list[str]:
            return sorted({name for folder in self._folders("train") or self.roots for name in subfolders(folder)})

        return list(self.remember("classes", find))

    def _folders(self, name: str) -> list[Path]:
        return [folder for root in self.roots if (folder := child(root, name))]

    def build_source(self, split: Split) -> Photographs:
        return Photographs(self._listing(split), self.decoder, self.max_side)

    def _listing(self, split: Split) -> Listing:
        if split in ("test", "predict"):
            tests = self._folders("test")
            if not tests and split == "test":
                raise MissingDataError(f"{self.data_dir} has no 'test' folder. Use stage=validate.")
            return _list(tests, self.class_names) if tests else self._listing("val")
        if self.val_roots and self.val_fraction:
            raise ConfigError("Set val_data_dir or val_fraction, not both.")
        given = self.val_roots or (self._folders("val") if self.val_fraction is None else [])
        if given and split == "val":
            return _list(given, self.class_names)
        listing = _list(self._folders("train") or self.roots, self.class_names)
        if given:
            return listing
        fraction = _HOLDOUT if self.val_fraction is None else self.val_fraction
        return listing.where(holdout(listing.names, fraction, self.split_seed, listing.labels) == (split == "val"))
