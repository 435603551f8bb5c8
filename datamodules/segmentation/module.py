"""The segmentation family's fields and batch."""

from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field

from datamodules.core.schema import Count, Positive, datamodule
from datamodules.core.source import Split
from datamodules.imaging.batch import Batch, IndexedBatch, make_batch
from datamodules.imaging.geometric import RandomCrop, RandomFlip, RandomTurn
from datamodules.imaging.job import Rendered, Rendering
from datamodules.imaging.module import ImageDataModule
from datamodules.imaging.recipe import Normalization, Recipe
from datamodules.imaging.source import ImageSource

VOID = 255


@datamodule
class SegmentationDataModule(ImageDataModule):
    """Batches of a float (B, C, H, W) image and int64 (B, H, W) class indices."""

    augmentations: ClassVar[Recipe] = (RandomFlip(), RandomTurn())
    """What `augment_data` turns on."""

    batch_size: Count = Field(default=8, description="Samples in a batch on each device.")
    crop_shape: tuple[Count, Count] | None = Field(default=None, description="Train on random patches of [H, W].")
    scale_range: tuple[Positive, Positive] | None = Field(
        default=None, description="Enlarge each training picture by a random factor in this range before the crop."
    )
    augment_data: bool = Field(default=True, description="Train with the augmentations that suit the dataset.")

    @property
    def ignore_index(self) -> int:
        """The label of pixels that are not scored, padding among them."""
        return VOID

    @property
    def reference_model(self) -> str:
        return "unet"

    def model_arguments(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes, "ignore_index": self.ignore_index}  # type: ignore[attr-defined]

    def build_rendering(self, source: ImageSource, split: Split) -> Rendering:
        return Rendering(
            recipes=partial(self._recipes, split),
            collate=self._collate,
            normalization=Normalization.of(0.5, 0.5, source.channels, source.dtype),
            mask_fill=self.ignore_index,
        )

    def _recipes(self, split: Split, epoch: int) -> list[Recipe]:
        if split != "train":
            return [()]
        crop = RandomCrop(self.crop_shape, self.scale_range or (1.0, 1.0))
        return [(crop, *(self.augmentations if self.augment_data else ()))]

    def _collate(self, parts: Rendered) -> Batch | IndexedBatch:
        image = parts.views[0]
        mask = torch.full_like(image[:, :1], self.ignore_index, dtype=torch.int64) if parts.mask is None else parts.mask
        return make_batch(image, mask[:, 0], parts.indices if self.with_index else None)
