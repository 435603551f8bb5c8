"""Drawing samples: masks over their pictures, and for a volume some of its slices."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from datamodules.core.display.figure import PLAIN_TEXT, panels
from datamodules.imaging.source import Pixels
from datamodules.segmentation.samples.labels import Color

_SLICES, _LONGEST, _OPACITY, _MOST_NAMES = 5, 1024, 0.5, 64
_STRIPES, _STRIPE_OPACITY = 48, 0.8


def _stretched(image: Pixels) -> Pixels:
    """A (C, H, W) picture without true colours, as (H, W, C) between its percentiles."""
    low, high = np.percentile(image, (0.5, 99.5))
    return np.moveaxis((image - low) / ((high - low) or 1), 0, -1)


def _overlay(palette: Pixels, labels: Pixels) -> Pixels:
    """RGBA for each label. The last is void, whose black and white stripes look like no class and no picture."""
    colors, void = palette[labels], labels == len(palette) - 1
    light = np.indices(labels.shape).sum(axis=0) // max(max(labels.shape) // _STRIPES, 1) % 2
    colors[void, :3], colors[void, 3] = light[void, None], _STRIPE_OPACITY
    return colors


def _draw(panel: Axes, picture: Pixels, colors: Pixels | None, title: str) -> None:
    picture = picture[:, :, :3] if picture.shape[2] > 2 else picture[:, :, [0, 0, 0]]
    if colors is not None:
        picture = picture + (colors[:, :, :3] - picture) * colors[:, :, 3:]
    panel.imshow(picture.clip(0, 1))
    panel.set_title(title, fontsize=7, **PLAIN_TEXT)


class Classes(NamedTuple):
    names: list[str]
    colors: list[Color]


class Sample(NamedTuple):
    name: str
    image: torch.Tensor
    labels: torch.Tensor | None
    """Class indices, with the number of classes for void."""


def plot_samples(samples: Iterable[Sample], classes: Classes, display: Callable[[Pixels], Pixels | None]) -> Figure:
    """A picture stands beside its overlay, and a volume takes a row of slices. `display` undoes the normalisation."""
    names = classes.names
    palette = np.c_[np.array([*classes.colors, (255, 255, 255)]) / 255, np.full(len(names) + 1, _OPACITY)]
    palette[0, 3] *= names[0] != "background"

    views: list[tuple[Pixels, Pixels | None, str]] = []
    present, are_volumes = set[int](), False
    for name, full, labels in samples:
        stride, are_volumes = math.ceil(max(full.shape[-2:]) / _LONGEST), full.ndim == 4
        image, mask = full[..., ::stride, ::stride].cpu().float().numpy(), None
        if labels is not None:
            mask = labels[..., ::stride, ::stride].cpu().clamp(max=len(names)).numpy()
            present.update(np.flatnonzero(np.bincount(mask.reshape(-1))).tolist())
        if are_volumes:
            for z in ((np.arange(_SLICES) + 0.5) * image.shape[1] / _SLICES).astype(int):
                colors = None if mask is None else _overlay(palette, mask[z])
                views.append((_stretched(image[:1, z]), colors, f"{name}, slice {z}"))
        else:
            picture = true if (true := display(image)) is not None else _stretched(image)
            views.append((picture, None, name.rpartition("/")[2]))
            views += [] if mask is None else [(picture, _overlay(palette, mask), "")]

    aspect = min(max(float(np.median([view[0].shape[1] / view[0].shape[0] for view in views])), 0.5), 6.0)
    columns = min(_SLICES if are_volumes else 2 if aspect > 3 else 4, len(views))
    width = 2.2 * math.sqrt(aspect)
    figure, axes = panels(math.ceil(len(views) / columns), columns, width, width / aspect + 0.25)
    for panel, view in zip(axes, views, strict=False):
        _draw(panel, *view)
    if present:
        shown, names = sorted(present)[:_MOST_NAMES], [*names, "not scored"]
        handles = [Patch(facecolor=palette[k, :3] if palette[k, 3] else "none", edgecolor="grey") for k in shown]
        if shown[-1] == len(palette) - 1:
            handles[-1].set(hatch="//////", edgecolor="black")
        legend = figure.legend(
            handles, [""] * len(shown), loc="outside lower center", ncols=2 * columns, fontsize=7, frameon=False
        )
        for text, k in zip(legend.get_texts(), shown, strict=True):
            text.set(text=names[k], **PLAIN_TEXT)
    return figure
