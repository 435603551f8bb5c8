"""SimCLR (Chen 2020): two augmented views of each picture, or any list of views."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from datamodules.core.schema import Count, Paths, Share, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError
from datamodules.imaging.augment.fields import (
    Augmentation,
    Cover,
    Factors,
    Hues,
    Interpolation,
    Part,
    Ratios,
    Sigmas,
    Windows,
    changed,
    varied,
)
from datamodules.imaging.augment.geometric import CenterCrop, Resize
from datamodules.imaging.augment.recipe import Recipe
from datamodules.imaging.labelled.arrays import ArrayDataModule
from datamodules.imaging.labelled.table.module import TabularDataModule
from datamodules.imaging.render.job import Rendered, Rendering
from datamodules.imaging.source import ImageSource
from datamodules.ssl.batch import IndexedViews, Views
from datamodules.ssl.demo import write_textures
from datamodules.ssl.writer import EmbeddingWriter

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@datamodule
class _View(Augmentation):
    size: Count | Part = 1.0
    """In pixels or, up to 1, as a share of `input_height`."""
    count: Count = 1


@datamodule
class SimCLRDataModule(Augmentation, ArrayDataModule, TabularDataModule):
    """Each picture is decoded once, and each view draws for itself. Evaluation has one view, not augmented.

    train/<class>/*.jpg and perhaps val/, or class folders alone, or one folder of unlabelled pictures

    The images may also be listed in `table`, or be given as arrays in `train`.
    """

    demo_defaults: ClassVar[dict[str, Any]] = {"input_height": 32, "batch_size": 32, "min_area": 0.5}
    demo_epochs: ClassVar[int] = 6
    needs_labels: ClassVar[bool] = False
    family: ClassVar[str] = "self-supervised"
    size_field: ClassVar[str] = "input_height"
    preprocessing_fields: ClassVar[tuple[str, ...]] = (
        *TabularDataModule.preprocessing_fields,
        "input_height",
        "val_crop",
    )

    data_dir: Paths | None = Field(  # type: ignore[assignment]
        default=None, description="The images' folder or folders, unless `train` is set. `demo` generates a small set."
    )
    input_height: Count = Field(default=224, description="The side of a square view.")
    copies: Count | None = Field(default=None, description="Views of each training picture. Null: as `views`, or 2.")
    views: list[dict[str, Any]] | None = Field(
        default=None,
        min_length=1,
        description="For each kind of view: its `size` (pixels, or a share of `input_height`), its `count`, and the "
        "recipe's fields in which it differs.",
    )
    val_crop: Part | None = Field(
        default=0.875, description="The share of the shorter side that evaluation crops. Null: stretch the picture."
    )
    batch_size: Count = changed(TabularDataModule, "batch_size", 256)
    aspect_ratio: Ratios = changed(Augmentation, "aspect_ratio", (3 / 4, 4 / 3))
    interpolation: Interpolation = changed(Augmentation, "interpolation", "bicubic")
    color_twist_prob: Share = changed(Augmentation, "color_twist_prob", 0.8)
    brightness_range: Factors = changed(Augmentation, "brightness_range", (0.2, 1.8))
    contrast_range: Factors = changed(Augmentation, "contrast_range", (0.2, 1.8))
    saturation_range: Factors = changed(Augmentation, "saturation_range", (0.2, 1.8))
    hue_range: Hues = changed(Augmentation, "hue_range", (-72.0, 72.0))
    gray_prob: Share = changed(Augmentation, "gray_prob", 0.2)
    blur_prob: Share = changed(Augmentation, "blur_prob", 0.5)
    blur_sigma: Sigmas = changed(Augmentation, "blur_sigma", (0.1, 2.0))
    blur_window: Windows = changed(Augmentation, "blur_window", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._training: list[Recipe] = []
        for number, changes in enumerate(self.views or [{"count": self.copies}]):
            view = varied(_View, self, changes, f"views[{number}]")
            side = round(view.size) if view.size > 1 else max(round(view.size * self.input_height), 1)
            self._training += [view.training_recipe((side, side), self.channel_means)] * view.count
        if self.copies != len(self._training):
            raise ConfigError(f"copies is {self.copies}, but views lists {len(self._training)}. Set copies to null.")

    def infer_copies(self) -> int:
        return sum(varied(_View, self, changes, "views").count for changes in self.views or [{"count": 2}])

    def write_demo(self, folder: Path) -> None:
        write_textures(folder)

    @property
    def reference_model(self) -> str:
        return "simclr"

    def model_arguments(self) -> dict[str, Any]:
        return {"num_classes": self.class_count, **self.channel_arguments()}

    def prediction_writer(self, folder: Path) -> EmbeddingWriter:
        return EmbeddingWriter(self.snapshot().loader_spec("predict"), folder)

    def plot(self, batch: Views, split: Split) -> "Figure":
        return self._draw(batch.views, batch, split)

    def build_rendering(self, source: ImageSource, split: Split) -> Rendering:
        recipes = self.adapted_to_depth(source, partial(self._recipes, split))
        return Rendering(recipes=recipes, collate=self._collate, normalization=self.normalization(source))

    def _recipes(self, split: Split, epoch: int) -> list[Recipe]:
        if split == "train":
            return self._training
        shape = (self.input_height, self.input_height)
        if self.val_crop is None:
            return [self.evaluation_recipe(Resize(shape))]
        side = round(self.input_height / self.val_crop)
        return [self.evaluation_recipe(Cover((side, side)), CenterCrop(shape))]

    def _collate(self, parts: Rendered) -> Views | IndexedViews:
        assert parts.labels is not None
        views = tuple(parts.views)
        return IndexedViews(views, parts.labels, parts.indices) if self.with_index else Views(views, parts.labels)
