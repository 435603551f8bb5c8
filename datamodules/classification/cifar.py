"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009): 60,000 colour images of 32x32 pixels."""

import hashlib
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from datamodules.classification.packed import Pack, PackedDataModule, demo_images
from datamodules.core.manifest import Listing, ManifestBuilder
from datamodules.core.manifest.listing import joined, name_of, parent_of
from datamodules.core.schema import Whole, datamodule
from datamodules.core.source import Split
from datamodules.core.storage import storage
from datamodules.errors import DataError, MissingDataError, reading
from datamodules.imaging.augment.fields import Size, changed
from datamodules.imaging.labelled.module import Mean, Std

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
_LARGEST_FILE = 200 << 20


@datamodule
class CIFAR10DataModule(PackedDataModule):
    """Random crops with 4 pixels of padding, and mirrors (He 2015).

    cifar-10-batches-py/ or cifar-10-batches-bin/, or the .tar.gz of either

    They are at cs.toronto.edu/~kriz/cifar.html. A pickle is read only if its checksum is the publisher's.
    """

    title: ClassVar[str] = "cifar-10"
    names_file: ClassVar[str] = "batches.meta.txt"
    label_bytes: ClassVar[int] = 1

    image_size: Size = changed(PackedDataModule, "image_size", 32)
    crop_padding: Whole = changed(PackedDataModule, "crop_padding", 4)
    mean: Mean = changed(PackedDataModule, "mean", (0.4914, 0.4822, 0.4465))
    std: Std = changed(PackedDataModule, "std", (0.2470, 0.2435, 0.2616))

    @property
    def _publisher(self) -> Any:
        """torchvision's class, which has the address, the files' names and their checksums."""
        from torchvision import datasets  # noqa: PLC0415

        return getattr(datasets, self.title.upper().replace("-", ""))

    def fetch(self, folder: Path) -> None:
        from torchvision.datasets.utils import download_and_extract_archive  # noqa: PLC0415

        publisher = self._publisher
        download_and_extract_archive(publisher.url, folder, filename=publisher.filename, md5=publisher.tgz_md5)

    def _parts(self) -> dict[str, Split]:
        numbered = [f"data_batch_{number}" for number in range(1, 6)]
        return {**dict.fromkeys(numbered, "train"), "test_batch": "test"}

    def _paths(self, files: Listing) -> dict[str, str]:
        """By name, the files in the folder that holds the first training file."""
        first = next(iter(self._parts()))
        starts = (parent_of(path) for path in sorted(files.files) if name_of(path) in (f"{first}.bin", first))
        folder = next(starts, None)
        return {} if folder is None else {name: joined(folder, name) for name in files.names_in(folder)}

    def has_files(self, files: Listing) -> bool:
        return bool(self._paths(files))

    def _unpickled(self, name: str, data: bytes, place: Path) -> dict[str, Any]:
        publisher, meta = self._publisher, self._publisher.meta
        checksums = dict([*publisher.train_list, *publisher.test_list, (meta["filename"], meta["md5"])])
        if hashlib.md5(data, usedforsecurity=False).hexdigest() != checksums[name]:
            raise DataError(
                f"{place}: the checksum of {name} is not the publisher's, and unpickling it could run code. Set "
                "download=true to fetch it again, or use the binary version of the dataset."
            )
        return dict(pickle.load(io.BytesIO(data), encoding="latin1"))

    def packs(self, files: Listing, found: ManifestBuilder) -> Iterator[Pack]:
        parts, paths = self._parts(), self._paths(files)
        binary = f"{next(iter(parts))}.bin" in paths

        def read(name: str) -> tuple[str, bytes]:
            if name not in paths:
                raise MissingDataError(f"{files.root} lacks {name}. Unpack the publisher's archive there again.")
            found.use(paths[name])
            with reading(place := files.location(paths[name])):
                return paths[name], storage.read(place, 0, _LARGEST_FILE)

        if binary:
            found.classes += read(self.names_file)[1].decode(errors="replace").split()
        else:
            path, data = read((meta := self._publisher.meta)["filename"])
            found.classes += self._unpickled(meta["filename"], data, files.location(path))[meta["key"]]
        for part, split in parts.items():
            path, data = read(f"{part}.bin" if binary else part)
            if not binary:
                batch = self._unpickled(part, data, files.location(path))
                pixels, labels = batch["data"], np.array(batch.get("fine_labels") or batch["labels"])
            elif len(data) % (width := self.label_bytes + _PIXELS):
                raise DataError(f"{files.location(path)} is damaged: {part}.bin is not made of {width}-byte records.")
            else:
                rows = np.frombuffer(data, np.uint8).reshape(-1, width)
                pixels, labels = rows[:, self.label_bytes :], rows[:, self.label_bytes - 1]
            images = np.ascontiguousarray(pixels.reshape(-1, *_SHAPE).transpose(0, 2, 3, 1))
            yield Pack(path, part, split, images, labels)

    def write_demo(self, folder: Path) -> None:
        """In the binary format."""
        parts = self._parts()
        for split in ("train", "test"):
            images, labels = demo_images(split, 32, "RGB")
            rows = np.column_stack([*[labels] * self.label_bytes, images.transpose(0, 3, 1, 2).reshape(-1, _PIXELS)])
            names = [part for part in parts if parts[part] == split]
            for name, share in zip(names, np.array_split(rows, len(names)), strict=True):
                (folder / f"{name}.bin").write_bytes(share.tobytes())
        (folder / self.names_file).write_text("\n".join(f"shape_{label}" for label in np.unique(labels)))


@datamodule
class CIFAR100DataModule(CIFAR10DataModule):
    """The 100 fine classes, with random crops with 4 pixels of padding, and mirrors (He 2015).

    cifar-100-python/ or cifar-100-binary/, or the .tar.gz of either

    They are at cs.toronto.edu/~kriz/cifar.html. A pickle is read only if its checksum is the publisher's.
    """

    title: ClassVar[str] = "cifar-100"
    names_file: ClassVar[str] = "fine_label_names.txt"
    label_bytes: ClassVar[int] = 2

    mean: Mean = changed(PackedDataModule, "mean", (0.5071, 0.4865, 0.4409))
    std: Std = changed(PackedDataModule, "std", (0.2673, 0.2564, 0.2762))

    def _parts(self) -> dict[str, Split]:
        return {"train": "train", "test": "test"}

    def write_demo(self, folder: Path) -> None:
        """Defined here too, since the demo's folder is named after the method's class."""
        super().write_demo(folder)
