"""Reading every record of a split once, as it is stored: not augmented, cropped, cached or substituted."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.cli.terminal import progress
from datamodules.core.loader.placement import CPU, Placement
from datamodules.core.module import DataModule
from datamodules.core.order.samplers import InOrder
from datamodules.core.order.steps import Order
from datamodules.core.source import Split
from datamodules.core.tensors import tensors_in
from datamodules.core.workers.parallel import THREADS_FOR_URLS
from datamodules.errors import DataError
from datamodules.imaging.decode.bands import is_gap_mark
from datamodules.imaging.module import ImageDataModule
from datamodules.imaging.render.reader import Reader
from datamodules.imaging.render.resize import whole
from datamodules.imaging.source import ImageSource, Pixels, white

_AT_ONCE, _PIXELS_AT_ONCE = 256, 1 << 20


@dataclass
class Survey:
    """What some records hold. Surveys of parts add up."""

    faults: list[str] = field(default_factory=list)
    contents: dict[int, int] = field(default_factory=dict)
    """By a hash of its content, the first sample that has it."""
    copies: int = 0
    with_gaps: int = 0
    """Images that have pixels without data."""
    classes: Counter[int] = field(default_factory=Counter)
    """Pictures, or pixels where there are masks."""
    moments: NDArray[np.float64] | None = None
    """For each channel on the 0 to 1 scale: the number of values, their sum, and the sum of their squares."""
    divisor: float = 1.0
    """The stored value that is 1 on that scale."""

    def add(self, other: "Survey") -> None:
        self.faults += other.faults
        self.with_gaps += other.with_gaps
        self.classes.update(other.classes)
        for content, index in other.contents.items():
            self.note(content, index)
        if other.moments is not None:
            self.moments = other.moments if self.moments is None else self.moments + other.moments
            self.divisor = other.divisor

    def note(self, content: int, index: int) -> None:
        self.copies += self.contents.setdefault(content, index) != index


def _counts(labels: NDArray[Any]) -> Counter[int]:
    flat, counts = labels.reshape(-1), Counter[int]()
    for start in range(0, len(flat), _PIXELS_AT_ONCE):
        found = np.bincount(flat[start : start + _PIXELS_AT_ONCE])
        counts.update({label: found.item(label) for label in np.flatnonzero(found).tolist()})
    return counts


def _moments(pixels: Pixels, full: float) -> NDArray[np.float64]:
    flat, total = pixels.reshape(-1, pixels.shape[-1]), np.zeros((3, pixels.shape[-1]))
    for start in range(0, len(flat), _PIXELS_AT_ONCE):
        values = flat[start : start + _PIXELS_AT_ONCE].T.astype(np.float64, order="C")
        total[1:] += values.sum(axis=1), np.einsum("cn,cn->c", values, values)
    total[0] = len(flat)
    return total / full ** np.arange(3)[:, None]


def _picture(
    reader: Reader, has_gaps: Callable[[str], bool], classes: int | None, void: int | None, full: float, index: int
) -> Survey:
    survey, name = Survey(), reader.source.name(index)
    try:
        (group,) = reader.groups(np.array([index]), 0)
        image, mask = (None if part is None else whole(part) for part in group.held[0])
        record = reader.source.locate(np.array([index]))[0].item()
        survey.with_gaps = sum(map(has_gaps, reader.source.files(record)[:1]))
    except DataError as error:
        return Survey([str(error)])
    assert image is not None
    known = image[((image != 0) & ~is_gap_mark(image)).any(axis=2)] if survey.with_gaps else image
    if not np.isfinite(moments := _moments(known, full)).all():
        return Survey([f"{name} has values that are NaN or infinite."])
    survey.moments, survey.divisor = moments, full
    if (image != image[:1, :1]).any():  # Blank tiles are alike without being copies.
        survey.note(xxhash.xxh3_64_intdigest(image.reshape(-1).view(np.uint8).data), index)
    labels = reader.source.labels
    if mask is not None:
        survey.classes = _counts(mask)
    elif labels is not None and labels.dtype.kind in "iu" and (label := labels[index].item(0)) >= 0:
        survey.classes[label] = 1
    if classes and (beyond := [label for label in survey.classes if label >= classes and label != void]):
        survey.faults.append(f"{name} has the label {min(beyond)}, but there are {classes} classes.")
    return survey


def _pictures(module: DataModule, source: ImageSource, split: Split) -> Iterator[Survey]:
    first_samples = np.unique(source.locate(np.arange(len(source)))[0], return_index=True)[1].tolist()
    classes, void = getattr(module, "num_classes", None), getattr(module, "void", None)
    full = getattr(module, "given_white", None) or white(source.dtype)
    has_gaps = module.decoder.has_gaps if isinstance(module, ImageDataModule) else lambda _: False
    read = partial(_picture, Reader(source, None, keep_jpegs=False), has_gaps, classes, void, full)
    waits = isinstance(module, ImageDataModule) and module.url_tops()  # So many volumes would not fit in memory.
    with ThreadPoolExecutor(THREADS_FOR_URLS if waits else module.num_workers or Placement().cores()) as pool:
        parts = (first_samples[start : start + _AT_ONCE] for start in range(0, len(first_samples), _AT_ONCE))
        yield from progress((each for part in parts for each in pool.map(read, part)), len(first_samples), split)


def _batches(module: Any, source: Any, split: Split) -> Iterator[Survey]:
    """Any other family, through its own batcher."""
    order = Order(InOrder(len(source)), module.batch_size)
    with closing(module.build_batcher(source, split, "torch", CPU, 0)) as batcher:
        batcher.training, batcher.skip_errors = False, True
        for step in progress(order.steps(0, 0), len(order), split):
            job = batcher.run(step)
            yield Survey(list(job.skipped.values()))
            if not job.kept.any():
                continue
            batch = job.batch()
            for row, index in zip(tensors_in(batch)[0], job.indices[job.kept].tolist(), strict=True):
                content = row.double() if row.is_floating_point() else row
                yield Survey(contents={xxhash.xxh3_64_intdigest(content.numpy().tobytes()): index})
            if hasattr(module, "label_counts"):
                yield Survey(classes=Counter(dict(enumerate(module.label_counts(batch).tolist()))))


def survey(module: DataModule, split: Split) -> Survey:
    source, total = module.source(split), Survey()
    for part in (_pictures if isinstance(source, ImageSource) else _batches)(module, source, split):
        total.add(part)
    return total
