"""The self-supervised family's batches."""

from typing import NamedTuple

from torch import Tensor


class Views(NamedTuple):
    views: tuple[Tensor, ...]
    """A float (B, C, H, W) tensor for each view."""
    target: Tensor
    """int64 (B,); -1 for a picture in no class folder."""


class IndexedViews(NamedTuple):
    views: tuple[Tensor, ...]
    target: Tensor
    index: Tensor  # type: ignore[assignment]
    """Each sample's position in its split."""
