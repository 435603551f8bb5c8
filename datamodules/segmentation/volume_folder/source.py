"""A user's volumes and masks as records: in one orientation, resampled, windowed and labelled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from datamodules.core.order.rng import key
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.decode.bands import GAP_MARK, missing_values
from datamodules.imaging.render.resize import whole
from datamodules.imaging.source import Pixels, Record
from datamodules.segmentation.samples.labels import CANNOT_MARK_VOID, Labeling
from datamodules.segmentation.samples.pairs import Masked, Row, nearest, rescaled
from datamodules.segmentation.samples.patches import Ints
from datamodules.segmentation.samples.stamps import Stamps
from datamodules.segmentation.samples.volumes import LazyVolume
from datamodules.segmentation.volume_folder.formats import VolumeFile, open_volume

_SLAB_VOXELS = 1 << 22
Voxels = Callable[[], Pixels]
Part = Callable[[Ints, Ints], Pixels]
"""Makes the box of a volume from a start to a stop."""


@dataclass(frozen=True)
class Preparation:
    """What every volume of a split is made into."""

    channels: int
    dtype: str
    spacing: tuple[float, ...] | None
    window: tuple[float, float] | None
    mask_headers: bool
    """Whether a mask's own header says where its voxels are."""
    max_pixels: int
    marks_gaps: bool
    """Whether missing values become `GAP_MARK`, and not 0."""


def resampled_shape(volume: VolumeFile, spacing: Sequence[float] | None, max_pixels: int) -> tuple[int, ...]:
    if spacing is None:
        return volume.shape
    if volume.spacing is None:
        raise ConfigError(f"spacing is set, but {volume.path} is a .npy file, which has none. Remove it, or use NIfTI.")
    shape = tuple(max(round(side), 1) for side in (volume.shape * volume.spacing / np.array(spacing)).tolist())
    if math.prod(shape) * volume.channels > max_pixels:
        raise DataError(
            f"{volume.path} has voxels of {volume.spacing.round(3).tolist()} mm, so spacing={list(spacing)} would make "
            f"it {list(shape)}, more than max_pixels={max_pixels}."
        )
    return shape


def _placed_mask(image: VolumeFile, mask: VolumeFile, by_header: bool) -> VolumeFile:
    """The mask, once it is known to have the image's voxels. It may be stored in another orientation."""
    if mask.channels != 1:
        raise DataError(f"{mask.path} has {mask.channels} channels. A mask has one, which holds class indices.")
    if not (by_header and image.placed and mask.placed):
        mask = mask.laid_on(image)
    remedy = "If the masks' headers are wrong, and their arrays match the images', set mask_headers=false."
    if mask.shape != image.shape:
        shapes = f"{image.path} has the shape {image.space}, but its mask {mask.path} has {mask.space}"
        raise DataError(f"{shapes}, in another orientation. {remedy}" if mask.space == image.space else f"{shapes}.")
    if image.spacing is not None:
        apart = np.linalg.norm(image.corners() - mask.corners(), axis=1).max()
        if apart > image.spacing.min() / 2:
            raise DataError(
                f"By their headers, {mask.path} lies up to {apart:.3g} mm from {image.path}. Resample it onto the "
                f"image. {remedy}"
            )
    return mask


def _interpolated(
    volume: VolumeFile, voxels: Pixels, fill: float, shape: Sequence[int], start: Ints, stop: Ints
) -> Pixels:
    """A box of the volume once it is resized to `shape`, linearly between the centres of voxels.

    Missing values become `fill` first.
    """
    places = [
        ((np.arange(first, last) + 0.5) * old / new - 0.5).clip(0, old - 1)
        for old, new, first, last in zip(volume.shape, shape, start, stop, strict=True)
    ]
    box = tuple(slice(int(along[0]), math.ceil(along[-1]) + 1) for along in places)
    values = volume.values(voxels[box])
    if (missing := missing_values(values, None)) is not None:
        values = np.where(missing, np.float32(fill), values)
    for axis, along in enumerate(places):
        if volume.shape[axis] != shape[axis]:
            below, above = (
                values.take(each.astype(np.int64) - box[axis].start, axis).astype(np.float32, copy=False)
                for each in (along, np.ceil(along))
            )
            values = below + (above - below) * (along % 1).astype(np.float32).reshape(-1, *[1] * (3 - axis))
    return values


def _nearest(
    convert: Callable[[Pixels], Pixels | None], voxels: Pixels, shape: Sequence[int], start: Ints, stop: Ints
) -> Pixels | None:
    """A box of `convert(voxels)` once it is resized to `shape`, by the nearest voxel. None if `convert` gives that."""
    places = [
        nearest(*sides)[first:last] for *sides, first, last in zip(voxels.shape, shape, start, stop, strict=False)
    ]
    values = convert(voxels[tuple(slice(along[0], along[-1] + 1) for along in places)])
    for axis, along in enumerate(places):
        if values is not None and voxels.shape[axis] != shape[axis]:
            values = values.take(along - along[0], axis)
    return values


def _voxels(file: VolumeFile) -> Voxels:
    """A compressed file is unpacked once. Any other is mapped anew for each box, so that it does not stay open."""
    return cache(file.voxels) if file.compressed else file.voxels


def _by_slabs(part: Part, start: Ints, stop: Ints) -> Pixels:
    """`part`, a few slices at a time, so that its working arrays stay small."""
    step = max(_SLAB_VOXELS // int((stop - start)[1:].prod()), 1)
    out = None
    for at in range(start[0], stop[0], step):
        slab = part(np.array([at, *start[1:]]), np.array([min(at + step, stop[0]), *stop[1:]]))
        if len(slab) == stop[0] - start[0]:
            return slab
        out = np.empty((stop[0] - start[0], *slab.shape[1:]), slab.dtype) if out is None else out
        out[at - start[0] :][:step] = slab
    assert out is not None
    return out


class VolumeFiles(Masked):
    """A record is a tall picture: (slices * rows, columns, channels). An uncompressed file is read only as needed."""

    def __init__(self, rows: Sequence[Row], preparation: Preparation, labeling: Labeling | None) -> None:
        rows = rows if labeling is not None else [row[:2] for row in rows]
        super().__init__(*(list(zip(*rows, strict=True)) or [(), ()]), settings=(preparation, labeling))
        self._how, self._labeling = preparation, labeling
        self._stamps = Stamps(path for row in rows for path in row[1:])
        self.channels, self.dtype = preparation.channels, np.dtype(preparation.dtype)
        self.mask_dtype = None if labeling is None else np.uint8

    @cached_property
    def label_fingerprint(self) -> str:
        if self._labeling is None:
            return ""
        return f"{key(self._labeling.meaning, self._how.mask_headers, *self.label_digests()):x}"

    def image_file(self, record: int) -> VolumeFile:
        return self._open(self.files(record)[0])

    def _open(self, path: str) -> VolumeFile:
        with self._stamps.unchanged(path):
            return open_volume(path, self._how.max_pixels)

    def _shape_of(self, image: VolumeFile) -> tuple[int, ...]:
        return resampled_shape(image, self._how.spacing, self._how.max_pixels)

    def shape(self, record: int) -> tuple[int, ...]:
        return self._shape_of(self.image_file(record))

    def _intensities(self, image: VolumeFile, shape: Sequence[int], voxels: Voxels, start: Ints, stop: Ints) -> Pixels:
        values = _interpolated(image, voxels(), GAP_MARK if self._how.marks_gaps else 0, shape, start, stop)
        values = np.array(values, self.dtype, order="C")
        if self._how.window is not None:
            values.clip(*np.array(self._how.window).astype(self.dtype), out=values)
        return values

    def _labels(self, mask: VolumeFile, shape: Sequence[int], voxels: Voxels, start: Ints, stop: Ints) -> Pixels:
        labeling = self._labeling
        assert labeling is not None
        labels = _nearest(
            lambda box: labeling.of_volume(label_values(mask, box), mask.path), voxels(), shape, start, stop
        )
        assert labels is not None
        return labels

    def _voided(
        self, labels: Part, image: VolumeFile, shape: Sequence[int], voxels: Voxels, start: Ints, stop: Ints
    ) -> Pixels:
        """Nothing can be learnt or scored where the image has no data."""
        assert self._labeling is not None
        if (gaps := _nearest(partial(missing_values, no_data=None), voxels(), shape, start, stop)) is None:
            return labels(start, stop)
        if self._labeling.void is None:
            raise DataError(f"{image.path} has NaN or infinite values, whose labels are void. {CANNOT_MARK_VOID}")
        return np.where(gaps.any(axis=3, keepdims=True), self._labeling.void, labels(start, stop))

    def _volume(self, make: Part, shape: Sequence[int], *files: VolumeFile) -> Pixels | LazyVolume:
        """What `make` reads from `files`. It is read at once if a part of it would cost as much."""

        def part(start: Ints, stop: Ints) -> Pixels:
            with self._stamps.unchanged(*(file.path for file in files)):
                return _by_slabs(make, start, stop)

        volume = LazyVolume((*shape, files[0].channels), part)
        return whole(volume) if any(file.compressed for file in files) else volume

    def _mask(self, record: int, image: VolumeFile, voxels: Voxels) -> Pixels | LazyVolume:
        mask = _placed_mask(image, self._open(self.files(record)[1]), self._how.mask_headers)
        labels = partial(self._labels, mask, shape := self._shape_of(image), _voxels(mask))
        if image.dtype.kind != "f":
            return self._volume(labels, shape, mask)
        return self._volume(partial(self._voided, labels, image, shape, voxels), shape, mask, image)

    def read(self, record: int) -> Record:
        image = self.image_file(record)
        shape, voxels = self._shape_of(image), _voxels(image)
        mask = None if self._labeling is None else self._mask(record, image, voxels)
        return Record(self._volume(partial(self._intensities, image, shape, voxels), shape, image), mask)

    def label_map(self, record: int) -> Pixels:
        image = self.image_file(record)
        return whole(self._mask(record, image, _voxels(image))).reshape(self._shape_of(image))

    def as_stored(self, record: int, labels: Pixels) -> Pixels:
        image = self.image_file(record)
        return image.as_stored(rescaled(labels, image.shape))


def label_values(mask: VolumeFile, voxels: Pixels) -> Pixels:
    """A mask's values. nibabel saves floats as scaled integers, which come back only close to the whole numbers."""
    values = mask.values(voxels)
    if mask.scale != (1.0, 0.0):
        close = np.abs(values - np.rint(values)) <= min(abs(mask.scale[0]), 0.05)
        values = np.where(close, np.rint(values), values)
    return values.view(np.uint8) if values.dtype == np.bool_ else values
