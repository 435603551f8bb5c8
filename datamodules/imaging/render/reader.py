"""Records from the cache or the source, described so that kernels can read them."""

import math
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.core.cache import CacheSettings, RecordCache
from datamodules.core.runtime.buffers import BufferPool
from datamodules.core.runtime.jit import brief
from datamodules.core.storage import storage
from datamodules.errors import DataError
from datamodules.imaging.decode.jpeg import Jpeg, Jpegs, TurnedJpeg
from datamodules.imaging.render.detail import Detail
from datamodules.imaging.render.group import Group, Rows
from datamodules.imaging.render.planes import (
    ADDRESS,
    CHANNELS,
    FULL,
    HEIGHT,
    IMAGE,
    KEPT,
    SHAPE,
    WIDTH,
    Ints,
    reduced,
)
from datamodules.imaging.render.resize import whole
from datamodules.imaging.source import ImageSource, Record

_GROUP_BYTES, _MANY_BYTES = 24 << 20, 36 << 20
_EIGHTHS = np.array([FULL, *range(1, FULL)])  # By the cache's number for a copy.
_LARGE_BYTES = 48 << 20  # So large that workers must not all decode one at once, only to cache it.


@brief
def _reduce(planes: Ints, rows: Ints, eighths: Ints) -> None:
    """Make the planes of `rows` describe copies at `eighths` of their scale, which have yet to be made."""
    for number, row in enumerate(rows):
        plane = planes[IMAGE, row]
        plane[KEPT] = kept = eighths[number]
        if kept != FULL:
            plane[ADDRESS], plane[HEIGHT], plane[WIDTH] = 0, reduced(plane[HEIGHT], kept), reduced(plane[WIDTH], kept)


class Reader:
    """Reads a source through the cache. With `keep_jpegs`, the backend decodes photographs and they are not cached."""

    def __init__(self, source: ImageSource, settings: CacheSettings | None, *, keep_jpegs: bool) -> None:
        self.source, self._settings = source, settings
        self._keep_jpegs = keep_jpegs and source.photographs
        self._dtypes = [np.dtype(dtype) for dtype in (source.dtype, source.mask_dtype) if dtype is not None]
        self._opened: dict[int, RecordCache | None] = {}
        self._lock, self._buffers = threading.Lock(), BufferPool()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def _cache(self) -> RecordCache | None:
        """This process's own: a forked worker cannot use its parent's writer."""
        source, process = self.source, os.getpid()
        if self._settings is None or source.identity is None:
            return None
        if process not in self._opened:
            with self._lock:
                if process not in self._opened:
                    types = [dtype.str for dtype in self._dtypes]
                    identity = repr((source.identity, source.channels, types, self._keep_jpegs))
                    label = type(source).__name__.strip("_").lower()
                    self._opened[process] = RecordCache.open(self._settings, label, identity, source.record_count)
        return self._opened[process]

    def close(self) -> None:
        if (cache := self._opened.pop(os.getpid(), None)) is not None:
            cache.close()

    def uncached(self, records: Ints) -> Ints:
        return records if (cache := self._cache()) is None else cache.absent(records)

    def groups(
        self,
        indices: Ints,
        first_row: int,
        *,
        hold_all: bool = False,
        together: bool = False,
        detail: Detail | None = None,
    ) -> Iterator[Group]:
        """The records of samples `indices`, which stand in the batch from `first_row`.

        Cached records cost no Python, unless `hold_all` asks for every record as arrays. Nor do plain JPEGs that are
        read `together`, which leaves them out of `Group.held`. With `detail`, large photographs are reduced to that.
        """
        known, read = Rows(self.source, self._cache(), indices, self._dtypes, self._buffers), self._read
        if self._look_up(known, detail, hold_all) and not hold_all:
            self._buffers.release()
            yield Group(known, slice(0, len(indices)), first_row, {}, None, read)
            return
        if not (missing := self._missing(known)).any():
            self._buffers.release()  # What filling the cache decoded into.
        start, together = 0, together and not self._keep_jpegs
        while start < len(indices):
            began, rows = time.perf_counter(), start + np.flatnonzero((missing | (known.on_disk & hold_all))[start:])
            many = self.source.read_many(known.records[rows], _MANY_BYTES) if together and len(rows) else None
            if many is None:
                count, held = self._hold(known, rows, start)
            else:
                count, held = len(many[0].headers), self._hold_many(known, rows, start, *many)
            stop = rows.item(count - 1) + 1 if count < len(rows) else len(indices)
            group = Group(known, slice(start, stop), first_row, held, many and many[0], read)
            if len(rows := rows[:count][missing[rows[:count]]]):
                self._describe(known, rows, start, held, detail)
                group.decoding, group.seconds = len(rows), time.perf_counter() - began
            if hold_all:
                group.hold_all()
            yield group
            start = stop

    def _look_up(self, known: Rows, detail: Detail | None, hold_all: bool) -> bool:
        """Describe the rows that the cache has, and say whether all are in memory."""
        if known.cache is None:
            return False
        found, known.owner, known.in_memory = known.cache.find(known.records, self._stamp, detail, whole=hold_all)
        known.found, known.sizes[:], planes = found, found["full"], known.planes
        planes[:, :, ADDRESS], planes[:, :, SHAPE] = found["address"][:, :2].T, found["shape"].swapaxes(0, 1)
        if detail is not None:
            planes[IMAGE, :, KEPT] = _EIGHTHS.take(found["variant"])
        return known.in_memory

    def _missing(self, known: Rows) -> Any:
        """Choose the rows to read from disk and those to fill the cache with, and return those to decode."""
        cache, found, planes = known.cache, known.found, known.planes
        missing = planes[IMAGE, :, ADDRESS] == 0
        if cache is not None:
            if len(stored := np.flatnonzero(missing & found["current"])):
                known.on_disk[stored] = cache.disk.pace.choose(len(stored))
            if len(new := np.flatnonzero(found["path"] == 0)):
                new = new[np.unique(known.records[new], return_index=True)[1]]
                known.filling[new] = cache.writer.takes(known.records[new], 0)
                # Before reading, so that an edit in between is not missed.
                known.stamps[known.filling] = list(map(self._stamp, known.records[known.filling].tolist()))
        return missing & ~known.on_disk

    def _hold(self, known: Rows, rows: Ints, start: int) -> tuple[int, dict[int, Record]]:
        """Read those of `rows` that are not on disk, until a group is full. Returns how many rows fit, and records."""
        weight, held = 0, {}
        for count, row in enumerate(rows.tolist(), 1):
            if known.on_disk[row]:
                weight += known.found["size"][row].sum()
            else:
                held[row - start] = image, _ = self._read(known, row)
                weight += len(image.data) if isinstance(image, Jpeg | TurnedJpeg) else math.prod(image.shape)
            if weight > _GROUP_BYTES:
                return count, held
        return len(rows), held

    def _hold_many(
        self, known: Rows, rows: Ints, start: int, jpegs: Jpegs, others: dict[int, Any]
    ) -> dict[int, Record]:
        rows = rows[: len(jpegs.headers)]
        known.jpeg_rows[rows] = np.arange(len(rows))
        known.planes[IMAGE, rows, HEIGHT : WIDTH + 1], known.planes[IMAGE, rows, CHANNELS] = jpegs.sizes, 3
        if not others:
            return {}
        rows = rows[list(others)]
        known.jpeg_rows[rows] = -1
        return {
            row - start: self._checked(Record(picture), index)
            for row, index, picture in zip(rows.tolist(), known.indices[rows].tolist(), others.values(), strict=True)
        }

    def _describe(self, known: Rows, rows: Ints, start: int, held: dict[int, Record], detail: Detail | None) -> None:
        """Fill in the planes of rows that were read from the source, and decide which of them the cache gets."""
        planes = known.planes
        for part in range(len(known.dtypes)) if held else ():
            pictures: list[Any] = [record[part] for record in held.values()]
            planes[part, start + np.fromiter(held, np.int64), :KEPT] = [
                (picture.ctypes.data if isinstance(picture, np.ndarray) else 0, *picture.shape) for picture in pictures
            ]
        known.sizes[rows] = sizes = planes[IMAGE, rows, HEIGHT : WIDTH + 1]
        if detail is not None:
            _reduce(planes, rows, detail.eighths(sizes))
        if known.cache is None or not len(rows := rows[known.filling[rows]]):
            return
        sizes = known.part_bytes(rows).sum(axis=0)
        known.filling[rows] = known.cache.writer.takes(known.records[rows], sizes)
        if self._keep_jpegs:
            known.filling[rows] &= [not isinstance(held[row - start].image, Jpeg) for row in rows.tolist()]
        decoded = planes[: len(known.dtypes), rows, ADDRESS].all(axis=0)
        known.keep(rows[known.filling[rows] & decoded])
        large = (sizes > _LARGE_BYTES) & (planes[IMAGE, rows, KEPT] == FULL) & (known.jpeg_rows[rows] < 0)
        for row in rows[known.filling[rows] & large].tolist():
            held[row - start] = self._keep_large(known, row, held[row - start])

    def _keep_large(self, known: Rows, row: int, record: Record) -> Record:
        """Decode all of a large record, if the cache has room and time for it. Returns the record as it then is."""
        assert known.cache is not None
        known.filling[row] = False
        with known.cache.writer.promise(known.records.item(row), int(known.part_bytes([row]).sum())) as granted:
            if granted:
                pictures = [whole(picture) for picture in record if picture is not None]
                record = self._checked(Record(*pictures), known.indices.item(row))
                known.planes[: len(pictures), row, ADDRESS] = [each.ctypes.data for each in pictures]
                known.keep(np.array([row]))
        return record

    def _read(self, known: Rows, row: int) -> Record:
        return self._checked(self.source.read(known.records.item(row)), known.indices.item(row))

    def _stamp(self, number: int) -> int:
        return storage.version(self.source.files(number))

    def _checked(self, record: Record, index: int) -> Record:
        """Kernels trust what passes here, and would read outside an array that is not what it should be."""
        source, (image, mask) = self.source, record
        if len(image.shape) != 3 or image.shape[2] != source.channels or not all(image.shape):
            fault = f"has shape {image.shape}, not (height, width, {source.channels})"
        elif (mask is None) != (source.mask_dtype is None):
            fault = "has no mask" if mask is None else "has a mask, but its source declares no mask_dtype"
        elif mask is not None and (mask.shape[:2] != image.shape[:2] or mask.shape[2:] not in ((), (1,))):
            fault = f"is {image.shape[0]}x{image.shape[1]}, but its mask is {'x'.join(map(str, mask.shape))}"
        elif wrong := [
            f"holds {picture.dtype} values, not {np.dtype(dtype)}"
            for picture, dtype in ((image, source.dtype), (mask, source.mask_dtype))
            if isinstance(picture, np.ndarray) and picture.dtype != dtype
        ]:
            fault = wrong[0]
        else:
            if isinstance(mask, np.ndarray):
                mask = whole(mask).reshape(*mask.shape[:2], 1)
            return Record(whole(image) if isinstance(image, np.ndarray) else image, mask)
        raise DataError(f"{source.name(index)} {fault}.")
