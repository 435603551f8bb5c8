"""SKM-TEA's files (Desai et al., 2021).

annotations/v1.0.0/{train,val,test}.json list the scans, with the direction in which their slices run.
image_files/MTR_<nnn>.h5 hold `echo1` and `echo2` as (rows, columns, slices), and `seg` with a last axis of six tissues.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.core.hdf5.files import array_in, open_hdf5
from datamodules.core.manifest import Listing, ManifestBuilder
from datamodules.core.manifest.listing import joined, parent_of
from datamodules.core.order.rng import key
from datamodules.core.runtime.jit import kernel
from datamodules.core.source import Split
from datamodules.core.storage import storage
from datamodules.errors import DataError, MissingDataError, reading
from datamodules.imaging.render.resize import resized
from datamodules.imaging.source import Pixels, Record
from datamodules.segmentation.samples.pairs import Masked, rescaled
from datamodules.segmentation.samples.stamps import Stamps

TISSUES = 6
_REMEDY = "Set data_dir to v1-release, which holds annotations and image_files."
_SLAB = 16


class Scan(NamedTuple):
    name: str
    path: str
    right_to_left: bool


def add_scans(files: Listing, found: ManifestBuilder, split: Split) -> None:
    """The scans that a split's JSON file lists, by name."""
    annotations = files.locate("", "annotations", _REMEDY)
    folder = files.locate(parent_of(annotations), "image_files", _REMEDY)
    found.use(listed := files.locate(annotations, f"{split}.json", _REMEDY))
    with reading(table := files.location(listed)):
        content = json.loads(storage.read_text(table))
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise DataError(f"{table} has no list called 'images'.")
    scans: dict[str, dict[str, Any]] = {}
    for number, entry in enumerate(content["images"], 1):
        name = entry.get("file_name") if isinstance(entry, dict) else None
        if not isinstance(name, str) or Path(name).name != name or name in scans:
            raise DataError(f"{table}: image {number} needs a file_name of its own, without a folder, not {name!r}.")
        axes = entry.get("orientation") or ["LR"]
        if not isinstance(axes, list) or (direction := str(axes[-1]).upper()) not in ("LR", "RL"):
            raise DataError(f"{table}: the orientation of {name} is {axes!r}, not a list that ends with LR or RL.")
        scans[name] = {"group": str(entry.get("subject_id", name)), "right_to_left": direction == "RL"}
    for name, columns in sorted(scans.items()):
        if (path := joined(folder, name)) in files.files:
            found.add(path, key=name, split=split, **columns)
        elif not files.excludes(path):
            found.fault(MissingDataError(f"{table} lists {files.location(path)}, which does not exist."), split)


def _slabs(array: Any) -> Iterator[tuple[tuple[slice, ...], Pixels]]:
    """Parts of an array, and where they lie in (slices, rows, columns). No chunk is decompressed twice."""
    chunk = np.array((array.chunks or (1, *array.shape[1:]))[:3])
    axis = int((chunk / array.shape[:3]).argmin())
    step = -(-_SLAB // chunk.item(axis)) * chunk.item(axis)
    for start in range(0, array.shape[axis], step):
        x, y, z = (slice(start, start + step) if each == axis else slice(None) for each in range(3))
        yield (z, x, y), array[x, y, z]


@kernel
def _first_tissue(seg: Pixels, labels: Pixels, out: Pixels) -> None:
    for i in range(len(out)):
        label = 0
        for tissue in range(TISSUES - 1, -1, -1):
            label = labels[tissue] if seg[i * TISSUES + tissue] else label
        out[i] = label


@dataclass(frozen=True)
class Preparation:
    echoes: tuple[str, ...]
    combined: bool
    """Whether the echoes become one channel, as the root of the sum of their squares."""
    labels: tuple[int, ...] | None
    """Each tissue's class; None for no mask."""
    shape: tuple[int, int, int] | None
    dtype: str
    max_pixels: int


def scan_header(path: str, echo: str, max_pixels: int) -> tuple[tuple[int, int, int], np.dtype[Any]]:
    """A scan's (slices, rows, columns) and type."""
    with open_hdf5(path) as file:
        if (array := array_in(file, echo, path, max_pixels)).ndim != 3:
            raise DataError(f"{path} has the shape {array.shape} for '{echo}', not (rows, columns, slices).")
        return (array.shape[2], *array.shape[:2]), array.dtype


class Scans(Masked):
    """A record is a tall picture: (slices * rows, columns, channels). Files are read a slab at a time."""

    def __init__(self, scans: Sequence[Scan], preparation: Preparation) -> None:
        self._reversed, self._how = [scan.right_to_left for scan in scans], preparation
        names, paths = [scan.name for scan in scans], [scan.path for scan in scans]
        super().__init__(names, paths, settings=(preparation, self._reversed))
        self._stamps = Stamps(paths)
        self.channels, self.dtype = 1 if preparation.combined else len(preparation.echoes), np.dtype(preparation.dtype)
        self.mask_dtype = None if preparation.labels is None else np.uint8

    @cached_property
    def label_fingerprint(self) -> str:
        return f"{key(repr((self._how.labels, self._reversed)), *self.label_digests()):x}"

    def _stored_shape(self, record: int) -> tuple[int, int, int]:
        with self._stamps.unchanged(path := self.files(record)[0]):
            return scan_header(path, self._how.echoes[0], self._how.max_pixels)[0]

    def shape(self, record: int) -> tuple[int, ...]:
        return self._how.shape or self._stored_shape(record)

    def _parts(self, record: int, name: str, out: Pixels, *tail: int) -> Iterator[tuple[Pixels, Pixels]]:
        """Slabs of one array, each with its place in `out`, whose slices run from left to right."""
        path, expected = self.files(record)[0], (*out.shape[1:3], len(out), *tail)
        with self._stamps.unchanged(path), open_hdf5(path) as file:
            if (array := array_in(file, name, path, TISSUES * self._how.max_pixels)).shape != expected:
                raise DataError(f"{path} has the shape {array.shape} for '{name}', not {expected}.")
            for place, slab in _slabs(array):
                yield np.moveaxis((out[::-1] if self._reversed[record] else out)[place], 0, 2), slab

    def label_map(self, record: int) -> Pixels:
        mask, labels = np.empty(self._stored_shape(record), np.uint8), np.array(self._how.labels, np.uint8)
        for place, slab in self._parts(record, "seg", mask, TISSUES):
            found = np.empty(slab.shape[:3], np.uint8)
            _first_tissue(slab.astype(np.bool_, copy=False).reshape(-1), labels, found.reshape(-1))
            place[...] = found
        return rescaled(mask, self._how.shape or ())

    def _volume(self, record: int) -> Pixels:
        how, path = self._how, self.files(record)[0]
        volume = np.zeros((*self._stored_shape(record), self.channels), self.dtype)
        for channel, echo in enumerate(how.echoes):
            for place, slab in self._parts(record, echo, volume[..., 0 if how.combined else channel]):
                if volume.dtype.kind != "f" and not np.can_cast(slab.dtype, volume.dtype):
                    raise DataError(f"{path} holds {slab.dtype} values, but the other scans hold {volume.dtype}.")
                if slab.dtype.kind == "f" and not np.isfinite(slab).all():
                    raise DataError(f"{path} holds NaN or infinite values in '{echo}'.")
                place[...] = place + np.square(slab, dtype=np.float32) if how.combined else slab
        if how.combined:
            np.sqrt(volume, out=volume)
        if how.shape is None:
            return volume
        volume = rescaled(volume, how.shape[:1])
        if volume.shape[1:3] == how.shape[1:]:
            return volume
        return np.stack([resized(picture, how.shape[1:]) for picture in volume])

    def read(self, record: int) -> Record:
        volume = self._volume(record)
        tall = (-1, volume.shape[2])
        mask = None if self.mask_dtype is None else self.label_map(record).reshape(tall)
        return Record(volume.reshape(*tall, self.channels), mask)

    def as_stored(self, record: int, labels: Pixels) -> Pixels:
        labels = rescaled(labels, self._stored_shape(record))
        return np.moveaxis(labels[::-1] if self._reversed[record] else labels, 0, 2)
