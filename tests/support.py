"""What the tests of the shared machinery train on and train with."""

import itertools
import resource
import time
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image

from datamodules.core.loader.job import Batcher, Job
from datamodules.core.module import DataModule
from datamodules.core.schema import Count, datamodule
from datamodules.core.source import Source
from datamodules.core.tensors import tensors_in
from datamodules.errors import DataError


class Numbers(Source):
    def __init__(self, count, module):
        self.count, self.unreadable, self.crashes, self.delay = count, module.unreadable, module.crashes, module.delay

    def __len__(self):
        return self.count


class NumbersJob(Job):
    def fill(self, rows):
        source = self._batcher.source
        time.sleep(source.delay)
        for index in self.indices[rows].tolist():
            if index in source.unreadable:
                raise DataError(f"{source.name(index)} is damaged")
            if index in source.crashes:
                raise ZeroDivisionError("a bug in a source")

    def batch(self):
        return torch.from_numpy(np.stack([self.indices, self.step.draws(0).below(1 << 30)], axis=1)[self.kept])


class NumbersBatcher(Batcher):
    def start(self, step):
        return NumbersJob(self, step)


@datamodule
class NumbersDataModule(DataModule):
    """Each sample is its own index and a random draw, which stands for its augmentation."""

    data_dir: str = "."
    batch_size: Count = 2
    train_size: int = 12
    val_size: int = 5
    unreadable: tuple[int, ...] = ()
    crashes: tuple[int, ...] = ()
    delay: float = 0.0003
    """Enough to be worth a thread."""

    def build_source(self, split):
        return Numbers(self.train_size if split == "train" else self.val_size, self)

    def build_batcher(self, source, split, backend, device, workers):
        return NumbersBatcher(source, training=split == "train", skip_errors=self.on_error == "skip")


class Recorder(LightningModule):
    """Keeps every batch that it is given."""

    def __init__(self, asks_for_length=False):
        super().__init__()
        self.layer, self.asks_for_length = torch.nn.BatchNorm1d(1), asks_for_length
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(listed(batch))
        return self.layer(torch.rand(2, 1, device=self.device)).sum()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1].append(listed(batch))

    def configure_optimizers(self):
        if self.asks_for_length:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SaveEverywhere(Callback):
    """Saves a checkpoint at each of `hooks`, and notes how many batches had been trained on by then."""

    def __init__(self, folder, *hooks):
        self.saved = []

        def saver(hook):
            def save(trainer, model, *_, **__):
                if not trainer.sanity_checking:
                    trainer.save_checkpoint(path := folder / f"{len(self.saved)}-{hook}.ckpt")
                    self.saved.append((path, len(model.trained)))

            return save

        for hook in hooks:
            setattr(self, hook, saver(hook))


def listed(batch):
    leaves = [leaf.tolist() for leaf in tensors_in(batch)]
    return leaves[0] if len(leaves) == 1 else leaves


def quiet_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    return Trainer(enable_model_summary=False, **quiet | options)


def indices_of(batches):
    return [int(row[0]) for batch in batches for row in batch]


def same(first, second):
    """Whether two batches, or lists of batches, are equal bit for bit."""
    first, second = tensors_in(first), tensors_in(second)
    return len(first) == len(second) > 0 and all(
        torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True)
    )


def smooth_picture(seed, height, width):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_photographs(folder, count=12, endings=(".jpg", ".png")):
    """Two classes of small pictures of many sizes, the same in `train` and `val`."""
    for split in ("train", "val"):
        for number in range(count):
            path = folder / split / "ab"[number * 2 // count] / f"{number:03}{endings[number % len(endings)]}"
            path.parent.mkdir(parents=True, exist_ok=True)
            smooth_picture(number, 40 + number % 7 * 5, 64 - number % 5 * 6).save(path)
    return folder


@contextmanager
def full_disk():
    """No file can grow beyond a few bytes. Use `capsys` with it, since pytest otherwise captures output in a file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def first_batches(loader, count=3):
    return list(itertools.islice(loader, count))


def index_of(batch):
    return (batch["index"] if isinstance(batch, dict) else batch[-1]).tolist()
