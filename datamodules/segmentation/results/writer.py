"""Saving what `Trainer.predict` makes of a split."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer

from datamodules.core.loader.spec import LoaderSpec
from datamodules.core.predictions import PredictionWriter
from datamodules.core.source import Source
from datamodules.errors import ConfigError
from datamodules.imaging.source import Pixels
from datamodules.segmentation.results.stitcher import Stitcher
from datamodules.segmentation.samples.labels import VOID
from datamodules.segmentation.samples.patches import pictures_of

Save = Callable[[Path, Iterable[tuple[str, Pixels]]], None]
Packed = tuple[tuple[int, ...], str, bytes]
_ROUNDING = 1e-5  # A blend of probabilities can come out just above 1.


def _packed(array: Pixels) -> Packed:
    return array.shape, array.dtype.str, zlib.compress(array.tobytes(), 1 if array.dtype.kind == "u" else 0)


def _unpacked(packed: Packed) -> Pixels:
    shape, dtype, content = packed
    return np.frombuffer(bytearray(zlib.decompress(content)), dtype).reshape(shape)


def output_names(pictures: Source) -> list[str]:
    """Each record's name. Several data folders can hold the same one, which then goes in a numbered folder."""
    taken, names = Counter[str](), []
    for name in map(pictures.name, range(len(pictures))):
        taken[name] += 1
        names.append(name if taken[name] == 1 else f"{taken[name]}/{name}")
    return names


class MaskWriter(PredictionWriter):
    """Takes class maps or logits from `predict_step`, and has `save` write a map for each file, at its stored size.

    A single process puts each picture together as its patches arrive. With several ranks, one picture's patches are
    spread over them, so each keeps its own and rank 0 puts them together at the end.
    """

    def __init__(self, spec: LoaderSpec, folder: Path, classes: int, stitcher: Stitcher, save: Save) -> None:
        super().__init__(spec, folder)
        self._count, self._stitcher, self._save = classes, stitcher, save
        self._dtype = np.uint8 if classes <= VOID else np.uint16
        self._alone, self._indices, self._likeliest = True, list[int](), _Likeliest()

    def _delivered(self, trainer: Trainer) -> Iterator[list[int]]:
        self._alone = trainer.world_size == 1
        for indices in super()._delivered(trainer):
            self._indices = indices
            yield indices

    def rows(self, outputs: Any, batch: Any, count: int) -> list[Any]:
        """Each sample's result or, in a single process, the picture that it completes."""
        results = self._checked(outputs, batch[0])
        return list(map(self._stitched, self._indices, results) if self._alone else map(_packed, results))

    def _checked(self, outputs: Any, image: torch.Tensor) -> Pixels:
        """Class maps, or the scores if they are to be blended."""
        shape, count = [len(image), *image.shape[2:]], self._count
        if isinstance(outputs, torch.Tensor) and outputs.ndim == image.ndim and outputs.is_floating_point():
            if (width := outputs.shape[1]) != count and (width, count) != (1, 2):
                raise ConfigError(f"predict_step gave {width} scores for each pixel, but there are {count} classes.")
            if outputs.isnan().any():
                raise ConfigError("predict_step gave class scores that are NaN.")
            if self._stitcher.overlaps and outputs.shape[2:] == image.shape[2:]:
                return outputs.detach().float().cpu().numpy()
            outputs = self._likeliest(outputs)
        if not isinstance(outputs, torch.Tensor) or list(outputs.shape) != shape or outputs.is_floating_point():
            raise ConfigError(f"predict_step must return class indices of shape {shape}, or logits with a class axis.")
        labels = outputs.cpu().numpy()
        if labels.size and not 0 <= labels.min() <= labels.max() < count:
            raise ConfigError(
                f"predict_step gave classes from {labels.min()} to {labels.max()}, but there are {count}."
            )
        return labels.astype(self._dtype)

    def _stitched(self, index: int, result: Pixels) -> tuple[int, Packed] | None:
        """The record and class map of the picture that this sample completes, if it does."""
        wide = result.astype(np.int32) if result.dtype == np.uint16 else result  # torch can do little with uint16.
        if (done := self._stitcher.place(index, torch.from_numpy(wide))) is None:
            return None
        labels = self._likeliest(done[1][None])[0] if done[1].is_floating_point() else done[1]
        return done[0], _packed(labels.numpy().astype(self._dtype))

    def on_predict_end(self, trainer: Trainer, model: LightningModule) -> None:
        if trainer.world_size > 1:
            ranks: list[Any] = [None] * trainer.world_size
            dist.all_gather_object(ranks, self._likeliest.seen)
            self._likeliest.note(*map(any, zip(*ranks, strict=True)))
        super().on_predict_end(trainer, model)

    def write(self, results: dict[int, Any]) -> None:
        pictures = pictures_of(self.source)
        names, stitched = output_names(pictures), iter(results.values())
        if not self._alone:
            stitched = (self._stitched(index, _unpacked(row)) for index, row in results.items())
        done = filter(None, stitched)
        self._save(self.folder, ((names[at], pictures.as_stored(at, _unpacked(labels))) for at, labels in done))


class _Likeliest:
    """Classes from logits or probabilities: one for each class or, with two classes, one for the foreground.

    A single channel holds probabilities until any value, in any batch of any rank, lies outside 0 to 1.
    """

    def __init__(self) -> None:
        self.seen = False, False
        """Whether the values are logits, and whether some would have given another class as logits."""

    def __call__(self, scores: torch.Tensor) -> torch.Tensor:
        if scores.shape[1] > 1:
            return scores.argmax(dim=1)
        are_logits = self.seen[0] or bool(((scores < 0) | (scores > 1 + _ROUNDING)).any())
        self.note(are_logits, not are_logits and bool(((scores > 0) & (scores <= 0.5)).any()))
        return scores[:, 0] > (0 if are_logits else 0.5)

    def note(self, are_logits: bool, depended_on_it: bool) -> None:
        self.seen = self.seen[0] or are_logits, self.seen[1] or depended_on_it
        if all(self.seen):
            raise ConfigError(
                "predict_step gave one channel of logits, but its first ones all lay between 0 and 1, and were taken "
                "for probabilities. Return their sigmoid, or class indices."
            )


def new_file(folder: Path, name: str) -> Path:
    """`folder/name`, whose own folder then exists."""
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    return path
