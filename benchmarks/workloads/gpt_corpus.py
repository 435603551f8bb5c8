"""A corpus of uint16 tokens in `train.bin`, shuffled, as int64 `input_ids` and `labels` of (64, 2048)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.contenders import Ours, stock
from benchmarks.workloads.gpt_hdf5 import BATCH, LENGTH, zipf_tokens

_SETTINGS = {"batch_size": BATCH, "val_fraction": 0, "max_sequence_length": LENGTH, "token_dtype": "uint16"}


def generate(folder: Path) -> None:
    """200 million tokens."""
    np.tile(zipf_tokens(np.random.default_rng(0), 10_000_000), 20).tofile(folder / "train.bin")


class _Rows(Dataset[Any]):
    def __init__(self, path: Path) -> None:
        self._path, self._tokens = path, None

    def __len__(self) -> int:
        return (self._path.stat().st_size // 2 - 1) // LENGTH

    def __getitem__(self, index: int) -> Any:
        if self._tokens is None:
            self._tokens = np.asarray(np.memmap(self._path, np.uint16, "r"))
        row = torch.from_numpy(self._tokens[index * LENGTH : (index + 1) * LENGTH + 1].astype(np.int64))
        return {"input_ids": row[:-1], "labels": row[1:]}


def _memory_map(data: Path, scratch: Path, **options: Any) -> Iterator[Any]:
    # Having freed a large block, glibc keeps smaller ones. Otherwise page faults halve the rate of some runs.
    np.empty(30 << 20, np.uint8)
    return stock(_Rows(data / "train.bin"), BATCH, **options)


OURS = {
    "ours": Ours("gpt_hdf5", "off", **_SETTINGS),
    "ours, backend=dali": Ours("gpt_hdf5", "off", backend="dali", **_SETTINGS),
}
# Rows this cheap may cost more to send between processes than to read, so both ways are timed.
PEERS = {
    "memory map": _memory_map,
    "memory map, no workers": partial(_memory_map, num_workers=0, persistent_workers=False),
}
