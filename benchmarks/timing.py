"""Timing contenders fairly: each in a process of its own, in turn, with the others stopped."""

import importlib
import logging
import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

# Together more than any contender has made or read ahead, so that no work done before a round is counted in it.
_DRAIN_BATCHES, _DRAIN_SECONDS = 12, 0.2


def sample_count(batch: Any) -> int:
    while not hasattr(batch, "shape"):
        batch = next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
    return len(batch)


def _rate(batches: Iterator[Any], seconds: float) -> float:
    drained = time.perf_counter() + _DRAIN_SECONDS
    for _ in range(_DRAIN_BATCHES):
        next(batches)
    while time.perf_counter() < drained:
        next(batches)
    samples, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        samples += sample_count(next(batches))
    return samples / elapsed


def _serve(workload: str, name: str, data: Path, scratch: Path, pipe: Connection) -> None:
    multiprocessing.set_start_method(None, force=True)  # Peers' workers start in the platform's usual way.
    module = importlib.import_module(f"benchmarks.workloads.{workload}")
    logging.disable(logging.INFO)
    try:
        batches = (module.OURS | module.PEERS)[name](data, scratch)
        next(batches)
    except ImportError as error:
        pipe.send(str(error))
        return
    pipe.send(None)
    while True:
        pipe.send(_rate(batches, pipe.recv()))


class Runner:
    """One contender's process. `missing` says why it cannot run, if it cannot."""

    def __init__(self, workload: str, name: str, data: Path, scratch: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(workload, name, data, scratch, theirs))
        self._process.start()
        theirs.close()
        self.rates: list[float] = []
        self.peak_bytes = 0
        self.missing: str | None = self._pipe.recv()
        self._signal("suspend")

    def round(self, seconds: float, *, counted: bool) -> None:
        self._signal("resume")
        self._pipe.send(seconds)
        while not self._pipe.poll(0.5):
            self.peak_bytes = max(self.peak_bytes, self._memory())
        self.rates += [self._pipe.recv()] * counted
        self._signal("suspend")
        os.sync()  # The next contender does not pay for this one's writes.

    def stop(self) -> None:
        self._signal("kill")
        self._process.join()

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            return [process, *process.children(recursive=True)]
        return []

    def _signal(self, action: str) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    def _memory(self) -> int:
        """Resident memory that no file backs, summed over the processes. Mapped files can be paged out."""
        total = 0
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        return total
