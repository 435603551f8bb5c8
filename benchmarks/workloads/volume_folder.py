"""CT training on patches: NIfTI files in one orientation, a window, and half of the patches on the foreground.

A batch is float32 (4, 1, 96, 96, 96) and int64 labels.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import CORES, Ours, endless

BATCH, PATCH, WINDOW = 4, (96, 96, 96), (-175, 250)
_SETTINGS = {
    "batch_size": BATCH,
    "crop_shape": PATCH,
    "intensity_window": WINDOW,
    "foreground_prob": 0.5,
    "augment_data": False,
    "val_fraction": 0,
}


def generate(folder: Path) -> None:
    """Four gzipped scans of 320x320x160 voxels, each with one organ."""
    import nibabel

    random, affine = np.random.default_rng(0), np.diag([-1.2, -1.2, 2.0, 1.0])
    for part in ("images", "masks"):
        (folder / part).mkdir()
    for number in range(4):
        mask = np.zeros((320, 320, 160), np.uint8, order="F")
        mask[60 + 20 * number : 150 + 20 * number, 100:180, 50:100] = 1
        image = random.integers(-100, 100, mask.shape[::-1], np.int16).T + np.int16(100) * mask
        for part, array in (("images", image), ("masks", mask)):
            nibabel.save(nibabel.Nifti1Image(array, affine), folder / part / f"{number}.nii.gz")


def _monai(data: Path, scratch: Path, *, threads: bool) -> Iterator[Any]:
    """As MONAI's guide to fast training has it: all fixed work and the foreground's indices cached, and no metadata."""
    from monai import transforms
    from monai.data import CacheDataset, DataLoader, ThreadDataLoader, set_track_meta

    keys = ["image", "label"]
    files = [{"image": path, "label": data / "masks" / path.name} for path in sorted((data / "images").iterdir())]
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.Orientationd(keys, axcodes="RAS"),
        transforms.ScaleIntensityRanged("image", *WINDOW, 0, 1, clip=True),
        transforms.FgBgToIndicesd("label"),
        transforms.EnsureTyped(keys, dtype=[torch.float32, torch.uint8], track_meta=False),
        transforms.RandCropByPosNegLabeld(
            keys,
            "label",
            PATCH,
            num_samples=BATCH,
            fg_indices_key="label_fg_indices",
            bg_indices_key="label_bg_indices",
        ),
        transforms.CastToTyped("label", torch.int64),
    ]
    cached = CacheDataset(files, transforms.Compose(steps), copy_cache=False, progress=False)
    dataset = torch.utils.data.ConcatDataset([cached] * 100)  # So that no epoch ends within a turn.
    set_track_meta(False)
    workers = {"num_workers": 0} if threads else {"num_workers": CORES, "persistent_workers": True}
    loader = (ThreadDataLoader if threads else DataLoader)(dataset, batch_size=1, shuffle=True, **workers)
    return ((batch["image"], batch["label"][:, 0]) for batch in endless(loader))


OURS = {
    "ours, cache warm": Ours("volume_folder", "warm", **_SETTINGS),
    "ours, backend=dali": Ours("volume_folder", "warm", backend="dali", **_SETTINGS),
}
PEERS = {"MONAI, threads": partial(_monai, threads=True), "MONAI, processes": partial(_monai, threads=False)}
