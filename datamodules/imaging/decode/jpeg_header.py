"""What JPEG files' headers say, for many files in one call without the GIL."""

import numpy as np
from numba import carray
from numpy.typing import NDArray

from datamodules.core.runtime.jit import brief, kernel, pointer
from datamodules.core.storage.many import Contents

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
ADDRESS, LENGTH, HEIGHT, WIDTH, CHANNELS, HEIGHT_AT, TURNED, CUT = range(8)
"""The columns of a header.

`HEIGHT` is 0 for a file that is not an 8-bit Huffman JPEG with tidy segments. `HEIGHT_AT` is where the file states
its height, if rows are stored top to bottom in one scan, else 0. `TURNED` says that it may have an orientation.
"""
_BASELINE, _EXTENDED, _PROGRESSIVE, _START, _END, _SCAN, _APP1 = 0xC0, 0xC1, 0xC2, 0xD8, 0xD9, 0xDA, 0xE1
_BIG_ENDIAN_TAG, _LITTLE_ENDIAN_TAG, _XMP_TAG = tuple(b"\x01\x12\0"), tuple(b"\x12\x01"), tuple(b"tiff:Orientation")
_ONE_VALUE = tuple(b"\0\x01\0\0\0")
_QUOTE, _ZERO = ord('"'), ord("0")


@kernel
def _has(data: Bytes, at: int, expected: tuple[int, ...]) -> bool:
    for number in range(len(expected)):
        if at + number >= len(data) or data[at + number] != expected[number]:
            return False
    return True


@kernel
def _may_turn(segment: Bytes) -> bool:
    """Whether there is an orientation from 2 to 8, as an EXIF entry of either byte order or in XMP.

    This is much quicker than parsing the metadata, and a false match, such as a thumbnail's, only takes a slower path.
    """
    for at in range(len(segment) - 9):
        first, value = segment[at], 0
        if first == _BIG_ENDIAN_TAG[0] and _has(segment, at, _BIG_ENDIAN_TAG) and 3 <= segment[at + 3] <= 4:
            if _has(segment, at + 4, (0, 0, 0, 1, 0)):
                value = segment[at + 9] or segment[min(at + 11, len(segment) - 1)]
        elif first == _LITTLE_ENDIAN_TAG[0] and _has(segment, at, _LITTLE_ENDIAN_TAG) and 3 <= segment[at + 2] <= 4:
            if _has(segment, at + 3, _ONE_VALUE):
                value = segment[at + 8]
        elif first == _XMP_TAG[0] and at + len(_XMP_TAG) + 2 < len(segment) and _has(segment, at, _XMP_TAG):
            after = at + len(_XMP_TAG) + 1
            value = int(np.int64(segment[after + (segment[after] == _QUOTE)])) - _ZERO
        if 2 <= value <= 8:
            return True
    return False


@kernel
def _word(data: Bytes, at: int) -> int:
    return int(np.int64(data[at]) << 8 | np.int64(data[at + 1]))


@kernel
def _parse(data: Bytes, header: Ints) -> None:
    if len(data) < 2 or data[0] != 0xFF or data[1] != _START:
        return
    at, frame = 2, 0
    while at + 4 < len(data) and data[at] == 0xFF:
        marker, stop = data[at + 1], at + 2 + _word(data, at + 2)
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
            frame = at
        elif marker == _APP1:
            header[TURNED] |= _may_turn(data[at:stop])
        elif marker == _SCAN and frame:
            if frame + 9 < len(data) and data[frame + 4] == 8 and _word(data, frame + 7):
                header[HEIGHT], header[WIDTH] = _word(data, frame + 5), _word(data, frame + 7)
                header[CHANNELS] = data[frame + 9]
                header[HEIGHT_AT] = (frame + 5) * (data[frame + 1] != _PROGRESSIVE and data[at + 4] == data[frame + 9])
                end = len(data) - 2
                while end >= at and not (data[end] == 0xFF and data[end + 1] == _END):
                    end -= 1
                header[CUT] = end < at
            return
        at = stop


@kernel
def _parse_all(addresses: Ints, lengths: Ints) -> Ints:
    headers, like = np.zeros((len(addresses), CUT + 1), np.int64), np.empty(0, np.uint8)
    for row in range(len(addresses)):
        headers[row, ADDRESS], headers[row, LENGTH] = addresses[row], lengths[row]
        _parse(carray(pointer(addresses[row], like), lengths[row]), headers[row])
    return headers


@brief
def not_plain(headers: Ints, most_pixels: int) -> Ints:
    """The rows of all but whole, upright, grey or colour JPEGs of up to `most_pixels`."""
    areas = headers[:, HEIGHT] * headers[:, WIDTH]
    plain = (headers[:, CHANNELS] | 2 == 3) & (headers[:, TURNED] + headers[:, CUT] == 0)
    return np.flatnonzero(~plain | (areas == 0) | (areas > most_pixels))


def read_headers(files: Contents) -> Ints:
    """A row for each file, whose `ADDRESS` is valid as long as `files` lives."""
    headers: Ints = _parse_all(files.addresses, files.lengths)
    return headers
