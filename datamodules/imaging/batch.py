"""The batches of the segmentation and classification families."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    image: Tensor
    target: Tensor


class IndexedBatch(NamedTuple):
    image: Tensor
    target: Tensor
    index: Tensor  # type: ignore[assignment]
    """Each sample's position in its split."""


def make_batch(image: Tensor, target: Tensor, index: Tensor | None) -> Batch | IndexedBatch:
    return Batch(image, target) if index is None else IndexedBatch(image, target, index)
