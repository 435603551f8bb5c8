"""TIFF pictures with any number of bands, of which a patch costs only the strips or tiles under it."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tifffile

from datamodules.core.storage import storage
from datamodules.errors import reading
from datamodules.imaging.decode.orientation import SIDEWAYS, upright
from datamodules.imaging.source import Box, Pixels

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_JPEG, _ORIENTATION, _SEPARATE, _GDAL_NODATA = 7, 274, 2, 42113

# tifffile cannot cast GDAL's usual no-data value for float32, and would say so for every file. `Tiff` reads the tag.
logging.getLogger("tifffile").addFilter(lambda record: "parsing GDAL_NODATA" not in record.getMessage())


@contextmanager
def open_tiff(path: str) -> Iterator[Any]:
    """The one file at `path`. Microscopy formats can name other files, which are not followed."""
    with storage.open(path) as raw, tifffile.TiffFile(raw, is_ome=False, is_mmstack=False, is_ndtiff=False) as file:
        yield file


def _parts(file: Any) -> list[Any]:
    """The series that hold the picture. tifffile makes one of each band that was written by a call of its own."""
    first = file.series[0]
    alike = [series for series in file.series if (series.shape, series.dtype) == (first.shape, first.dtype)]
    return alike if len(first.shape) == 2 else [first]


class Tiff:
    """A TIFF as a viewer shows it: upright, with black as 0 and at least 8 bits. A palette file gives its indices.

    It keeps no file open. `check` refuses a height and width that are too large.
    """

    def __init__(self, path: str, check: Callable[[int, int, str], None]) -> None:
        self._path = path
        with open_tiff(path) as file:
            page, parts = file.pages.first, _parts(file)
            stored = parts[0].shape if len(parts) == 1 else (len(parts), *parts[0].shape)
            self._stacked = math.prod(stored) != math.prod(page.shape)
            self.shape: tuple[int, ...] = (page.imagelength, page.imagewidth, page.samplesperpixel)
            if self._stacked:  # Bands saved as pages, along the shortest axis.
                if len(sizes := [size for size in stored if size > 1]) != 3:
                    raise ValueError(f"it holds an array of shape {stored}, not one picture.")
                self._band_axis = sizes.index(bands := min(sizes))
                self.shape = (*sizes[: self._band_axis], *sizes[self._band_axis + 1 :], bands)
            self._cell = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
            for height, width in (self.shape[:2], self._cell):
                check(height, width * math.ceil(self.shape[2] / 4), path)
            self.dtype = np.dtype(np.uint8 if page.dtype == np.bool_ else page.dtype)
            if self.dtype.kind == "c":
                raise ValueError("it holds complex numbers. Save their magnitude, or their two parts as bands.")
            self.orientation = int(page.tags.valueof(_ORIENTATION, 1))
            self._stored_size = self.shape[:2]
            if self.orientation in SIDEWAYS:
                self.shape = (self.shape[1], self.shape[0], self.shape[2])
            self._read_meaning(page)
            self._planes = page.samplesperpixel if page.planarconfig == _SEPARATE else 1
            self._offsets, self._lengths = np.array(page.dataoffsets), np.array(page.databytecounts)
            if (self._offsets + self._lengths).max() > file.filehandle.size:
                raise ValueError("the TIFF is truncated.")
            self._raw = self.dtype.newbyteorder(file.byteorder) if page.is_final else None
            self._decode, self._tables = page.decode, page.jpegtables

    def _read_meaning(self, page: Any) -> None:
        grey = page.photometric in (_WHITE_IS_ZERO, _GREY)
        self.palette = page.colormap if page.photometric == _PALETTE else None
        """(3, N) 16-bit colours."""
        self.literal = grey or page.photometric == _RGB or (page.photometric, page.compression) == (_YCBCR, _JPEG)
        """Whether the values are brightness, and not inks or indices."""
        self.lossy = page.compression == _JPEG
        self.bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        self.alpha = self.shape[2] == (2 if grey else 4) and any(page.extrasamples)
        self._gain = 255 // ((1 << self.bits) - 1) if grey and self.bits < 8 else 1
        self._inverted = page.photometric == _WHITE_IS_ZERO and self.dtype.kind == "u"
        self.no_data: float | None = None
        if tag := str(page.tags.valueof(_GDAL_NODATA, "")).strip():
            self.no_data = self._shown(float(tag.replace(",", ".")))

    def _shown(self, values: Any) -> Any:
        values = (1 << self.bits) - 1 - values if self._inverted else values
        return values if self._gain == 1 else values * self._gain

    def decode(self, box: Box) -> tuple[Pixels, int, int]:
        top, left, bottom, right = box
        if self.orientation == 1:
            pixels = self._stored(box)
        else:
            turned = upright(self._stored((0, 0, self._stored_size[0], self._stored_size[1])), self.orientation)
            pixels = np.ascontiguousarray(turned[top:bottom, left:right])
        if self._inverted or self._gain != 1:
            colors = pixels[:, :, : pixels.shape[2] - self.alpha]
            colors[:] = self._shown(colors)
        return pixels, top, left

    def _stored(self, box: Box) -> Pixels:
        top, left, bottom, right = box
        with reading(self._path):
            if self._stacked:
                with open_tiff(self._path) as file:
                    parts = [part.asarray() for part in _parts(file)]
                picture = np.moveaxis(np.squeeze(parts if len(parts) > 1 else parts[0]), self._band_axis, -1)
            elif self._raw is not None:
                return self._from_rows(box, self._raw)
            else:
                return self._from_cells(box)
            return np.array(picture[top:bottom, left:right], self.dtype, order="C")

    def _from_rows(self, box: Box, raw: np.dtype[Any]) -> Pixels:
        (top, left, bottom, right), (height, width) = box, self._stored_size
        bands = self.shape[2] // self._planes
        out, line = np.empty((bottom - top, right - left, self.shape[2]), self.dtype), width * bands * raw.itemsize
        for plane in range(self._planes):
            rows = storage.view(self._path, self._offsets.item(0) + (plane * height + top) * line, len(out) * line)
            out[:, :, plane : plane + bands] = rows.view(raw).reshape(-1, width, bands)[:, left:right]
        return out

    def _from_cells(self, box: Box) -> Pixels:
        (top, left, bottom, right), (tall, wide) = box, self._cell
        down, across = math.ceil(self._stored_size[0] / tall), math.ceil(self._stored_size[1] / wide)
        out = np.zeros((bottom - top, right - left, self.shape[2]), self.dtype)
        if self.no_data and not self._lengths.all():
            out[:] = self.no_data
        rows, columns = range(top // tall, math.ceil(bottom / tall)), range(left // wide, math.ceil(right / wide))
        with storage.open(self._path) as file:
            for plane, row, column in itertools.product(range(self._planes), rows, columns):
                number = (plane * down + row) * across + column
                if not self._lengths[number]:  # A sparse file leaves out cells that are all zero, or have no data.
                    continue
                file.seek(self._offsets.item(number))
                cell = self._decode(file.read(self._lengths.item(number)), number, jpegtables=self._tables)[0][0]
                y, x = row * tall - top, column * wide - left
                part = cell[max(-y, 0) : len(out) - y, max(-x, 0) : out.shape[1] - x]
                out[max(y, 0) : y + tall, max(x, 0) : x + wide, plane : plane + cell.shape[2]] = part
        return out
