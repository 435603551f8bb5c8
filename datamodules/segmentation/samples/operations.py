"""The recipe operations that only pictures with masks have."""

from dataclasses import dataclass, replace

import numpy as np

from datamodules.core.order.rng import Draws
from datamodules.imaging.augment.effects import rotations
from datamodules.imaging.augment.geometric import RandomCrop
from datamodules.imaging.augment.plan import Plan, Warp
from datamodules.imaging.source import ImageSource
from datamodules.segmentation.samples.foreground import Foreground
from datamodules.segmentation.samples.patches import Ints, pictures_of


@dataclass(frozen=True, kw_only=True)
class ForegroundCrop(RandomCrop):
    """A `RandomCrop` of `source` that is moved onto the foreground with `foreground.chance`."""

    source: ImageSource
    foreground: Foreground

    def corners(self, plan: Plan, box: Ints, draws: Draws) -> Ints:
        corners = super().corners(plan, box, draws)
        chosen, units = draws.chance(self.foreground.chance), draws.units(4)
        pictures, records = pictures_of(self.source), self.source.locate(plan.samples)[0].tolist()
        for row in np.flatnonzero(chosen).tolist():
            if (record := records[row]) not in self.foreground:
                self.foreground.search(record, pictures.label_map(record))
            if (corner := self.foreground.corner(record, box[row], units[row])) is not None:
                corners[row] = corner
        return corners


@dataclass(frozen=True)
class RotateWithMask:
    """Turns a picture and its mask by up to `degrees` either way, and fills the corners that this empties."""

    degrees: float
    fill: float
    mask_fill: int

    def __call__(self, plan: Plan, draws: Draws) -> None:
        angles = draws.uniform(-self.degrees, self.degrees)
        warp = Warp(angles != 0, rotations(angles, plan.shape), fill=self.fill)
        plan.effects.append(warp)
        plan.mask_effects.append(replace(warp, nearest=True, fill=float(self.mask_fill)))


@dataclass(frozen=True)
class PadToMultiple:
    """Pads below and to the right, until both sides are multiples of `multiple`."""

    multiple: int

    def __call__(self, plan: Plan, draws: Draws) -> None:
        plan.crop((0, 0), plan.shape + -plan.shape % self.multiple)
