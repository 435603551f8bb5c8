"""Drawing a batch of images under their classes' names."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure

from datamodules.core.display.figure import PLAIN_TEXT, panels
from datamodules.imaging.augment.recipe import Normalization
from datamodules.imaging.labelled.classes import UNLABELLED, Task
from datamodules.imaging.source import Pixels

_COLUMNS = 8


def _caption(names: Sequence[str], label: int, target: torch.Tensor) -> str:
    def name(number: int) -> str:
        return textwrap.fill(names[number] if number < len(names) else str(number), 20, max_lines=2)

    if label == UNLABELLED:
        return ""
    if not target.is_floating_point() or not target.ndim or target.max() == 1:
        return name(label)
    shares, numbers = target.topk(min(2, len(target)))
    mixed = [(share, n) for share, n in zip(shares.tolist(), numbers.tolist(), strict=True) if share > target.min()]
    return "\n".join(f"{name(number)} {share:.0%}" for share, number in mixed)


def captions(task: Task, names: Sequence[str], labels: list[int], targets: torch.Tensor) -> list[str]:
    if task == "multiclass":
        return [_caption(names, label, target) for label, target in zip(labels, targets, strict=True)]
    rows = [zip(names, row, strict=False) for row in targets.reshape(len(targets), -1).tolist()]
    if task == "regression":
        parts = [[f"{name} {value:.4g}" for name, value in row if not np.isnan(value)] for row in rows]
    else:
        parts = [[name for name, value in row if value >= 0.5] for row in rows]
    return [textwrap.fill(", ".join(part), 20, max_lines=2) for part in parts]


def _bands_in_grid(picture: Pixels) -> Pixels:
    """Each band of an (H, W, C) picture in grey, row by row."""
    bands = list(np.moveaxis(picture, 2, 0))
    abreast = math.ceil(math.sqrt(len(bands)))
    bands += [np.ones_like(bands[0])] * (-len(bands) % abreast)
    return np.block([bands[start : start + abreast] for start in range(0, len(bands), abreast)])


def plot_views(views: Sequence[torch.Tensor], titles: list[str], normalization: Normalization | None) -> Figure:
    """Each sample's views side by side. Without a `normalization` to undo, values are stretched to be visible."""
    abreast = max(min(_COLUMNS // len(views), len(titles)), 1)
    figure, axes = panels(-(-len(titles) // abreast), abreast * len(views), 1.6, 1.95)
    for number, view in enumerate(views):
        values = view.float().cpu().numpy()
        if normalization is not None:
            pictures = [normalization.undo(picture) for picture in values]
        else:
            pictures = list(np.moveaxis(values - values.min(), 1, -1) / (np.ptp(values) or 1))
        for panel, picture in zip(axes[number :: len(views)], pictures, strict=False):
            shown = picture if picture.shape[2] == 3 else _bands_in_grid(picture)
            panel.imshow(shown.clip(0, 1), cmap="gray", vmin=0, vmax=1)
    for panel, title in zip(axes[:: len(views)], titles, strict=False):
        panel.set_title(title, fontsize=9, **PLAIN_TEXT)
    return figure
