"""Ordinary PNG files, inflated by libdeflate and unfiltered without the GIL, for about half of libpng's time."""

import struct
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from datamodules.core.jit import inlined, kernel
from datamodules.imaging.source import Pixels

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
GREY, RGB, PALETTE = 0, 2, 3
_CHANNELS = {GREY: 1, RGB: 3, PALETTE: 1, 4: 2, 6: 4}
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


class PngHeader(NamedTuple):
    width: int
    height: int
    bits: int
    colour_type: int
    interlaced: bool

    @property
    def channels(self) -> int:
        return _CHANNELS[self.colour_type]


def png_header(data: bytes) -> PngHeader | None:
    """None for a file of another format."""
    return PngHeader(*struct.unpack_from(">IIBBxx?", data, len(_START))) if data.startswith(_START) else None


@inlined
def _predicted(kind: int, left: int, above: int, corner: int) -> int:
    if kind == _SUB:
        return left
    if kind == _AVERAGE:
        return (left + above) >> 1
    # Paeth's nearest of three, as two comparisons with one threshold, which compile without a branch.
    threshold, low, high = 3 * corner - above - left, min(left, above), max(left, above)
    inner = low if high <= threshold else corner
    return high if threshold <= low else inner


@inlined
def _restore_row(kind: int, coded: Pixels, above: Pixels, row: Pixels, channels: int) -> None:
    """Each value depends on its left neighbour, so that stays in a register, and three channels run side by side."""
    r = g = b = r_corner = g_corner = b_corner = 0
    one, two = np.uint64(1), np.uint64(2)
    for x in range(np.uint64(0), np.uint64(len(row)), np.uint64(channels)):
        r_above: Any = np.int64(above[x])
        row[x] = r = (coded[x] + _predicted(kind, r, r_above, r_corner)) & 0xFF
        r_corner = r_above
        if channels == 3:
            g_above: Any = np.int64(above[x + one])
            b_above: Any = np.int64(above[x + two])
            row[x + one] = g = (coded[x + one] + _predicted(kind, g, g_above, g_corner)) & 0xFF
            row[x + two] = b = (coded[x + two] + _predicted(kind, b, b_above, b_corner)) & 0xFF
            g_corner, b_corner = g_above, b_above


@inlined
def _restore_by_kind(kind: int, coded: Pixels, above: Pixels, row: Pixels, channels: int) -> None:
    if kind == _SUB:
        _restore_row(_SUB, coded, above, row, channels)
    elif kind == _AVERAGE:
        _restore_row(_AVERAGE, coded, above, row, channels)
    else:
        _restore_row(_PAETH, coded, above, row, channels)


@kernel
def _unfilter(lines: Pixels, channels: int, out: Pixels) -> bool:
    """Each of `lines` is a filter's number and a row of differences. False if a number is unknown."""
    above = np.zeros(out.shape[1], np.uint8)
    for y in range(len(out)):
        kind, coded, row = lines[y, 0], lines[y, 1:], out[y]
        if kind > _PAETH:
            return False
        if kind == _NONE:
            for x in range(len(row)):
                row[x] = coded[x]
        elif kind == _UP:
            for x in range(len(row)):
                row[x] = coded[x] + above[x]
        elif channels == 3:
            _restore_by_kind(kind, coded, above, row, 3)
        else:
            _restore_by_kind(kind, coded, above, row, 1)
        above = row
    return True


def decode_plain(data: bytes, header: PngHeader) -> Pixels | None:
    """An upright 8-bit picture as (H, W, 3), or its grey values or palette indices as (H, W). None for any other."""
    if header.bits != 8 or header.interlaced or header.colour_type not in (GREY, RGB, PALETTE):
        return None
    at, parts, chunk = 8, [], b""
    while chunk != b"IEND":
        if at + 12 > len(data):
            raise ValueError("the PNG is truncated.")
        length, chunk = struct.unpack_from(">I4s", data, at)
        if chunk in (b"eXIf", b"zTXt", b"iTXt"):  # Each can hold an orientation.
            return None
        if chunk == b"IDAT":
            parts.append(memoryview(data)[at + 8 : at + 8 + length])
        at += 12 + length
    out = np.empty((header.height, header.width * header.channels), np.uint8)
    lines = np.empty((header.height, 1 + out.shape[1]), np.uint8)
    try:  # The stream's own checksum covers every pixel.
        sound = len(imagecodecs.deflate_decode(b"".join(parts), out=lines.reshape(-1).data)) == lines.size
    except imagecodecs.DeflateError:
        sound = False
    if not (sound and out.size and _unfilter(lines, header.channels, out)):
        raise ValueError("the PNG is damaged.")
    return out.reshape(header.height, header.width, 3) if header.channels == 3 else out
