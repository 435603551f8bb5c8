"""Ordinary JPEG photographs, kept encoded until their crop is known."""

from collections.abc import Callable

import numpy as np
from simplejpeg import decode_jpeg

from datamodules.core.cache.shard import ALIGNMENT
from datamodules.core.manifest.strings import Strings
from datamodules.core.runtime.jit import brief, kernel
from datamodules.core.runtime.libc import memcpy
from datamodules.core.storage.many import Contents
from datamodules.errors import DataError
from datamodules.imaging.decode.jpeg_header import ADDRESS, HEIGHT, HEIGHT_AT, LENGTH, WIDTH, Bytes, Ints, read_headers
from datamodules.imaging.decode.orientation import SIDEWAYS, upright
from datamodules.imaging.decode.turns import turn_if
from datamodules.imaging.source import Box, Pixels

FULL = 8
"""The decoder scales a picture in eighths."""
_UNWRITTEN = tuple(b"\x01\xfe\x7f\xfe\x01" * 3)  # Marks the last pixels, to show whether the decoder got that far.
_CONTEXT_ROWS = 2  # Chroma is interpolated from the row below.
_TINY_BYTES = 3 * 64 * 64
# Where in one buffer a file's copy and its pixels go; the size to ask the decoder for; and the rows to decode.
_FILE, _FILE_END, _PIXELS, _END, _TALL, _WIDE, _ROWS = range(7)
_CUT_SHORT, _REFUSED = 1, 2


@brief
def _lay_out(headers: Ints, rows: Ints, bottoms: Ints, eighths: Ints) -> tuple[Ints, int]:
    """The pixels come first, spaced as in a shard, so that the cache can write them from where they are."""
    places, end = np.zeros((len(rows), _ROWS + 1), np.int64), 0
    for number in range(len(rows)):
        if rows[number] >= 0:
            header, place, scale = headers[rows[number]], places[number], eighths[number]
            needed = bottoms[number] + _CONTEXT_ROWS * (1 if scale == FULL else FULL)
            place[_ROWS] = min(needed, header[HEIGHT]) if header[HEIGHT_AT] else header[HEIGHT]
            tall, wide = -(-place[_ROWS] * scale // FULL), -(-header[WIDTH] * scale // FULL)
            if scale != FULL:  # Or a tiny picture would be scaled as far as rounding keeps its size.
                place[_TALL], place[_WIDE] = tall, wide
            place[_PIXELS], place[_END] = end, end + 3 * tall * wide
            end = place[_END] + -place[_END] % ALIGNMENT
    for number in range(len(rows)):
        if rows[number] >= 0:
            places[number, _FILE], places[number, _FILE_END] = end, end + headers[rows[number], LENGTH]
            end = places[number, _FILE_END]
    return places, end


@kernel
def _prepare(headers: Ints, rows: Ints, places: Ints, buffer: Bytes) -> None:
    """Decoding must start at the top, but stops below a crop when the header is made to say that it ends there."""
    for number, place in enumerate(places):
        if place[_END]:
            header = headers[rows[number]]
            memcpy(buffer.ctypes.data + np.uint64(place[_FILE]), header[ADDRESS], header[LENGTH])
            if header[HEIGHT_AT]:
                at = place[_FILE] + header[HEIGHT_AT]
                buffer[at], buffer[at + 1] = place[_ROWS] >> 8, place[_ROWS] & 0xFF
            for back in range(min(len(_UNWRITTEN), place[_END] - place[_PIXELS])):
                buffer[place[_END] - 1 - back] = _UNWRITTEN[back]


@brief
def _finish(places: Ints, outcomes: Bytes, buffer: Bytes, addresses: Ints) -> int:
    failures = 0
    for number, place in enumerate(places):
        if place[_END]:
            sound = outcomes[number] == 0
            if outcomes[number] == _CUT_SHORT:
                for back in range(min(len(_UNWRITTEN), place[_END] - place[_PIXELS])):
                    sound |= buffer[place[_END] - 1 - back] != _UNWRITTEN[back]
            addresses[number] = np.int64(buffer.ctypes.data) + place[_PIXELS] if sound else 0
            failures += not sound
    return failures


def _fresh(size: int) -> Bytes:
    return np.empty(size, np.uint8)


class Jpegs:
    """Files with tidy headers, whose pixels are as stored. All but the decoder's own call is done for many at once.

    `fallback` decodes a file where TurboJPEG has a harmless complaint.
    """

    def __init__(self, files: Contents, paths: Strings | list[str], fallback: Callable[[bytes, str], Pixels]) -> None:
        self.files, self.headers, self.paths, self.fallback = files, read_headers(files), paths, fallback

    @property
    def sizes(self) -> Ints:
        return self.headers[:, HEIGHT : WIDTH + 1]

    def decode(
        self,
        rows: Ints,
        bottoms: Ints,
        eighths: Ints,
        addresses: Ints,
        allocate: Callable[[int], Bytes] = _fresh,
        strict: bool = True,
    ) -> tuple[Bytes, int]:
        """Decode `rows`, but for negative ones, at `eighths` of their scale and at least down to `bottoms`.

        Fills in the pictures' `addresses`, and returns their buffer and the number of failures. Those have the
        address 0, after a complaint that is not of damage: `Jpeg` has other ways to try.
        """
        places, size = _lay_out(self.headers, rows, bottoms, eighths)
        _prepare(self.headers, rows, places, buffer := allocate(size))
        memory, outcomes = buffer.data, bytearray(len(rows))
        with turn_if(size < len(rows) * _TINY_BYTES):
            for number, (file, file_end, pixels, end, tall, wide, _) in enumerate(places.tolist()):
                if not end:
                    continue
                try:
                    found = decode_jpeg(
                        memory[file:file_end], min_height=tall, min_width=wide, buffer=memory[pixels:end], strict=strict
                    )
                    outcomes[number] = _REFUSED * (found.size != end - pixels)
                except ValueError as error:
                    left_over = "extraneous bytes" in (complaint := str(error))  # Usually the rows below the crop.
                    if not left_over and "Corrupt JPEG" in complaint:
                        raise DataError(f"Cannot decode {self.paths[rows[number]]}: {complaint}") from None
                    outcomes[number] = _CUT_SHORT if left_over else _REFUSED
        return buffer, _finish(places, np.asarray(outcomes), buffer, addresses)


class Jpeg:
    """One of `Jpegs`."""

    def __init__(self, jpegs: Jpegs, row: int) -> None:
        self._jpegs, self._row = jpegs, row
        self.data, self.shape = jpegs.files.file(row), (*jpegs.sizes[row].tolist(), 3)

    def decode(self, box: Box) -> tuple[Pixels, int, int]:
        pixels = self._decode(box[2], FULL, strict=True)
        return self._jpegs.fallback(self.data, self._jpegs.paths[self._row]) if pixels is None else pixels, 0, 0

    def decode_reduced(self, eighths: int, bottom: int) -> Pixels | None:
        """At `eighths` of the scale, which the decoder gives for less work. None if it cannot read the file."""
        pixels = self._decode(bottom, eighths, strict=True)
        return self._decode(self.shape[0], eighths, strict=False) if pixels is None else pixels

    def _decode(self, bottom: int, eighths: int, *, strict: bool) -> Pixels | None:
        rows, bottoms, scales, addresses = np.array([[self._row], [bottom], [eighths], [0]])
        buffer, failed = self._jpegs.decode(rows, bottoms, scales, addresses, strict=strict)
        place = _lay_out(self._jpegs.headers, rows, bottoms, scales)[0][0]
        return None if failed else buffer[: place[_END]].reshape(-1, -(-self.shape[1] * eighths // FULL), 3)


class TurnedJpeg:
    """A JPEG that its EXIF orientation turns or mirrors. It is always decoded whole."""

    def __init__(self, stored: Jpeg, orientation: int) -> None:
        self._stored, self._orientation, self.data = stored, orientation, stored.data
        height, width, channels = stored.shape
        self.shape = (width, height, channels) if orientation in SIDEWAYS else stored.shape

    def decode(self, box: Box) -> tuple[Pixels, int, int]:
        height, width, _ = self._stored.shape
        return self._turned(self._stored.decode((0, 0, height, width))[0]), 0, 0

    def decode_reduced(self, eighths: int, bottom: int) -> Pixels | None:
        """None also if the last row or column would be a partial one, which a turn could make the first."""
        height, width, _ = self._stored.shape
        if height * eighths % FULL or width * eighths % FULL:
            return None
        pixels = self._stored.decode_reduced(eighths, height)
        return None if pixels is None else self._turned(pixels)

    def _turned(self, pixels: Pixels) -> Pixels:
        whole_pixels = np.ascontiguousarray(pixels).view("V3")  # Which are copied several times as fast as bytes.
        return np.ascontiguousarray(upright(whole_pixels, self._orientation)).view(np.uint8)
