"""How much of a large photograph a recipe can use."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from datamodules.core.runtime.jit import brief
from datamodules.imaging.augment.fields import Cover
from datamodules.imaging.augment.geometric import (
    RandomCrop,
    RandomResizedCrop,
    Resize,
    ResizeShorter,
)
from datamodules.imaging.augment.recipe import Recipe
from datamodules.imaging.render.planes import FULL, Ints

_ORDINARY_PIXELS = 3_000_000
_MOST_EIGHTHS = 4  # Keeping more would save too little to be worth a change of pixels.
# Stored pixels for each one of the output, along each axis. Nearly all random crops are well above the smallest.
_MARGIN_OF_SMALLEST, _MARGIN_OF_ALL = 1.3, 2.0
_RESIZES = (RandomResizedCrop, Resize, ResizeShorter, Cover)


@brief
def _larger(sizes: Ints, pixels: int) -> Ints:
    return np.flatnonzero(sizes[:, 0].astype(np.int64) * sizes[:, 1] > pixels)


def _least_scale(resize: Any, heights: Any, widths: Any) -> Any:
    """The share of each side that leaves the margin in the smallest box that `resize` can take."""
    if isinstance(resize, ResizeShorter):
        return _MARGIN_OF_ALL * resize.side / np.minimum(heights, widths)
    tall, wide = resize.shape
    scale = _MARGIN_OF_ALL * np.maximum(tall / heights, wide / widths)
    if isinstance(resize, RandomResizedCrop):
        (least, most), (narrowest, widest) = resize.area, resize.ratio
        side = np.sqrt(heights * widths) / max(tall * math.sqrt(widest), wide / math.sqrt(narrowest))
        # Where no try fits, the box is as tall or as wide as the picture.
        unfit = _MARGIN_OF_ALL * np.maximum(tall * narrowest / widths, wide / (heights * widest))
        smallest = np.maximum(side * math.sqrt(least) / _MARGIN_OF_SMALLEST, 1e-9)
        usual = side * math.sqrt((least + most) / 2) / _MARGIN_OF_ALL
        scale = np.maximum(np.maximum(scale, unfit), 1 / np.minimum(smallest, usual))
    return scale


class Detail:
    """Of the recipes of a batch's views."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self._recipes = recipes

    @staticmethod
    def matters(pixels: int) -> bool:
        """Whether a picture of so many pixels may be reduced."""
        return pixels > _ORDINARY_PIXELS

    def of(self, sizes: Ints) -> Ints:
        """The cache's number for the copy of each picture."""
        return self.eighths(sizes) % FULL

    def eighths(self, sizes: Ints) -> Ints:
        """For pictures of `sizes`, the eighths of each side to keep."""
        eighths = np.full(len(sizes), FULL)
        if len(large := _larger(sizes, _ORDINARY_PIXELS)) and all(map(_resizes_once, self._recipes)):
            heights, widths = sizes[large].T.astype(np.float64)
            scales = [_least_scale(recipe[0], heights, widths) for recipe in self._recipes]
            least = np.ceil(FULL * np.max(scales, axis=0))
            eighths[large] = np.where(least <= _MOST_EIGHTHS, least, FULL)
        return eighths


def _resizes_once(recipe: Recipe) -> bool:
    """False if it cuts pixels out of the picture as it is, or scales them a second time."""
    later = [step for step in recipe[1:] if isinstance(step, (*_RESIZES, RandomCrop))]
    return bool(recipe) and isinstance(recipe[0], _RESIZES) and all(map(_only_cuts, later))


def _only_cuts(step: object) -> bool:
    return isinstance(step, RandomCrop) and step.scale == (1.0, 1.0)
