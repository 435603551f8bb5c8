"""Ways to start processes, and a model and a callback for the command line's tests to name with `_target_`."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule

ROOT = Path(__file__).parents[2]
NUMBERS = [
    "data._target_=tests.support.NumbersDataModule",
    "model._target_=tests.cli.helpers.Journal",
    f"data.data_dir={Path(__file__).parent}",
    "trainer=cpu",
]


class Journal(LightningModule):
    """Appends each batch to a file of its rank's own, and may signal its own process in the middle of a step."""

    def __init__(self, path: str = "journal", num_classes: int = 0, lr: float = 0.1):
        super().__init__()
        self.layer, self.path, self.lr = torch.nn.Linear(1, 1), path, lr

    def training_step(self, batch):
        file = Path(f"{self.path}{self.global_rank}.txt")
        with file.open("a") as journal:
            journal.write(f"{batch.tolist()}\n")
        when, _, name = os.environ.get("JOURNAL_SIGNAL", "").partition(":")
        if when == str(len(file.read_text().splitlines())) and self.global_rank == self.trainer.world_size - 1:
            if name == "crash":
                raise ZeroDivisionError
            signal.raise_signal(getattr(signal, name))
        return self.layer(batch[:, :1].float()).square().mean() * 1e-3

    def validation_step(self, batch):
        self.log("val/loss", 1.0, batch_size=len(batch), sync_dist=True)

    def predict_step(self, batch):
        return torch.ones(len(batch[0]), 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


class Touch(Callback):
    def __init__(self, path: str):
        self.path = path

    def on_train_end(self, trainer, model):
        Path(self.path).touch()


def journal(name="journal", rank=0):
    return Path(f"{name}{rank}.txt").read_text().splitlines()


def runs():
    return sorted(Path("runs").iterdir(), key=lambda folder: (folder / "config.yaml").stat().st_mtime_ns)


def python(*words, **variables):
    loopback = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    environment = os.environ | loopback | variables
    return subprocess.run(
        [sys.executable, *map(str, words)], env=environment, capture_output=True, text=True, timeout=280
    )


def torchrun(*words):
    """Two processes on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return python(
        "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *words
    )
