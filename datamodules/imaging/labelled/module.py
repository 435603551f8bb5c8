"""What the families whose labels belong to whole pictures share: classes, sampling by class, and drawing."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from datamodules.core.manifest.table import Fault, Manifest
from datamodules.core.order.samplers import Sampler
from datamodules.core.order.steps import AFTER_TRAINING
from datamodules.core.order.weighted import Repeated, Weighted, Weights
from datamodules.core.schema import Count, Positive, datamodule, primitive
from datamodules.core.source import Split
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.augment.depth import in_range
from datamodules.imaging.augment.fields import Factor
from datamodules.imaging.augment.recipe import IMAGENET_MEAN, IMAGENET_STD, Normalization, Recipe
from datamodules.imaging.decode.bands import PixelFormat
from datamodules.imaging.eval_config import eval_config
from datamodules.imaging.labelled.classes import (
    UNLABELLED,
    ClassNumbers,
    Task,
    as_trained,
    class_names_of,
    numbered,
    only_classes,
)
from datamodules.imaging.labelled.own_transform import TRANSFORM_SIZE, OwnTransformDataModule
from datamodules.imaging.labelled.photographs import Photographs
from datamodules.imaging.labelled.sampling import class_shares, sampling_weights
from datamodules.imaging.source import ImageSource, white

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Finite = Annotated[float, Field(allow_inf_nan=False)]
Mean = _Finite | tuple[_Finite, ...]
Std = Positive | tuple[Positive, ...]


@datamodule
class LabelledDataModule(OwnTransformDataModule):
    """Its sources have `labels`, where `UNLABELLED` stands for none."""

    needs_labels: ClassVar[bool] = True
    manifest_fields: ClassVar[tuple[str, ...]] = (*OwnTransformDataModule.manifest_fields, "classes")
    preprocessing_fields: ClassVar[tuple[str, ...]] = (
        *("interpolation", "mean", "std", "max_value", "bands", "max_side", "full_resolution"),
    )

    classes: list[str] | None = Field(
        default=None, min_length=1, description="The classes to use, in this order; others are left out. Null: all."
    )
    num_classes: Count | None = Field(default=None, description="Null: as many as the data has.")
    mean: Mean = Field(default=IMAGENET_MEAN, description="One number or one for each channel, on the 0 to 1 scale.")
    std: Std = Field(default=IMAGENET_STD, description="One number or one for each channel, on the 0 to 1 scale.")
    sampler: Literal["random", "balanced", "repeated-aug"] = Field(
        default="random",
        description="`balanced` trains on every class equally often. `repeated-aug` takes each sample several times.",
    )
    ra_sampler_num_repeat: Count = Field(default=3, description="How many times, with `repeated-aug`.")
    class_weights: dict[str, Factor] | list[Factor] | None = Field(
        default=None, description="How often each class trains, relative to the others: in order, or by name (else 1)."
    )
    sample_weights: list[Factor] | None = Field(
        default=None, description="How often each training sample trains, relative to the others of its class."
    )

    @property
    def class_names(self) -> list[str]:
        return list(self.splits.manifest.classes if self.trained_on is None else self.trained_on.class_names)

    @property
    def target_kind(self) -> Task:
        task: Task = self.trained_on.found["task"] if self.trained_on else "multiclass"
        return task

    def labelled(self, manifest: Manifest) -> Manifest:
        return as_trained(self._with_classes(manifest), self.trained_on, "multiclass")

    def _with_classes(self, manifest: Manifest) -> Manifest:
        """Numbers the `label` column, unless the dataset has a `target` column of its own, and applies `classes`."""
        if "target" not in manifest.optional:
            names = class_names_of(manifest, self.classes, self.split_policy.rules)
            manifest = numbered(manifest, names, chosen=self.classes is not None)
            if len(names) == 1 and self.needs_labels and self.classes is None:
                manifest = manifest.with_faults(Fault(_single_class(self.data_dir, names[0]), labels_only=True))
        if self.classes is not None:
            manifest = only_classes(manifest, self.classes)
        if "stratum" in manifest.optional:
            return manifest
        # Ranked by name, so that the order of `classes` moves no sample. Unlabelled samples come first.
        order = np.arange(len(manifest.classes)) if self.classes is None else np.argsort(np.argsort(manifest.classes))
        return manifest.with_columns(stratum=np.append(order + 1, 0)[manifest.optional["target"]])

    def records(self, split: Split) -> Manifest:
        records = super().records(split)
        if "target" in records.optional:
            return records
        return records.with_columns(target=ClassNumbers(self.class_names).of(records.column("label").tolist()))

    def build_source(self, split: Split) -> ImageSource:
        return self.photographs(self.records(split))

    def photographs(self, records: Manifest) -> Photographs:
        return Photographs(records, self.decoder, getattr(self, "max_side", None), self.pixel_format)

    @property
    def class_count(self) -> int:
        """`num_classes`, once checked against the data."""
        count, found = self.num_classes or 0, len(self.class_names)
        if count < found and self.target_transform is None:
            raise ConfigError(f"num_classes is {count}, but the data has {found} classes.")
        return count

    @property
    def pixel_format(self) -> PixelFormat | None:
        return None if self.depth is None else self.depth.format

    @property
    def has_default_statistics(self) -> bool:
        return (self.mean, self.std) == (IMAGENET_MEAN, IMAGENET_STD)

    def _white_level(self) -> float | None:
        return self.white_for(None if self.has_default_statistics else (self.mean, self.std))

    def normalization(self, source: ImageSource) -> Normalization:
        """With other than three bands, the default `mean` and `std` are the averages of ImageNet's."""
        mean, std = self.mean, self.std
        if self.depth is not None and source.channels != 3:
            mean = float(np.mean(mean)) if mean == IMAGENET_MEAN else mean
            std = float(np.mean(std)) if std == IMAGENET_STD else std
        return Normalization.of(mean, std, source.channels, source.dtype, self._white_level())

    def adapted_to_depth(
        self, source: ImageSource, recipes: Callable[[int], Sequence[Recipe]]
    ) -> Callable[[int], Sequence[Recipe]]:
        """`recipes`, with their grey levels and fills moved into the range that images of more than 8 bits use."""
        if self.depth is None or source.dtype == np.uint8:
            return recipes
        return partial(in_range, recipes, (self.given_white or self.depth.peak) / white(source.dtype))

    def channel_arguments(self) -> dict[str, int]:
        """What a reference model needs to know of images that are not RGB."""
        return {} if self.depth is None else {"channels": self.depth.format.channels}

    def config_of(self, source: ImageSource, epoch: int = AFTER_TRAINING) -> dict[str, Any]:
        """The evaluation preprocessing of such images, as plain values."""
        stored = {name: primitive(getattr(self, name, None)) for name in ("bands", "max_side")}
        return eval_config(self, source, self._white_level(), epoch) | stored

    def describe_inputs(self) -> dict[str, Any]:
        return {
            "class_names": self.class_names,
            "num_classes": self.num_classes or 0,
            "found": {
                "depth": primitive(self.depth),
                "task": self.target_kind,
                **self.transform_size_as(TRANSFORM_SIZE),
            },
            "config": self.config_of(self.source("train")),
        }

    def reading_notes(self) -> list[str]:
        if self.depth is None:
            return []
        (channels, dtype, _), peak = self.depth
        level = self._white_level() or white(dtype)
        bands = f"{channels} bands" if channels > 1 else "one band"
        return [f"Images have {bands} of {dtype}, with values up to {peak:g}. White is {level:g} (max_value)."]

    @property
    def channel_means(self) -> tuple[float, ...]:
        return self.mean if isinstance(self.mean, tuple) else (self.mean,)

    def infer_num_classes(self) -> int:
        return len(self.class_names) if self.trained_on is None else self.trained_on.num_classes

    def build_sampler(self, source: ImageSource, split: Split) -> Sampler:
        sampler = super().build_sampler(source, split)
        if split != "train":
            return sampler
        if self.sampler == "balanced" or self.class_weights is not None or self.sample_weights is not None:
            sampler = Weighted(self.remember("weights", lambda: self._weights(source)), sampler)
        return Repeated(self.ra_sampler_num_repeat, sampler) if self.sampler == "repeated-aug" else sampler

    def _weights(self, source: ImageSource) -> Weights:
        if self.sampler != "balanced" and self.class_weights is None:
            return sampling_weights(source, self.sample_weights, None, has_classes=self.target_kind == "multiclass")
        if self.target_kind != "multiclass":
            raise ConfigError(
                f"Sampling by class needs one class an image, not task={self.target_kind}. Use sample_weights."
            )
        return sampling_weights(source, self.sample_weights, class_shares(self.class_names, self.class_weights))

    @staticmethod
    def _labels(batch: Any) -> torch.Tensor:
        """Each sample's class: its likeliest, or the first of several labels."""
        target = batch[1]
        if target.ndim == 1:
            return target.long()
        if target.is_floating_point():
            return torch.where(target.any(dim=1), target.argmax(dim=1), UNLABELLED)
        return target[:, 0]

    def label_counts(self, batch: Any) -> torch.Tensor:
        """How many of the batch's samples are of each class."""
        labels = self._labels(batch).cpu()
        return torch.bincount(labels[labels >= 0], minlength=self.class_count)

    def _draw(self, views: Sequence[torch.Tensor], batch: Any, split: Split) -> "Figure":
        from datamodules.imaging.labelled.plot import captions, plot_views  # noqa: PLC0415

        own_scale = self.own_transform(split) is not None or self.depth is not None
        normalization = None if own_scale else self.rendering(self.source(split), split).normalization
        names = self.class_names if self.target_transform is None else []
        return plot_views(
            views, captions(self.target_kind, names, self._labels(batch).tolist(), batch[1]), normalization
        )


def _single_class(place: object, name: str) -> DataError:
    return DataError(
        f"{place} has the single class '{name}', which leaves nothing to learn. Give the folder that holds a folder "
        f"for each class or, if one class is meant, set classes={json.dumps([name], ensure_ascii=False)}."
    )
