"""Picture files to arrays, on the host, under both backends. Content decides the format, never the file's name."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageMode, ImageOps, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from datamodules.core.manifest.strings import Strings
from datamodules.core.storage import storage
from datamodules.core.storage.many import Contents
from datamodules.errors import DataError, reading
from datamodules.imaging.decode.bands import PixelFormat, missing_values, storage_type
from datamodules.imaging.decode.deep_colour import HEADER_BYTES, deep_pixels, deep_type
from datamodules.imaging.decode.jpeg import Jpeg, Jpegs, TurnedJpeg
from datamodules.imaging.decode.jpeg_header import CHANNELS, CUT, HEIGHT, TURNED, WIDTH, not_plain
from datamodules.imaging.decode.orientation import SIDEWAYS, upright
from datamodules.imaging.decode.png import GREY, RGB, decode_plain, png_header
from datamodules.imaging.decode.tiff import TIFF_STARTS, Tiff
from datamodules.imaging.decode.turns import turn_if
from datamodules.imaging.source import Lazy, Pixels

# Not all that Pillow opens: its EPS reader, for one, runs another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_AS_STORED = ("L", "LA", "RGB", "RGBA", "I", "I;16", "I;16B", "F")
_TWELVE_BITS = 1 << 12
_JPEG_START = b"\xff\xd8"
_FIRST_CHUNK = 37  # Where a PNG names what follows its header. If that is the pixels, no colour is transparent.
_GREYS = np.arange(256, dtype=np.uint8).repeat(3).tobytes()
_TINY_BYTES, _USUAL_GROWTH = 4_000, 4

Rgba = tuple[int, int, int, int]
Palette = tuple[Rgba, ...]
CLEAR = (0, 0, 0, 0)


class Outline(NamedTuple):
    """What a file's header says of its picture, once upright."""

    height: int
    width: int
    channels: int
    dtype: np.dtype[Any]
    orientation: int
    alpha: bool = False
    """Whether the last channel is opacity. In a TIFF or JPEG 2000 of over 8 bits it is a band, whatever its tag."""
    no_data: float | None = None

    @property
    def is_photograph(self) -> bool:
        """Whether 8-bit RGB holds all of it."""
        return self.dtype == np.uint8 and self.channels - self.alpha in (1, 3)


class ManyPhotographs(NamedTuple):
    jpegs: Jpegs
    """With a row for each file."""
    others: dict[int, Pixels | Lazy]
    """The rows that are not plain JPEGs."""


class MaskHeader(NamedTuple):
    """What gives a mask file's values their meaning."""

    palette: Palette | None = None
    alpha: bool = False
    one_bit: bool = False
    no_data: float | None = None
    lossy: bool = False
    untagged_band: bool = False
    """Whether the file does not say that the channel which is taken for alpha is that."""


def common_format(outlines: Mapping[str, Outline], *, any_channels: bool) -> tuple[int, str]:
    """The pictures' channels and type. Grey may be mixed with RGB, and becomes RGB."""
    types = {storage_type(outline.dtype): path for path, outline in outlines.items()}
    if len(types) > 1:
        (one, first), (other, second), *_ = types.items()
        raise DataError(f"{first} is {one} but {second} is {other}. Save all pictures with the same depth.")
    channels = {outline.channels: path for path, outline in outlines.items()}
    if len(channels) > 1 and set(channels) != {1, 3} and not any_channels:
        low, high = min(channels), max(channels)
        raise DataError(
            f"{channels[low]} has {low} channels but {channels[high]} has {high}. "
            "Set bands to those to keep: [0, 1, 2] drops alpha."
        )
    return max(channels), next(iter(types))


@lru_cache(64)
def _palette(rgb: bytes, opacity: bytes) -> Palette:
    """Cached, so that a dataset's files share one object. All transparent entries are alike."""
    alphas = opacity.ljust(len(rgb) // 3, b"\xff")
    colors = zip(rgb[::3], rgb[1::3], rgb[2::3], alphas, strict=False)
    return tuple(color if color[3] else CLEAR for color in colors)


def _pillow_header(image: Image.Image, start: bytes) -> MaskHeader:
    """Greys of which one is transparent count as a palette. Transparent black needs nothing, as black is background."""
    clear, png = image.info.get("transparency", b""), png_header(start)
    is_keyed = clear not in (b"", 0, (0, 0, 0)) and (png is None or png.bits == 8)
    opacity = b"\xff" * clear + b"\0" if isinstance(clear, int) else clear
    if is_keyed and image.mode == "L":
        return MaskHeader(_palette(_GREYS, opacity), alpha=True)
    if image.mode != "P" or image.palette is None:
        lossy = start.startswith(_JPEG_START) or start.startswith(b"WEBPVP8 ", 8)
        return MaskHeader(alpha=is_keyed or image.mode in ("LA", "RGBA"), one_bit=image.mode == "1", lossy=lossy)
    # `getpalette` decodes the pixels, which only the formats with other layouts of a palette need.
    plain = image.palette.rawmode == "RGB"
    rgb = bytes(image.palette.palette if plain else image.getpalette() or ())
    return MaskHeader(_palette(rgb, opacity), alpha=bool(opacity.strip(b"\xff")))


def _tiff_header(tiff: Tiff) -> MaskHeader:
    if tiff.palette is None:
        alpha = tiff.shape[2] in (2, 4)
        return MaskHeader(None, alpha, tiff.bits == 1, tiff.no_data, tiff.lossy, alpha and not tiff.alpha)
    colors = tiff.palette.T >> 8 if tiff.palette.max() > 0xFF else tiff.palette.T
    return MaskHeader(_palette(colors.astype(np.uint8).tobytes(), b""), no_data=tiff.no_data)


def without_alpha(pixels: Pixels) -> Pixels:
    """RGBA as RGB. A shape that is drawn in alpha alone is laid on white, or on black if its paint is light."""
    colors, alpha = pixels[:, :, :3], pixels[:, :, 3:]
    if alpha.min() == alpha.max() or (colors != colors[0, 0]).any():
        return colors
    ground = 255.0 * (colors[0, 0].mean() < 128)
    blended: Pixels = np.rint(ground + (colors - ground) * (alpha / 255)).astype(np.uint8)
    return blended


def _identified(file: BinaryIO, start: bytes) -> ImageFile.ImageFile:
    """`Image.open` has a size limit that is lower than ours, so the usual formats go round it."""
    if png_header(start):
        return PngImagePlugin.PngImageFile(file)
    if start.startswith(_JPEG_START):
        return JpegImagePlugin.JpegImageFile(file)
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("it is empty, damaged or not a picture.") from None


def _mode(image: Image.Image) -> str:
    return image.mode if image.mode in _AS_STORED else "L" if image.mode == "1" else "RGB"


def _eight_bits(values: Pixels, path: str) -> Pixels:
    """For a 16-bit file among 8-bit ones, which must use its range for its top byte to hold the picture."""
    if values.dtype == np.uint8:
        return values
    low, high = values.min(), values.max()
    if values.dtype.kind == "f" or low < 0 or high > 0xFFFF or 0 < high < _TWELVE_BITS:
        raise DataError(
            f"{path} holds {values.dtype.name} values from {low} to {high}, among 8-bit images, and 8 bits would not "
            "keep them. Save all images with the same depth, or leave some out with exclude."
        )
    return (values >> 8).astype(np.uint8)


@dataclass(frozen=True)
class Decoder:
    """Pictures come out upright, as their EXIF orientation says. Each method raises `DataError`, naming the file."""

    max_pixels: int

    def photograph(self, path: str) -> Pixels | Lazy:
        """8-bit RGB, or an error if that would lose bands or depth. A grey or RGB JPEG is not yet decoded."""
        with reading(path):
            data = storage.read(path)
        return self._photograph(self._jpegs(Contents.of([data]), [path]), 0)

    def photographs(self, paths: Strings, most: int) -> ManyPhotographs:
        """The same for the first files that hold about `most` bytes, with next to no Python for a plain JPEG."""
        # Other formats are decoded at once, and grow by it.
        to_read = most if paths[0].lower().endswith((".jpg", ".jpeg")) else most // _USUAL_GROWTH
        with reading(paths[0]):
            jpegs = self._jpegs(storage.read_many(paths.packed, to_read), paths)
        others: dict[int, Pixels | Lazy] = {}
        rows = not_plain(jpegs.headers, self.max_pixels).tolist()
        with turn_if(bool(rows) and jpegs.files.lengths.max() < _TINY_BYTES):
            for row in rows:
                others[row] = picture = self._photograph(jpegs, row)
                if isinstance(picture, np.ndarray) and (most := most - picture.nbytes) <= 0:
                    jpegs.headers = jpegs.headers[: row + 1]
                    break
        return ManyPhotographs(jpegs, others)

    def _jpegs(self, files: Contents, paths: Strings | list[str]) -> Jpegs:
        return Jpegs(files, paths, partial(self._any_rgb, turn=False))

    def _photograph(self, jpegs: Jpegs, row: int) -> Pixels | Lazy:
        data, path = jpegs.files.file(row), jpegs.paths[row]
        if not data.startswith(_JPEG_START):
            return self._rgb(data, path)
        header, jpeg = jpegs.headers[row].tolist(), Jpeg(jpegs, row)
        if header[HEIGHT]:
            self.check_size(header[HEIGHT], header[WIDTH], path)
            if header[CUT]:
                raise DataError(f"Cannot read {path}: the JPEG is truncated.")
            if header[CHANNELS] not in (1, 3):
                jpeg.decode((0, 0, header[HEIGHT], header[WIDTH]))  # Pillow would not notice damage.
            elif not header[TURNED]:
                return jpeg
            else:
                with reading(path):
                    tags = _identified(io.BytesIO(data), data).getexif()
                return TurnedJpeg(jpeg, tags.get(ExifTags.Base.Orientation, 1))
        return self._any_rgb(data, path)

    def _rgb(self, data: bytes, path: str) -> Pixels:
        with reading(path):
            if data.startswith(TIFF_STARTS) and (tiff := Tiff(path, self.check_size)).literal:
                return self._tiff_rgb(tiff, path)
            pixels = self._plain_png(data, path, RGB)
            return self._any_rgb(data, path) if pixels is None else pixels

    def bands(self, path: str) -> Pixels | Lazy:
        """(H, W, C) with every band and the full depth. A palette gives its colours, and a JPEG three channels."""
        with reading(path):
            start = storage.read(path, 0, 32)
            if start.startswith(_JPEG_START):
                return self.photograph(path)
            if start.startswith(TIFF_STARTS) and (tiff := Tiff(path, self.check_size)).literal:
                return tiff
            data = storage.read(path)
            pixels = self._plain_png(data, path, GREY, RGB)
            if pixels is None and (png := png_header(data)) and png.bits == 16:  # Pillow keeps 8 bits of a colour.
                stored = np.atleast_3d(imagecodecs.png_decode(data))[:, :, : png.channels]
                pixels = upright(stored, self.outline(path).orientation)
            if pixels is None:
                image = self._open(data, path, turn=False)
                if deep_type(image, data) is not None:
                    return deep_pixels(image, data)
                ImageOps.exif_transpose(image, in_place=True)
                image.info.pop("transparency", None)
                pixels = np.asarray(image.convert(_mode(image)))
            return np.atleast_3d(pixels)

    def has_gaps(self, path: str) -> bool:
        """Whether a file has values that are NaN, infinite or its no-data tag. Only a TIFF can."""
        with reading(path):
            if storage.read(path, 0, 4) not in TIFF_STARTS:
                return False
            tiff = Tiff(path, self.check_size)
            if tiff.no_data is None and tiff.dtype.kind != "f":
                return False
            return missing_values(tiff.decode((0, 0, tiff.shape[0], tiff.shape[1]))[0], tiff.no_data) is not None

    def mask(self, path: str) -> tuple[Pixels | Lazy, MaskHeader]:
        """(H, W, C) values, and what they mean. A palette file gives its indices, and a 1-bit file 0 and 255."""
        with reading(path):
            if storage.read(path, 0, 4) in TIFF_STARTS:
                return (tiff := Tiff(path, self.check_size)), _tiff_header(tiff)
            data = storage.read(path)
            if (pixels := self._plain_png(data, path, GREY, RGB)) is not None:
                return np.atleast_3d(pixels), MaskHeader()
            if (png := png_header(data)) and png.bits == 16:
                return self.bands(path), MaskHeader(alpha=png.channels in (2, 4))
            header = _pillow_header(image := self._open(data, path, turn=False), data)
            ImageOps.exif_transpose(image, in_place=True)
            mode = "RGBA" if header.alpha and image.mode == "RGB" else _mode(image)
            return np.atleast_3d(np.asarray(image if image.mode == "P" else image.convert(mode))), header

    def mask_header(self, path: str) -> MaskHeader:
        """The same header, without the pixels."""
        with reading(path), storage.open(path) as file:
            start = file.read(_FIRST_CHUNK + 4)
            if start.startswith(TIFF_STARTS):
                return _tiff_header(Tiff(path, self.check_size))
            if (png := png_header(start)) and png.colour_type in (GREY, RGB) and start[_FIRST_CHUNK:] == b"IDAT":
                return MaskHeader(one_bit=png.bits == 1)
            file.seek(0)
            image = _identified(file, start)
            self.check_size(image.height, image.width, path)
            return _pillow_header(image, start)

    def outline(self, path: str) -> Outline:
        """Reads only the header."""
        with reading(path), storage.open(path) as file:
            start = file.read(HEADER_BYTES)
            file.seek(0)
            if start.startswith(TIFF_STARTS):
                tiff = Tiff(path, self.check_size)
                height, width, channels = tiff.shape
                if not tiff.literal and (tiff.palette is not None or channels > 1):
                    return Outline(height, width, 3, np.dtype(np.uint8), tiff.orientation)
                alpha = tiff.alpha and tiff.dtype == np.uint8
                return Outline(height, width, channels, tiff.dtype, tiff.orientation, alpha, tiff.no_data)
            png, image = png_header(start), _identified(file, start)
            (width, height), mode = image.size, ImageMode.getmode(_mode(image))
            self.check_size(height, width, path)
            channels, dtype = len(mode.bands), np.dtype(mode.typestr).newbyteorder("=")
            if (deep := deep_type(image, start)) is not None:
                return Outline(height, width, channels, deep, orientation=1)
            if png and png.bits == 16:
                channels, dtype = png.channels, np.dtype(np.uint16)
            # A PNG's own `getexif` decodes all of it.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        size = (width, height) if orientation in SIDEWAYS else (height, width)
        return Outline(*size, channels, dtype, orientation, alpha=channels in (2, 4))

    def check_size(self, height: int, width: int, path: str) -> None:
        if height * width > self.max_pixels:
            raise DataError(
                f"{path} claims {height}x{width} pixels, more than max_pixels={self.max_pixels}. "
                "Raise that if the file is sound."
            )

    def _plain_png(self, data: bytes, path: str, *colour_types: int) -> Pixels | None:
        """An ordinary PNG of one of these colour types, through a faster decoder than Pillow's; else None."""
        if (header := png_header(data)) is None:
            return None
        self.check_size(header.height, header.width, path)
        return decode_plain(data, header) if header.colour_type in colour_types else None

    def _tiff_rgb(self, tiff: Tiff, path: str) -> Pixels:
        if tiff.shape[2] - tiff.alpha not in (1, 3):
            raise DataError(
                f"{path} has {tiff.shape[2]} bands, among images that are grey or RGB. Set bands to those to keep, "
                "or leave it out with exclude."
            )
        pixels = _eight_bits(tiff.decode((0, 0, tiff.shape[0], tiff.shape[1]))[0], path)
        if tiff.alpha:
            pixels = without_alpha(pixels if tiff.shape[2] == 4 else pixels[:, :, [0, 0, 0, 1]])
        return PixelFormat(3).convert(pixels, path, tiff.no_data if tiff.dtype == np.uint8 else None)[0]

    def _open(self, data: bytes, path: str, *, turn: bool = True) -> ImageFile.ImageFile:
        image = _identified(io.BytesIO(data), data)
        self.check_size(image.height, image.width, path)
        if turn:
            ImageOps.exif_transpose(image, in_place=True)
        return image

    def _any_rgb(self, data: bytes, path: str, *, turn: bool = True) -> Pixels:
        with reading(path):
            image: Image.Image = self._open(data, path, turn=turn)
            if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
                image = Image.fromarray(_eight_bits(np.asarray(image), path))
            elif (png := png_header(data)) and png.bits == 16:
                _eight_bits(imagecodecs.png_decode(data)[:, :, : 3 if png.channels > 2 else 1], path)
            if image.has_transparency_data:
                return without_alpha(np.asarray(image.convert("RGBA")))
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
