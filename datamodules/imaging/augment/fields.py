"""The fields of a photograph's training recipe. A stage of a schedule and a view are both changes to these."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import AfterValidator, Field, ValidationError

from datamodules.core.order.rng import Draws
from datamodules.core.schema import Count, Positive, Share, Whole, datamodule
from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean
from datamodules.imaging.augment.auto_augment import RandAugment, TrivialAugment
from datamodules.imaging.augment.color import ColorJitter, RandomGrey
from datamodules.imaging.augment.effects import EraseBoxes, RandomBlur, RandomRotation, RandomSolarize
from datamodules.imaging.augment.geometric import Cubic, RandomFlip, RandomResizedCrop, Range, Shape
from datamodules.imaging.augment.plan import Plan
from datamodules.imaging.augment.recipe import Operation, Recipe

T = TypeVar("T")


def _rising(bounds: Range) -> Range:
    if bounds[0] > bounds[1]:
        raise ValueError("The lower bound comes first")
    return bounds


def _odd(window: int) -> int:
    if not window % 2:
        raise ValueError(f"A blur window must be odd, as {window + 1} is")
    return window


Rising = AfterValidator(_rising)
Factor = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Part = Annotated[float, Field(gt=0, le=1)]
Degrees = Annotated[float, Field(ge=-180, le=180)]
Factors = Annotated[tuple[Factor, Factor], Rising]
Ratios = Annotated[tuple[Positive, Positive], Rising]
Hues = Annotated[tuple[Degrees, Degrees], Rising]
Sigmas = Positive | Ratios | tuple[Ratios, Ratios]
Window = Annotated[Count, AfterValidator(_odd)]
Windows = Window | tuple[Window, Window] | None
Size = Count | tuple[Count, Count]
Interpolation = Literal["bilinear", "bicubic"]


def pair(size: int | Shape) -> Shape:
    return (size, size) if isinstance(size, int) else size


def changed(fields: Any, name: str, default: Any) -> Any:
    """An inherited field with another default."""
    return Field(default=default, description=fields.__pydantic_fields__[name].description)


def checked(kind: type[T], values: Mapping[str, Any], where: str) -> T:
    """`kind(**values)`, for a part of a field. An error says `where` that is."""
    names = list(kind.__pydantic_fields__)  # type: ignore[attr-defined]
    for name in values:
        if name not in names:
            hint = did_you_mean(str(name), names) or f" It takes: {', '.join(names) or 'nothing'}."
            raise ConfigError(f"{where} cannot set '{name}'.{hint}")
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(f"{', '.join([where, *map(str, first['loc'][:1])])}: {first['msg']}.") from None


def varied(kind: type[T], base: object, changes: Mapping[str, Any], where: str) -> T:
    """The fields that `kind` shares with `base`, with `changes`."""
    shared = {name: value for name, value in vars(base).items() if name in kind.__pydantic_fields__}  # type: ignore[attr-defined]
    return checked(kind, {**shared, **changes}, where)


@dataclasses.dataclass(frozen=True)
class Cover:
    """Scale, keeping the proportions, to the least size that covers `shape`."""

    shape: Shape

    def __call__(self, plan: Plan, draws: Draws) -> None:
        plan.resize(np.maximum(plan.shape * self.shape[::-1] // plan.shape[:, ::-1], self.shape))


@datamodule
class Augmentation:
    """The defaults are those of sota_imagenet."""

    min_area: Share = Field(default=0.08, description="The least share of a picture that a training crop covers.")
    max_area: Share = Field(default=1.0, description="The greatest share that it covers.")
    aspect_ratio: Ratios = Field(
        default=(0.75, 1.25), description="The range of a training crop's width over its height."
    )
    interpolation: Interpolation = Field(default="bilinear", description="The antialiased filter of every resize.")
    random_interpolation: bool = Field(default=False, description="Training resizes take either filter, by a coin.")
    hflip_prob: Share = Field(default=0.5, description="The chance of a left-right mirror.")
    vflip_prob: Share = Field(default=0.0, description="The chance of an up-down mirror.")
    rotation: float = Field(default=0.0, ge=0, le=180, description="Turn the crop by up to so many degrees either way.")
    color_twist_prob: Share = Field(default=0.0, description="The chance of a change of colour, in the next ranges.")
    brightness_range: Factors = Field(default=(0.7, 1.3), description="Factors for brightness.")
    contrast_range: Factors = Field(default=(0.7, 1.3), description="Factors for contrast, about mid-grey.")
    saturation_range: Factors = Field(default=(0.7, 1.3), description="Factors for saturation.")
    hue_range: Hues = Field(default=(-20.0, 20.0), description="Turns of the hue, in degrees.")
    gray_prob: Share = Field(default=0.0, description="The chance that a picture turns grey.")
    blur_prob: Share = Field(default=0.0, description="The chance of a Gaussian blur.")
    blur_sigma: Sigmas = Field(
        default=(0.5, 1.1), description="In pixels: a number, a range, or a vertical and a horizontal range."
    )
    blur_window: Windows = Field(
        default=11, description="The blur's widest window: an odd number, or [H, W]. Null: all that sigma needs."
    )
    solarize_prob: Share = Field(default=0.0, description="The chance that values above mid-grey are inverted.")
    auto_augment: Literal["randaugment", "trivialaugment"] | None = Field(
        default=None, description="A policy of random changes, with torchvision's ranges."
    )
    randaugment_ops: Whole = Field(default=2, description="RandAugment's changes for each picture.")
    randaugment_magnitude: Whole = Field(default=9, le=30, description="Their strength, from 0 to 30.")
    re_prob: Share = Field(default=0.0, description="The chance that boxes are erased, to the mean colour.")
    re_count: Count = Field(default=3, description="How many boxes. Each side is 5% to 25% of the picture's.")

    def training_recipe(self, shape: Shape, mean: tuple[float, ...], *, blur_first: bool = False) -> Recipe:
        """What cannot happen is left out, and so costs nothing."""
        if self.min_area > self.max_area or not self.max_area:
            raise ConfigError(f"max_area ({self.max_area}) must be above 0 and at least min_area ({self.min_area}).")
        sigma = np.array(self.blur_sigma) * np.ones((1, 2))
        window = None if self.blur_window is None else pair(self.blur_window)
        ranges = self.brightness_range, self.contrast_range, self.saturation_range, self.hue_range
        blur = (self.blur_prob, RandomBlur(self.blur_prob, tuple(map(tuple, sigma.tolist())), window))
        color = (self.color_twist_prob, ColorJitter(self.color_twist_prob, *ranges))
        grey = (self.gray_prob, RandomGrey(self.gray_prob))
        cubic = 0.5 if self.random_interpolation else float(self.interpolation == "bicubic")
        policy = RandAugment(count=self.randaugment_ops, magnitude=self.randaugment_magnitude)
        steps: list[tuple[object, Operation]] = [
            (True, RandomResizedCrop(shape, (self.min_area, self.max_area), self.aspect_ratio)),
            (self.hflip_prob or self.vflip_prob, RandomFlip(self.hflip_prob, self.vflip_prob)),
            (cubic, Cubic(cubic)),
            (self.rotation, RandomRotation(self.rotation)),
            *((blur, color, grey) if blur_first else (color, grey, blur)),
            (self.solarize_prob, RandomSolarize(self.solarize_prob)),
            (self.auto_augment, policy if self.auto_augment == "randaugment" else TrivialAugment()),
            (self.re_prob, EraseBoxes(self.re_prob, self.re_count, mean)),
        ]
        return tuple(operation for possible, operation in steps if possible)

    def evaluation_recipe(self, *geometry: Operation) -> Recipe:
        return (*geometry, Cubic()) if self.interpolation == "bicubic" else geometry
