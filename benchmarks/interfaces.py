"""One image folder through every interface, on pictures and batches from tiny to huge."""

import argparse
import logging
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import datamodules
from benchmarks.contenders import Idle, endless, quiet_trainer, textured, warmed
from benchmarks.timing import sample_count

_SECONDS, _LEAD = 1.5, 0.5


class _Clock:
    """Counts samples after a lead-in, which also empties the prefetch queue."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._began, self._samples, self.rate = 0.0, 0, 0.0

    def enough(self, batch: Any) -> bool:
        now = time.perf_counter()
        self._first = self._first or now
        if not self._began:
            self._began = now if now - self._first > _LEAD else 0.0
            return False
        self._samples += sample_count(batch)
        self.rate = self._samples / (now - self._began)
        return now - self._began > _SECONDS


def in_loop(loader: Any, busy: bool = False) -> float:
    clock = _Clock()
    with closing(loader), closing(endless(loader)) as batches:
        while not clock.enough(next(batches)):
            until = time.perf_counter() + 0.02 * busy
            while time.perf_counter() < until:
                pass
    return clock.rate


class _Timed(Idle):
    def __init__(self) -> None:
        super().__init__()
        self.clock = _Clock()

    def on_train_batch_start(self, batch: Any, _: int) -> None:
        self.trainer.should_stop = self.clock.enough(batch)


def in_fit(module: Any) -> float:
    quiet_trainer(max_epochs=-1).fit(model := _Timed(), module)
    return model.clock.rate


Make = Callable[..., Any]
WAYS: dict[str, Callable[[Make], float]] = {
    "A bare loop": lambda make: in_loop(make().train_dataloader()),
    "`Trainer.fit`": lambda make: in_fit(make()),
    "Evaluation": lambda make: in_loop(make().predict_dataloader()),
    "`use_fast_dataloader=false`": lambda make: in_loop(make(use_fast_dataloader=False).train_dataloader()),
    "`backend=dali`": lambda make: in_loop(make(backend="dali").train_dataloader()),
    "20 ms of Python a batch": lambda make: in_loop(make().train_dataloader(), busy=True),
    "Batches of 1": lambda make: in_loop(make(batch_size=1).train_dataloader()),
    "Batches of 1,024": lambda make: in_loop(make(batch_size=1024, drop_last=False).train_dataloader()),
}


def _generate(folder: Path, height: int, width: int, count: int) -> Path:
    (first := folder / "train" / "0").mkdir(parents=True)
    for number in range(4):
        textured(np.random.default_rng(number), height, width, 2).save(first / f"{number}.jpg", quality=90)
    for label in range(1, count // 4):
        shutil.copytree(first, first.with_name(str(label)))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="photographs in train/<class>/ (default: generated)")
    given = parser.parse_args().data
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        scratch, rates = Path(name), dict[str, list[str]]()
        sets = {
            "32x32": (_generate(scratch / "tiny", 32, 32, 20_000), 32, 256),
            "Photographs": (given or _generate(scratch / "usual", 375, 500, 4000), 224, 256),
            "12 megapixels": (_generate(scratch / "huge", 3000, 4000, 64), 224, 8),
        }
        for data, size, batch in sets.values():
            settings = {"data_dir": data, "image_size": size, "batch_size": batch, "val_fraction": 0}
            settings |= {"cache_dir": scratch / "cache"}
            warmed(datamodules.create("imagenet", **settings)).close()
            for way, measure in WAYS.items():
                makers = (
                    partial(datamodules.create, "imagenet", use_worker_cache=on, **settings) for on in (True, False)
                )
                both = map(measure, makers)
                rates.setdefault(way, []).append(" / ".join(f"{rate:,.0f}" for rate in both))
    print(f"| Samples/s, cache warm / off | {' | '.join(sets)} |\n| --- |{' --: |' * len(sets)}")
    for way, row in rates.items():
        print(f"| {way} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
