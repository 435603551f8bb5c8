"""An evaluation recipe as plain values, in the terms of torchvision's `Resize`, `CenterCrop` and `Normalize`."""

from typing import Any

import numpy as np

from datamodules.core.order.steps import AFTER_TRAINING
from datamodules.errors import ConfigError
from datamodules.imaging.augment.depth import InRange
from datamodules.imaging.augment.fields import Cover
from datamodules.imaging.augment.geometric import CenterCrop, Cubic, Resize, ResizeShorter
from datamodules.imaging.augment.recipe import Normalization, Recipe
from datamodules.imaging.module import ImageDataModule
from datamodules.imaging.source import ImageSource, white


def _geometry(recipe: Recipe) -> dict[str, Any]:
    config: dict[str, Any] = {"resize": None, "resize_mode": None, "crop": None, "interpolation": "bilinear"}
    for step in recipe:
        is_first = config["resize"] is None and config["crop"] is None
        if isinstance(step, Cubic):
            config["interpolation"] = "bicubic" if step.chance else "bilinear"
        elif isinstance(step, CenterCrop) and config["crop"] is None:
            config["crop"] = list(step.shape)
        elif is_first and isinstance(step, ResizeShorter):
            config |= {"resize": step.side, "resize_mode": "shorter"}
        elif is_first and isinstance(step, Cover) and step.shape[0] == step.shape[1]:
            config |= {"resize": step.shape[0], "resize_mode": "shorter"}
        elif is_first and isinstance(step, Cover | Resize):
            config |= {"resize": list(step.shape), "resize_mode": "cover" if isinstance(step, Cover) else "stretch"}
        elif not isinstance(step, InRange):  # That only adapts the augmentations.
            config.setdefault("other_steps", []).append(repr(step))
    return config


def _statistics(normalization: Normalization, full: float) -> dict[str, Any]:
    """The shortest decimals that give this very scale and shift."""
    scale, shift = normalization.scale, normalization.shift
    exact_std = 1 / (full * scale.astype(np.float64))
    exact_mean = -shift * exact_std + 0.0
    for digits in range(1, 18):
        mean, std = (np.array([float(f"{value:.{digits}g}") for value in each]) for each in (exact_mean, exact_std))
        if (np.float32(1 / (full * std)) == scale).all() and (np.float32(-mean / std) == shift).all():
            break
    return {"max_value": full, "mean": mean.tolist(), "std": std.tolist()}


def eval_config(
    module: ImageDataModule, source: ImageSource, full: float | None = None, epoch: int = AFTER_TRAINING
) -> dict[str, Any]:
    """How `module` evaluates images like those of `source` in `epoch`. `full` is the stored value of white."""
    config: dict[str, Any] = {"channels": source.channels, "dtype": np.dtype(source.dtype).name}
    if module.own_transform("val") is not None:
        config["custom"] = "val_transform" if module.val_transform is not None else "val_transforms"
    try:
        rendering = module.rendering(source, "val")
    except ConfigError:  # A run without validation may have a `transform` whose scale cannot be measured.
        return config | {"custom": "val_transform"}
    if "custom" not in config:
        config |= _geometry(rendering.recipes(epoch)[0])
    return config | _statistics(rendering.normalization, full or white(source.dtype))
