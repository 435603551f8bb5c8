"""A whole list. A plan renders geometry first and normalises last, so not every order of entries is native."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from datamodules.classification.modelzoo_transforms.entry import Entry, parse
from datamodules.classification.modelzoo_transforms.geometry import RandomCrop, Resize
from datamodules.classification.modelzoo_transforms.pixels import Erase, Normalize, ToDtype, ToTensor
from datamodules.imaging.augment.effects import EraseArea
from datamodules.imaging.augment.recipe import Normalization, Recipe


class Chain:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = [entry for entry in entries if not isinstance(entry, ToDtype)]
        self.recipe: Recipe = ()
        self._mean: Any = 0.0
        self._std: Any = 1.0
        self.torchvision_only: str | None = None
        """The first entry that only torchvision can run, where it stands. It then runs them all."""
        for number, entry in enumerate(self._entries):
            if (operations := self._native(entry, self._entries[:number])) is None:
                self.torchvision_only = entry.names[0]
                break
            self.recipe += operations

    @classmethod
    def parse(cls, entries: Sequence[Mapping[str, Any]], field: str) -> "Chain":
        return cls(parse(entries, field))

    def for_evaluation(self) -> "Chain":
        """For evaluation: without the random entries, and with central crops for random ones."""
        return Chain([stand_in for entry in self._entries for stand_in in entry.for_evaluation()])

    def _native(self, entry: Entry, before: list[Entry]) -> Recipe | None:
        normalized = any(isinstance(earlier, Normalize) for earlier in before)
        if isinstance(entry, ToTensor):
            return ()
        if isinstance(entry, Normalize):
            self._mean, self._std = entry.mean, entry.std
            return None if normalized else ()
        if isinstance(entry, Erase):
            if entry.value == "random":
                return None
            fill = np.ravel(np.multiply(entry.value, self._std) + self._mean)
            stored = ((fill >= 0) & (fill <= 1)).all()
            return (EraseArea(entry.p, entry.scale, entry.ratio, tuple(fill.tolist())),) if stored else None
        if entry.kind in ("color", "effect"):
            return None if any(earlier.kind == "tensor" for earlier in before) else entry.native()
        if isinstance(entry, RandomCrop) and entry.pads:
            movable = [isinstance(earlier, Resize) or earlier.kind == "flip" for earlier in before]
        else:
            movable = [earlier.kind != "effect" and not isinstance(earlier, Erase) for earlier in before]
        return entry.native() if entry.kind == "flip" or all(movable) else None

    def normalization(self, channels: int, dtype: DTypeLike, full: float | None) -> Normalization:
        """Padding is black, as torchvision's is."""
        plain = Normalization.of(self._mean, self._std, channels, dtype, full)
        return Normalization(plain.scale, plain.shift, np.zeros_like(plain.fill))

    @cached_property
    def transform(self) -> Callable[..., Any] | None:
        """The list in torchvision, if it needs that. `to_tensor` is implied before the first entry that needs it."""
        if self.torchvision_only is None:
            return None
        entries = list(self._entries)
        if not any(isinstance(entry, ToTensor) for entry in entries):
            entries.insert([*(entry.kind for entry in entries), "tensor"].index("tensor"), ToTensor())
        return Entry.build("Compose", [entry.torchvision() for entry in entries])
