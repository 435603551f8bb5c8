"""Fitting a recipe to images of more than 8 bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from datamodules.core.order.rng import Draws
from datamodules.imaging.augment.plan import ColorMatrix, Erase, Plan, Tone
from datamodules.imaging.augment.recipe import IMAGENET_MEAN, IMAGENET_STD, Recipe
from datamodules.imaging.source import white

_SENSOR_RANGES = [(1 << bits) - 1 for bits in (8, 10, 12, 14, 16)]
_PRETRAINED = (  # The mean and std of models that follow ImageNet, Inception and CLIP.
    (IMAGENET_MEAN, IMAGENET_STD),
    (0.5, 0.5),
    ((0.481, 0.458, 0.408), (0.269, 0.261, 0.276)),
)


def used_range(highest: float, dtype: DTypeLike) -> float:
    """The top of the range that images with values up to `highest` use, such as 4095 for 12 bits."""
    is_float = np.dtype(dtype).kind == "f"
    if is_float and highest < 2:  # Reflectances and resampled floats overshoot 1 a little.
        return 1.0
    peak = next((top for top in _SENSOR_RANGES if top >= highest), highest)
    return peak if is_float else min(peak, white(dtype))


def white_level(mean: Sequence[float] | float, std: Sequence[float] | float, dtype: DTypeLike, peak: float) -> float:
    """The stored value that is 1 on the scale of `mean` and `std`, for images whose `used_range` is `peak`.

    Statistics that were measured on the images are on the scale of their type. Those of a pretrained model are not,
    and nor is a mean that would be brighter than any pixel.
    """
    given = np.resize(mean, 3), np.resize(std, 3)
    pretrained = any(np.allclose(given, [np.resize(part, 3) for part in each], atol=1e-3) for each in _PRETRAINED)
    return peak if pretrained or np.max(mean) * white(dtype) > peak else white(dtype)


@dataclass(frozen=True)
class InRange:
    """For data that uses a `share` of its type's range: moves mid-grey, white and erased boxes' colour into it."""

    share: float

    def __call__(self, plan: Plan, draws: Draws) -> None:
        for at, effect in enumerate(plan.effects):
            if isinstance(effect, ColorMatrix):
                plan.effects[at] = replace(effect, matrix=effect.matrix * np.array([1, 1, 1, self.share], np.float32))
            elif isinstance(effect, Erase):
                plan.effects[at] = replace(effect, fill=tuple(value * self.share for value in effect.fill))
            elif isinstance(effect, Tone):
                plan.effects[at] = replace(effect, share=self.share)


def in_range(recipes: Callable[[int], Sequence[Recipe]], share: float, epoch: int) -> list[Recipe]:
    return [(*recipe, InRange(share)) for recipe in recipes(epoch)]
