"""Operations that blur, hide, turn or invert pixels. They follow the geometry, and masks do not share them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from datamodules.core.order.rng import Draws
from datamodules.imaging.augment.geometric import Range, Shape
from datamodules.imaging.augment.plan import Blur, ColorMatrix, Erase, Levels, Plan, Warp
from datamodules.imaging.augment.recipe import Recipe, resolve

_ERASE_TRIES = 10


@dataclass(frozen=True)
class RandomBlur:
    """A Gaussian blur. `sigma` holds one range for both axes, or a vertical and a horizontal one, drawn apart.

    The window reaches three sigmas each way, beyond which no weight is left, unless `window` is smaller.
    """

    chance: float
    sigma: tuple[Range, ...]
    window: Shape | None = None

    def __call__(self, plan: Plan, draws: Draws) -> None:
        low, high = np.array(self.sigma).T
        sigma = (low + (high - low) * draws.units(len(low))) * np.ones(2)
        window = np.minimum(2 * np.ceil(3 * sigma) + 1, self.window or np.inf)
        plan.effects.append(Blur(draws.chance(self.chance), sigma.astype(np.float32), window.astype(np.int32)))


def _erase(
    plan: Plan, draws: Draws, active: NDArray[np.bool_], extent: NDArray[np.floating], fill: tuple[float, ...]
) -> None:
    """Put `(pictures, boxes, 2)` boxes anywhere that they fit."""
    shape = plan.shape[:, None]
    size = np.clip(np.rint(extent), 1, shape).astype(np.int64)
    corner = draws.below((shape - size + 1).reshape(len(plan), -1)).reshape(size.shape)
    plan.effects.append(Erase(active, corner, size, fill))


@dataclass(frozen=True)
class EraseBoxes:
    """Paints `count` boxes, each side a share `side` of the picture's."""

    chance: float
    count: int
    fill: tuple[float, ...]
    side: Range = (0.05, 0.25)

    def __call__(self, plan: Plan, draws: Draws) -> None:
        shares = self.side[0] + (self.side[1] - self.side[0]) * draws.units(2 * self.count).reshape(-1, self.count, 2)
        _erase(plan, draws, draws.chance(self.chance), shares * plan.shape[:, None], self.fill)


@dataclass(frozen=True)
class EraseArea:
    """Paints one box with a share `area` of the picture and a height-to-width `ratio` (Zhong 2020), if one fits."""

    chance: float
    area: Range
    ratio: Range
    fill: tuple[float, ...]

    def __call__(self, plan: Plan, draws: Draws) -> None:
        share = self.area[0] + (self.area[1] - self.area[0]) * draws.units(_ERASE_TRIES)
        stretch = np.sqrt(self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** draws.units(_ERASE_TRIES))
        side = np.sqrt(share * plan.shape.prod(axis=1, keepdims=True))
        tries = np.rint(np.stack([side * stretch, side / stretch], axis=2))
        fits = (tries < plan.shape[:, None]).all(axis=2)
        first = tries[np.arange(len(plan)), fits.argmax(axis=1), None]
        _erase(plan, draws, draws.chance(self.chance) & fits.any(axis=1), first, self.fill)


def rotations(degrees: NDArray[np.floating], shape: NDArray[np.int64]) -> NDArray[np.float32]:
    """The `Warp` matrices that turn pictures anticlockwise about their centres."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    y, x = shape.T / 2
    rows = [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]]
    return np.ascontiguousarray(np.moveaxis(np.array(rows, np.float32), 2, 0))


@dataclass(frozen=True)
class RandomRotation:
    """Turns by up to `degrees` either way. The corners that this empties are black."""

    degrees: float

    def __call__(self, plan: Plan, draws: Draws) -> None:
        angles = draws.uniform(-self.degrees, self.degrees)
        plan.effects.append(Warp(angles != 0, rotations(angles, plan.shape)))


@dataclass(frozen=True)
class RandomSolarize:
    """Inverts the values that reach `threshold`, on a scale where white is 255."""

    chance: float
    threshold: int = 128

    def __call__(self, plan: Plan, draws: Draws) -> None:
        bits, threshold = np.full(len(plan), 0xFF, np.uint8), np.full(len(plan), self.threshold, np.int32)
        plan.effects.append(Levels(draws.chance(self.chance), bits, threshold))


@dataclass(frozen=True)
class Sometimes:
    """One coin for the whole of a recipe that has effects alone."""

    chance: float
    recipe: Recipe

    def __call__(self, plan: Plan, draws: Draws) -> None:
        coin = draws.chance(self.chance)
        for effect in resolve(self.recipe, draws, plan.shape).effects:
            if isinstance(effect, ColorMatrix):
                plan.recolor(effect.active & coin, effect.matrix)
            else:
                plan.effects.append(replace(effect, active=effect.active & coin))
