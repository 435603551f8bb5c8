"""The effects of `tone.py` for pictures of more than 8 bits, whose white is `top`. Each changes them in place."""

import numpy as np
from numpy.typing import NDArray

from datamodules.imaging.render.cpu import tone
from datamodules.imaging.render.cpu.tone import Bytes, Flags
from datamodules.imaging.source import Pixels


def _store(values: Pixels, picture: Pixels) -> None:
    if picture.dtype.kind != "f":
        limits = np.iinfo(picture.dtype)
        values = np.rint(values).clip(limits.min, limits.max)
    picture[:] = values


def _bytes(values: Pixels) -> Bytes:
    return (values + 0.5).clip(0, 255).astype(np.uint8)


def levels(active: Flags, bits: Bytes, threshold: NDArray[np.int32], top: float, pixels: Pixels) -> None:
    for i in np.flatnonzero(active):
        level = _bytes(pixels[i] * np.float32(255 / top)) & bits[i]
        kept = pixels[i] if bits[i] == 0xFF else level * np.float32(top / 255)
        _store(np.where(level >= threshold[i], np.maximum(np.float32(top) - kept, 0), kept), pixels[i])


def contrast(active: Flags, factor: NDArray[np.float32], weights: NDArray[np.float64], pixels: Pixels) -> None:
    for i in np.flatnonzero(active):
        grey = np.float32(pixels[i].mean(axis=(0, 1), dtype=np.float64) @ weights)
        _store(grey + (pixels[i] - grey) * factor[i], pixels[i])


def spread(active: Flags, equalize: bool, top: float, pixels: Pixels) -> None:
    """A flat channel stays as it is. The bins of a histogram span the channel's own values."""
    for i in np.flatnonzero(active):
        for channel in np.moveaxis(pixels[i], 2, 0):
            low, high = np.float32(channel.min()), np.float32(channel.max())
            if high > low:
                values = (channel - low) * (255 / (high - low))
                if equalize:
                    values = _bytes(values)
                    tone.spread(np.ones(1, np.bool_), True, values.reshape(1, *values.shape, 1))
                _store(values * np.float32(top / 255), channel)
