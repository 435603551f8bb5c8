"""Which stored value counts as white, for images that use only a part of their type's range."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from datamodules.core.schema import Positive, datamodule
from datamodules.errors import ConfigError
from datamodules.imaging.depth import Depth
from datamodules.imaging.module import PROBE_SIDE, ImageDataModule
from datamodules.imaging.render.user.scale import scales_down
from datamodules.imaging.source import white

_OVERSHOOT = 4
"""How far the brightest floats may exceed 1 in images that are on the 0 to 1 scale, as clouds do."""


@datamodule
class WhiteLevelDataModule(ImageDataModule):
    """A family writes `depth`. Throughout, None for a white stands for the type's own: 255, 65535 or, for floats, 1."""

    max_value: Positive | Literal["auto"] | None = Field(
        default=None,
        description="The stored value that counts as 1. `auto`: the top of the range that the images use, such as "
        "4095. Null: that too, unless your own `mean` fits the type's 255, 65535 or, for floats, 1.",
    )

    @property
    def depth(self) -> Depth | None:
        """How images are read, unless as 8-bit photographs."""
        return None

    @property
    def given_white(self) -> float | None:
        """`max_value` as a number."""
        if self.max_value == "auto":
            return None if self.depth is None else self.depth.peak
        return self.max_value

    def use_defaults(self, values: Mapping[str, Any]) -> None:
        """A model's `max_value=auto` belongs to its own statistics, and not to those that the user has set."""
        if values.get("max_value") == "auto" and not self._chosen.isdisjoint(("mean", "std")):
            values = {name: value for name, value in values.items() if name != "max_value"}
        super().use_defaults(values)

    def white_for(self, statistics: tuple[ArrayLike, ArrayLike] | None) -> float | None:
        """The white that the user's own mean and std refer to or, without those, that suits the default ones."""
        if self.max_value is not None or (depth := self.depth) is None:
            return self.given_white
        of_type = white(depth.format.dtype)
        if depth.peak > of_type and self.remember("scaled by transform", lambda: self._transform_scales(depth)):
            return None
        if statistics is None:
            return depth.peak
        mean, std = (float(np.max(values)) for values in statistics)
        if mean * of_type > depth.peak:  # Brighter than any pixel, as 0.5 is for 12 bits, so not on the type's scale.
            return depth.peak
        if depth.peak > _OVERSHOOT * of_type and 0 < mean < 1 and std < 1:
            raise ConfigError(
                f"The images hold floats of up to {depth.peak:g}, while mean and std seem to be for values up to 1. "
                "Set max_value=auto to scale them into that range, or max_value=1 to take them as they are."
            )
        return None

    def _transform_scales(self, depth: Depth) -> bool:
        """Whether the user's transform brings large floats down itself, so that they must not be divided again."""
        if (transform := self.transform or self.val_transform) is None:
            return False
        flat = np.full((PROBE_SIDE, PROBE_SIDE, depth.format.channels), depth.peak / 2, np.float32)
        return scales_down(transform, self.transform_input(flat))
