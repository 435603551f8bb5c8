"""What pictures and volumes with masks have in common: counting classes, patches and results."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import Callback
from pydantic import BeforeValidator, Field

from datamodules.core.loader.loader import Loader, TrainingLoader
from datamodules.core.schema import Count, Share, datamodule
from datamodules.core.source import Split
from datamodules.core.workers.parallel import THREADS_FOR_URLS, parallel_map
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.imaging.loss_weights import Weighting, loss_weights
from datamodules.imaging.source import ImageSource, Pixels
from datamodules.segmentation.results.stitcher import Stitcher
from datamodules.segmentation.results.writer import MaskWriter
from datamodules.segmentation.samples.foreground import Foreground
from datamodules.segmentation.samples.labels import histogram
from datamodules.segmentation.samples.patches import Patches, pictures_of
from datamodules.segmentation.targets import MaskTargets

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger("datamodules")
T = TypeVar("T")
R = TypeVar("R")
Finite = Annotated[float, Field(allow_inf_nan=False)]
EmptyIsNull = BeforeValidator(lambda value: None if value in ([], ()) else value)


@datamodule
class SegmentationBase(MaskTargets):
    batch_size: Count = Field(default=8, description="Samples in a batch on each device.")
    foreground_prob: Share = Field(
        default=0.0, description="The chance that a training patch is placed on a class other than 0, however small."
    )
    patch_overlap: float = Field(
        default=0.0,
        ge=0,
        allow_inf_nan=False,
        description="How far neighbours on the evaluation grid overlap: a share of the patch, or from 1 up in pixels. "
        "Predictions are blended there.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.patch_overlap >= 1 and self.patch_overlap % 1:
            raise ConfigError(f"patch_overlap is {self.patch_overlap}, not a share below 1 or a number of pixels.")

    # Counting.

    def pixel_counts(self, split: Split = "train") -> torch.Tensor:
        """How many pixels each class has in a split's whole masks."""

        def count() -> Any:
            pictures, classes = pictures_of(self.source(split)), self.class_count
            if pictures.mask_dtype is None:
                raise DataError(f"The {split} split has no labels to count.")
            found = self.survey(lambda record: histogram(pictures.label_map(record))[:classes], range(len(pictures)))
            total = sum((counts for counts in found if counts is not None), np.zeros(classes, np.int64))
            return np.where(np.arange(classes) == self.ignore_index, 0, total)

        return torch.tensor(self.remember(("pixel counts", split), count))

    def loss_weights(self, method: Weighting = "median") -> torch.Tensor:
        """Weights for a loss, from each class's share of the training pixels."""
        return loss_weights(self.pixel_counts(), method)

    # Patches.

    def require_patches(self, *, cropped: bool, grid: bool) -> None:
        """Refuse the settings for patches that would do nothing."""
        if self.foreground_prob and not cropped:
            raise ConfigError("foreground_prob places training patches, so it needs crop_shape.")
        if self.patch_overlap and not grid:
            raise ConfigError("patch_overlap needs a grid. Set crop_shape, and for pictures patch_grid=true.")

    def foreground(self) -> Foreground | None:
        return Foreground(self.foreground_prob, (0, self.void, *self.ignored)) if self.foreground_prob else None

    @property
    def scores_overlaps(self) -> bool:
        """Whether a target can mark the pixels that another patch scores. If not, only `predict` has overlaps."""
        return not self.float_targets

    def overlap(self, split: Split, window: Sequence[int]) -> list[int]:
        """The pixels that neighbours on this split's grid share, along each axis."""
        given = self.patch_overlap
        shared = [int(given * side if given < 1 else given * (side > 1)) for side in window]
        if any(pixels >= side for pixels, side in zip(shared, window, strict=True)):
            raise ConfigError(f"patch_overlap is {given:g} pixels, which must be less than each side of crop_shape.")
        return shared if split == "predict" or (split != "train" and self.scores_overlaps) else [0] * len(window)

    def void_overlaps(self, mask: torch.Tensor | None, source: ImageSource, indices: torch.Tensor) -> None:
        """In place: leave each pixel's label to one patch, so that it is scored once."""
        if mask is None or not isinstance(source, Patches) or not source.overlap.any():
            return
        void, (starts, stops) = self.void, source.owned(indices.cpu().numpy())
        for labels, start, stop in zip(mask[:, 0], starts.tolist(), stops.tolist(), strict=True):
            for axis in range(labels.ndim):
                along = labels.movedim(axis, 0)
                along[: start[axis]], along[stop[axis] :] = void, void

    # Finding the data.

    def survey(self, look: Callable[[T], R], items: Sequence[T], ahead: int = 64) -> Iterator[R | None]:
        """Map `look` over items, on threads that read `ahead` items each. With `on_error=skip`, a bad one is None."""

        def attempt(item: T) -> R | None:
            try:
                return look(item)
            except DataError as error:
                if self.on_error == "raise":
                    raise
                log.warning("Passing over an unreadable record: %s", error)
                return None

        many = ahead > 1 and self.url_tops()  # Items that are taken one at a time are large.
        return parallel_map(attempt, items, THREADS_FOR_URLS if many else self.num_workers, ahead)

    # Results.

    @property
    def reference_model(self) -> str:
        return "unet"

    def model_arguments(self) -> dict[str, Any]:
        try:
            source = self.source("predict" if self.predicts_new_files else "val")
            channels = (source or self.source("train")).channels
        except MissingDataError as missing:
            try:  # Only the pictures to predict may have been downloaded.
                channels = self.source("predict").channels
            except DataError:
                raise missing from None
        return {
            "num_classes": self.class_count,
            "in_channels": channels,
            "loss": self.loss,
            "ignore_index": self.ignore_index,
        }

    def stitcher(self, split: Split = "val") -> Stitcher:
        """A `Stitcher`, which puts the results for this split's patches back into whole pictures."""
        return Stitcher(self.snapshot().source(split))

    def prediction_writer(self, folder: Path) -> Callback:
        spec, folder = self.snapshot().loader_spec("predict"), self.output_folder(folder)
        return MaskWriter(spec, folder, self.class_count, self.stitcher("predict"), self.save_predictions)

    def save_predictions(self, folder: Path, maps: Iterable[tuple[str, Pixels]]) -> None:
        """Write class maps, which come with their files' names and in their files' geometry."""
        raise NotImplementedError

    def displayed(self, image: Pixels, split: Split) -> Pixels | None:
        """A normalised (C, H, W) picture in its true colours, as (H, W, C) from 0 to 1. None if it has none."""
        return None

    def show(self, split: Split = "train", count: int = 8, epoch: int = 0) -> "Figure":
        """Draw the first `count` samples of an epoch, with their names. Each is a batch, so their sizes may differ."""
        if count < 1:
            raise ConfigError(f"count must be at least 1, not {count}.")
        singly = {"batch_size": 1, "global_batch_size": None, "val_batch_size": 1, "partitions": None}
        snapshot = self.snapshot(for_loading=True, use_worker_cache=False, num_workers=0, with_index=True, **singly)
        if not len(snapshot.source(split)):
            raise DataError(f"There are no {split} samples to draw. Set val_fraction or val_data_dir.")
        loader = (TrainingLoader if split == "train" else Loader)(snapshot.loader_spec(split))
        if isinstance(loader, TrainingLoader):
            loader.set_epoch(epoch)
        with closing(loader.shard(0, 1).to("cpu")):
            return snapshot._plot(islice(loader, count), split)

    def plot(self, batch: Any, split: Split) -> "Figure":
        return self._plot([batch], split)

    def _plot(self, batches: Iterable[Any], split: Split) -> "Figure":
        from datamodules.segmentation.results.plot import Classes, Sample, plot_samples  # noqa: PLC0415

        source = self.source(split)

        def samples() -> Iterator[Sample]:
            for image, target, *index in batches:
                labels = self.class_indices(target)
                labels = labels.masked_fill(labels == self._target_void, self.class_count)
                for row in range(len(image)):
                    name = source.name(int(index[0][row])) if index else f"sample {row}"
                    yield Sample(name, image[row], None if source.mask_dtype is None else labels[row])

        classes = Classes(self.class_names, self.class_colors)
        return plot_samples(samples(), classes, partial(self.displayed, split=split))
