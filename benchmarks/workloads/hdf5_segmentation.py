"""ModelZoo's Severstal files in HDF5: 256x256 grey with `bce` labels, mirrored and normalised, in batches of 64.

The peer keeps its files open in each worker.
"""

import functools
import gc
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

import datamodules
from benchmarks.contenders import Ours, stock, textured
from datamodules.segmentation.results.export import write_examples

BATCH, SIDE = 64, 256
_SETTINGS = {"batch_size": BATCH, "loss": "bce"}


def generate(folder: Path) -> None:
    """Four files of 512 examples."""
    random = np.random.default_rng(0)
    images = [np.asarray(textured(random, SIDE, SIDE).convert("L"))[None] for _ in range(64)]
    for number in range(4):
        examples = ((image, (image > 150).astype(np.float32)) for image in images * 8)
        write_examples(folder / f"preprocessed_data-{number}_p0.h5", examples)


_open = functools.cache(h5py.File)


class _Examples(torch.utils.data.Dataset[Any]):
    def __init__(self, data: Path) -> None:
        self.examples = []
        for path in sorted(data.glob("*.h5")):
            with h5py.File(path) as file:
                self.examples += [(path, f"example_{number}") for number in range(file.attrs["n_examples"])]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Any:
        path, name = self.examples[index]
        image, label = (torch.from_numpy(_open(path)[f"{name}/{part}"][()]) for part in ("image", "label"))
        if torch.rand(()) < 0.5:
            image, label = image.flip(-1), label.flip(-1)
        return image.float().div_(127.5).sub_(1), label


def _plain(data: Path, scratch: Path) -> Iterator[Any]:
    return stock(_Examples(data), BATCH)


def _first_epochs(data: Path, scratch: Path) -> Iterator[Any]:
    """A module remembers where it found each example, so every epoch gets a new one."""
    gc.freeze()  # Collecting the last module is then quick.
    while True:
        gc.collect()
        module = datamodules.create("hdf5_segmentation", data_dir=data, use_worker_cache=False, **_SETTINGS)
        with closing(module.train_dataloader()) as loader:
            yield from loader
        del module, loader


OURS = {
    "ours, cache warm": Ours("hdf5_segmentation", "warm", **_SETTINGS),
    "ours, cache off": Ours("hdf5_segmentation", "off", **_SETTINGS),
    "ours, cache off, first epoch": _first_epochs,
    "ours, backend=dali": Ours("hdf5_segmentation", "warm", backend="dali", **_SETTINGS),
}
PEERS = {"DataLoader": _plain}
