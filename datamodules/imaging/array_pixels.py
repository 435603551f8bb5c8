"""What the values of an array, a tensor or a Pillow image mean, since no file's header says so."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from datamodules.errors import DataError
from datamodules.imaging.decode.bands import PixelFormat
from datamodules.imaging.decode.decoder import Outline, without_alpha
from datamodules.imaging.depth import Depth, format_for
from datamodules.imaging.source import Pixels

_USUAL_CHANNELS = (1, 3, 4)
_MOST_DEVIATIONS = 32  # No normalised image reaches this, while elevations and Hounsfield units do.


def _is_planar(shape: Sequence[int], is_tensor: bool) -> bool:
    """Whether the first of three axes holds the channels. Otherwise the last does."""
    first, middle, last = shape
    if is_tensor and first in _USUAL_CHANNELS:
        return True
    if last in _USUAL_CHANNELS:
        return False
    if (first == middle) != (middle == last):  # A square patch may have more bands than rows.
        return middle == last
    return first < last or (first == last and is_tensor)


def channels_last(picture: Any) -> Pixels:
    """(H, W, C) values as they are stored. Pillow's 8-bit images become RGB."""
    if isinstance(picture, Image.Image) and picture.mode != "F" and not picture.mode.startswith("I"):
        if picture.has_transparency_data:
            return without_alpha(np.asarray(picture.convert("RGBA")))
        return np.asarray(picture.convert("RGB"))
    is_tensor = isinstance(picture, torch.Tensor)
    pixels = np.asarray(picture.float() if is_tensor and picture.dtype == torch.bfloat16 else picture)
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "biuf":
        found = f"{pixels.dtype} values of shape {list(pixels.shape)}" if pixels.ndim else type(picture).__name__
        raise ValueError(f"it holds {found}, and not a Pillow image or an array of two or three axes.")
    if pixels.ndim == 2:
        return pixels[:, :, None]
    return np.moveaxis(pixels, 0, -1) if _is_planar(pixels.shape, is_tensor) else pixels


def _eight_bit_white(pixels: Pixels) -> int:
    return 1 if pixels.dtype.kind in "fb" else 255


def _in_eight_bit_range(pixels: Pixels) -> bool:
    return bool(0 <= pixels.min() <= pixels.max() <= _eight_bit_white(pixels))


def _has_eight_bits(pixels: Pixels) -> bool:
    """Whether bytes lose nothing, as with `ToTensor`'s floats, or with small numbers in NumPy's default integers."""
    if pixels.dtype == np.uint8:
        return True
    if pixels.dtype.name in ("uint16", "int16") or not _in_eight_bit_range(pixels):
        return False
    levels = pixels.astype(np.float32) * (255 / _eight_bit_white(pixels))
    return bool(np.abs(levels - np.rint(levels)).max() < (0.1 if pixels.itemsize == 2 else 0.001))


def _as_bytes(pixels: Pixels, name: str) -> Pixels:
    if pixels.dtype == np.uint8:
        return pixels
    if not _in_eight_bit_range(pixels):
        raise DataError(
            f"{name} holds {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}, among 8-bit images, and 8 "
            "bits would not keep them. Give all images unnormalised, and with the same depth."
        )
    rounded: Pixels = np.rint(pixels * (255 / _eight_bit_white(pixels))).astype(np.uint8)
    return rounded


def ends_in_alpha(images: Sequence[Pixels]) -> bool:
    """Whether a fourth channel is opacity, which is more often full than partial. A band such as infrared is not."""
    fourth = [pixels[:, :, 3] for pixels in images if pixels.shape[2] == 4]
    opaque = sum(np.count_nonzero(values == 255) for values in fourth)
    return bool(opaque > sum(map(np.count_nonzero, fourth)) - opaque)


def _outline(pixels: Pixels) -> Outline:
    height, width, channels = pixels.shape
    return Outline(height, width, channels, pixels.dtype, orientation=1)


def _are_float_photographs(images: Collection[Pixels]) -> bool:
    """Grey or RGB floats that use the range from 0 to 1."""
    fit = (pixels.dtype.kind == "f" and pixels.shape[2] in (1, 3) and _in_eight_bit_range(pixels) for pixels in images)
    return all(fit) and any(pixels.max() > 0.5 for pixels in images)


def depth_of(
    images: Mapping[str, Pixels], bands: Sequence[int] | None, *, may_be_normalised: bool, for_transform: bool
) -> Depth | None:
    """From a few of a dataset's images, by name. None for 8-bit photographs.

    `for_transform` says that they go to a user's transform, which expects a photograph in 8 bits.
    """
    if for_transform and bands is None and _are_float_photographs(images.values()):
        return None
    if all(map(_has_eight_bits, images.values())):
        images = {name: _as_bytes(pixels, name) for name, pixels in images.items()}
        channels = {pixels.shape[2] for pixels in images.values()} - {1, 3}
        is_photograph = not channels or (channels == {4} and ends_in_alpha(list(images.values())))
        if not images or (bands is None and is_photograph):
            return None
    outlines = {name: _outline(pixels) for name, pixels in images.items()}
    pixel_format, highest, lowest = format_for(outlines, bands), 0.0, {}
    for name, pixels in images.items():
        with suppress(DataError):  # It is reported when its batch is read.
            values = in_format(pixels, pixel_format, name)
            highest, lowest[name] = max(highest, float(values.max())), float(values.min())
    centred = next((name for name, low in lowest.items() if low < -0.1 * max(highest, 1)), None)
    if centred and highest < _MOST_DEVIATIONS and pixel_format.dtype == "float32" and not may_be_normalised:
        raise DataError(
            f"{centred} has values down to {lowest[centred]:.3g}, and would be normalised a second time. Give the "
            "images unnormalised, or set mean and std. mean=0, std=1 and max_value=1 keep the values."
        )
    return Depth.up_to(pixel_format, highest)


def in_format(pixels: Pixels, pixel_format: PixelFormat | None, name: str) -> Pixels:
    """An image as its dataset's are read. Without a `pixel_format`, that is as 8-bit RGB."""
    if pixel_format is not None:
        return pixel_format.convert(_as_bytes(pixels, name) if pixel_format.dtype == "uint8" else pixels, name)[0]
    if (channels := pixels.shape[2]) not in _USUAL_CHANNELS:
        raise DataError(f"{name} has {channels} bands, among RGB images. Set bands to those to keep.")
    pixels = _as_bytes(pixels, name)
    return np.repeat(pixels, 3, axis=2) if channels == 1 else without_alpha(pixels) if channels == 4 else pixels
