"""Recipes: frozen operations that turn random draws and picture sizes into a plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from datamodules.core.order.rng import Draws
from datamodules.errors import ConfigError
from datamodules.imaging.augment.plan import Plan
from datamodules.imaging.source import white

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Operation(Protocol):
    def __call__(self, plan: Plan, draws: Draws) -> None:
        """Add to `plan`. A picture's result depends on its own size and draws alone."""


Recipe = tuple[Operation, ...]


def resolve(
    recipe: Recipe,
    draws: Draws,
    sizes: NDArray[np.int64],
    regions: NDArray[np.int64] | None = None,
    samples: NDArray[np.int64] | int = 0,
) -> Plan:
    """The plan for pictures of `sizes`, or for the patches of them at `regions`."""
    plan = Plan(sizes)
    plan.samples[:] = samples
    if regions is not None:
        plan.crop(regions[:, :2], regions[:, 2:])
    for number, operation in enumerate(recipe):
        operation(plan, draws.child(number))
    return plan


@dataclass(frozen=True, eq=False)
class Normalization:
    """`value * scale + shift` for each channel. `fill` is the stored value that pads a picture."""

    scale: NDArray[np.float32]
    shift: NDArray[np.float32]
    fill: NDArray[np.generic]

    @classmethod
    def of(
        cls,
        mean: Sequence[float] | float,
        std: Sequence[float] | float,
        channels: int = 3,
        dtype: DTypeLike = np.uint8,
        full: float | None = None,
    ) -> "Normalization":
        """From statistics on the 0 to 1 scale, where 1 is `full`, or the type's white. Padding takes the mean."""
        for name, values in (("mean", mean), ("std", std)):
            if np.size(values) not in (1, channels):
                raise ConfigError(f"{name} has {np.size(values)} values, but the pictures have {channels} channels.")
            if np.dtype(dtype).kind == "u" and np.max(values) > 1:
                raise ConfigError(f"{name} is on the 0 to 1 scale, and is {values}. Divide it by {white(dtype):.0f}.")
        centre, spread, full = np.resize(mean, channels), np.resize(std, channels), full or white(dtype)
        if ((1 + np.abs(centre)) / np.finfo(np.float32).max > spread).any():
            raise ConfigError(f"std is {std}, which is so small that normalised values would be infinite.")
        fill = centre * full if np.dtype(dtype).kind == "f" else np.rint(np.clip(centre * full, 0, white(dtype)))
        return cls((1 / (full * spread)).astype(np.float32), (-centre / spread).astype(np.float32), fill.astype(dtype))

    @classmethod
    def linear(cls, scale: NDArray[np.floating], shift: NDArray[np.floating], dtype: DTypeLike) -> "Normalization":
        """Padding takes the stored value that comes nearest to 0."""
        fill = -shift / scale if np.dtype(dtype).kind == "f" else np.rint(np.clip(-shift / scale, 0, white(dtype)))
        return cls(scale.astype(np.float32), shift.astype(np.float32), fill.astype(dtype))

    def undo(self, image: NDArray[np.floating]) -> NDArray[np.floating]:
        """A normalised (C, H, W) picture as (H, W, C) on the 0 to 1 scale, for drawing."""
        return (np.moveaxis(image, 0, -1) - self.shift) / self.scale / white(self.fill.dtype)
