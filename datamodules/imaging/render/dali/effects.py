"""A plan's effects in DALI. Each gives the arrays to feed, and the operators that use them."""

from collections.abc import Callable
from functools import cache, singledispatch
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import fn, math, types

from datamodules.imaging.augment.plan import (
    AutoContrast,
    Blur,
    ColorMatrix,
    Contrast,
    Effect,
    Equalize,
    Erase,
    Levels,
    Sharpen,
    Tone,
    Warp,
    grey_weights,
)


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


@stage.register
def _(effect: Blur, pixels: PixelType) -> Stage:
    return Stage(_blur, {"sigma": effect.sigma, "window": effect.window})


def _blur(picture: Any, pixels: PixelType, sigma: Any, window: Any) -> Any:
    return fn.gaussian_blur(picture, sigma=sigma, window_size=window)


@stage.register
def _(effect: Sharpen, pixels: PixelType) -> Stage:
    return Stage(_sharpen, {"sigma": effect.sigma, "window": effect.window, "amount": effect.amount})


def _sharpen(picture: Any, pixels: PixelType, sigma: Any, window: Any, amount: Any) -> Any:
    return fn.cast(picture * (1 + amount) - _blur(picture, pixels, sigma, window) * amount, dtype=pixels.dali)


@stage.register
def _(effect: Warp, pixels: PixelType) -> Stage:
    return Stage(_warp(effect.nearest, effect.fill), {"matrix": effect.matrix})


@cache  # Equal settings must give the same function, or each batch would build a new graph.
def _warp(nearest: bool, fill: float) -> Callable[..., Any]:
    kind = types.INTERP_NN if nearest else types.INTERP_LINEAR

    def operators(picture: Any, pixels: PixelType, matrix: Any) -> Any:
        if pixels.dali != types.UINT16:
            return fn.warp_affine(picture, matrix=matrix, interp_type=kind, fill_value=fill)
        floats = fn.cast(picture, dtype=types.FLOAT)  # warp_affine takes no uint16.
        return fn.cast(fn.warp_affine(floats, matrix=matrix, interp_type=kind, fill_value=fill), dtype=pixels.dali)

    return operators


@stage.register
def _(effect: Erase, pixels: PixelType) -> Stage:
    count = len(effect.active)
    corner, extent = (boxes.reshape(count, -1).astype(np.float32) for boxes in (effect.corner, effect.extent))
    fill = np.tile(effect.stored_fill(pixels.channels, pixels.white), (count, 1))
    return Stage(_erase, {"corner": corner, "extent": extent, "fill": fill})


def _erase(picture: Any, pixels: PixelType, corner: Any, extent: Any, fill: Any) -> Any:
    return fn.erase(picture, anchor=corner, shape=extent, axis_names="HW", fill_value=fill)


def _tops(effect: Tone, pixels: PixelType) -> NDArray[np.float32]:
    return np.full(len(effect.active), effect.share * pixels.white, np.float32)


@stage.register
def _(effect: Levels, pixels: PixelType) -> Stage:
    inputs: dict[str, NDArray[Any]] = {"bits": effect.bits, "threshold": effect.threshold}
    if pixels.dali == types.UINT8:
        return Stage(_levels, inputs)
    return Stage(_deep_levels, inputs | {"top": _tops(effect, pixels)})


def _levels(picture: Any, pixels: PixelType, bits: Any, threshold: Any) -> Any:
    kept = picture & bits
    return kept ^ ((kept >= threshold) * types.Constant(255, dtype=types.UINT8))


def _deep_levels(picture: Any, pixels: PixelType, bits: Any, threshold: Any, top: Any) -> Any:
    level = fn.cast(picture * (255 / top), dtype=types.UINT8) & bits
    coarse, inverted = (bits != 0xFF) * 1.0, (level >= threshold) * 1.0
    kept = coarse * level * (top / 255) + (1 - coarse) * picture
    return fn.cast(inverted * math.max(top - kept, 0.0) + (1 - inverted) * kept, dtype=pixels.dali)


@stage.register
def _(effect: Contrast, pixels: PixelType) -> Stage:
    weights = (1 - effect.factor[:, None]) * grey_weights(pixels.channels)
    return Stage(_contrast, {"factor": effect.factor, "weights": weights.astype(np.float32)})


def _contrast(picture: Any, pixels: PixelType, factor: Any, weights: Any) -> Any:
    shift = fn.reductions.sum(fn.reductions.mean(picture, axis_names="HW", keep_dims=True) * weights)
    return fn.cast(picture * factor + shift, dtype=pixels.dali)


@stage.register
def _(effect: AutoContrast, pixels: PixelType) -> Stage:
    return Stage(_auto_contrast, {"top": _tops(effect, pixels)})


def _stretched(picture: Any, top: Any) -> tuple[Any, Any]:
    """Each channel as floats from 0 to `top`, and 1 for each flat channel, which stays as it is."""
    low = fn.reductions.min(picture, axis_names="HW", keep_dims=True) * 1.0
    span = fn.reductions.max(picture, axis_names="HW", keep_dims=True) - low
    flat = (span == 0) * 1.0
    return (picture - low * (1 - flat)) * (top / (span + top * flat)), flat


def _auto_contrast(picture: Any, pixels: PixelType, top: Any) -> Any:
    return fn.cast(_stretched(picture, top)[0], dtype=pixels.dali)


@stage.register
def _(effect: Equalize, pixels: PixelType) -> Stage:
    if pixels.dali == types.UINT8:
        return Stage(_equalize, {})
    return Stage(_deep_equalize, {"top": _tops(effect, pixels)})


def _equalize(picture: Any, pixels: PixelType) -> Any:
    return fn.equalize(picture)


def _deep_equalize(picture: Any, pixels: PixelType, top: Any) -> Any:
    stretched, flat = _stretched(picture, 255.0)
    levels = fn.equalize(fn.cast(stretched, dtype=types.UINT8))
    return fn.cast((1 - flat) * levels * (top / 255) + flat * picture, dtype=pixels.dali)
