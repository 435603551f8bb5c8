"""Making batches of tokens, on either backend."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from datamodules.core.loader.job import Job
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices
from datamodules.core.order.steps import Step
from datamodules.core.runtime.dali import Runner, placed
from datamodules.core.runtime.lru import OPEN_FILES
from datamodules.core.runtime.transfer import Transfer
from datamodules.core.tensors import map_tensors
from datamodules.core.workers.global_rng import borrowed_generators, seed_generators
from datamodules.core.workers.read_ahead import ReadingBatcher
from datamodules.errors import DataError
from datamodules.language.batch.collate import IGNORED, WEIGHTED, Planes, blank, document_edges, plane_names
from datamodules.language.batch.records import Records
from datamodules.language.source import TokenSource


class Format(NamedTuple):
    """What a batch holds."""

    modelzoo: bool
    with_index: bool
    pad_id: int
    vocab_size: int | None
    """Ids are checked against this."""
    pad_last: bool
    """Whether short batches are filled with blank rows."""
    short_sequence_prob: float
    map_fn: Callable[..., Any] | None
    float_dtype: torch.dtype | None
    """What the floating-point results of `map_fn` are cast to."""


def _graph(planes: int) -> Any:
    from nvidia.dali import fn  # noqa: PLC0415

    return tuple(placed(fn.external_source(name=str(plane))) for plane in range(planes))


class TokenBatcher(ReadingBatcher):
    source: TokenSource

    def __init__(self, source: TokenSource, form: Format, transfer: Transfer, *, dali: bool, **policy: bool) -> None:
        super().__init__(source, **policy)
        self.form, self.transfer = form, transfer
        self.names = plane_names(packed=source.packed, masked=form.modelzoo)
        self.runner = Runner(partial(_graph, len(self.names)), 1, transfer) if dali else None
        self.separates_documents = source.packed and not form.modelzoo
        self.reads_ahead = not (dali or transfer.cuda or form.map_fn)

    @property
    def fewest_rows(self) -> int:
        return self.batch_size * self.form.pad_last

    def start(self, step: Step) -> Job:
        return TokenJob(self, step) if self.form.map_fn is None else MappedJob(self, step)

    def read(self, indices: Indices) -> Records:
        return self.source.read(indices)

    def start_from(self, step: Step, records: Records, first: int) -> Job:
        return TokenJob(self, step, (records, first))

    def close(self) -> None:
        OPEN_FILES.clear()


class TokenJob(Job):
    _batcher: TokenBatcher

    def __init__(self, batcher: TokenBatcher, step: Step, ahead: tuple[Records, int] | None = None) -> None:
        super().__init__(batcher, step)
        self._ahead = ahead
        source = batcher.source
        width = source.sequence_length if batcher.skip_errors else source.width(self.indices)  # For any substitute.
        shape = len(batcher.names), source.views * max(len(self), batcher.fewest_rows), width
        self._planes = batcher.transfer.allocate(shape, np.int32 if batcher.form.modelzoo else np.int64)
        self.nbytes = self._planes.nbytes

    def fill(self, rows: slice) -> None:
        source, form, indices = self._batcher.source, self._batcher.form, self.indices[rows]
        records, first = self._ahead or (source.read(indices), 0)
        self._ahead = None  # Substitutes are read anew.
        highest = records.place(first, form.pad_id, np.arange(rows.start, rows.stop), self._planes)
        if (top := highest.item(worst := highest.argmax())) >= (form.vocab_size or 1 << 31):
            if top == WEIGHTED:
                raise DataError(
                    f"{source.name(indices.item(worst))} has loss weights other than 0 and 1, which `labels` cannot "
                    "hold. Set batch_format=modelzoo, which gives them as attention_mask."
                )
            raise DataError(
                f"{source.name(indices.item(worst))} has the token id {top - (top >> 63 << 64):,}, which is outside "
                f"the vocabulary{f' of {form.vocab_size:,}' if form.vocab_size else ''}. Check vocab_size and the "
                "type that the tokens were written in."
            )
        if form.short_sequence_prob and source.sequence_length > 2:
            self._shorten(rows)

    def _shorten(self, rows: slice) -> None:
        source, form, draws = self._batcher.source, self._batcher.form, self.step.draws("short", rows)
        chosen, lengths = draws.chance(form.short_sequence_prob), 1 + draws.below(source.sequence_length - 2)
        for row, length in zip((rows.start + np.flatnonzero(chosen)).tolist(), lengths[chosen].tolist(), strict=True):
            blank(self._planes, row, form.pad_id, length)
            if source.packed:
                spans = self._planes[2, row, :length]
                np.minimum(spans, np.arange(length)[::-1], out=spans)

    def stage(self) -> None:
        batcher, indices = self._batcher, self.indices[self.kept] if self.skipped else self.indices
        rows, planes = max(len(indices), batcher.fewest_rows), self._planes
        if self.skipped or rows > len(indices) or not batcher.source.fixed_width:
            planes = self._final_rows(indices, rows)
        arrays = list(planes)
        if batcher.runner is None or not rows:
            self._tensors = batcher.transfer.upload(*arrays)
        else:
            self._tensors = batcher.runner(planes.shape[1], {str(plane): array for plane, array in enumerate(arrays)})
        if batcher.form.with_index:
            positions = np.full(rows, -1)
            positions[: len(indices)] = indices + batcher.source.first_index
            self._tensors += batcher.transfer.upload(positions)
        if batcher.separates_documents:
            numbers, edges, self._longest = document_edges(arrays[3])
            self._documents = batcher.transfer.upload(numbers, edges)

    def _final_rows(self, indices: Indices, rows: int) -> Planes:
        """Without the samples that were left out, with rows of padding, and no wider than need be."""
        source, planes = self._batcher.source, self._planes
        by_view = planes.reshape(len(planes), source.views, -1, planes.shape[2])
        if len(indices) < len(self):
            by_view[:, :, : len(indices)] = by_view[:, :, : len(self)][:, :, self.kept]
        for view in range(source.views * (rows > len(indices))):
            blank(by_view[:, view], slice(len(indices), rows), self._batcher.form.pad_id)
        width = source.width(indices)
        return np.ascontiguousarray(by_view[:, :, :rows, :width]).reshape(len(planes), source.views * rows, width)

    def batch(self) -> dict[str, Any]:
        batcher = self._batcher
        batcher.transfer.claim(*self._tensors)
        batch: dict[str, Any] = dict(zip((*batcher.names, "index"), self._tensors, strict=False))
        if not batcher.source.labelled:
            return {name: batch[name] for name in ("input_ids", "index") if name in batch}
        if not batcher.form.modelzoo:
            batch["shift_labels"] = batch["labels"]
        batch |= self._for_transformers() if batcher.separates_documents else {}
        return self._as_pairs(batch) if batcher.source.views == 2 else batch

    def _as_pairs(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Adds TRL's `completion_mask`, which marks the scored tokens where they stand in `input_ids`."""
        scored = batch["attention_mask"] if self._batcher.form.modelzoo else batch["labels"] != IGNORED
        batch["completion_mask"] = scored.roll(1, dims=1).to(batch["labels"].dtype)
        if self._batcher.batch_size:
            return batch
        # A sample of a `Dataset` is what lies along the first axis, so that must count pairs.
        by_row = [name for name, value in batch.items() if getattr(value, "ndim", 0) == 2]
        return batch | {name: torch.stack(batch[name].chunk(2), dim=1) for name in by_row}

    def _for_transformers(self) -> dict[str, Any]:
        """What keeps documents apart in a Transformers model. With a cache, it ignores where `position_ids` restart."""
        self._batcher.transfer.claim(*self._documents)
        numbers, edges = self._documents
        arguments = {"use_cache": False, "seq_idx": numbers}
        if not self._batcher.batch_size:  # A lone sample of a `Dataset`, to which a batch's edges mean nothing.
            return arguments
        lengths = {"max_length_q": self._longest, "max_length_k": self._longest}
        return arguments | {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges} | lengths


class MappedJob(Job):
    """Stored samples, through the user's `dataset_map_fn`."""

    _batcher: TokenBatcher

    def __init__(self, batcher: TokenBatcher, step: Step) -> None:
        super().__init__(batcher, step)
        self._samples: dict[int, Any] = {}

    def fill(self, rows: slice) -> None:
        source, form, step = self._batcher.source, self._batcher.form, self.step
        assert form.map_fn is not None
        with borrowed_generators():
            for row in range(rows.start, rows.stop):
                stored = source.stored(index := self.indices.item(row))
                seed_generators(key(step.seed, step.epoch, "map", step.positions.item(row)))
                # torch has few operations for wide unsigned types.
                sample = form.map_fn(stored.astype(np.int32) if stored.dtype.kind == "u" else stored)
                self._samples[row] = {**sample, "index": index + source.first_index} if form.with_index else sample

    def batch(self) -> Any:
        samples = [self._samples[row] for row in np.flatnonzero(self.kept).tolist()]
        return map_tensors(self._finished, default_collate(samples)) if samples else {}

    def _finished(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self._batcher.form.float_dtype if tensor.is_floating_point() else None
        return tensor.to(self._batcher.transfer.device, dtype, non_blocking=True)
