"""GPT samples in gzip HDF5 shards, shuffled, as int64 `input_ids` and `labels` of (64, 2048)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.contenders import Ours, stock

BATCH, LENGTH, VOCABULARY = 64, 2048, 50_257
_SETTINGS = {"batch_size": BATCH, "val_fraction": 0}


def zipf_tokens(random: np.random.Generator, count: int) -> np.ndarray:
    """Ids with the skewed frequencies of words, so that they compress about as text does."""
    return (VOCABULARY ** random.random(count)).astype(np.uint16) - 1


def generate(folder: Path) -> None:
    """Eight shards of 2,000 samples, laid out as ModelZoo's preprocessor does."""
    tokens = zipf_tokens(np.random.default_rng(0), 2000 * LENGTH + 1).astype(np.int32)
    inputs, labels = tokens[:-1].reshape(-1, LENGTH), tokens[1:].reshape(-1, LENGTH)
    with h5py.File(first := folder / "examples_0_0.h5", "w") as file:
        samples = np.stack([inputs, np.ones_like(inputs), labels], axis=1)
        file.create_dataset("data", data=samples, chunks=(1, 3, LENGTH), compression="gzip")
        file.attrs["n_examples"] = len(samples)
    for number in range(1, 8):
        (folder / f"examples_{number}_0.h5").write_bytes(first.read_bytes())


class _Rows(Dataset[Any]):
    """Each worker opens each file once, as h5py's documentation advises."""

    def __init__(self, folder: Path) -> None:
        self._paths, self._open, counts = sorted(folder.glob("*.h5")), {}, []
        for path in self._paths:
            with h5py.File(path) as file:
                counts.append(len(file["data"]))
        self._starts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        file = int(self._starts.searchsorted(index, "right")) - 1
        if file not in self._open:
            self._open[file] = h5py.File(self._paths[file])["data"]
        inputs, mask, labels = self._open[file][index - self._starts[file]].astype(np.int64)[:3]
        return {"input_ids": torch.from_numpy(inputs), "labels": torch.from_numpy(np.where(mask, labels, -100))}


def _h5py(data: Path, scratch: Path, **options: Any) -> Iterator[Any]:
    return stock(_Rows(data), BATCH, **options)


OURS = {
    "ours": Ours("gpt_hdf5", "off", **_SETTINGS),
    "ours, backend=dali": Ours("gpt_hdf5", "off", backend="dali", **_SETTINGS),
}
PEERS = {"h5py": _h5py, "h5py, no workers": partial(_h5py, num_workers=0, persistent_workers=False)}
