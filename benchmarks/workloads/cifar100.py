"""CIFAR-100 training, with CIFAR-10's recipe."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.contenders import Ours
from benchmarks.workloads.cifar10 import BATCH, cropped_in_torchvision


def generate(folder: Path) -> None:
    """Noise at the real size, in the binary format."""
    random = np.random.default_rng(0)
    for name, count in (("train", 50_000), ("test", 10_000)):
        rows = random.integers(0, 256, (count, 3074), np.uint8)
        rows[:, :2] %= np.array([20, 100], np.uint8)
        rows.tofile(folder / f"{name}.bin")
    (folder / "fine_label_names.txt").write_text("\n".join(map(str, range(100))))


OURS = {f"ours, cache {cache}": Ours("cifar100", cache, batch_size=BATCH, val_fraction=0) for cache in ("warm", "off")}
PEERS = {"torchvision": partial(cropped_in_torchvision, "cifar100")}
