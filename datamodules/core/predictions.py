"""The callback that every family saves predictions with."""

import csv
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.core.loader.placement import current_placement
from datamodules.core.loader.spec import LoaderSpec

# Where semicolons or tabs separate cells, what follows one could be a formula. Quotes also mark `001` as text.
_NOT_PLAIN_TEXT = re.compile(r"[;\t]|^[\d.][\d.,:/eE+-]*$")


def as_text(cell: object) -> object:
    """A cell, with an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        plain, quoted = csv.writer(file), csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row in chain([header], rows):
            needs_quotes = any(isinstance(cell, str) and _NOT_PLAIN_TEXT.search(cell) for cell in row)
            (quoted if needs_quotes else plain).writerow(map(as_text, row))


class PredictionWriter(Callback):
    """Matches `predict_step`'s results with their samples, and saves them on rank 0. Ranks need not share a disk."""

    def __init__(self, spec: LoaderSpec, folder: Path) -> None:
        self.folder, self.source, self._spec = folder, spec.source(), spec
        self._batches: Iterator[list[int]] = iter(())
        self._results: dict[int, Any] = {}

    @abstractmethod
    def rows(self, outputs: Any, batch: Any, count: int) -> Sequence[Any]:
        """What is kept of each of a batch's `count` samples."""

    @abstractmethod
    def write(self, results: dict[int, Any]) -> None:
        """Save every sample's row, given by its index and in order."""

    def _delivered(self, trainer: Trainer) -> Iterator[list[int]]:
        """Each batch's samples on this rank, so that batches need no index. It is read once skips are known."""
        for step in self._spec.order(self.source, "predict", current_placement()).steps(0, 0):
            skipped = getattr(trainer.predict_dataloaders, "skipped", {})
            if kept := [
                index for index in step.indices.tolist() if not skipped or self.source.name(index) not in skipped
            ]:
                yield kept

    def on_predict_start(self, trainer: Trainer, model: LightningModule) -> None:
        self._batches, self._results = self._delivered(trainer), {}

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        model: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        indices = next(self._batches, [])
        self._results.update(zip(indices, self.rows(outputs, batch, len(indices)), strict=True))

    def on_predict_end(self, trainer: Trainer, model: LightningModule) -> None:
        own, self._results, self._batches = self._results, {}, iter(())
        shares: list[Any] = [own] * trainer.world_size
        if trainer.world_size > 1:
            dist.gather_object(own, shares if trainer.is_global_zero else None)
        if trainer.is_global_zero and (results := {index: row for share in shares for index, row in share.items()}):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.write({index: results[index] for index in sorted(results)})
