"""Sources of pictures with masks, and the fixed work on them that comes before the cache."""

import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from datamodules.core.manifest import Manifest
from datamodules.core.order.rng import key
from datamodules.core.storage import storage
from datamodules.core.workers.parallel import parallel_map
from datamodules.errors import DataError
from datamodules.imaging.decode.bands import Gaps, PixelFormat
from datamodules.imaging.decode.decoder import Decoder, MaskHeader
from datamodules.imaging.decode.tiff import Tiff
from datamodules.imaging.depth import Depth, spread
from datamodules.imaging.render.resize import resized, whole
from datamodules.imaging.source import Box, FileSource, Lazy, Pixels, Record
from datamodules.segmentation.samples.labels import CANNOT_MARK_VOID, Labeling

Row = tuple[str, ...]
"""A record's name, its picture's path and, if it has one, its mask's path."""
_SAMPLED_SIDE = 1024


class Masked(FileSource):
    """A source of whole pictures or volumes that can also give a record's size or mask alone."""

    @abstractmethod
    def shape(self, record: int) -> tuple[int, ...]:
        """The size of what `read` gives, without the channels."""

    @abstractmethod
    def label_map(self, record: int) -> Pixels:
        """The class indices that `read` gives."""

    @abstractmethod
    def as_stored(self, record: int, labels: Pixels) -> Pixels:
        """A map of `shape`, in the geometry of the record's file."""

    def label_digests(self) -> Iterable[int]:
        """Hashes of the files that hold the labels."""
        return parallel_map(storage.digest, list(dict.fromkeys(self._columns[-1])))


def rows_of(records: Manifest) -> list[Row]:
    masks = records.column("mask").tolist()
    return [tuple(filter(None, row)) for row in zip(records.keys, records.locations, masks, strict=True)]


def nearest(old: int, new: int) -> Pixels:
    """For each of `new` cells along an axis, the one of `old` cells that is under its centre."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def rescaled(labels: Pixels, shape: Sequence[int]) -> Pixels:
    """An array with its first axes resized to `shape`, by the value at each cell's centre."""
    for axis, (old, new) in enumerate(zip(labels.shape, shape, strict=False)):
        if old != new:
            labels = labels.take(nearest(old, new), axis)
    return labels


@dataclass(frozen=True)
class ImageFormat:
    """What every picture of a split is made into: resized to `size` but at most `most`, then repeated up to `size`."""

    channels: int
    size: tuple[int, int] | None = None
    most: tuple[int, int] | None = None
    dtype: str = "uint8"
    bands: tuple[int, ...] | None = None
    marks_gaps: bool = False

    def tile(self, size: tuple[int, int]) -> tuple[int, int]:
        return size if self.most is None else (min(size[0], self.most[0]), min(size[1], self.most[1]))

    def fitted(self, picture: Pixels | Lazy, *, labels: bool = False) -> Pixels | Lazy:
        if self.size is None:
            return picture
        tile = self.tile(self.size)
        if picture.shape[:2] != tile:
            picture = resized(picture, tile, labels=labels, cubic=True)
        if tile == self.size:
            return picture
        return np.pad(whole(picture), ((0, self.size[0] - tile[0]), (0, self.size[1] - tile[1]), (0, 0)), "wrap")

    def convert(self, pixels: Pixels, path: str, no_data: float | None = None) -> tuple[Pixels, Gaps | None]:
        pixel_format = PixelFormat(self.channels, self.dtype, self.bands)
        return pixel_format.convert(pixels, path, no_data, marks_gaps=self.marks_gaps)


class _Deferred:
    """A picture that `part` makes, a box at a time. Threads that want all of it at the same time share one copy."""

    def __init__(self, shape: tuple[int, ...], part: Callable[[Box], Pixels]) -> None:
        self.shape, self._part = shape, part
        self._lock = threading.Lock()
        self._whole: Callable[[], Pixels | None] = lambda: None

    def decode(self, box: Box) -> tuple[Pixels, int, int]:
        if box != (0, 0, *self.shape[:2]):
            return self._part(box), box[0], box[1]
        with self._lock:
            if (pixels := self._whole()) is None:
                self._whole = weakref.ref(pixels := self._part(box))
        return pixels, 0, 0


class _TiffImage:
    """A TIFF in a dataset's format. The gaps of the last box are kept, since its mask asks for them next."""

    def __init__(self, tiff: Tiff, image_format: ImageFormat, path: str) -> None:
        self._tiff, self._format, self._path = tiff, image_format, path
        self._last: tuple[Box | None, Gaps | None] = None, None

    def pixels(self, box: Box) -> Pixels:
        return self._convert(box)[0]

    def gaps(self, box: Box) -> Gaps | None:
        last_box, gaps = self._last
        return gaps if box == last_box else self._convert(box)[1]

    def _convert(self, box: Box) -> tuple[Pixels, Gaps | None]:
        pixels, gaps = self._format.convert(self._tiff.decode(box)[0], self._path, self._tiff.no_data)
        self._last = box, gaps
        return pixels, gaps


def _cut(picture: Pixels | Lazy, box: Box) -> Pixels:
    pixels, top, left = (picture, 0, 0) if isinstance(picture, np.ndarray) else picture.decode(box)
    return np.ascontiguousarray(pixels[box[0] - top : box[2] - top, box[1] - left : box[3] - left])


class Pairs(Masked):
    """Picture files, each with a mask file unless `labeling` is None. Other containers override `stored_*`."""

    def __init__(
        self,
        rows: Sequence[Row],
        decoder: Decoder,
        image_format: ImageFormat,
        labeling: Labeling | None,
        settings: object = None,
    ) -> None:
        rows = rows if labeling is not None else [row[:2] for row in rows]
        super().__init__(
            *(list(zip(*rows, strict=True)) or [(), ()]), settings=(decoder, image_format, labeling, settings)
        )
        self.decoder, self.format, self.labeling = decoder, image_format, labeling
        self.channels, self.dtype = image_format.channels, np.dtype(image_format.dtype)
        self.mask_dtype = None if labeling is None else labeling.dtype

    @cached_property
    def label_fingerprint(self) -> str:
        return "" if self.labeling is None else f"{key(self.labeling.meaning, *self.label_digests()):x}"

    def stored_shape(self, record: int) -> tuple[int, int]:
        return self.decoder.outline(self.files(record)[0])[:2]

    def stored_picture(self, record: int) -> Pixels | Lazy:
        return self.decoder.bands(self.files(record)[0])

    def stored_mask(self, record: int) -> tuple[Pixels | Lazy, MaskHeader]:
        return self.decoder.mask(self.files(record)[-1])

    def origin(self, record: int) -> Sequence[str]:
        """What errors call the picture, which is first, and the mask, which is last."""
        return self.files(record)

    def read(self, record: int) -> Record:
        origin, picture = self.origin(record), self.stored_picture(record)
        image: Pixels | Lazy
        if isinstance(picture, Tiff):
            tiff = _TiffImage(picture, self.format, origin[0])
            image, gaps = _Deferred((*picture.shape[:2], self.channels), tiff.pixels), None
        else:
            stored = picture if isinstance(picture, np.ndarray) else whole(picture)
            image, gaps = self.format.convert(stored, origin[0])
        if self.labeling is None:
            return Record(self.format.fitted(image))
        mask = labels = self._classes(record)
        if mask.shape[:2] != picture.shape[:2]:
            sizes = ["x".join(map(str, each.shape[:2])) for each in (picture, mask)]
            raise DataError(f"{origin[0]} is {sizes[0]}, but its mask {origin[-1]} is {sizes[1]}.")
        if isinstance(picture, Tiff) and (picture.no_data is not None or picture.dtype.kind == "f"):
            mask = _Deferred(labels.shape, lambda box: self._voided(_cut(labels, box), tiff.gaps(box), origin[0]))
        elif gaps is not None:
            mask = self._voided(whole(labels), gaps, origin[0])
        return Record(self.format.fitted(image), self.format.fitted(mask, labels=True))

    def _voided(self, labels: Pixels, gaps: Gaps | None, path: str) -> Pixels:
        """Nothing can be learnt or scored where the image has no data."""
        assert self.labeling is not None
        if gaps is None or not gaps.any():
            return labels
        if self.labeling.void is None:
            raise DataError(f"{path} has pixels without data, whose labels are void. {CANNOT_MARK_VOID}")
        return np.where(gaps[:, :, None], self.labeling.void, labels)

    def _classes(self, record: int) -> Pixels | Lazy:
        assert self.labeling is not None
        mask, header = self.stored_mask(record)
        classes = partial(self.labeling, path=self.origin(record)[-1], header=header)
        # Alpha, and the range of floats under a threshold, are judged on the whole file.
        if isinstance(mask, Tiff) and not header.alpha and (mask.dtype.kind != "f" or self.labeling.threshold is None):
            return _Deferred((*mask.shape[:2], 1), lambda box: classes(_cut(mask, box), top=box[0], left=box[1]))
        return classes(whole(mask))

    def shape(self, record: int) -> tuple[int, ...]:
        return self.format.size or self.stored_shape(record)

    def label_map(self, record: int) -> Pixels:
        may_have_gaps = self.dtype == np.float32 or self.files(record)[0].lower().endswith((".tif", ".tiff"))
        if may_have_gaps and (mask := self.read(record).mask) is not None:
            return whole(mask)
        return whole(self.format.fitted(self._classes(record), labels=True))

    def depth(self) -> Depth:
        """The range that the middles of a few pictures use as they are stored, since resizing overshoots it."""
        highest = 0.0
        for record in spread(len(self)):
            with suppress(DataError):  # It is reported when its batch is read.
                height, width = (picture := self.stored_picture(record)).shape[:2]
                top, left = max(height - _SAMPLED_SIDE, 0) // 2, max(width - _SAMPLED_SIDE, 0) // 2
                middle = _cut(picture, (top, left, height - top, width - left))
                no_data = picture.no_data if isinstance(picture, Tiff) else None
                highest = max(highest, float(self.format.convert(middle, self.origin(record)[0], no_data)[0].max()))
        return Depth.up_to(PixelFormat(self.channels, self.format.dtype), highest)

    def as_stored(self, record: int, labels: Pixels) -> Pixels:
        if self.format.size is None:
            return labels
        height, width = self.format.tile(self.format.size)
        return rescaled(labels[:height, :width], self.stored_shape(record))
