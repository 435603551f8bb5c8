"""The entries that resize, crop and mirror."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image, ImageOps
from pydantic import BeforeValidator

from datamodules.classification.modelzoo_transforms.entry import Entry, Fill, Filter
from datamodules.classification.schedule import with_margin
from datamodules.core.order.rng import Draws
from datamodules.core.schema import Count, Share, Whole, datamodule
from datamodules.errors import ConfigError
from datamodules.imaging.augment import fields, geometric
from datamodules.imaging.augment.fields import Ratios, Rising, pair
from datamodules.imaging.augment.plan import Plan
from datamodules.imaging.augment.recipe import Operation, Recipe

_Alone = BeforeValidator(lambda value: value[0] if isinstance(value, list | tuple) and len(value) == 1 else value)
Size = Annotated[fields.Size, _Alone]
Shares = Annotated[tuple[Share, Share], Rising]


def _filtered(resize: Operation, interpolation: str) -> Recipe | None:
    return None if interpolation == "nearest" else (resize, geometric.Cubic(float(interpolation == "bicubic")))


@datamodule
class Resize(Entry):
    names, torchvision_name, random, kind = ("resize",), "Resize", False, "size"
    size: Size
    interpolation: Filter = "bilinear"
    max_size: Count | None = None
    antialias: bool | None = True
    """Pillow's pictures always are."""

    def native(self) -> Recipe | None:
        resize = geometric.ResizeShorter(self.size) if isinstance(self.size, int) else geometric.Resize(self.size)
        return None if self.max_size else _filtered(resize, self.interpolation)


@datamodule
class CenterCrop(Entry):
    names, torchvision_name, random, kind = ("center_crop",), "CenterCrop", False, "size"
    size: Size

    def native(self) -> Recipe:
        return (geometric.CenterCrop(pair(self.size)),)


@datamodule
class ResizeCenterCrop(Entry):
    names, random, kind = ("resize_center_crop_pil_image",), False, "size"
    size: Size

    def native(self) -> Recipe:
        return fields.Cover(pair(self.size)), geometric.Cubic(), geometric.CenterCrop(pair(self.size))

    def torchvision(self) -> Callable[..., Any]:
        return partial(ImageOps.fit, size=pair(self.size)[::-1])


@datamodule
class RandomResizedCrop(Entry):
    names, torchvision_name, kind = ("random_resized_crop",), "RandomResizedCrop", "size"
    size: Size
    scale: Shares = (0.08, 1.0)
    ratio: Ratios = (3 / 4, 4 / 3)
    interpolation: Filter = "bilinear"

    def native(self) -> Recipe | None:
        return _filtered(geometric.RandomResizedCrop(pair(self.size), self.scale, self.ratio), self.interpolation)

    def for_evaluation(self) -> list[Entry]:
        shorter = with_margin(max(pair(self.size)))
        return [Resize(size=shorter, interpolation=self.interpolation), CenterCrop(size=self.size)]


@datamodule
class RandomCrop(Entry):
    names, torchvision_name, kind = ("random_crop",), "RandomCrop", "size"
    size: Size
    padding: Annotated[Whole | tuple[Whole, Whole] | tuple[Whole, Whole, Whole, Whole] | None, _Alone] = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"

    @property
    def pads(self) -> bool:
        return bool(self.padding or self.pad_if_needed)

    def native(self) -> Recipe | None:
        return None if self.pads and (np.any(self.fill) or self.padding_mode != "constant") else (self,)

    def __call__(self, plan: Plan, draws: Draws) -> None:
        left, top, right, bottom = np.resize(self.padding or 0, 4)
        spare = plan.shape + np.array([top + bottom, left + right]) - pair(self.size)
        if not self.pad_if_needed and (spare < 0).any():
            raise ConfigError(f"random_crop's size {self.size} is larger than a picture. Set pad_if_needed, or resize.")
        plan.crop(draws.below(np.abs(spare) + 1) + np.minimum(spare, 0) - (top, left), pair(self.size))

    def for_evaluation(self) -> list[Entry]:
        return [CenterCrop(size=self.size)]


@datamodule
class ExpandToSquare(Entry):
    names, random, kind = ("expand_to_square",), False, "size"
    background_color: Fill

    def torchvision(self) -> Callable[..., Any]:
        return self._expand

    def _expand(self, picture: Image.Image) -> Image.Image:
        side, color = max(picture.size), np.resize(self.background_color, len(picture.getbands()))
        square = Image.new(picture.mode, (side, side), tuple(color.tolist()))
        square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
        return square


@datamodule
class HorizontalFlip(Entry):
    names, torchvision_name, kind = ("random_horizontal_flip",), "RandomHorizontalFlip", "flip"
    p: Share = 0.5

    def native(self) -> Recipe:
        return (geometric.RandomFlip(self.p, 0.0),)


@datamodule
class VerticalFlip(Entry):
    names, torchvision_name, kind = ("random_vertical_flip",), "RandomVerticalFlip", "flip"
    p: Share = 0.5

    def native(self) -> Recipe:
        return (geometric.RandomFlip(0.0, self.p),)
