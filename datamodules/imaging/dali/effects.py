"""A plan's effects in DALI. Each gives the arrays to feed, and the operators that use them."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

from numpy.typing import NDArray
from nvidia.dali import fn

from datamodules.imaging.plan import ColorMatrix, Effect


class PixelType(NamedTuple):
    channels: int
    dali: Any
    white: float


class Stage(NamedTuple):
    operators: Callable[..., Any]
    """Takes an HWC picture, its `PixelType` and a node for each input, by name. It runs for active samples only."""
    inputs: dict[str, NDArray[Any]]


@singledispatch
def stage(effect: Effect, pixels: PixelType) -> Stage:
    raise NotImplementedError(f"The DALI backend cannot render {type(effect).__name__}.")


@stage.register
def _(effect: ColorMatrix, pixels: PixelType) -> Stage:
    return Stage(_recolor, {"matrix": effect.scaled(pixels.channels, pixels.white)})


def _recolor(picture: Any, pixels: PixelType, matrix: Any) -> Any:
    if pixels.channels == 3:
        return fn.coord_transform(picture, MT=matrix, dtype=pixels.dali)
    bands = fn.coord_transform(fn.expand_dims(picture, axes=3, new_axis_names="V"), MT=matrix, dtype=pixels.dali)
    return fn.squeeze(bands, axes=3)
