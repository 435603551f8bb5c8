"""How 2-D segmentation scales its images."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from datamodules.core.schema import Positive, datamodule
from datamodules.errors import ConfigError, DataModulesError
from datamodules.imaging.augment.recipe import Normalization
from datamodules.imaging.decode.bands import is_gap_mark
from datamodules.imaging.depth import Depth
from datamodules.imaging.source import ImageSource
from datamodules.imaging.white_level import WhiteLevelDataModule
from datamodules.segmentation.base import Finite, SegmentationBase
from datamodules.segmentation.samples.pairs import Pairs
from datamodules.segmentation.samples.patches import pictures_of

_STATISTICS = {"zero_centered": (0.5, 0.5), "zero_one": (0.0, 1.0)}


@datamodule
class NormalizedDataModule(SegmentationBase, WhiteLevelDataModule):
    """A backend applies `normalization`. With `standard_score`, `standardise` then finishes the batch."""

    normalize_data_method: Literal["zero_centered", "zero_one", "standard_score"] | None = Field(
        default="zero_centered",
        description="Scale black and white to -1 and 1, or to 0 and 1; or standardise each sample. Null: as stored.",
    )
    mean: Finite | list[Finite] | None = Field(
        default=None, description="With `std`, replaces `normalize_data_method`. On the 0 to 1 scale, by channel."
    )
    std: Positive | list[Positive] | None = Field(default=None, description="Goes with `mean`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.mean is None) != (self.std is None):
            raise ConfigError("Set both mean and std, or neither.")
        if self.mean is not None and self.standardises:
            raise ConfigError("Set mean and std, or normalize_data_method=standard_score, not both.")
        if self.max_value not in (None, "auto") and self._statistics is None:
            raise ConfigError("max_value has no effect on values that are standardised or kept as stored. Remove it.")

    @property
    def standardises(self) -> bool:
        return self.normalize_data_method == "standard_score"

    @property
    def _statistics(self) -> tuple[float | list[float], float | list[float]] | None:
        if self.mean is not None and self.std is not None:
            return self.mean, self.std
        return _STATISTICS.get(self.normalize_data_method or "")

    @property
    def depth(self) -> Depth | None:
        """The range of values that the images use. A checkpoint's is kept, unless the images are of another type."""
        recorded = Depth.from_plain(self.trained_on.found.get("depth")) if self.trained_on else None
        if self.predicts_new_files:
            return recorded
        own = self.remember("depth", self._find_depth)
        return recorded if recorded and own and recorded.format.dtype == own.format.dtype else own

    def _find_depth(self) -> Depth | None:
        """From the training images, or from those that there are."""
        for split in ("train", "val", "test", "predict"):
            with suppress(DataModulesError):  # It is reported when that split is used.
                if len(pairs := pictures_of(self.source(split))):
                    return pairs.depth() if isinstance(pairs, Pairs) and pairs.dtype != np.uint8 else None
        return None

    def white_level(self, source: ImageSource) -> float | None:
        """The stored value that counts as 1. None: the type's white."""
        if source.dtype == np.uint8:
            return None if self.max_value == "auto" else self.max_value
        if self._statistics is None:
            return None
        is_default = self.mean is None and self.normalize_data_method == "zero_centered"
        return self.white_for(None if is_default else self._statistics)

    def normalization(self, source: ImageSource) -> Normalization:
        channels, dtype = source.channels, np.dtype(source.dtype)
        if self._statistics is None:
            fill = np.full(channels, 128 if self.standardises and dtype == np.uint8 else 0, dtype)
            return Normalization(np.ones(channels, np.float32), np.zeros(channels, np.float32), fill)
        if self.mean is None and dtype.kind == "i":
            raise ConfigError(
                f"{self.normalize_data_method} is for unsigned images, not {dtype}. Set "
                "normalize_data_method=standard_score, or mean and std."
            )
        return Normalization.of(*self._statistics, channels, dtype, self.white_level(source))

    @property
    def zeros_are_gaps(self) -> bool:
        """Whether images of integers have missing values, which are then filled with 0 and cannot be marked."""
        return bool(self.trained_on and self.trained_on.found.get("zeros_are_gaps"))

    def gaps(self, source: ImageSource, image: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
        """Which values of a batch are missing, before it is standardised. None if it can have none."""
        if source.dtype == np.float32:
            marked: torch.Tensor = is_gap_mark(image)
            return marked
        if not self.zeros_are_gaps:
            return None
        zeros = image == 0  # A stored 0 is told from a gap by its label or, without a mask, by its other bands.
        return zeros & (zeros.all(dim=1, keepdim=True) if mask is None else mask == self.void)


def standardise(image: torch.Tensor, sizes: Sequence[Sequence[int]], gaps: torch.Tensor | None) -> None:
    """In place, over each sample's channels together. Padding and missing values stay out of it, and become 0."""
    for row, (picture, (height, width)) in enumerate(zip(image, sizes, strict=True)):
        inside = picture[:, :height, :width]
        missing = gaps[row, :, :height, :width] if gaps is not None and gaps[row].any() else None
        known = inside if missing is None else inside[~missing]
        if known.numel():
            spread, centre = torch.std_mean(known, correction=min(known.numel() - 1, 1))
            inside.sub_(centre).div_(spread.where(spread > 0, 1))
        if missing is not None:
            inside.masked_fill_(missing, 0)
        picture[:, height:], picture[:, :, width:] = 0, 0
