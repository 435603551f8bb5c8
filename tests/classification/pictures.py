"""Modules over pictures in memory, whose batches read as 8-bit values."""

import numpy as np
import torch

from datamodules.classification import IndexableDataModule

WHOLE = {"min_area": 1.0, "aspect_ratio": (0.01, 100), "hflip_prob": 0.0, "mean": 0.0, "std": 1 / 255}


def repeated(picture, count, **fields):
    """A module that trains on `count` copies of a picture, in one batch, changed by nothing but `fields`."""
    picture = np.asarray(picture)
    settings = {"image_size": picture.shape[:2], "batch_size": count, "val_fraction": 0, "num_workers": 0}
    settings["aspect_ratio"] = (picture.shape[1] / picture.shape[0],) * 2
    return IndexableDataModule(train=([picture] * count, [0] * count), **WHOLE | settings | fields)


def pixels(module):
    """The first training batch as (B, H, W, C)."""
    return next(iter(module.train_dataloader())).image.permute(0, 2, 3, 1).numpy()


def flat_colors(labels):
    """A small picture for each label, whose every value is ten times that."""
    return torch.tensor(labels, dtype=torch.uint8)[:, None, None, None].expand(-1, 3, 8, 8) * 10, labels
