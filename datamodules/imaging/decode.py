"""Picture files to arrays, on the host, under both backends. Content decides the format, never the file's name."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import imagecodecs
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from datamodules.errors import DataError, DataModulesError
from datamodules.imaging.jpeg import Jpeg, read_header
from datamodules.imaging.source import Pixels

IMAGE_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm",
                 ".pgm", ".pbm", ".jp2", ".avif")  # fmt: skip
# Not all that Pillow opens: its EPS reader, for one, runs another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_GREY, _PNG_RGB = 0, 2


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Name the file in whatever goes wrong with it. Decoders raise many kinds of exception."""
    try:
        yield
    except (DataModulesError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise DataError(f"Cannot read {path}: it is empty, damaged or not a picture.") from None
    except Exception as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _content(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


@dataclass(frozen=True)
class Decoder:
    """Pictures come out upright, as their EXIF orientation says. Each method raises `DataError`, naming the file."""

    max_pixels: int

    def photograph(self, path: str) -> Pixels | Jpeg:
        """8-bit RGB, whatever the file holds. Alpha is dropped. A plain JPEG is left for `Jpeg.decode`."""
        with reading(path):
            data = _content(path)
            if data.startswith(b"\xff\xd8") and (header := read_header(data)):
                self.check_size(header.height, header.width, path)
                if data.rfind(b"\xff\xd9") < header.scan_at:
                    raise DataError(f"Cannot read {path}: the JPEG is truncated.")
                if header.plain:
                    return Jpeg(data, header, path, self._any_rgb)
            pixels = self._plain_png(data, path, _PNG_RGB)
            return self._any_rgb(data, path) if pixels is None else pixels

    def labels(self, path: str) -> Pixels:
        """The values as stored: (H, W) for grey and palette files, whose indices are kept, and else (H, W, C)."""
        with reading(path):
            data = _content(path)
            pixels = self._plain_png(data, path, _PNG_GREY)
            if pixels is None:
                pixels = np.asarray(self._open(data, path))
            return (pixels != 0).astype(np.uint8) if pixels.dtype == np.bool_ else pixels

    def check_size(self, height: int, width: int, path: str) -> None:
        if height * width > self.max_pixels:
            raise DataError(
                f"{path} claims {height}x{width} pixels, more than max_pixels={self.max_pixels}. "
                "Raise that if the file is sound."
            )

    def _plain_png(self, data: bytes, path: str, colour_type: int) -> Pixels | None:
        """An upright 8-bit PNG of this colour type, through a faster decoder than Pillow's; else None."""
        if not data.startswith(_PNG_START):
            return None
        width, height, bits, found = struct.unpack_from(">IIBB", data, len(_PNG_START))
        self.check_size(height, width, path)
        if (bits, found) != (8, colour_type):
            return None
        at = 8
        while at < len(data):
            length, chunk = struct.unpack_from(">I4s", data.ljust(at + 8), at)
            if chunk in (b"eXIf", b"tRNS", b"zTXt", b"iTXt"):  # Each can hold an orientation or add a channel.
                return None
            if chunk == b"IEND":
                pixels: Pixels = imagecodecs.png_decode(data)
                return pixels
            at += 12 + length
        raise DataError(f"Cannot read {path}: the PNG is truncated.")

    def _open(self, data: bytes, path: str) -> Image.Image:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        self.check_size(image.height, image.width, path)
        ImageOps.exif_transpose(image, in_place=True)
        return image

    def _any_rgb(self, data: bytes, path: str) -> Pixels:
        with reading(path):
            image = self._open(data, path)
            if image.mode == "F":
                raise DataError(
                    f"{path} holds floating-point values, whose range is unknown. Save it with 8 or 16 bits."
                )
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
                values = np.asarray(image)
                if values.min() < 0 or values.max() > 0xFFFF:
                    raise DataError(f"{path} holds signed or 32-bit values. Save it with 8 or 16 bits.")
                image = Image.fromarray((values >> 8).astype(np.uint8))
            image.info.pop("transparency", None)
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
