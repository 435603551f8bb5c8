"""Sources that are made of others: a part of one, and several end to end."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.order.mixture import quotas
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices
from datamodules.core.splits.ranges import Ranges
from datamodules.language.batch.records import MixedRecords, Records
from datamodules.language.source import TokenSource


class Selection(TokenSource):
    """Some of another source's samples."""

    def __init__(self, source: TokenSource, chosen: Ranges) -> None:
        self._source, self._chosen = source, chosen
        self.sequence_length, self.packed, self.labelled = source.sequence_length, source.packed, source.labelled
        self.views, self.fixed_width, self.skipped = source.views, source.fixed_width, source.skipped

    def __len__(self) -> int:
        return len(self._chosen)

    def _inner(self, index: int) -> int:
        return self._chosen[np.array([index])].item()

    def name(self, index: int) -> str:
        return self._source.name(self._inner(index))

    @cached_property
    def fingerprint(self) -> str:
        return f"{key(self._source.fingerprint, repr(self._chosen)):x}"

    @property
    def label_fingerprint(self) -> str:
        return self._source.label_fingerprint

    def first(self, count: int) -> "Selection":
        chosen = Selection(self._source, self._chosen.take([(0, count)]))
        chosen.skipped = self.skipped
        return chosen

    def width(self, indices: Indices) -> int:
        return self.sequence_length if self.fixed_width else self._source.width(self._chosen[indices])

    def read(self, indices: Indices) -> Records:
        return self._source.read(self._chosen[indices])

    def stored(self, index: int) -> NDArray[Any]:
        return self._source.stored(self._inner(index))


class Concatenated(TokenSource):
    """The sources of a mixture, end to end. They agree in format."""

    def __init__(self, parts: Sequence[TokenSource], names: Sequence[str], weights: Sequence[float]) -> None:
        self.parts, self.names, self.weights = list(parts), list(names), list(weights)
        self.sequence_length = max(part.sequence_length for part in parts)
        self.packed, self.views = parts[0].packed, parts[0].views
        self.fixed_width = all(part.fixed_width for part in parts)
        self.labelled = all(part.labelled for part in parts)
        self.skipped = {
            f"source {n}: {row}": cause for n, part in enumerate(parts) for row, cause in part.skipped.items()
        }
        self._starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)
        for part, start in zip(parts, self._starts.tolist(), strict=False):
            part.first_index = start

    def __len__(self) -> int:
        return self._starts.item(-1)

    def _by_part(self, indices: Indices) -> Iterator[tuple[TokenSource, Indices, Indices]]:
        owners = self._starts.searchsorted(indices, "right") - 1
        for owner in set(owners.tolist()):
            members = np.flatnonzero(owners == owner)
            yield self.parts[owner], members, indices[members] - self._starts[owner]

    def name(self, index: int) -> str:
        ((part, _, inner),) = self._by_part(np.array([index]))
        return f"source {self.parts.index(part)}: {part.name(inner.item())}"

    @cached_property
    def fingerprint(self) -> str:
        return f"{key(*(part.fingerprint for part in self.parts)):x}"

    @cached_property
    def label_fingerprint(self) -> str:
        return f"{key(*(part.label_fingerprint for part in self.parts)):x}"

    def width(self, indices: Indices) -> int:
        if self.fixed_width:
            return self.sequence_length
        return max((part.width(inner) for part, _, inner in self._by_part(indices)), default=1)

    def read(self, indices: Indices) -> Records:
        return MixedRecords([(part.read(inner), members) for part, members, inner in self._by_part(indices)])

    def stored(self, index: int) -> NDArray[Any]:
        ((part, _, inner),) = self._by_part(np.array([index]))
        return part.stored(inner.item())


def mixture_of(
    sources: Sequence[TokenSource], names: Sequence[str], weights: Sequence[float], limit: int | None
) -> TokenSource:
    """The sources end to end, or the only one. Under a `limit`, each gives its share of that from its start."""
    sizes = list(map(len, sources))
    counts = quotas(sizes, weights, limit) if limit else sizes
    # Each is a source of its own, since a mixture numbers it.
    parts = [
        each.first(count) if isinstance(each, Selection) else Selection(each, Ranges([(0, min(count, len(each)))]))
        for each, count in zip(sources, counts, strict=True)
    ]
    return parts[0] if len(parts) == 1 else Concatenated(parts, names, weights)
