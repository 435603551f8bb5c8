"""Fitting a recipe to images of more than 8 bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from datamodules.core.order.rng import Draws
from datamodules.imaging.augment.plan import ColorMatrix, Erase, Plan, Tone
from datamodules.imaging.augment.recipe import Recipe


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
