"""The entries that change a picture's values."""

import math
import random
from collections.abc import Callable
from typing import Annotated, Any, Literal

from PIL import Image, ImageFilter
from pydantic import BeforeValidator, Field

from datamodules.classification.modelzoo_transforms.entry import Entry, Fill, Filter, parse
from datamodules.classification.modelzoo_transforms.geometry import Shares
from datamodules.core.schema import Positive, Share, Whole, datamodule
from datamodules.imaging.augment import auto_augment
from datamodules.imaging.augment.color import ColorJitter, RandomGrey
from datamodules.imaging.augment.effects import RandomBlur, RandomSolarize, Sometimes
from datamodules.imaging.augment.fields import Factor, Factors, Ratios, Rising
from datamodules.imaging.augment.recipe import Recipe
from datamodules.imaging.labelled.module import Mean, Std

_Turn = Annotated[float, Field(ge=-0.5, le=0.5)]
_Bare = BeforeValidator(lambda name: str(name).lower().rpartition(".")[2])


@datamodule
class Jitter(Entry):
    names, kind = ("color_jitter_with_prob",), "color"
    brightness: Factor | Factors = 0.0
    contrast: Factor | Factors = 0.0
    saturation: Factor | Factors = 0.0
    hue: Annotated[_Turn, Field(ge=0)] | Annotated[tuple[_Turn, _Turn], Rising] = 0.0
    p: Share = 0.0

    def native(self) -> Recipe:
        spreads = self.brightness, self.contrast, self.saturation
        factors = [spread if isinstance(spread, tuple) else (max(1 - spread, 0), 1 + spread) for spread in spreads]
        low, high = self.hue if isinstance(self.hue, tuple) else (-self.hue, self.hue)
        return (ColorJitter(self.p, *factors, (360 * low, 360 * high)),)  # type: ignore[call-arg]

    def torchvision(self) -> Callable[..., Any]:
        return self.build("RandomApply", [self.build("ColorJitter", **vars(self))], p=self.p)


@datamodule
class Grey(Entry):
    names, torchvision_name, kind = ("random_grayscale", "random_gray_scale"), "RandomGrayscale", "color"
    p: Share = 0.1

    def native(self) -> Recipe:
        return (RandomGrey(self.p),)


@datamodule
class Solarize(Entry):
    names, torchvision_name = ("random_solarize",), "RandomSolarize"
    threshold: Factor
    p: Share = 0.5

    def native(self) -> Recipe:
        return (RandomSolarize(self.p, math.ceil(min(self.threshold, 256))),)


@datamodule
class Blur(Entry):
    """What Pillow calls a radius is the Gaussian's sigma."""

    names = ("random_gaussian_blur_random_radius",)
    p: Share = 0.5
    radius_min: Positive = 1.0
    radius_max: Positive = 2.0

    def native(self) -> Recipe:
        return (RandomBlur(self.p, ((self.radius_min, self.radius_max),)),)

    def torchvision(self) -> Callable[..., Any]:
        return self.build("RandomApply", [self._blur], p=self.p)

    def _blur(self, picture: Image.Image) -> Image.Image:
        return picture.filter(ImageFilter.GaussianBlur(random.uniform(self.radius_min, self.radius_max)))


@datamodule
class _Policy(Entry):
    interpolation: Filter = "nearest"
    fill: Fill | None = None
    num_magnitude_bins: int = Field(default=31, ge=2)

    def _settings(self) -> dict[str, Any] | None:
        """DALI's warp has no cubic filter, and one fill for all channels."""
        fills = set(self.fill if isinstance(self.fill, tuple) else [self.fill or 0])
        if self.interpolation == "bicubic" or len(fills) > 1:
            return None
        return {"bins": self.num_magnitude_bins, "nearest": self.interpolation == "nearest", "fill": float(*fills)}


@datamodule
class AutoAugment(_Policy):
    names, torchvision_name = ("autoaug",), "AutoAugment"
    policy: Annotated[Literal["imagenet", "cifar10", "svhn"], _Bare] = "imagenet"


@datamodule
class TrivialAugment(_Policy):
    names, torchvision_name = ("trivialaug",), "TrivialAugmentWide"

    def native(self) -> Recipe | None:
        return None if (settings := self._settings()) is None else (auto_augment.TrivialAugment(**settings),)


@datamodule
class RandAugment(_Policy):
    names = ("randaug",)
    num_ops: Whole = 2
    magnitude: Factor = 9
    magnitude_std: Factor = 0.0
    magnitude_max: Factor = 10

    @property
    def _ceiling(self) -> float:
        """`magnitude_max` bounds the noise. It does not weaken a `magnitude` that was asked for outright."""
        return min(self.magnitude_max if self.magnitude_std else math.inf, self.num_magnitude_bins - 1)

    def native(self) -> Recipe | None:
        if (settings := self._settings()) is None:
            return None
        settings |= {"magnitude": self.magnitude, "noise": self.magnitude_std, "ceiling": self._ceiling}
        return (auto_augment.RandAugment(count=self.num_ops, **settings),)

    def torchvision(self) -> Callable[..., Any]:
        return self._augment

    def _augment(self, picture: Image.Image) -> Image.Image:
        magnitude = round(min(max(random.gauss(self.magnitude, self.magnitude_std), 0), self._ceiling))
        return self.build("RandAugment", **vars(self) | {"magnitude": magnitude})(picture)


@datamodule
class RandomApply(Entry):
    names = ("random_apply",)
    transforms: list[dict[str, Any]]
    p: Share = 0.5

    def __post_init__(self) -> None:
        self._entries = parse(self.transforms, "transforms")

    def native(self) -> Recipe | None:
        recipes = [entry.native() if entry.kind in ("color", "effect") else None for entry in self._entries]
        if None in recipes:
            return None
        return (Sometimes(self.p, tuple(operation for recipe in recipes for operation in recipe or ())),)

    def torchvision(self) -> Callable[..., Any]:
        return self.build("RandomApply", [entry.torchvision() for entry in self._entries], p=self.p)


@datamodule
class Erase(Entry):
    """Its native form depends on the normalisation before it, so the chain makes that."""

    names, torchvision_name, kind = ("random_erase",), "RandomErasing", "tensor"
    p: Share = 0.5
    scale: Shares = (0.02, 0.33)
    ratio: Ratios = (0.3, 3.3)
    value: Mean | Literal["random"] = 0.0
    inplace: bool = False


@datamodule
class Normalize(Entry):
    names, torchvision_name, random, kind = ("normalize",), "Normalize", False, "tensor"
    mean: Mean
    std: Std
    inplace: bool = False


@datamodule
class ToTensor(Entry):
    names, torchvision_name, random, kind = ("to_tensor",), "ToTensor", False, "tensor"


@datamodule
class ToDtype(Entry):
    """Checked and then passed over, since `mixed_precision` casts every batch last."""

    names, random, kind = ("to_dtype",), False, "tensor"
    mp_type: Annotated[Literal["float16", "half", "bfloat16", "cbfloat16", "float32", "float"], _Bare]
