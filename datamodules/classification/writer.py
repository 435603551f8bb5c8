"""Saving a classifier's predictions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.core.loader.spec import LoaderSpec
from datamodules.errors import ConfigError
from datamodules.imaging.labelled.predictions import RowWriter

_ROUNDING = 0.02  # How far from 1 the sum of 16-bit probabilities can be.


class ClassWriter(RowWriter):
    """Writes `predictions.csv`: each sample's likeliest class, and its probability.

    `predict_step` returns (B, K) logits or probabilities, or (B,) class indices, which have no score.
    `num_classes` is 0 if it is not known.
    """

    def __init__(self, spec: LoaderSpec, folder: Path, class_names: Sequence[str], num_classes: int) -> None:
        super().__init__(spec, folder)
        self._class_names, self._num_classes = list(class_names), num_classes

    def rows(self, outputs: Any, batch: Any, count: int) -> list[NDArray[np.float32]]:
        """For each sample: its class, its softmax, and its score if the scores are probabilities as they stand."""
        is_tensor = isinstance(outputs, torch.Tensor)
        if not is_tensor or outputs.ndim != 1 + outputs.is_floating_point() or len(outputs) != count:
            found = f"{outputs.dtype} of shape {list(outputs.shape)}" if is_tensor else f"a {type(outputs).__name__}"
            raise ConfigError(
                f"To be saved, predict_step's result must be float class scores of shape [{count}, classes] or integer "
                f"class indices of shape [{count}], not {found}."
            )
        outputs = outputs.detach().cpu()
        columns = self._of_scores(outputs.float()) if outputs.ndim == 2 else self._of_indices(outputs.long())
        return list(torch.stack(columns, dim=1).numpy())

    def _of_indices(self, labels: torch.Tensor) -> list[torch.Tensor]:
        if len(wrong := labels[(labels < 0) | (labels >= (self._num_classes or torch.inf))]):
            raise ConfigError(f"predict_step gave the class {int(wrong[0])}, and num_classes is {self._num_classes}.")
        return [labels.float(), *torch.full((2, len(labels)), torch.nan)]

    def _of_scores(self, scores: torch.Tensor) -> list[torch.Tensor]:
        if (width := scores.shape[1]) != (self._num_classes or max(width, 2)):
            raise ConfigError(
                f"predict_step gave {width} values for each sample, and there are {self._num_classes or 'more'} "
                "classes. Return a score for each class or, if the model has other classes, set num_classes."
            )
        softmax = scores.softmax(dim=1).amax(dim=1)
        if not softmax.isfinite().all():
            raise ConfigError("predict_step gave class scores that are NaN or infinite.")
        highest, labels = scores.max(dim=1)
        probabilities = (scores >= 0).all(dim=1) & ((scores.sum(dim=1) - 1).abs() < _ROUNDING)
        return [labels.float(), softmax, highest.clamp(max=1).where(probabilities, torch.nan)]

    def save(self, names: list[str], rows: NDArray[np.float32]) -> None:
        labels, known = rows[:, 0].astype(int).tolist(), dict(enumerate(self._class_names))
        are_logits = np.isnan(rows[:, 2]).any()
        scores = ("" if np.isnan(score) else float(f"{score:.6g}") for score in rows[:, 1 if are_logits else 2])
        table = zip(names, labels, (known.get(label, "") for label in labels), scores, strict=True)
        self.save_table("predictions.csv", ("name", "label", "class", "score"), table)


class ColumnWriter(RowWriter):
    """Writes `predictions.csv` with a column for each target: its value, or a label's probability.

    With `probabilities`, results outside 0 to 1 show that all of them are logits.
    """

    def __init__(self, spec: LoaderSpec, folder: Path, targets: Sequence[str], *, probabilities: bool) -> None:
        super().__init__(spec, folder)
        self._targets, self._probabilities = list(targets), probabilities

    def rows(self, outputs: Any, batch: Any, count: int) -> list[NDArray[np.float32]]:
        is_flat = isinstance(outputs, torch.Tensor) and outputs.ndim == 1
        rows = super().rows(outputs[:, None] if is_flat else outputs, batch, count)
        if rows and len(rows[0]) != len(self._targets):
            raise ConfigError(f"predict_step gave {len(rows[0])} values for each sample, not {len(self._targets)}.")
        if not np.isfinite(rows).all():
            raise ConfigError("predict_step gave values that are NaN or infinite.")
        return rows

    def save(self, names: list[str], rows: NDArray[np.float32]) -> None:
        if self._probabilities and not 0 <= rows.min() <= rows.max() <= 1:
            rows = torch.from_numpy(rows).sigmoid().numpy()
        table = ([name, *(float(f"{value:.7g}") for value in row)] for name, row in zip(names, rows, strict=True))
        self.save_table("predictions.csv", ["name", *self._targets], table)
