"""JPEG 2000 and PPM files with several channels of more than 8 bits, of which Pillow keeps 8."""

from typing import Any

import imagecodecs
import numpy as np
from PIL import ImageFile

from datamodules.imaging.source import Pixels

HEADER_BYTES = 256
_CODESTREAM, _CODESTREAM_DEPTH, _BOX_DEPTH, _MIXED_DEPTHS = b"\xff\x4f\xff\x51", 42, 14, 0xFF


def deep_type(image: ImageFile.ImageFile, start: bytes) -> np.dtype[Any] | None:
    """The type of such a file's values, from its first `HEADER_BYTES`. None for any other file."""
    if image.mode not in ("LA", "RGB", "RGBA"):
        return None
    if image.format == "PPM":
        tile = image.tile[0]
        return np.dtype(np.uint16) if tile.codec_name == "ppm" and tile.args[1] > 0xFF else None  # type: ignore[index,operator]
    if image.format != "JPEG2000":
        return None
    depth = start[_CODESTREAM_DEPTH if start.startswith(_CODESTREAM) else start.index(b"ihdr") + _BOX_DEPTH]
    signed, bits = depth >> 7, (depth & 0x7F) + 1
    return None if bits <= 8 or depth == _MIXED_DEPTHS else np.dtype(f"{'ui'[signed]}{2 if bits <= 16 else 4}")


def deep_pixels(image: ImageFile.ImageFile, data: bytes) -> Pixels:
    """(H, W, C) stored values of a file that has a `deep_type`."""
    if image.format == "JPEG2000":
        return np.asarray(imagecodecs.jpeg2k_decode(data, planar=False))
    values = np.frombuffer(data, ">u2", image.height * image.width * 3, image.tile[0].offset)
    return values.reshape(image.height, image.width, 3).astype(np.uint16)
