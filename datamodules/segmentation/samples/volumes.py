"""Batches of volumes, or of patches or slices of them, on both backends.

A record is one tall picture, its slices one below the other, so it is read and cached as pictures are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.core.order.steps import Step
from datamodules.core.runtime.dali import Runner, placed
from datamodules.core.runtime.jit import inlined, kernel, pointer
from datamodules.core.runtime.transfer import TransferJob
from datamodules.errors import DataError
from datamodules.imaging.augment.plan import Plan
from datamodules.imaging.decode.bands import is_gap_mark
from datamodules.imaging.render.cpu.simd import prefetch
from datamodules.imaging.render.group import Group
from datamodules.imaging.render.job import BatchOptions, CachingBatcher
from datamodules.imaging.render.planes import IMAGE, MASK
from datamodules.imaging.render.resize import whole
from datamodules.imaging.source import Box, ImageSource, Pixels, Record
from datamodules.segmentation.samples.foreground import Foreground
from datamodules.segmentation.samples.labels import VOID
from datamodules.segmentation.samples.patches import Ints, Patches

Intensity = Literal["standardise"] | tuple[float, float]
"""Standardise each volume, or take this much from its values and divide them by so much."""
_GAIN = (0.9, 1.1)
_ROWS_AHEAD = 12
_is_gap_mark = inlined(is_gap_mark)


class LazyVolume:
    """A (D, H, W, C) volume of which `part` reads any box, from its start to its stop, without reading the rest."""

    def __init__(self, shape: tuple[int, ...], part: Callable[[Ints, Ints], Pixels]) -> None:
        self._size, self.part = np.array(shape[:3]), part
        self.shape = (shape[0] * shape[1], *shape[2:])

    def decode(self, box: Box) -> tuple[Pixels, int, int]:
        """The slices that a box of the tall picture lies in."""
        _, height, width = self._size.tolist()
        first, last = box[0] // height, -(-box[2] // height)
        slab = self.part(np.array([first, 0, 0]), np.array([last, height, width]))
        return slab.reshape(-1, *self.shape[1:]), first * height, 0


@kernel
def _moments(line: Pixels, channels: int, channel: int, centre: float) -> tuple[float, float, float]:
    count = total = squares = 0.0
    for at in range(channel, len(line), channels):
        known = not _is_gap_mark(line[at])
        count += known
        total += known * (line[at] - centre)
        squares += known * (line[at] - centre) ** 2
    return max(count, 1.0), total, squares


def _statistics(volume: Pixels) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each channel's mean and standard deviation, without missing values. For a constant channel, that counts as 1."""
    channels, values = volume.shape[-1], volume.reshape(-1)
    first = values[:channels].astype(np.float64)
    count, total, squares = np.array([_moments(values, channels, c, first[c]) for c in range(channels)]).T
    spread = np.sqrt(np.maximum(squares - total**2 / count, 0) / np.maximum(count - 1, 1))
    return first + total / count, np.where(spread > 0, spread, 1)


@kernel
def _cut(volume: Pixels, corner: Ints, mirror: bool, fill: Pixels, scale: Any, shift: Any, out: Pixels) -> None:
    """`out`, shaped (C, d, h, w), takes `value * scale + shift` from `corner` of a (D, H, W, C) volume, or `fill`.

    With a `scale` of None it takes the values as they are. Both arrays are contiguous.
    """
    channels, depth, height, width = out.shape
    left, right = max(-corner[2], 0), min(volume.shape[2] - corner[2], width)
    count, pitch = np.uint64(max(right - left, 0)), volume.strides[1]
    for c in range(channels):
        padding = fill[c] if scale is None else fill[c] * scale[c] + shift[c]
        for d in range(depth):
            z = corner[0] + (depth - 1 - d if mirror else d)
            for h in range(height):
                y = corner[1] + h
                inside = 0 <= z < volume.shape[0] and 0 <= y < volume.shape[1] and left < right
                if not inside or right - left < width:
                    out[c, d, h] = padding
                if not inside:
                    continue
                start = np.int64(volume.ctypes.data) + z * volume.strides[0] + y * pitch
                start += ((corner[2] + left) * channels + c) * volume.itemsize
                if right - left < volume.shape[2]:  # The processor sees whole rows coming, but not a patch's.
                    for at in range(0, (right - left) * channels * volume.itemsize + 64, 64):
                        prefetch(start + _ROWS_AHEAD * pitch + at)
                target = np.int64(out.ctypes.data) + (((c * depth + d) * height + h) * width + left) * out.itemsize
                old, new = pointer(start, volume), pointer(target, out)
                if scale is None:
                    for x in range(count):
                        new[x] = old[x] if channels == 1 else old[x * np.uint64(channels)]
                elif channels == 1:
                    times, plus = scale[c], shift[c]
                    for x in range(count):
                        new[x] = old[x] * times + plus
                else:
                    for x in range(count):
                        new[x] = old[x * np.uint64(channels)] * scale[c] + shift[c]


@dataclass(frozen=True, kw_only=True)
class Cutting:
    """How one split's volumes are cropped, normalised and collated."""

    shapes: Ints
    """Each record's (D, H, W)."""
    intensity: Intensity
    mirror_axis: int | None
    vary_gain: bool
    foreground: Foreground | None
    collate: Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor], Any]
    """Takes a float32 (B, C, D, H, W) image, (B, 1, D, H, W) labels and the indices."""
    mask_dtype: type[np.generic]
    """For labels that stay on the host. Others travel as bytes."""


class VolumeJob(TransferJob):
    def __init__(self, batcher: "VolumeBatcher", step: Step) -> None:
        super().__init__(batcher, step, batcher.transfer)
        self.batcher, self.source = batcher, batcher.reader.source
        source, transfer = self.source, batcher.transfer
        # Whole volumes are padded to the largest in the batch.
        self._window = (
            source.window if isinstance(source, Patches) else batcher.cutting.shapes[step.indices].max(axis=0)
        )
        shape = (len(self), source.channels, *map(int, self._window))
        self._image = transfer.pool.take(shape, source.dtype) if batcher.dali else transfer.allocate(shape, np.float32)
        self._mask = None
        if source.mask_dtype is not None:
            dtype = np.uint8 if transfer.cuda else batcher.cutting.mask_dtype
            self._mask = transfer.allocate((len(self), 1, *shape[2:]), dtype)
        self._scale, self._shift = np.zeros((2, *shape[:2], 1, 1, 1), np.float32)
        self.nbytes = 4 * self._image.size + (0 if self._mask is None else self._mask.nbytes)

    def fill(self, rows: slice) -> None:
        batcher = self.batcher
        records = self.source.locate(self.indices)[0]
        if not batcher.cached:
            for row in range(rows.start, rows.stop):
                self._fill_from(row, records.item(row), self.source.read(records.item(row)))
        elif not all(map(batcher.has_scanned, records[rows].tolist())):
            for group in batcher.reader.groups(self.indices[rows], rows.start, hold_all=True):
                for offset, record in group.held.items():
                    self._fill_from(row := group.rows.start + offset, records.item(row), record)
                group.held.clear()  # Before the next volume is read.
        else:
            for group in batcher.reader.groups(self.indices[rows], rows.start):
                self._fill_from_slabs(group, records[group.rows])
                group.held.clear()

    def _require_size(self, row: int, record: int, size: Sequence[int]) -> Ints:
        shape: Ints = self.batcher.cutting.shapes[record]
        if tuple(size) != (shape[0] * shape[1], shape[2], self.source.channels)[: len(size)]:
            raise DataError(f"{self.source.name(self.indices.item(row))} has changed since setup. Call setup again.")
        return shape

    def _fill_from(self, row: int, record: int, stored: Record) -> None:
        """From a whole record, of which a lazy one reads the patch alone."""
        shape = self._require_size(row, record, stored.image.shape)
        self.batcher.scan(record, stored)
        corner = self._corner(row, record)
        start, stop = np.maximum(corner, 0), np.minimum(corner + self._window, shape)
        parts = [
            (part.part(start, stop), corner - start)
            if isinstance(part, LazyVolume)
            else (whole(part).reshape(*shape, -1), corner)
            for part in stored
            if part is not None
        ]
        self._render(row, record, parts)

    def _fill_from_slabs(self, group: Group, records: Ints) -> None:
        """Asks the cache only for the slices under each patch, which matters where it has them on disk."""
        rows = list(zip(range(group.rows.start, group.rows.stop), records.tolist(), strict=True))
        shapes = np.array(
            [self._require_size(*row, size) for row, size in zip(rows, group.sizes.tolist(), strict=True)]
        )
        corners = np.array([self._corner(*row) for row in rows])
        first, last = np.maximum(corners[:, 0], 0), np.minimum(corners[:, 0] + self._window[0], shapes[:, 0])
        corners[:, 0] -= first
        plan = Plan(group.sizes)
        plan.origin[:, 0], plan.extent[:, 0] = first * shapes[:, 1], (last - first) * shapes[:, 1]
        for piece in group.pieces([plan]):
            for at in range(piece.start, piece.stop):
                _, height, width = shapes[at].tolist()
                box = (first.item(at) * height, 0, last.item(at) * height, width)
                slabs = (group.crop(at, box, part) for part in (IMAGE, MASK)[: 1 + (self._mask is not None)])
                self._render(*rows[at], [(s.reshape(-1, height, width, s.shape[2]), corners[at]) for s in slabs])

    def _corner(self, row: int, record: int) -> Ints:
        source, cutting = self.source, self.batcher.cutting
        if not isinstance(source, Patches):
            return np.zeros(3, np.int64)
        if (regions := source.locate(self.indices[row : row + 1])[1]) is not None:
            return regions[0, :3]
        draws, foreground = self.step.draws("volume", slice(row, row + 1)), cutting.foreground
        if foreground is not None and (own := draws.child("foreground")).chance(foreground.chance).item():
            corner = foreground.corner(record, np.array(self._window), own.units(5)[0])
            if corner is not None:
                return corner
        spare = cutting.shapes[record] - self._window
        anywhere: Ints = draws.child("corner").below(np.abs(spare)[None] + 1)[0] + np.minimum(spare, 0)
        return anywhere

    def _render(self, row: int, record: int, parts: list[tuple[Pixels, Ints]]) -> None:
        """`parts` are the image and perhaps the mask: each a (D, H, W, C) array, and the patch's corner in it."""
        batcher, source, cutting = self.batcher, self.source, self.batcher.cutting
        draws = self.step.draws("volume", slice(row, row + 1))
        mirror = draws.chance(0.5).item() and cutting.mirror_axis is not None
        gain = draws.uniform(*_GAIN).item() if cutting.vary_gain else 1.0
        if cutting.intensity == "standardise":
            mean, spread = batcher.statistics[record]
        else:
            mean, spread = (np.full(source.channels, value) for value in cutting.intensity)
        scale, shift = self._scale[row, :, 0, 0, 0], self._shift[row, :, 0, 0, 0]
        scale[:], shift[:] = gain / spread, -gain * mean / spread
        fill = (mean if np.dtype(source.dtype).kind == "f" else np.rint(mean)).astype(source.dtype)
        along_depth = mirror and cutting.mirror_axis == 0
        _cut(*parts[0], along_depth, fill, None if batcher.dali else scale, shift, self._image[row])
        if self._mask is not None:
            _cut(*parts[1], along_depth, np.array([VOID], np.uint8), None, None, self._mask[row])
        for out in (self._image, self._mask) if mirror and cutting.mirror_axis else ():
            if out is not None:
                out[row] = np.flip(out[row], 1 + (cutting.mirror_axis or 0))

    def parts(self) -> dict[Any, Any]:
        parts: dict[Any, Any] = {"image": self._image} | ({} if self._mask is None else {"mask": self._mask})
        if (dali := self.batcher.dali) is not None:
            (parts["image"],) = dali(len(self), {"volume": self._image, "scale": self._scale, "shift": self._shift})
        del self._image, self._mask
        return parts

    def collate(self, tensors: dict[Any, torch.Tensor]) -> Any:
        return self.batcher.cutting.collate(tensors["image"], tensors.get("mask"), tensors["indices"])


def normalising_graph() -> Any:
    """DALI's share: windows travel as they are stored, and become normalised floats on the device."""
    from nvidia.dali import fn, types  # noqa: PLC0415

    volume, scale, shift = (
        placed(fn.external_source(name=name, no_copy=True)) for name in ("volume", "scale", "shift")
    )
    return fn.cast(volume, dtype=types.FLOAT) * scale + shift


class VolumeBatcher(CachingBatcher):
    def __init__(self, source: ImageSource, cutting: Cutting, options: BatchOptions, *, dali: bool) -> None:
        super().__init__(source, options)
        self.cutting, self.cached = cutting, options.cache is not None
        self.dali = Runner(normalising_graph, options.workers, self.transfer) if dali else None
        self.statistics: dict[int, tuple[NDArray[np.float64], NDArray[np.float64]]] = {}

    def has_scanned(self, record: int) -> bool:
        cutting = self.cutting
        has_statistics = cutting.intensity != "standardise" or record in self.statistics
        return has_statistics and (cutting.foreground is None or record in cutting.foreground)

    def scan(self, record: int, stored: Record) -> None:
        """Keep a volume's mean, deviation and foreground points, so that later patches need not read all of it."""
        cutting = self.cutting
        if cutting.intensity == "standardise" and record not in self.statistics:
            self.statistics[record] = _statistics(whole(stored.image))
        if cutting.foreground is not None and stored.mask is not None and record not in cutting.foreground:
            cutting.foreground.search(record, whole(stored.mask).reshape(cutting.shapes[record]))

    def start(self, step: Step) -> VolumeJob:
        return VolumeJob(self, step)
