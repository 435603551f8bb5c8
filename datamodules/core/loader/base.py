"""The iterable that every `*_dataloader()` returns. `loader.py` extends it with epochs and resuming."""

import logging
import operator
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Self

import torch

from datamodules.core.loader.dataset import Samples
from datamodules.core.loader.lightning import training_epoch, unloaded_states
from datamodules.core.loader.placement import Placement, current_placement
from datamodules.core.loader.spec import LoaderSpec
from datamodules.core.loader.state import Cursor
from datamodules.core.order.steps import Order
from datamodules.core.source import Source
from datamodules.core.splits.saved import SavedSplits
from datamodules.core.tensors import map_tensors
from datamodules.core.workers.engine import Engine
from datamodules.errors import ConfigError

log = logging.getLogger("datamodules")


def _no_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty((0, *tensor.shape[1:]))


def whole_number(name: str, value: Any) -> int:
    """As Python's own type. A state that held NumPy's would not load with `weights_only=True`."""
    try:
        return operator.index(value)
    except TypeError:
        raise ConfigError(f"{name} has {value!r}: it should be a whole number.") from None


class Loader:
    """This rank's batches of one split, in order and each sample once.

    It is not a `DataLoader`, which Lightning would shard a second time. Ranks and device are those of the Trainer that
    iterates it, or else of `torch.distributed`, unless `shard` and `to` say otherwise.
    """

    def __init__(self, spec: LoaderSpec) -> None:
        self._spec, self._split = spec, spec.split
        self._chosen: dict[str, Any] = {}
        self._engine: Engine | None = None
        self._dataset = Samples(spec)
        self.skipped = dict(self._source.skipped)
        """With `on_error="skip"`: the name and cause of each unreadable record that this rank has met."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_engine": None}

    def __len__(self) -> int:
        return self._order(self._placement()).most_steps

    def __iter__(self) -> Iterator[Any]:
        # A generator does nothing before its first `next`: Lightning calls `iter` before it has restored its progress.
        placement = self._placement()
        order, epoch = self._order(placement), training_epoch()
        jobs = self._engine_for(placement).run(order, 0, epoch, 0, look_ahead=False)
        delivered, empty = 0, None
        with closing(jobs):
            for number, job in enumerate(jobs, 1):
                self._report(job.skipped)
                # A batch with nothing readable is passed over, unless that would leave no batch at all.
                if job.kept.any() or (number == len(order) and not delivered):
                    batches = [job.batch()]  # Given away below: while this waits, it must not keep a buffer in use.
                    if order.ranks > 1 and not delivered:
                        empty = map_tensors(_no_rows, batches[0])
                    delivered += 1
                    yield batches.pop()
        # A sharded model's forward pass waits for every rank, so none may finish early.
        for _ in range(delivered, order.most_steps if order.ranks > 1 else 0):
            yield map_tensors(_no_rows, empty)

    @property
    def _source(self) -> Source:
        return self._spec.source()

    @property
    def dataset(self) -> Samples:
        if self._dataset.source is not self._source:
            self._dataset = Samples(self._spec)
        return self._dataset

    @property
    def batch_size(self) -> int:
        """Samples in a full batch on this rank."""
        return self._order(self._placement()).batch_size

    def shard(self, rank: int, ranks: int) -> Self:
        """Serve `rank` of `ranks` data-parallel ranks. All of them then need the same seed and the same files."""
        rank, ranks = whole_number("rank", rank), whole_number("ranks", ranks)
        if not 0 <= rank < ranks:
            raise ConfigError(f"rank must be from 0 to {ranks - 1}, not {rank}.")
        self._chosen |= {"rank": rank, "ranks": ranks}
        return self

    def to(self, device: torch.device | str | int) -> Self:
        """Deliver batches on the CPU or on a CUDA device, in a loop without a Trainer."""
        device = torch.device(device)
        if device.type not in {"cpu", "cuda"}:
            raise ConfigError(f"A loader delivers to 'cpu' or 'cuda'. Move batches to '{device}' in your loop.")
        unnumbered = device.type == "cuda" and device.index is None
        self._chosen["device"] = torch.device("cuda", torch.cuda.current_device()) if unnumbered else device
        return self

    def close(self) -> None:
        """Stop the workers and finish writing the cache. Iterating again starts them again."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def _placement(self) -> Placement:
        return current_placement()._replace(**self._chosen)

    def _order(self, placement: Placement) -> Order:
        self._follow_checkpoint()
        return self._spec.order(self._source, self._split, placement)

    def _follow_checkpoint(self) -> None:
        """Lightning measures a loader, and may validate, before it loads the checkpoint's loader states."""
        if self._split == "val" and len(states := unloaded_states()) == 1:
            self._take_splits(states[0], training=False)

    def _take_splits(self, state: dict[str, Any], *, training: bool) -> None:
        if "version" in state and "layout" in state and (layout := Cursor.from_state(state).layout) is not None:
            if state["version"] == 1:
                self._spec.continue_splits(SavedSplits(rules=1, fingerprint=layout.data).to_state(), training)
            elif state["splits"] is not None:
                self._spec.continue_splits(state["splits"], training)

    def _engine_for(self, placement: Placement) -> Engine:
        if self._engine is None or not self._engine.serves(self._source, placement):
            self.close()
            self._engine = Engine(self._spec, self._source, placement)
        return self._engine

    def _report(self, skipped: dict[str, str]) -> None:
        for name, cause in skipped.items():
            if name not in self.skipped:
                self.skipped[name] = cause
                log.warning("Skipped an unreadable %s record (%d so far): %s", self._split, len(self.skipped), cause)
