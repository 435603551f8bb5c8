"""The bands, type and range of a dataset whose images are not 8-bit photographs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from datamodules.imaging.decode.bands import PixelFormat
from datamodules.imaging.decode.decoder import Outline, common_format
from datamodules.imaging.source import white

_SAMPLED = 32
_SMALL_FLOATS = 64
_SENSOR_RANGES = [(1 << bits) - 1 for bits in (8, 10, 12, 14, 16)]


def spread(count: int) -> range:
    """The few evenly spaced positions, among `count` images, that decide a dataset's depth."""
    return range(0, count, count // _SAMPLED + 1)


def format_for(outlines: Mapping[str, Outline], bands: Sequence[int] | None) -> PixelFormat:
    """What holds all of these images, or the `bands` that were asked for. A single band is repeated as RGB."""
    channels, dtype = common_format(outlines, any_channels=bands is not None)
    if bands is None:
        return PixelFormat(3 if channels == 1 else channels, dtype)
    return PixelFormat(len(bands), dtype, tuple(bands))


class Depth(NamedTuple):
    format: PixelFormat
    peak: float
    """The top of the range that the values use, such as 4095 for 12 bits."""

    @classmethod
    def from_plain(cls, values: Any) -> "Depth | None":
        """From the lists that a checkpoint keeps."""
        if values is None:
            return None
        (channels, dtype, bands), peak = values
        return cls(PixelFormat(channels, dtype, bands and tuple(bands)), peak)

    @classmethod
    def up_to(cls, pixel_format: PixelFormat, highest: float) -> "Depth":
        """For images whose greatest value is `highest`."""
        dtype = pixel_format.dtype
        if dtype == "float32" and highest < 2:  # Reflectances and resampled floats overshoot 1 a little.
            return cls(pixel_format, 1.0)
        if dtype == "float32" and highest <= _SMALL_FLOATS:  # These are no sensor's counts, and 255 would crush them.
            return cls(pixel_format, 2.0 ** math.ceil(math.log2(highest)))
        peak = next((top for top in _SENSOR_RANGES if top >= highest), highest)
        return cls(pixel_format, peak if dtype == "float32" else min(peak, white(dtype)))
