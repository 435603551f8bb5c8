"""MNIST training: normalisation alone, as float32 (128, 1, 28, 28)."""

import struct
from pathlib import Path

import numpy as np

from benchmarks.contenders import Ours
from benchmarks.workloads.cifar10 import BATCH, in_torchvision


def generate(folder: Path) -> None:
    """Noise at the real size."""
    random = np.random.default_rng(0)
    for half, count in (("train", 60_000), ("t10k", 10_000)):
        images, labels = random.integers(0, 256, (count, 28, 28), np.uint8), random.integers(0, 10, count, np.uint8)
        (folder / f"{half}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, *images.shape) + images.tobytes())
        (folder / f"{half}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels.tobytes())


OURS = {f"ours, cache {cache}": Ours("mnist", cache, batch_size=BATCH, val_fraction=0) for cache in ("warm", "off")}
PEERS = {"torchvision": lambda data, scratch: in_torchvision("mnist", data)}
