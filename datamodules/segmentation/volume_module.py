"""The fields and batches of 3-D segmentation."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from pydantic import Field

from datamodules.core.fields import Backend
from datamodules.core.schema import Count, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.batch import Batch, IndexedBatch, make_batch
from datamodules.imaging.render.job import BatchOptions
from datamodules.imaging.source import ImageSource
from datamodules.segmentation.base import SegmentationBase
from datamodules.segmentation.results.export import export_hdf5
from datamodules.segmentation.results.stitcher import Stitcher
from datamodules.segmentation.samples.pairs import Masked
from datamodules.segmentation.samples.patches import Patches
from datamodules.segmentation.samples.volumes import Cutting, Intensity, VolumeBatcher

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@datamodule
class VolumeDataModule(SegmentationBase):
    """Batches of a float (B, C, D, H, W) image and a (B, D, H, W) target; with `slices`, without the D."""

    batch_size: Count = Field(default=1, description="Samples in a batch on each device.")
    crop_shape: tuple[Count, Count, Count] | tuple[Count, Count] | None = Field(
        default=None, description="Patches of [D, H, W], or with `slices` [H, W]: random in training, else on a grid."
    )
    slices: bool = Field(default=False, description="Make each slice along D a 2-D sample.")
    patches_per_image: Count | None = Field(
        default=None, description="Training patches from a volume each epoch. Null: as many as have its size."
    )
    normalize_data_method: Literal["standard_score"] | None = Field(
        default="standard_score", description="Standardise each channel over its whole volume. Null: as stored."
    )
    max_pixels: Count = Field(
        default=500_000_000, description="A file that claims more voxels is refused before it is read."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_shape and len(self.crop_shape) != 3 - self.slices:
            raise ConfigError("crop_shape must be [D, H, W], or [H, W] with slices=true.")
        if self.patches_per_image and not (self.crop_shape or self.slices):
            raise ConfigError("patches_per_image has no effect on whole volumes. Set crop_shape or slices=true too.")
        self.require_patches(cropped=bool(self.crop_shape) or self.slices, grid=bool(self.crop_shape))

    # What a dataset provides.

    def build_volumes(self, split: Split) -> Masked:
        """A split's whole volumes and masks."""
        raise NotImplementedError

    def volume_shapes(self, split: Split) -> list[tuple[int, ...] | None]:
        """Each volume's (D, H, W), or None if it is unreadable."""
        raise NotImplementedError

    def augmentation(self) -> tuple[int | None, bool]:
        """The axis of (D, H, W) that training mirrors, if any, and whether it varies the gain."""
        raise NotImplementedError

    @property
    def intensity(self) -> Intensity:
        return "standardise" if self.normalize_data_method else (0.0, 1.0)

    # Samples.

    def _shapes(self, split: Split) -> list[tuple[int, ...]]:
        """An unreadable volume, which will be skipped, takes another's size."""
        shapes = self.volume_shapes(split)
        if shapes and not any(shapes):
            raise DataError(f"No scan of the {split} split in {self.data_dir} is readable.")
        return [shape or next(filter(None, shapes)) for shape in shapes]

    def build_source(self, split: Split) -> ImageSource:
        shapes, volumes = self._shapes(split), self.build_volumes(split)
        scored = self.float_targets and split in ("val", "test")
        if not shapes or not (self.slices or self.crop_shape):
            together = self.val_batch_size or self.val_global_batch_size or self.global_batch_size or self.batch_size
            if scored and len(set(shapes)) > 1 and together > 1:
                raise ConfigError(
                    f"The {split} volumes differ in size, and the targets of loss={self.loss} cannot mark padding. "
                    "Set val_batch_size=1 or loss=ssce."
                )
            return volumes
        window = (1, *(self.crop_shape or np.max(shapes, axis=0)[1:].tolist()))[-3:]
        grid = split != "train" or not (self.crop_shape or self.patches_per_image or self.foreground_prob)
        overlap = self.overlap(split, window)
        patches = Patches(volumes, shapes, window, grid=grid, each=self.patches_per_image, overlap=overlap)
        if scored:
            patches.require_no_padding(self.loss)
        return patches

    # Batches.

    def has_one_size(self, split: Split) -> bool:
        """Whole volumes are padded to one size in a batch, which float targets could not mark."""
        return self.slices or self.crop_shape is not None or not self.float_targets

    def build_batcher(
        self, source: ImageSource, split: Split, backend: Backend, device: torch.device, workers: int
    ) -> VolumeBatcher:
        training = split == "train"
        mirror_axis, vary_gain = self.augmentation() if training else (None, False)
        cutting = Cutting(
            shapes=np.array(self._shapes(split), np.int64),
            intensity=self.intensity,
            mirror_axis=mirror_axis,
            vary_gain=vary_gain,
            foreground=self.foreground() if training else None,
            collate=partial(self._collate, source),
            mask_dtype=np.uint8 if self.float_targets else np.int64,
        )
        options = BatchOptions(device, workers, self.cache_settings(), training, self.on_error == "skip")
        return VolumeBatcher(source, cutting, options, dali=backend == "dali")

    def _collate(
        self, source: ImageSource, image: torch.Tensor, mask: torch.Tensor | None, index: torch.Tensor
    ) -> Batch | IndexedBatch:
        self.void_overlaps(mask, source, index)
        if self.slices:
            image, mask = image.squeeze(2), None if mask is None else mask.squeeze(2)
        return make_batch(
            image.to(self.float_dtype), self.format_target(mask, image), index if self.with_index else None
        )

    # Results.

    def model_arguments(self) -> dict[str, Any]:
        return super().model_arguments() | {"dims": 3 - self.slices}

    def show(self, split: Split = "train", count: int = 3, epoch: int = 0) -> "Figure":
        """Fewer samples than for pictures, since a whole volume can take half a gigabyte."""
        return super().show(split, count, epoch)

    def stitcher(self, split: Split = "val") -> Stitcher:
        return Stitcher(self.snapshot().source(split), slices=self.slices)

    def export(self, folder: Path) -> None:
        """Refused, since the HDF5 format is for 2-D pictures."""
        export_hdf5(self, folder)
