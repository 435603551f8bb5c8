"""Some rows of a batch, whose sizes are known and whose pixels are in memory, on disk, or still to be decoded."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from datamodules.core.cache import RecordCache
from datamodules.core.cache.direct import aligned
from datamodules.core.cache.reads import Reads
from datamodules.core.cache.shard import ENTRY, Entries
from datamodules.core.runtime.buffers import BufferPool
from datamodules.core.runtime.jit import brief
from datamodules.errors import DataError
from datamodules.imaging.augment.plan import Plan
from datamodules.imaging.decode.jpeg import Jpeg, Jpegs
from datamodules.imaging.render.planes import (
    ADDRESS,
    CHANNELS,
    FULL,
    IMAGE,
    KEPT,
    MASK,
    SHAPE,
    WIDTH,
    Ints,
    blank_planes,
    needed,
    reduced,
    view,
)
from datamodules.imaging.render.resize import smaller_copy
from datamodules.imaging.source import Box, ImageSource, Pixels, Record

_READ_BYTES, _DECODED_BYTES, _FILLING_BYTES = 4 << 20, 44 << 20, 25 << 20
"""In one piece. Each piece costs Python, but one that fills the cache keeps its memory until it is written."""
_POOLED_BYTES = 75 << 20
_FIRST_READ = 0.25  # The first piece from disk is small, since nothing can be rendered until it has come.
_Piece = tuple[slice, Any]
"""Its rows, and those of them that are on disk."""
_NOT_FOUND = np.empty(0)


class Rows:
    """What is known of each row of one worker's part of a batch. Its groups share it."""

    def __init__(
        self, source: ImageSource, cache: RecordCache | None, indices: Ints, dtypes: list[Any], buffers: BufferPool
    ) -> None:
        self.source, self.cache, self.indices, self.dtypes, self._buffers = source, cache, indices, dtypes, buffers
        self.itemsizes = dtypes[IMAGE].itemsize, dtypes[-1].itemsize
        self.records, count = source.locate(indices)[0], len(indices)
        self.planes = blank_planes(2, count)
        """`[IMAGE or MASK, row]`. The address is 0 until the pixels are in memory."""
        self.sizes, self.stamps = np.zeros((count, 2), np.int64), np.zeros(count, np.int64)
        self.on_disk, self.filling = np.zeros(count, np.bool_), np.zeros(count, np.bool_)
        self.jpeg_rows = self.stamps - 1
        """For a plain JPEG that was read with others, its row among them."""
        self.found: Entries = _NOT_FOUND
        self.owner: object = None
        self.in_memory = False

    def allocate(self, size: int) -> Pixels:
        """Memory to decode into. What one huge picture takes is not held on to."""
        return aligned(self._buffers, size) if size < _POOLED_BYTES else np.empty(size, np.uint8)

    def part_bytes(self, rows: Any) -> Ints:
        """The bytes of each array of `rows`, shaped (2, rows)."""
        sizes: Ints = self.planes[:, rows, SHAPE].prod(axis=2) * np.array(self.itemsizes)[:, None]
        return sizes

    def keep(self, rows: Ints, within: Pixels | None = None) -> None:
        """Offer rows to the cache. Their pixels are all in memory, perhaps `within` one buffer."""
        if self.cache is not None and len(rows):
            entries, planes = np.zeros(len(rows), ENTRY), self.planes[:, rows].swapaxes(0, 1)
            entries["record"], entries["stamp"], entries["full"] = (
                self.records[rows],
                self.stamps[rows],
                self.sizes[rows],
            )
            entries["size"][:, :2], entries["shape"] = self.part_bytes(rows).T, planes[:, :, SHAPE]
            entries["variant"] = planes[:, IMAGE, KEPT] % FULL
            self.filling[rows] = False
            self.cache.keep(entries, np.ascontiguousarray(planes[:, :, ADDRESS]), within)


class Group:
    """Consecutive rows, few enough to hold at once. `read` gives a row's record from the source."""

    def __init__(
        self,
        known: Rows,
        part: slice,
        first_row: int,
        held: dict[int, Record],
        jpegs: Jpegs | None,
        read: Callable[[Rows, int], Record],
    ) -> None:
        self.rows = slice(first_row + part.start, first_row + part.stop)
        self.planes, self.sizes = known.planes[:, part], known.sizes[part]
        self.held = held
        """By row in the group, the records that came neither from the cache nor among `jpegs`."""
        self.decoding, self.seconds = 0, 0.0
        """How many rows come from the source, and the time spent on them."""
        self._known, self._part, self._jpegs, self._read = known, part, jpegs, read
        self._owners: list[object] = []
        self._complete = False

    def pieces(self, plans: Sequence[Plan], *, leave_jpegs: bool = False) -> Iterator[slice]:
        """Rows of the group whose `planes` have what the plans need, each piece only until the next is asked for."""
        known, planes = self._known, self.planes
        absent: Any = None if known.in_memory else ~planes[: len(known.dtypes), :, ADDRESS].all(axis=0)
        if absent is None or not absent.any():
            yield slice(0, len(self.sizes))
            return
        on_disk, filling, boxes = known.on_disk[self._part], known.filling[self._part], needed(plans)
        fills = filling.any()
        if fills:
            boxes[filling, :2], boxes[filling, 2:] = 0, self.sizes[filling]
        pieces, reads = self._schedule(absent, on_disk, boxes, _FILLING_BYTES if fills else _DECODED_BYTES)
        try:
            for number, (piece, stored) in enumerate(pieces):
                self._owners = []
                if self.decoding:
                    if reads is not None:
                        reads.begin(number)
                    self._decode_piece(piece, absent, boxes, leave_jpegs, filling if fills else None)
                if reads is not None and len(stored):
                    self._take(reads, number, stored, boxes, leave_jpegs)
                yield piece
        finally:
            if reads is not None:
                reads.close()
        if self.decoding and not fills and known.cache is not None:
            known.cache.disk.pace.decoded(self.decoding, self.seconds)

    def _schedule(self, absent: Any, on_disk: Any, boxes: Ints, most: int) -> tuple[list[_Piece], Reads | None]:
        """The pieces, which decode up to about `most` bytes, and the reads of their rows that are on disk."""
        known, lines = self._known, np.empty((len(boxes), 2), np.int64)
        edges, reading = _cut(
            known.planes, self._part.start, known.itemsizes, absent, on_disk, boxes, most, _READ_BYTES, lines
        )
        edges = edges.tolist()
        if not reading:
            return [(slice(*rows), ()) for rows in itertools.pairwise(edges)], None
        assert known.cache is not None
        stored = np.flatnonzero(on_disk)
        among = stored.searchsorted(edges)
        reads = Reads(known.cache.disk, known.found.take(self._part.start + stored), lines[stored], among)
        spans = zip(itertools.pairwise(edges), itertools.pairwise(among.tolist()), strict=True)
        return [(slice(*rows), stored[start:stop]) for rows, (start, stop) in spans], reads

    def _decode_piece(self, piece: slice, absent: Any, boxes: Ints, leave_jpegs: bool, filling: Any) -> None:
        began = time.perf_counter()
        buffer = None if self._jpegs is None else self._decode_jpegs(self._jpegs, piece, boxes)
        if self.held:
            lazy = [row for row in range(piece.start, piece.stop) if row in self.held and absent[row]]
            self._decode(np.array(lazy), boxes, leave_jpegs)
        self.seconds += time.perf_counter() - began
        if filling is not None:
            self._known.keep(self._part.start + piece.start + np.flatnonzero(filling[piece]), buffer)

    def decoded(self, part: int, plans: Sequence[Plan]) -> Ints:
        """The planes of all the images or masks at once. The first call's plans decide how much of them there is."""
        if not self._complete:
            self._owners, self._complete = [self._owners for _ in self.pieces(plans)], True
        return np.ascontiguousarray(self.planes[part])

    def crop(self, row: int, box: Box, part: int = IMAGE) -> Pixels:
        """A box of a row in the current piece, as an array that stays valid."""
        owner = self._owners, self.held.get(row), self._known.owner
        return view(self.planes[part, row], box, self._known.dtypes[part], owner)

    def hold_all(self) -> None:
        """Put every row's whole record into `held`."""
        self.decoded(IMAGE, [Plan(self.sizes)])
        for row, (height, width) in enumerate(self.sizes.tolist()):
            parts = (IMAGE, MASK)[: len(self._known.dtypes)]
            self.held[row] = Record(*(self.crop(row, (0, 0, height, width), part) for part in parts))
        self._owners = []

    def _take(self, reads: Reads, piece: int, rows: Ints, boxes: Ints, leave_jpegs: bool) -> None:
        """Wait for a piece's rows from disk. Those that are damaged or too slow come from the source instead."""
        addresses, any_failed, owner = reads.take(piece)
        self.planes[:, rows, ADDRESS] = addresses.T
        self._owners.append(owner)
        if not any_failed:
            return
        began, failed = time.perf_counter(), rows[addresses[:, IMAGE] == 0]
        for row in failed.tolist():
            self.held[row] = record = self._read(self._known, self._part.start + row)
            self.decoding += 1
            if record.image.shape[:2] != tuple(self.sizes[row]):
                name = self._known.source.name(self._known.indices.item(self._part.start + row))
                raise DataError(f"{name} changed its size while it was in use. Start the loader again.")
        self._decode(failed, boxes, leave_jpegs)
        self.seconds += time.perf_counter() - began

    def _decode_jpegs(self, jpegs: Jpegs, piece: slice, boxes: Ints) -> Pixels:
        """Returns their buffer. Those that fail are added to `held`, to be decoded one by one."""
        numbers, planes = self._known.jpeg_rows[self._part][piece], self.planes[IMAGE, piece]
        buffer, failed = jpegs.decode(
            numbers, boxes[piece, 2], planes[:, KEPT], planes[:, ADDRESS], self._known.allocate
        )
        self._owners.append(buffer)
        for at in np.flatnonzero((numbers >= 0) & (planes[:, ADDRESS] == 0)).tolist() if failed else ():
            self.held[piece.start + at] = Record(Jpeg(jpegs, numbers.item(at)))
        return buffer

    def _decode(self, rows: Ints, boxes: Ints, leave_jpegs: bool) -> None:
        """Decode held records at least as far as their boxes."""
        if not len(rows):
            return
        for part, dtype in enumerate(self._known.dtypes):
            planes, found = self.planes[part, rows], []
            for row, box, plane in zip(rows.tolist(), boxes[rows].tolist(), planes.tolist(), strict=True):
                picture: Any = self.held[row][part]
                if leave_jpegs and isinstance(picture, Jpeg):
                    found.append((0, plane[WIDTH]))
                    continue
                if plane[KEPT] != FULL:
                    pixels, top, left = smaller_copy(picture, plane[KEPT], box[2]), 0, 0
                elif isinstance(picture, np.ndarray):
                    pixels, top, left = picture, 0, 0
                else:
                    pixels, top, left = picture.decode(tuple(box))
                self._owners.append(pixels)
                _, width, channels = pixels.shape
                if (pixels.dtype, channels) != (dtype, plane[CHANNELS]) or not pixels.flags.c_contiguous:
                    raise TypeError(f"Got {channels} channels of {pixels.dtype}, which its source does not declare.")
                # Where the whole picture would start, so that the plans' coordinates hold.
                found.append((pixels.ctypes.data - (top * width + left) * channels * pixels.itemsize, width))
            self.planes[part, rows, ADDRESS], self.planes[part, rows, WIDTH] = np.array(found).T


@brief
def _cut(
    planes: Ints,
    first: int,
    itemsizes: tuple[int, int],
    absent: Any,
    on_disk: Any,
    boxes: Ints,
    decoded: int,
    read: int,
    lines: Ints,
) -> tuple[Ints, bool]:
    """The edges of the pieces of the rows from `first`, and whether any is on disk. Fills in the `lines` of `boxes`.

    A piece has about `decoded` bytes to decode or `read` bytes to read, or a single row that has more.
    """
    edges, count, reading = np.zeros(len(boxes) + 1, np.int64), 1, on_disk.any()
    weight = 1 - _FIRST_READ if reading else 0.0
    for row in range(len(boxes)):
        if weight > 1 - 1e-9:
            edges[count], count, weight = row, count + 1, (weight + 1e-9) % 1
        image, mask = planes[IMAGE, first + row], planes[MASK, first + row]
        pitch = image[WIDTH] * image[CHANNELS] * itemsizes[IMAGE] + mask[WIDTH] * mask[CHANNELS] * itemsizes[MASK]
        top, bottom = boxes[row, 0] * image[KEPT] // FULL, reduced(boxes[row, 2], image[KEPT])
        lines[row, 0], lines[row, 1] = top, bottom
        weight += pitch * ((bottom - top) / read if on_disk[row] else absent[row] * bottom / decoded)
    edges[count] = len(boxes)
    return edges[: count + 1], reading
