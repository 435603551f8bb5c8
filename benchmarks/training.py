"""How much of a GPU's rate each loader keeps inside `Trainer.fit`, beside a batch that is already on the GPU."""

import argparse
import importlib
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

import datamodules
from benchmarks.contenders import warmed

_WARM_UP = 15


def _resnet50(module: Any) -> LightningModule:
    from datamodules.models.classifier import Classifier

    return Classifier(module.num_classes, arch="resnet50")


def _unet(module: Any) -> LightningModule:
    from datamodules.models.unet import UNet

    return UNet(module.num_classes, width=64, depth=4)


def _simclr(module: Any) -> LightningModule:
    from datamodules.models.simclr import SimCLR

    return SimCLR(num_classes=module.num_classes, arch="resnet50")


# By workload: the model, and our module's settings for the batches of that workload's torchvision peer.
SETUPS: dict[str, tuple[Callable[[Any], LightningModule], dict[str, Any]]] = {
    "imagenet": (_resnet50, {"batch_size": 256, "val_fraction": 0}),
    "cityscapes": (_unet, {"batch_size": 8, "crop_shape": None, "scale_range": None, "color_jitter": 0}),
    "simclr": (_simclr, {"batch_size": 128, "val_fraction": 0}),
}


class _Stopwatch(Callback):
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in (_WARM_UP, trainer.max_steps):
            torch.cuda.synchronize()
            self.seconds = time.perf_counter() - getattr(self, "seconds", 0.0)


def _steps_per_second(model: LightningModule, batches: Iterable[Any], steps: int) -> float:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed", "benchmark": True, **quiet}
    Trainer(max_steps=_WARM_UP + steps, callbacks=[watch := _Stopwatch()], **options).fit(model, batches)
    getattr(batches, "close", lambda: None)()
    return steps / watch.seconds


def run(name: str, data: Path | None, rounds: int, steps: int) -> None:
    workload, (make_model, settings) = importlib.import_module(f"benchmarks.workloads.{name}"), SETUPS[name]
    with tempfile.TemporaryDirectory() as scratch:
        if data is None:
            (data := Path(scratch, "data")).mkdir()
            workload.generate(data)
        warm = datamodules.create(name, data_dir=data, cache_dir=scratch, **settings)
        off = datamodules.create(name, data_dir=data, use_worker_cache=False, **settings)
        resident = next(iter(warmed(warm).to("cuda")))
        contenders = {
            "resident batch": lambda: DataLoader([resident] * len(warm.train_dataloader()), batch_size=None),
            "ours, cache warm": warm.train_dataloader,
            "ours, cache off": off.train_dataloader,
            "torchvision": lambda: workload.PEERS["torchvision"](
                data, None, batch_size=warm.batch_size, pin_memory=True
            ),
        }
        model = make_model(warm).to(memory_format=torch.channels_last)
        rates: dict[str, list[float]] = {contender: [] for contender in contenders}
        for _ in range(rounds):
            for contender, batches in contenders.items():
                rates[contender].append(warm.batch_size * _steps_per_second(model, batches(), steps))
    print(f"| {name}, {type(model).__name__} | Samples/s | Range | Share of resident |\n| --- | --: | --: | --: |")
    for contender, found in rates.items():
        rate, best = statistics.median(found), statistics.median(rates["resident batch"])
        print(f"| {contender} | {rate:,.0f} | {min(found):,.0f} to {max(found):,.0f} | {rate / best:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SETUPS), metavar="NAME[=DIR]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for name, _, data in (entry.partition("=") for entry in options.workloads):
        run(name, Path(data).absolute() if data else None, options.rounds, options.steps)


if __name__ == "__main__":
    main()
