"""Any indexable of (picture, target) as a source."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from PIL import Image
from torch.utils.data import Subset

from datamodules.errors import DataError, reading
from datamodules.imaging.array_pixels import channels_last, depth_of, in_format
from datamodules.imaging.decode.bands import PixelFormat
from datamodules.imaging.depth import Depth, spread
from datamodules.imaging.source import ImageSource, Record

_PICTURE_KEYS, _TARGET_KEYS = ("image", "img"), ("label", "labels", "target")


def _is_picture(item: Any) -> bool:
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) >= 2


def _by_position(column: Any) -> Any:
    """A pandas column is indexed by its labels, which shuffling and filtering part from its positions."""
    return column.to_numpy() if hasattr(column, "iloc") else column


def _listed_targets(dataset: Any) -> Any:
    """The targets of a dataset whose `__getitem__` is known to take them from a list, or else None."""
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is Subset.__getitem__ and (inner := _listed_targets(dataset.dataset)) is not None:
        return [inner[index] for index in dataset.indices]
    if not getattr(getter, "__module__", "").startswith("torchvision.") or getattr(dataset, "target_transform", None):
        return None
    owner = getattr(getter, "__qualname__", "").partition(".")[0]
    if owner == "DatasetFolder":
        return [target for _, target in dataset.samples]
    return dataset.targets if owner in ("CIFAR10", "MNIST") else None


def _folder_names(dataset: Any) -> list[str]:
    """For torchvision's `ImageFolder` or a `Subset` of one, the folder that each label stands for. Else empty."""
    if isinstance(dataset, Subset):
        return _folder_names(dataset.dataset)
    if not all(hasattr(dataset, name) for name in ("samples", "classes", "root")) or _listed_targets(dataset) is None:
        return []
    examples = {target: path for path, target in dataset.samples}
    folders = dict(enumerate(os.path.join(os.path.expanduser(dataset.root), str(name), "") for name in dataset.classes))
    is_as_scanned = all(
        target in folders and str(path).startswith(folders[target]) for target, path in examples.items()
    )
    return list(dataset.classes) if is_as_scanned else []  # The user may have numbered them anew.


class Indexable(ImageSource):
    """A torchvision dataset, a list of pairs, or a pair of sequences. Targets are classes, or masks.

    Pictures alone have the label -1. Those with more bands or depth than 8-bit RGB keep them.

    Several threads may index it at once. It is not cached, since nothing would tell when it has changed.
    """

    def __init__(self, samples: Any) -> None:
        if hasattr(samples, "iloc") and samples.ndim == 2:
            raise DataError("Give a table's two columns, as in (table.image, table.label).")
        if not hasattr(samples, "__len__"):
            raise DataError(f"A {type(samples).__name__} has no length, so it cannot be shuffled. Make a list of it.")
        columns = isinstance(samples, tuple) and len(samples) == 2 and not isinstance(samples[0], tuple)
        self._given = samples[0] if columns else samples
        self._pictures = _by_position(self._given)
        self._targets = _by_position(samples[1]) if columns else None
        if columns and len(samples[0]) != len(samples[1]):
            raise DataError(f"There are {len(samples[0])} pictures and {len(samples[1])} targets.")
        if len(self) and isinstance(self._pictures[0], str | os.PathLike):
            raise DataError("These are paths, and not images. To read files, use the `table` module with a DataFrame.")
        self._unlabelled = not columns and len(self) > 0 and _is_picture(self._pictures[0])
        self.classes: list[str] = list(map(str, getattr(samples, "classes", ())))
        self.folder_names = [] if columns else _folder_names(samples)
        self.numbers: dict[str, int] = {}
        """If the targets are names: each one's position in `classes`."""
        if self._unlabelled:
            self.labels = np.full(len(self), -1)
        elif len(self) and np.ndim(first := self._pair(0)[1]) >= 2 and np.prod(np.shape(first)) > 1:
            self.mask_dtype = np.uint8
        else:
            targets = list(self._all_targets())
            if targets and isinstance(targets[0], str):
                self.classes = sorted({str(target) for target in targets if isinstance(target, str)})
                self.numbers = {name: number for number, name in enumerate(self.classes)}
            self.labels = np.array([self._label(*entry) for entry in enumerate(targets)], np.int64)

    def __len__(self) -> int:
        return len(self._pictures)

    def is_over(self, other: "Indexable") -> bool:
        """Whether both index the very same pictures."""
        return self._given is other._given

    def _pair(self, index: int) -> tuple[Any, Any]:
        if self._targets is not None:
            return self._pictures[index], self._targets[index]
        pair = item = self._pictures[index]
        if isinstance(item, Mapping):  # As Hugging Face's datasets and MONAI's give.
            pair = [item[key] for key in _PICTURE_KEYS if key in item][:1]
            pair += [item[key] for key in _TARGET_KEYS if key in item][:1]
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DataError(f"{self.name(index)} is a {type(item).__name__}, not a pair of a picture and its target.")
        return pair[0], pair[1]

    def _all_targets(self) -> Any:
        """Each item's own target. A `targets` attribute may be stale, so unknown datasets are read in full."""
        listed = _listed_targets(self._pictures) if self._targets is None else self._targets
        return (self._pair(index)[1] if listed is None else listed[index] for index in range(len(self)))

    def _label(self, index: int, target: Any) -> int:
        """The class of a name, a whole number or a one-hot row."""
        if self.numbers:
            if isinstance(target, str) and target in self.numbers:
                return self.numbers[target]
            raise DataError(f"{self.name(index)} has the target {target!r}, which is not a class's name.")
        value = np.asarray(target)
        if value.dtype.kind in "iubf":
            if value.size == 1 and 0 <= value.item() < 1 << 63 and value.item() % 1 == 0:
                return int(value.item())
            if value.ndim == 1 and np.count_nonzero(value) == 1 and value.max() == 1:
                return int(value.argmax())
        raise DataError(
            f"{self.name(index)} has the target {target!r}, which is not a class's number. For several labels or a "
            "regression, use the `table` module."
        )

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(b"" if self.labels is None else self.labels.tobytes(), seed=len(self))

    def find_depth(
        self, bands: Sequence[int] | None = None, *, may_be_normalised: bool = False, for_transform: bool = False
    ) -> Depth | None:
        """From evenly spaced samples. None for 8-bit photographs."""
        images = {}
        for index in spread(len(self)):
            with suppress(DataError), reading(self.name(index)):  # It is reported when its batch is read.
                picture = self._pictures[index] if self._unlabelled else self._pair(index)[0]
                images[self.name(index)] = channels_last(picture)
        return depth_of(images, bands, may_be_normalised=may_be_normalised, for_transform=for_transform)

    @cached_property
    def _format(self) -> PixelFormat | None:
        return None if (depth := self.find_depth()) is None else depth.format

    @property
    def channels(self) -> int:  # type: ignore[override]
        return 3 if self._format is None else self._format.channels

    @property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        return np.dtype(np.uint8 if self._format is None else self._format.dtype)

    def read(self, record: int) -> Record:
        return self.read_as(record, self._format)

    def read_as(self, record: int, pixel_format: PixelFormat | None) -> Record:
        """A record in the format of another split, or of a checkpoint. None stands for 8-bit RGB."""
        with reading(name := self.name(record)):
            picture, target = (self._pictures[record], None) if self._unlabelled else self._pair(record)
            pixels = in_format(channels_last(picture), pixel_format, name)
            if self.labels is None:
                mask = np.asarray(target)
                if ((labels := mask.astype(np.uint8)) != mask).any():
                    raise ValueError("its mask has values that are not whole numbers from 0 to 255.")
                return Record(pixels, labels[0] if labels.ndim == 3 and len(labels) == 1 else labels)
            if not self._unlabelled and (label := self._label(record, target)) != self.labels[record]:
                raise DataError(
                    f"{name} now has the target {label}, and had {self.labels[record]} when it was given. Assign the "
                    "dataset to the module again after changing it, or use target_transform."
                )
            return Record(pixels)
