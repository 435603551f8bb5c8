"""The classification family's fields and batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import Field

from datamodules.classification.modelzoo_transforms import Chain
from datamodules.classification.schedule import EpochSettings, read_schedule
from datamodules.classification.writer import ClassWriter, ColumnWriter
from datamodules.core.loader.lightning import Fit, calling_trainer
from datamodules.core.model_inputs import ModelInputs, inputs_in_use
from datamodules.core.order.steps import AFTER_TRAINING
from datamodules.core.schema import Count, datamodule, primitive
from datamodules.core.source import Split
from datamodules.errors import ConfigError
from datamodules.imaging.augment.fields import Augmentation, changed, pair
from datamodules.imaging.augment.recipe import Recipe
from datamodules.imaging.batch import Batch, IndexedBatch, make_batch
from datamodules.imaging.labelled.module import LabelledDataModule
from datamodules.imaging.labelled.predictions import RowWriter
from datamodules.imaging.loss_weights import Weighting, loss_weights
from datamodules.imaging.render.job import Rendered, Rendering
from datamodules.imaging.source import ImageSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STAGE = "schedule_start"


def _trained_epoch() -> int:
    """The epoch of the last batch that the calling Trainer has trained on, if it is fitting or has just finished."""
    if (trainer := calling_trainer()) is None or trainer.state.fn != "fit":
        return AFTER_TRAINING
    cursor = Fit(trainer, 0).cursor()
    # A wrapped loader leaves no cursor, so the epoch is the Trainer's own count, which runs ahead only at the end.
    is_ahead = not cursor.step if cursor.steps else trainer.state.finished
    return max(cursor.epoch - is_ahead, 0)


@datamodule
class ClassificationDataModule(EpochSettings, LabelledDataModule):
    """Batches of a float (B, C, H, W) image, and int64 (B,) classes or float32 (B, K) probabilities."""

    family: ClassVar[str] = "classification"
    preprocessing_fields: ClassVar[tuple[str, ...]] = (
        *LabelledDataModule.preprocessing_fields,
        *("image_size", "full_crop", "val_crop", "schedule", "noaugment", "transforms", "val_transforms"),
        *("task", "camera"),
    )

    batch_size: Count = changed(LabelledDataModule, "batch_size", 256)
    one_hot: bool = Field(
        default=False, description="Give targets as probabilities. Training does anyway if it mixes or smooths."
    )
    schedule: list[dict[str, Any]] | None = Field(
        default=None, description="Stages, each with its `start` epoch and the recipe's fields that change there."
    )
    transforms: list[dict[str, Any]] | None = Field(
        default=None, description="A ModelZoo list to train with, in place of the recipe's fields, `mean` and `std`."
    )
    val_transforms: list[dict[str, Any]] | None = Field(
        default=None, description="The same, for evaluation. Null: `transforms` without its randomness."
    )
    noaugment: bool = Field(
        default=False, description="As in ModelZoo: only stretch to `image_size`, and give values from 0 to 1."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stages = read_schedule(self, self.schedule or ())
        self._chains = self._read_chains()
        for epoch in self._stages:
            self._recipes("train", epoch)
        for split, chain in self._chains.items():
            training = split == "train"
            field = "transforms" if training or self.val_transforms is None else "val_transforms"
            if (self.transform if training else self.val_transform) is not None:
                raise ConfigError(f"Set a callable transform or {'noaugment' if self.noaugment else field}, not both.")
            if chain.torchvision_only and self.backend == "dali":
                raise ConfigError(
                    f"{field} has '{chain.torchvision_only}', which with these arguments and in this place only "
                    "torchvision can run. Remove it, or set backend=torch."
                )
        if self.schedule and ("train" in self._chains or self.transform is not None):
            raise ConfigError("A schedule changes the recipe, which transform, transforms and noaugment replace.")

    def _read_chains(self) -> dict[str, Chain]:
        """The lists that replace a recipe, under `train` and, for all evaluation, `val`."""
        if self.noaugment:
            chain = Chain.parse([{"name": "resize", "size": pair(self.image_size)}], "noaugment")
            return {"train": chain, "val": chain}
        chains = {} if self.transforms is None else {"train": Chain.parse(self.transforms, "transforms")}
        if self.val_transforms is not None:
            chains["val"] = Chain.parse(self.val_transforms, "val_transforms")
        elif chains and self.val_transform is None:
            chains["val"] = chains["train"].for_evaluation()
        return chains

    def _chain(self, split: Split) -> Chain | None:
        return self._chains.get("train" if split == "train" else "val")

    def own_transform(self, split: Split) -> Callable[..., Any] | None:
        chain = self._chain(split)
        return super().own_transform(split) if chain is None else chain.transform

    @property
    def evaluates_with_fields(self) -> bool:
        return super().evaluates_with_fields and "val" not in self._chains

    def replaced_fields(self) -> dict[str, list[str]]:
        replaced, evaluation = super().replaced_fields(), ["val_crop", "full_crop"]
        recipe = [*Augmentation.__dataclass_fields__, *evaluation, "crop_padding", "mean", "std"]
        if self.noaugment:
            mixing = ["mixup_alpha", "cutmix_alpha", "label_smoothing"]
            return replaced | {"noaugment": [*recipe, *mixing, "transforms", "val_transforms"]}
        if self.transforms is not None:
            return replaced | {"transforms": [*recipe, "image_size"]}
        return replaced if self.val_transforms is None else replaced | {"val_transforms": evaluation}

    def use_defaults(self, values: Mapping[str, Any]) -> None:
        """Leaves out a default that would override what the user has set."""
        overriding = {"val_crop"} if self.full_crop and "full_crop" in self._chosen else set()
        super().use_defaults({name: value for name, value in values.items() if name not in overriding})

    def describe_inputs(self) -> dict[str, Any]:
        """Under a `schedule`, the preprocessing is that of the stage that training has reached."""
        inputs = super().describe_inputs()
        if self.schedule:
            inputs["found"][_STAGE] = start = self._stage_start(_trained_epoch())
            inputs["config"] = self.config_of(self.source("train"), start)
        return inputs

    def follow_checkpoint(self, record: ModelInputs | None, stage: str | None = None) -> None:
        if record is not None and stage == "fit":  # The model is about to leave the checkpoint's stage behind.
            found = {name: value for name, value in record.found.items() if name != _STAGE}
            record = record.model_copy(update={"found": found})
        super().follow_checkpoint(record, stage)

    def _require_followed(self) -> None:
        super()._require_followed()
        if not self.schedule or (trainer := calling_trainer()) is None or getattr(trainer, "datamodule", None):
            return
        record, own = inputs_in_use(trainer), self._stage_start(AFTER_TRAINING)
        if record is not None and trainer.state.fn != "fit" and record.found.get(_STAGE, own) != own:
            raise ConfigError(
                "The checkpoint is from another stage of the schedule than this loader gives. Pass the DataModule to "
                "the Trainer in place of its loader, so that it can follow the checkpoint."
            )

    @property
    def mixes(self) -> bool:
        """Whether training targets are blends of classes, in any epoch."""
        blends = (stage.mixup_alpha or stage.cutmix_alpha or stage.label_smoothing for stage in self._stages.values())
        return any(blends) and not self.noaugment

    @property
    def reference_model(self) -> str:
        return "resnet18"

    def model_arguments(self) -> dict[str, Any]:
        task = {} if self.target_kind == "multiclass" else {"task": self.target_kind}
        return ({"num_classes": self.num_classes} if self.num_classes else {}) | self.channel_arguments() | task

    def prediction_writer(self, folder: Path, class_names: Sequence[str] = ()) -> RowWriter:
        """`class_names` are the model's, where they may differ from the data's, as a checkpoint's do."""
        names = (class_names or self.class_names) if self.target_transform is None else ()
        spec = self.snapshot().loader_spec("predict")
        if self.target_kind != "multiclass":
            return ColumnWriter(spec, folder, self.class_names, probabilities=self.target_kind == "multilabel")
        count = self.num_classes if self.trained_on else self.__dict__["num_classes"]
        return ClassWriter(spec, folder, names, count or len(names))

    def loss_weights(self, method: Weighting = "median") -> torch.Tensor:
        """Weights for a loss, from each class's share of the training images."""
        if self.target_kind != "multiclass":
            raise ConfigError(f"loss_weights needs one class an image, not task={self.target_kind}.")
        source = self.source("train")
        labels = torch.tensor(source.labels).reshape(len(source), -1)[:, 0].long()
        return loss_weights(labels[labels >= 0].bincount(minlength=self.class_count), method)

    def plot(self, batch: Batch, split: Split) -> "Figure":
        return self._draw([batch.image], batch, split)

    def build_rendering(self, source: ImageSource, split: Split) -> Rendering:
        if chain := self._chain(split) or self._chain("train"):
            normalization = chain.normalization(source.channels, source.dtype, self.given_white)
        else:
            normalization = self.normalization(source)
        mixed = split == "train" and self.mixes
        count = self.class_count
        return Rendering(
            recipes=self.adapted_to_depth(source, partial(self._recipes, split)),
            collate=partial(self._collate, count if mixed or self.one_hot else 0, mixed),
            normalization=normalization,
        )

    def _stage_start(self, epoch: int) -> int:
        """After training it is that of the checkpoint's stage, under the checkpoint's schedule, or else the last."""
        if epoch == AFTER_TRAINING:
            record, epoch = self.trained_on, max(self._stages)
            if record is not None and record.settings.get("schedule") == primitive(self.schedule):
                epoch = record.found.get(_STAGE, epoch)
        return max(start for start in self._stages if start <= epoch)

    def _stage(self, epoch: int) -> EpochSettings:
        return self._stages[self._stage_start(epoch)]

    def _recipes(self, split: Split, epoch: int) -> list[Recipe]:
        if (chain := self._chain(split)) is not None:
            return [chain.recipe]
        stage = self._stage(epoch)
        if split != "train":
            return [stage.centre_recipe()]
        return [stage.training_recipe(pair(stage.image_size), self.channel_means, blur_first=True)]

    def _collate(self, width: int, mixed: bool, parts: Rendered) -> Batch | IndexedBatch:
        """`width` is that of the targets, if they are probabilities."""
        image, target = parts.views[0], parts.labels
        assert target is not None
        if width and target.ndim == 1:
            if self.target_transform is not None and (target >= width).any():
                raise ConfigError(f"target_transform gave {int(target.max())}, but num_classes is {width}.")
            target = (target[:, None] == torch.arange(width, device=target.device)).float()
        if mixed:
            stage = self._stage(parts.step.epoch)
            target = stage.mix(image, target, parts.step)
            outcomes = target.shape[1] if self.target_kind == "multiclass" else 2
            target = target * (1 - stage.label_smoothing) + stage.label_smoothing / outcomes
        return make_batch(image, target, parts.indices if self.with_index else None)
