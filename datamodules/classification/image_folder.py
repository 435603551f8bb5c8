"""ImageNet, and any other folder of class folders."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, model_validator
from pydantic_core import ArgsKwargs

from datamodules.classification.module import ClassificationDataModule
from datamodules.core.manifest.shards import SampleParts
from datamodules.core.mixing import RootMixture
from datamodules.core.schema import datamodule
from datamodules.errors import ConfigError
from datamodules.imaging.demo import write_class_folders
from datamodules.imaging.labelled.class_folders import FolderDataModule

_SOTA_NAMES = {"root_data_dir": "data_dir", "workers": "num_workers"}


@datamodule
class ImageFolderDataModule(RootMixture, ClassificationDataModule, FolderDataModule):
    """Random resized crops and mirrors for training, and a centre crop for evaluation, as in sota_imagenet.

    train/<class>/*.JPEG
    val/<class>/*.JPEG, or val/*.JPEG with Kaggle's LOC_val_solution.csv, or none, for a holdout

    ImageNet is at image-net.org, and at kaggle.com/c/imagenet-object-localization-challenge.
    """

    demo_defaults: ClassVar[dict[str, Any]] = {"image_size": 32, "batch_size": 32, "min_area": 0.5}
    demo_epochs: ClassVar[int] = 6

    use_tfrecords: bool = Field(
        default=False, description="Read `train_records` and `val_records`, not the class folders beside them."
    )

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, arguments: Any) -> Any:
        """Take sota_imagenet's names for two common fields."""
        if not isinstance(arguments, ArgsKwargs) or not (given := arguments.kwargs):
            return arguments
        for old, new in _SOTA_NAMES.items():
            if old in given and new in given:
                raise ConfigError(f"{old} is another name for {new}. Set one of them.")
        return ArgsKwargs(arguments.args, {_SOTA_NAMES.get(name, name): value for name, value in given.items()})

    @property
    def sample_parts(self) -> SampleParts | None:
        return (parts := super().sample_parts) and parts._replace(tfrecords=self.use_tfrecords)

    def write_demo(self, folder: Path) -> None:
        write_class_folders(folder)
