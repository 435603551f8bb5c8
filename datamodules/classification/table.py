"""Your own images, with their classes, labels or numbers in a table."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from datamodules.classification.module import ClassificationDataModule
from datamodules.core.predictions import write_csv
from datamodules.core.schema import Count, Share, datamodule
from datamodules.errors import ConfigError
from datamodules.imaging.augment.fields import changed
from datamodules.imaging.demo import labelled_shapes
from datamodules.imaging.labelled.classes import Task
from datamodules.imaging.labelled.table.module import TabularDataModule


@datamodule
class TableDataModule(ClassificationDataModule, TabularDataModule):
    """Each row names an image below `data_dir`, by its path, its file name or an id without the ending.

    Without `table`, it reads the only table in `data_dir`, or train.csv with any val.csv and test.csv.
    """

    demo_defaults: ClassVar[dict[str, Any]] = {"image_size": 32}
    reads_table: ClassVar[bool] = True
    demo_epochs: ClassVar[int] = 6

    task: Task = Field(
        default="multiclass",
        description="`multiclass`: one class an image. `multilabel`: any number of labels. `regression`: numbers.",
    )
    batch_size: Count = changed(ClassificationDataModule, "batch_size", 32)
    # A crop of 8% would often lose what a label or a number describes.
    min_area: Share = changed(ClassificationDataModule, "min_area", 0.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task == "regression" and any(stage.label_smoothing for stage in self._stages.values()):
            raise ConfigError("label_smoothing is for classes, and task is regression.")
        if self.task != "multiclass" and self.one_hot:
            raise ConfigError(f"one_hot is for one class an image, and task is {self.task}.")

    @property
    def class_count(self) -> int:
        """Several labels or numbers have a column each, so there can be no spare outputs."""
        count, found = super().class_count, len(self.class_names)
        if self.task != "multiclass" and count > found and self.target_transform is None:
            raise ConfigError(f"num_classes is {count}, but the table has {found} targets. Remove it.")
        return count

    @property
    def target_kind(self) -> Task:
        return self.task

    def model_arguments(self) -> dict[str, Any]:
        """A new regression model also gets its targets' scale."""
        if self.task != "regression" or self.predicts_new_files or not len(self.splits.rows("train")):
            return super().model_arguments()
        targets = self.splits.manifest.optional["target"][self.splits.rows("train")].astype(np.float64)
        spread = np.where(targets.std(axis=0) > 0, targets.std(axis=0), 1)
        return super().model_arguments() | {"target_mean": targets.mean(axis=0).tolist(), "target_std": spread.tolist()}

    def write_demo(self, folder: Path) -> None:
        """As Kaggle has it, with ids for names. `label`, `tags` and `radius` suit the three tasks."""
        (folder / "images").mkdir()
        rows = []
        for number, (split, name, _, image, radius) in enumerate(labelled_shapes()):
            image.save(folder / "images" / f"{number:04}.jpg", quality=90)
            rows.append((f"{number:04}", name, name.replace("_", " "), round(radius, 3), number // 4, split))
        write_csv(folder / "labels.csv", ("id", "label", "tags", "radius", "batch", "split"), rows)
