"""Giving a dataset's images one channel count and one type, and filling the pixels that have no data."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.core.runtime.jit import kernel
from datamodules.errors import DataError
from datamodules.imaging.source import Pixels

Gaps = NDArray[np.bool_]
RGB = (0, 1, 2)
_HUGE = 1e30  # GDAL and netCDF mark missing floats with values beyond this, and tools often lose the tag.
GAP_MARK = -1e-30
"""A fill that adds up as 0 does, but can still be told from a stored 0 after resizing and a change of brightness."""


def is_gap_mark(values: Any) -> Any:
    """For an array or a tensor."""
    return (values > 10 * GAP_MARK) & (values < GAP_MARK / 100)


def storage_type(dtype: np.dtype[np.generic]) -> str:
    """The type in which pictures of `dtype` are rendered."""
    return dtype.name if dtype.name in ("uint8", "uint16", "int16") else "float32"


def missing_values(pixels: Pixels, no_data: float | None) -> Gaps | None:
    """Which values are NaN, infinite or the file's `no_data`. None if there are none."""
    missing = None
    if pixels.dtype.kind == "f":
        if not -_HUGE < float(pixels.min(initial=0)) <= float(pixels.max(initial=0)) < _HUGE:
            missing = ~(np.abs(pixels) < np.float64(_HUGE))
        if no_data is not None and not abs(no_data) <= float(np.finfo(pixels.dtype).max):
            return missing
    if no_data is not None and (tagged := pixels == no_data).any():
        return tagged if missing is None else missing | tagged
    return missing


@kernel
def _luma(rgb: Pixels, rounding: float, out: Pixels) -> None:
    """Pillow's weights, in 65536ths."""
    for i in range(len(out)):
        out[i] = (19595.0 * rgb[3 * i] + 38470.0 * rgb[3 * i + 1] + 7471.0 * rgb[3 * i + 2]) / 65536.0 + rounding


class PixelFormat(NamedTuple):
    channels: int
    dtype: str = "uint8"
    bands: tuple[int, ...] | None = None
    """The stored channels to keep. None: all."""

    def convert(
        self, pixels: Pixels, path: str, no_data: float | None = None, *, marks_gaps: bool = False
    ) -> tuple[Pixels, Gaps | None]:
        """Decoded pixels in this format, with 0 for missing values, and the (H, W) pixels that have no data, if any.

        With `marks_gaps`, missing values become `GAP_MARK`, and pixels of any type become this format's float32.
        """
        if self.bands == RGB and pixels.shape[2] < 3 and pixels.dtype == np.uint8:  # A grey photograph is repeated.
            pixels = pixels[:, :, :1]
        elif self.bands is not None:
            if max(self.bands) >= pixels.shape[2]:
                raise DataError(f"{path} has {pixels.shape[2]} bands, so there is no band {max(self.bands)}.")
            pixels = pixels[:, :, self.bands]
        if storage_type(pixels.dtype) != self.dtype and not marks_gaps:
            raise DataError(f"{path} holds {pixels.dtype.name} values, but this dataset's pictures are {self.dtype}.")
        gaps = None
        if (missing := missing_values(pixels, no_data)) is not None:
            # With 0 or 255 as the tag, one band of a real colour can have that value by chance.
            if no_data == 0 or pixels.dtype == np.uint8:
                chance = (pixels == no_data) & ~missing.all(axis=2, keepdims=True)
                missing = missing & ~chance
            fill = np.float32(GAP_MARK) if marks_gaps else 0
            pixels, gaps = np.where(missing, fill, pixels), np.asarray(missing.any(axis=2))
        return self._with_channels(np.ascontiguousarray(pixels, self.dtype), path), gaps

    def _with_channels(self, pixels: Pixels, path: str) -> Pixels:
        if (pixels.shape[2], self.channels) == (3, 1):
            grey = np.empty((*pixels.shape[:2], 1), pixels.dtype)
            _luma(pixels.reshape(-1), 0.0 if pixels.dtype.kind == "f" else 0.5, grey.reshape(-1))
            return grey
        if (pixels.shape[2], self.channels) == (1, 3):
            return pixels.repeat(3, axis=2)
        if pixels.shape[2] != self.channels:
            raise DataError(f"{path} has {pixels.shape[2]} channels, not {self.channels}. Set bands to those to keep.")
        return pixels
