"""ImageNet, and any other folder of class folders."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from datamodules.core.schema import Count, Positive, Share, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError
from datamodules.imaging.batch import Batch, IndexedBatch, make_batch
from datamodules.imaging.demo import write_class_folders
from datamodules.imaging.folders import FolderDataModule
from datamodules.imaging.geometric import CenterCrop, RandomFlip, RandomResizedCrop, ResizeShorter
from datamodules.imaging.job import Rendered, Rendering
from datamodules.imaging.recipe import IMAGENET_MEAN, IMAGENET_STD, Normalization, Recipe
from datamodules.imaging.source import ImageSource


@datamodule
class ImageFolderDataModule(FolderDataModule):
    """Random resized crops and mirrors for training, and a centre crop for evaluation, as in sota_imagenet."""

    demo_defaults: ClassVar[dict[str, Any]] = {"image_size": 32, "batch_size": 32, "min_area": 0.5}
    demo_epochs: ClassVar[int] = 6

    batch_size: Count = Field(default=256, description="Samples in a batch on each device.")
    image_size: Count = Field(default=224, description="The side of the square output.")
    min_area: Share = Field(default=0.08, description="The least share of a picture that a training crop covers.")
    aspect_ratio: tuple[Positive, Positive] = Field(
        default=(0.75, 1.25), description="The range of a training crop's width over its height."
    )
    full_crop: bool = Field(default=False, description="Evaluate on the largest central square, without a margin.")
    num_classes: Count | None = Field(default=None, description="Null: as many as there are class folders.")
    mean: float | tuple[float, float, float] = Field(default=IMAGENET_MEAN, description="On the 0 to 1 scale.")
    std: Positive | tuple[Positive, Positive, Positive] = Field(
        default=IMAGENET_STD, description="On the 0 to 1 scale."
    )

    def infer_num_classes(self) -> int:
        return len(self.class_names)

    @property
    def reference_model(self) -> str:
        return "resnet18"

    def model_arguments(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes}

    def write_demo(self, folder: Path) -> None:
        write_class_folders(folder)

    def build_rendering(self, source: ImageSource, split: Split) -> Rendering:
        if self.num_classes is not None and self.num_classes < len(self.class_names):
            raise ConfigError(
                f"num_classes is {self.num_classes}, but there are {len(self.class_names)} class folders."
            )
        return Rendering(
            recipes=partial(self._recipes, split),
            collate=self._collate,
            normalization=Normalization.of(self.mean, self.std),
        )

    def _recipes(self, split: Split, epoch: int) -> list[Recipe]:
        shape = (self.image_size, self.image_size)
        if split == "train":
            return [(RandomResizedCrop(shape, (self.min_area, 1.0), self.aspect_ratio), RandomFlip())]
        with_margin = max(int((1.14 * self.image_size + 8) // 16) * 16, self.image_size)
        return [(ResizeShorter(self.image_size if self.full_crop else with_margin), CenterCrop(shape))]

    def _collate(self, parts: Rendered) -> Batch | IndexedBatch:
        assert parts.labels is not None
        return make_batch(parts.views[0], parts.labels, parts.indices if self.with_index else None)
