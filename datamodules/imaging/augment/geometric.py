"""Operations that move pixels. An image and its mask share them. Flips and turns take effect after all crops."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from datamodules.core.order.rng import Draws
from datamodules.core.runtime.jit import brief
from datamodules.imaging.augment.plan import FLIP, TRANSPOSE, Plan

Shape = tuple[int, int]
Range = tuple[float, float]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
_TRIES_AT_ONCE, _TRIES = 10, 100


@dataclass(frozen=True)
class Resize:
    """Stretch to `shape`."""

    shape: Shape

    def __call__(self, plan: Plan, draws: Draws) -> None:
        plan.resize(self.shape)


@dataclass(frozen=True)
class ResizeShorter:
    """Scale until the shorter side is `side`. The longer one rounds down, as in torchvision."""

    side: int

    def __call__(self, plan: Plan, draws: Draws) -> None:
        plan.resize(plan.shape * self.side // plan.shape.min(axis=1, keepdims=True))


@dataclass(frozen=True)
class CenterCrop:
    shape: Shape

    def __call__(self, plan: Plan, draws: Draws) -> None:
        spare = (plan.shape - self.shape) / 2
        plan.crop(np.where(spare < 0, np.ceil(spare), np.rint(spare)), self.shape)


@brief
def _try_boxes(shapes: Ints, areas: Floats, ratios: Floats, area: Floats, ratio: Floats, boxes: Ints) -> bool:
    """Give each picture whose box is still 0 the first of its random tries that fits. True if all then have one."""
    low, high, complete = math.log(ratio[0]), math.log(ratio[1]), True
    for row in range(len(shapes)):
        height, width = shapes[row, 0], shapes[row, 1]
        for attempt in range(areas.shape[1]):
            if boxes[row, 0]:
                break
            side = math.sqrt(height * width * (area[0] + (area[1] - area[0]) * areas[row, attempt]))
            stretch = math.exp(0.5 * low + 0.5 * (high - low) * ratios[row, attempt])
            tall, wide = np.rint(side / stretch), np.rint(side * stretch)
            if tall <= height and wide <= width:
                boxes[row, 0], boxes[row, 1] = max(tall, 1), max(wide, 1)
        complete &= boxes[row, 0] > 0
    return complete


@dataclass(frozen=True)
class RandomResizedCrop:
    """A box with a share `area` of the picture and a width-to-height `ratio`, resized to `shape` (Szegedy 2015)."""

    shape: Shape
    area: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)

    def __call__(self, plan: Plan, draws: Draws) -> None:
        place, size = draws.units(2), np.zeros((len(plan), 2), np.int64)
        area, ratio = np.array((self.area, self.ratio), np.float64)
        for _ in range(_TRIES // _TRIES_AT_ONCE):
            if _try_boxes(plan.shape, draws.units(_TRIES_AT_ONCE), draws.units(_TRIES_AT_ONCE), area, ratio, size):
                break
        else:  # Where no try fits, the largest box whose ratio is in range.
            height, width = plan.shape[:, :1], plan.shape[:, 1:]
            nearest = np.clip(width / height, *self.ratio)
            largest = np.clip(np.rint(np.concatenate([width / nearest, height * nearest], axis=1)), 1, plan.shape)
            size = np.where(size == 0, largest.astype(np.int64), size)
        plan.crop(place * (plan.shape - size + 1), size)
        plan.resize(self.shape)


@dataclass(frozen=True)
class RandomCrop:
    """A patch of `shape` from the picture enlarged by a factor in `scale`. A smaller picture is placed in padding.

    Without a `shape`, the patch is as large as the picture was.
    """

    shape: Shape | None
    scale: Range = (1.0, 1.0)

    def __call__(self, plan: Plan, draws: Draws) -> None:
        shape = plan.shape.copy() if self.shape is None else np.array(self.shape)
        box = np.maximum(np.rint(shape / draws.uniform(*self.scale)[:, None]), 1).astype(np.int64)
        plan.crop(self.corners(plan, box, draws), box)
        plan.resize(shape)

    def corners(self, plan: Plan, box: NDArray[np.int64], draws: Draws) -> NDArray[np.int64]:
        spare = plan.shape - box
        return draws.below(np.abs(spare) + 1) + np.minimum(spare, 0)


@dataclass(frozen=True)
class RandomShift:
    """Pad each side by `padding`, and crop the picture's own size at random."""

    padding: int

    def __call__(self, plan: Plan, draws: Draws) -> None:
        corner = draws.below(np.full_like(plan.shape, 2 * self.padding + 1)) - self.padding
        plan.crop(corner, plan.shape.copy())


@brief
def _flip(geometry: Ints, units: Floats, vertical: float, horizontal: float) -> None:
    for row, plan in enumerate(geometry):
        turned = int(plan[TRANSPOSE] != 0)
        plan[FLIP + turned] ^= units[row, 0] < vertical
        plan[FLIP + 1 - turned] ^= units[row, 1] < horizontal


@dataclass(frozen=True)
class RandomFlip:
    """The chances of a left-right and of an up-down mirror."""

    horizontal: float = 0.5
    vertical: float = 0.0

    def __call__(self, plan: Plan, draws: Draws) -> None:
        _flip(plan.geometry, draws.units(2), float(self.vertical), float(self.horizontal))


@dataclass(frozen=True)
class RandomTurn:
    """Any number of quarter turns for a square picture; for another, no turn or a half turn."""

    def __call__(self, plan: Plan, draws: Draws) -> None:
        quarter = draws.chance(0.5) & (plan.shape[:, 0] == plan.shape[:, 1])
        plan.flip ^= draws.chance(0.5)[:, None]
        plan.flip[:, 1] ^= quarter
        plan.transpose ^= quarter


@dataclass(frozen=True)
class Cubic:
    """The chance that the picture's resize is cubic, and not linear."""

    chance: float = 1.0

    def __call__(self, plan: Plan, draws: Draws) -> None:
        plan.cubic[:] = draws.chance(self.chance)
