"""Saving a language model's predictions."""

import heapq
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.errors import ConfigError
from datamodules.language.source import TokenSource
from datamodules.language.tokenizer import Tokenizer


class PredictionWriter(Callback):
    """Writes `predictions.jsonl`: for each sample, in order, its name and its row of what `predict_step` returns.

    That is a dict of tensors, or one tensor. A `next_id` is also given as text.
    """

    def __init__(self, folder: Path, source: TokenSource, tokenizer: Tokenizer | None) -> None:
        self._folder, self._source, self._tokenizer = folder, source, tokenizer

    def _part(self, rank: int) -> Path:
        return self._folder / f".rank{rank}.jsonl"

    def on_predict_start(self, trainer: Trainer, model: LightningModule) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._part(trainer.global_rank).write_text("")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        model: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        outputs = outputs if isinstance(outputs, dict) else {"prediction": outputs}
        if not all(getattr(values, "shape", ())[:1] == batch["index"].shape for values in outputs.values()):
            raise ConfigError("predict_step must return a tensor, or a dict of them, with a row for each sample.")
        columns = {name: values.tolist() for name, values in outputs.items()}
        with self._part(trainer.global_rank).open("a", encoding="utf-8") as file:
            for row, index in enumerate(batch["index"].tolist()):
                if index < 0:
                    continue
                line = {"index": index, "name": self._source.name(index)} | {k: v[row] for k, v in columns.items()}
                if self._tokenizer is not None and "next_id" in line:
                    line["next_text"] = self._tokenizer.decode([columns["next_id"][row]])
                file.write(json.dumps(line) + "\n")

    def on_predict_end(self, trainer: Trainer, model: LightningModule) -> None:
        trainer.strategy.barrier()
        if not trainer.is_global_zero:
            return
        parts = [self._part(rank) for rank in range(trainer.world_size)]
        with ExitStack() as stack, (self._folder / "predictions.jsonl").open("w", encoding="utf-8") as merged:
            files = [stack.enter_context(part.open(encoding="utf-8")) for part in parts]
            merged.writelines(heapq.merge(*files, key=lambda line: json.loads(line)["index"]))
        for part in parts:
            part.unlink()
