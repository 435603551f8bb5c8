"""MNIST (LeCun, Cortes and Burges): 70,000 grey handwritten digits of 28x28 pixels."""

import gzip
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from datamodules.classification.packed import Pack, PackedDataModule, demo_images
from datamodules.core.manifest import Listing, ManifestBuilder
from datamodules.core.manifest.listing import name_of, parent_of
from datamodules.core.schema import Share, datamodule
from datamodules.core.source import Split
from datamodules.core.storage import storage
from datamodules.core.storage.compression import decompressing
from datamodules.errors import DataError, reading
from datamodules.imaging.augment.fields import Size, changed
from datamodules.imaging.decode.bands import PixelFormat
from datamodules.imaging.depth import Depth
from datamodules.imaging.labelled.module import Mean, Std
from datamodules.imaging.source import Pixels

_HALVES: dict[str, Split] = {"train": "train", "t10k": "test"}
_NAME = re.compile(r"(train|t10k)-(images[-.]idx3|labels[-.]idx1)-ubyte(\.gz)?")


def _read_idx(path: Path, axes: int, limit: int) -> Pixels:
    """An IDX file of unsigned bytes: two zeros, the type, the number of axes, their sizes, and the values."""
    with reading(path), storage.open(path) as stored:
        file = decompressing(stored)
        if file.read(4) != bytes([0, 0, 8, axes]):
            raise DataError(f"{path} is not an IDX file of bytes with {axes} axes.")
        if (size := math.prod(shape := struct.unpack(f">{axes}I", file.read(4 * axes)))) > limit:
            raise DataError(f"{path} claims {size:,} values, more than max_pixels={limit}.")
        if len(data := file.read(size + 1)) != size:
            raise DataError(f"{path} is damaged: it does not hold the {size:,} values that its header gives.")
        return np.frombuffer(data, np.uint8).reshape(shape)


def _copies(files: Listing) -> list[str]:
    """Its files. Fashion-MNIST's and others' have the same names, so torchvision's folder for MNIST comes first."""
    paths = sorted(path for path in files.files if _NAME.fullmatch(name_of(path)))
    own = [path for path in paths if "mnist" in path.lower().split("/")]
    return own or [path for path in paths if not re.search(r"(fashion|[keq])[-_]?mnist", parent_of(path).lower())]


@datamodule
class MNISTDataModule(PackedDataModule):
    """One channel, not augmented unless asked.

    {train,t10k}-{images-idx3,labels-idx1}-ubyte[.gz], in `data_dir` or below it, such as in torchvision's MNIST/raw/
    """

    channels: ClassVar[int] = 1

    image_size: Size = changed(PackedDataModule, "image_size", 28)
    hflip_prob: Share = changed(PackedDataModule, "hflip_prob", 0.0)
    mean: Mean = changed(PackedDataModule, "mean", 0.1307)
    std: Std = changed(PackedDataModule, "std", 0.3081)

    @property
    def depth(self) -> Depth:
        return Depth(PixelFormat(1), 255)

    def fetch(self, folder: Path) -> None:
        from torchvision.datasets import MNIST  # noqa: PLC0415

        MNIST(folder, download=True)

    def has_files(self, files: Listing) -> bool:
        return len({name_of(path)[:10] for path in _copies(files)}) == 4

    def packs(self, files: Listing, found: ManifestBuilder) -> Iterator[Pack]:
        found.classes += map(str, range(10))
        copies = _copies(files)
        for half, split in _HALVES.items():
            images, labels = (
                min((path for path in copies if name_of(path).startswith(f"{half}-{kind}")), key=len)
                for kind in ("images", "labels")
            )
            found.use(labels)
            pixels = _read_idx(files.location(images), 3, self.max_pixels)[..., None]
            yield Pack(images, half, split, pixels, _read_idx(files.location(labels), 1, self.max_pixels))

    def write_demo(self, folder: Path) -> None:
        for half, split in _HALVES.items():
            images, labels = demo_images(split, 28, "L")
            for kind, values in (("images", images[..., 0]), ("labels", labels)):
                header = bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape)
                (folder / f"{half}-{kind}-idx{values.ndim}-ubyte.gz").write_bytes(
                    gzip.compress(header + values.tobytes())
                )
