"""What pictures and volumes with masks have in common: classes, target formats and results."""

import colorsys
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from lightning.pytorch import Callback
from pydantic import BeforeValidator, Field

from datamodules.core.loader.loader import Loader, TrainingLoader
from datamodules.core.schema import Count, Share, datamodule
from datamodules.core.source import Split
from datamodules.core.workers.parallel import parallel_map
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.imaging.loss_weights import Weighting, loss_weights
from datamodules.imaging.source import ImageSource, Pixels
from datamodules.segmentation.checkpointing import MaskCheckpointing
from datamodules.segmentation.results.stitcher import Stitcher
from datamodules.segmentation.results.writer import MaskWriter
from datamodules.segmentation.samples.foreground import Foreground
from datamodules.segmentation.samples.labels import (
    CANNOT_MARK_VOID,
    LOWEST,
    VOID,
    WIDE_VOID,
    Color,
    Labeling,
    histogram,
    void_for,
)
from datamodules.segmentation.samples.patches import Patches, pictures_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger("datamodules")
T = TypeVar("T")
R = TypeVar("R")
_THREADS_FOR_URLS = 32
ClassCount = Annotated[Count, Field(ge=2, le=WIDE_VOID)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
EmptyIsNull = BeforeValidator(lambda value: None if value in ([], ()) else value)


@datamodule
class SegmentationBase(MaskCheckpointing):
    batch_size: Count = Field(default=8, description="Samples in a batch on each device.")
    num_classes: ClassCount | None = Field(default=None, description="Classes, with background. Null: from the data.")
    loss: Literal["ssce", "ssce_dice", "bce", "multilabel_bce"] = Field(
        default="ssce",
        description="The target's format. `ssce`, `ssce_dice`: int64 class indices. `bce`: one float channel of 0 and "
        "1, for two classes. `multilabel_bce`: float one-hot, all zero where nothing is scored.",
    )
    ignore_index: Annotated[int, Field(ge=-(1 << 31), le=WIDE_VOID, strict=True)] | None = Field(
        default=None,
        description="The label that is not scored, in masks and in targets; void and padding get it too. Null: 255, "
        "or 65535 with more than 255 classes.",
    )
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
        if self.ignored and self.loss == "bce":
            raise ConfigError(f"ignore_index is set. {CANNOT_MARK_VOID}")
        if self.patch_overlap >= 1 and self.patch_overlap % 1:
            raise ConfigError(f"patch_overlap is {self.patch_overlap}, not a share below 1 or a number of pixels.")

    # Classes.

    @property
    def class_count(self) -> int:
        """`num_classes`, once it is known to suit `loss`."""
        if (count := self.num_classes) is None:
            raise ConfigError(f"{type(self).__name__} needs num_classes.")
        if self.loss == "bce" and count != 2:
            raise ConfigError(f"loss=bce is for two classes, but there are {count}. Use multilabel_bce or ssce.")
        return count

    def require_classes(self, count: int, reason: str) -> None:
        """For datasets whose other fields settle `num_classes`."""
        if self.num_classes != count:
            raise ConfigError(f"num_classes is {self.num_classes}, but {reason} gives {count} classes.")
        _ = self.class_count

    @property
    def void(self) -> int:
        """The label of pixels that are not scored, in records and in the cache. A target has `ignore_index` there."""
        return void_for(self.num_classes or 2)

    @property
    def _target_void(self) -> int:
        return next(iter(self.ignored), self.void)

    def infer_ignore_index(self) -> int:
        return self.void

    @property
    def ignored(self) -> set[int]:
        """`ignore_index` if it is set. Unlike that field, this is known without reading the data."""
        return {self.__dict__["ignore_index"]} - {None}

    def indices_as_classes(self, count: int) -> dict[int, int]:
        """The class of each stored value, for masks that hold class indices."""
        void = void_for(count)
        stored = {label for label in self.ignored if label >= LOWEST}
        return dict.fromkeys((void, *stored), void) | {label: label for label in range(count)}

    def labeling(self, classes: dict[int, int], expected: str) -> Labeling:
        """Stored values and their classes, less any void that the target could not carry."""
        if self.loss == "bce" and VOID in classes.values():
            classes = {value: label for value, label in classes.items() if label != VOID}
            expected += f" {CANNOT_MARK_VOID}"
        return Labeling(tuple(classes.items()), expected, void=None if self.loss == "bce" else self.void)

    @property
    def class_names(self) -> list[str]:
        if self.class_count == 2:
            return ["background", "foreground"]
        return [f"class {label}" for label in range(self.class_count)]

    @property
    def class_colors(self) -> list[Color]:
        """For drawing: dark for class 0, then hues that step by the golden angle."""
        hues = (colorsys.hsv_to_rgb(k * 0.382 % 1, 0.85, 1 - k // 8 % 2 * 0.35) for k in range(self.class_count - 1))
        return [(30, 30, 30), *((round(255 * r), round(255 * g), round(255 * b)) for r, g, b in hues)]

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

    # Targets.

    @property
    def float_targets(self) -> bool:
        return self.loss in ("bce", "multilabel_bce")

    def format_target(self, mask: torch.Tensor | None, image: torch.Tensor) -> torch.Tensor:
        """(B, 1, ...) class indices in the format of `loss`. Without labels, a target that scores nothing."""
        if mask is None:
            mask = torch.full_like(image[:, :1], 0 if self.loss == "bce" else self.void, dtype=torch.int64)
        if self.loss == "bce":
            return mask.to(self.float_dtype)
        if self.loss == "multilabel_bce":
            classes = torch.arange(count := self.class_count, dtype=mask.dtype, device=mask.device)
            hot = mask == classes.view(-1, *[1] * (mask.ndim - 2))
            for label in self.ignored.intersection(range(count)):
                hot[:, label] = False
            return hot.to(self.float_dtype)
        target = mask[:, 0].long()
        for label in self.ignored:
            target.masked_fill_(target == self.void, label)
        return target

    def class_indices(self, target: torch.Tensor) -> torch.Tensor:
        """A batch's target as class indices, whatever its format, with `ignore_index` where nothing is scored."""
        if self.loss == "multilabel_bce":
            highest, classes = target.max(dim=1)
            return classes.masked_fill(highest == 0, self._target_void)
        return target[:, 0].long() if self.loss == "bce" else target

    def label_counts(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """How many pixels each class has in a batch."""
        labels = self.class_indices(batch[1])
        return labels[labels != self._target_void].bincount(minlength=self.class_count)[: self.class_count]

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
        """`look` at each item, on threads that each work `ahead`. With `on_error=skip`, a bad item gives None."""

        def attempt(item: T) -> R | None:
            try:
                return look(item)
            except DataError as error:
                if self.on_error == "raise":
                    raise
                log.warning("Passing over an unreadable record: %s", error)
                return None

        many = ahead > 1 and self.url_tops()  # Items that are taken one at a time are large.
        return parallel_map(attempt, items, _THREADS_FOR_URLS if many else self.num_workers, ahead)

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
        """What puts results for this split's patches back into whole pictures."""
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
