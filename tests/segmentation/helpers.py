"""Small datasets on disk, and what the loaders make of them."""

import numpy as np
import tifffile
import torch
from PIL import Image

import datamodules

RAW = {"normalize_data_method": None, "augment_data": False, "shuffle": False, "drop_last": False}


def module(name, data_dir, **settings):
    """A module whose batches hold the files' own values, in order."""
    return datamodules.create(name, data_dir=data_dir, **RAW | settings)


def everything(dm, split="train"):
    """A whole pass, as one batch."""
    return [torch.cat(parts) for parts in zip(*getattr(dm, f"{split}_dataloader")(), strict=True)]


def names(dm, split):
    dataset = dm.dataset(split)
    return [dataset.name(index) for index in range(len(dataset))]


def noise(*shape, top=256, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif" and isinstance(picture, np.ndarray):
        rgb = {"photometric": "rgb"} if picture.shape[2:] == (3,) else {}
        tifffile.imwrite(path, picture, **rgb | options)
    else:
        (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(path, **options)


def folder_of(root, masks, images=None, ending="png", **settings):
    """A `mask_folder` module that trains on all of these masks."""
    for number, mask in enumerate(masks):
        image = noise(*np.asarray(mask).shape[:2], 3, seed=number) if images is None else images[number]
        save(root / "data" / "images" / f"{number}.{ending}", image)
        save(root / "data" / "masks" / f"{number}.{ending}", mask)
    return module("mask_folder", root / "data", **{"val_fraction": 0} | settings)
