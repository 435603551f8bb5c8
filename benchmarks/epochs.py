"""Whole epochs from an empty cache, with default settings, beside the peers and with most of the memory taken."""

import argparse
import importlib
import logging
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

import datamodules
from benchmarks.contenders import Idle, quiet_trainer
from benchmarks.timing import Runner
from datamodules.core.cache.shard import read_tables
from datamodules.core.runtime.limits import free_memory

_ROOM_TO_START = 2.5e9


@contextmanager
def memory_taken(leave: float | None) -> Iterator[None]:
    """Hold all but `leave` bytes of the free memory, in a way that the system cannot take back. Linux only."""
    with ExitStack() as stack:
        if leave is not None:
            stack.callback(os.close, held := os.memfd_create("benchmark"))
            size = 0
            while (spare := int(free_memory() - leave)) > 16 << 20:
                os.posix_fallocate(held, size, more := min(spare, 1 << 30))
                size += more
        yield


def _forget(data: Path) -> None:
    """Drop files from the page cache, where those of a dataset that is larger than memory would not be."""
    for path in filter(Path.is_file, data.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _loop(module: Any, epochs: int) -> list[float]:
    rates = []
    with closing(module.train_dataloader()) as loader:
        for _ in range(epochs):
            began = time.perf_counter()
            rates.append(sum(len(batch[0]) for batch in loader) / (time.perf_counter() - began))
    return rates


def _fit(module: Any, epochs: int) -> list[float]:
    rates = []

    class Clock(Callback):
        def on_train_epoch_start(self, *_: Any) -> None:
            self.began = time.perf_counter()

        def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
            rates.append(trainer.num_training_batches * module.batch_size / (time.perf_counter() - self.began))

    quiet_trainer(max_epochs=epochs, callbacks=[Clock()]).fit(Idle(), module)
    module.teardown("fit")
    return rates


def _cached(folder: Path) -> tuple[int, int]:
    """The records and the bytes in a cache."""
    tables = [read_tables(path) for path in folder.rglob("*.shard")]
    return sum(len(entries) for entries, _, _ in tables), sum(length for _, _, length in tables)


def run(name: str, data: Path, options: argparse.Namespace) -> str:
    workload = importlib.import_module(f"benchmarks.workloads.{name}")
    timed = _fit if options.fit else _loop
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def module(**settings: Any) -> Any:
            return datamodules.create(workload.MODULE, data_dir=data, **workload.SETTINGS | settings)

        peers = {peer: Runner(name, peer, data, scratch) for peer in workload.PEERS if re.search(options.peers, peer)}
        for runner in peers.values():
            stack.callback(runner.stop)
        peers = {peer: runner for peer, runner in peers.items() if runner.missing is None}

        def time_peers() -> None:
            for runner in peers.values():
                runner.round(options.seconds, counted=True)

        _loop(module(cache_dir=scratch / "kernels", overfit_num_batches=2), 2)  # So that no epoch loads the kernels.
        stack.enter_context(memory_taken(options.free and options.free * 1e9))
        free = free_memory()
        time_peers()
        _forget(data)
        (uncached,) = timed(module(use_worker_cache=False), 1)
        _forget(data)
        rates = timed(cached := module(cache_dir=scratch / "cache"), options.epochs)
        time_peers()
        records, size = _cached(scratch / "cache")
    rows = {"ours, cache off": uncached, **{f"ours, epoch {number}": rate for number, rate in enumerate(rates, 1)}}
    bases = {"cache off": uncached} | {peer: statistics.mean(runner.rates) for peer, runner in peers.items()}
    lines = [
        f"{name}: {records:,} of {cached.source('train').record_count:,} records cached, in {size / 1e9:.1f} GB, "
        f"with {free / 1e9:.1f} GB of memory free.\n",
        f"| Loader | Samples/s | {' | '.join(f'x {base}' for base in bases)} |",
        "| --- |" + " --: |" * (1 + len(bases)),
    ]
    for title, rate in (rows | {peer: bases[peer] for peer in peers}).items():
        lines.append(f"| {title} | {rate:,.0f} | {' | '.join(f'{rate / base:.2f}' for base in bases.values())} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.epochs", description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="NAME=DIR", help="imagenet or cityscapes, and its data")
    parser.add_argument("--free", type=float, metavar="GB", help="the memory to leave free (default: all)")
    parser.add_argument("--epochs", type=int, default=5, help="epochs with the cache (default: 5)")
    parser.add_argument("--peers", default="^DALI$", metavar="REGEX", help="the peers to time (default: DALI)")
    parser.add_argument("--seconds", type=float, default=3.0, help="each of a peer's two turns (default: 3)")
    parser.add_argument("--fit", action="store_true", help="inside Trainer.fit, and not in a bare loop")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    with memory_taken(options.free and options.free * 1e9 + _ROOM_TO_START):  # Once, since it is slow.
        for name, _, data in (entry.partition("=") for entry in options.workloads):
            print(run(name, Path(data).absolute(), options), flush=True)


if __name__ == "__main__":
    main()
