"""Pictures as kernels take them: an int64 row each, describing a contiguous array that the caller keeps alive."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from datamodules.core.runtime.jit import brief
from datamodules.imaging.augment.plan import Plan
from datamodules.imaging.decode.jpeg import FULL
from datamodules.imaging.source import Box, Pixels

Ints = NDArray[np.int64]
IMAGE, MASK = 0, 1
ADDRESS, HEIGHT, WIDTH, CHANNELS, KEPT, OF = range(6)
"""The array has `KEPT` pixels along each axis for every `OF` of the picture that a plan speaks of."""
SHAPE = slice(HEIGHT, CHANNELS + 1)


def blank_planes(*counts: int) -> Ints:
    planes = np.zeros((*counts, OF + 1), np.int64)
    planes[..., KEPT:] = FULL
    return planes


@brief
def reduced(length: Any, eighths: int) -> Any:
    return -(-length * eighths // FULL)


def needed(plans: Sequence[Plan]) -> Ints:
    """For each picture, the `Box` around all that the plans read."""
    starts, stops = plans[0].origin, plans[0].origin + plans[0].extent
    for plan in plans[1:]:
        starts, stops = np.minimum(starts, plan.origin), np.maximum(stops, plan.origin + plan.extent)
    return np.concatenate([starts, stops], axis=1)


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self._owner = interface, owner


def view(plane: Ints, box: Box, dtype: DTypeLike, owner: object) -> Pixels:
    """A box of a plane as a read-only array, which keeps `owner` alive."""
    (top, left, bottom, right), (address, _, width, channels), kind = box, plane[:KEPT].tolist(), np.dtype(dtype)
    pixel = channels * kind.itemsize
    interface = {
        "version": 3,
        "data": (address + (top * width + left) * pixel, True),
        "shape": (bottom - top, right - left, channels),
        "strides": (width * pixel, pixel, kind.itemsize),
        "typestr": kind.str,
    }
    return np.asarray(_Memory(interface, owner))
