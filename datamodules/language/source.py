"""Sources of token samples."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.holdout import hashed
from datamodules.core.manifest import Manifest
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices
from datamodules.core.source import Source
from datamodules.core.splits.ranges import Ranges
from datamodules.core.splits.stretches import Stream
from datamodules.language.batch.records import Records, SampleRecords, WindowRecords, window_room
from datamodules.language.pretokenized.boundaries import FIRST_TOKEN, Boundaries
from datamodules.language.pretokenized.token_files import Shards


class TokenSource(Source):
    sequence_length: int
    packed = False
    """Whether samples mark their documents."""
    labelled = True
    fixed_width = True
    """Whether every batch has `sequence_length` positions. If not, that is the most."""
    views = 1
    """The rows of a batch that a sample takes: 2 for a chosen and a rejected answer."""
    first_index = 0
    """The position of sample 0 in its split, where this is one part of a split."""

    @abstractmethod
    def read(self, indices: Indices) -> Records:
        """The samples' tokens, not yet laid out as a batch."""

    def width(self, indices: Indices) -> int:
        """The positions in a batch of these samples."""
        return self.sequence_length

    def stored(self, index: int) -> NDArray[Any]:
        """A sample as its file holds it."""
        raise NotImplementedError


class StoredSamples(TokenSource):
    """Samples that were cut, shifted and padded when they were written."""

    def __init__(self, shards: Shards, orders: NDArray[np.int64], *, packed: bool) -> None:
        """`orders` has a row for each shard, as `place_samples` takes it."""
        self._shards, self._orders, self.packed = shards, orders, packed
        self.sequence_length, self.labelled = shards.item_shape[-1], bool((orders[:, 2] >= 0).all())

    def __len__(self) -> int:
        return len(self._shards)

    def name(self, index: int) -> str:
        return self._shards.name(index)

    @cached_property
    def fingerprint(self) -> str:
        return f"{key(self._shards.listing):x}"

    @cached_property
    def label_fingerprint(self) -> str:
        return f"{key(self._shards.fingerprint, repr(self._orders.tolist()), self.packed):x}"

    def read(self, indices: Indices) -> Records:
        samples = self._shards.read(indices, np.ones_like(indices), 1).reshape(len(indices), -1, self.sequence_length)
        return SampleRecords(samples, self._orders[self._shards.ends.searchsorted(indices, "right")])

    def stored(self, index: int) -> NDArray[Any]:
        return self._shards.read(np.array([index]), np.array([1]), 1)[0, 0]


class Corpus(TokenSource):
    """A stream of tokens, cut into whole windows that share one token with the next."""

    def __init__(self, shards: Shards, sequence_length: int, boundaries: Boundaries | None = None) -> None:
        self._shards, self.sequence_length = shards, sequence_length
        self.boundaries, self.packed = boundaries, boundaries is not None

    def __len__(self) -> int:
        return max(len(self._shards) - 1, 0) // self.sequence_length

    def name(self, index: int) -> str:
        return self._shards.name(index * self.sequence_length)

    @cached_property
    def fingerprint(self) -> str:
        return f"{key(self._shards.listing, self.sequence_length):x}"

    @property
    def label_fingerprint(self) -> str:
        return self._shards.fingerprint

    def read(self, indices: Indices) -> Records:
        counts = np.full(len(indices), self.sequence_length + 1)
        tokens = self._shards.read(indices * self.sequence_length, counts, window_room(self.sequence_length))
        if self.boundaries is None:
            return WindowRecords(tokens, counts, np.zeros_like(counts))
        tokens = self.boundaries.marked(tokens, indices * self.sequence_length)
        return WindowRecords(tokens, counts, np.zeros_like(counts), FIRST_TOKEN)

    def stored(self, index: int) -> NDArray[Any]:
        room = self.sequence_length + 1
        return self._shards.read(np.array([index * self.sequence_length]), np.array([room]), room)[0]


class Windows(TokenSource):
    """Windows over stretches of a stream, none of which crosses a cut. A stretch's last window ends with it."""

    def __init__(
        self,
        tokens: Shards,
        digest: str,
        stretches: Ranges,
        length: int,
        *,
        overlap: int = 0,
        score_once: bool = True,
        flag: int = 0,
        shortest_tail: int = 1,
        named_by_file: bool = False,
        boundaries: Boundaries | None = None,
    ) -> None:
        """`flag` marks a document's first token. A last window with under `shortest_tail` new labels is left out."""
        self._boundaries, flag = boundaries, flag if boundaries is None else FIRST_TOKEN
        self._tokens, self._digest, self._flag, self._named_by_file = tokens, digest, flag, named_by_file
        self._stride, self._score_once = length - overlap, score_once
        self.sequence_length, self.packed = length, bool(flag)
        usable = [(start, stop) for start, stop in stretches.ranges if stop - start > 1]
        self._starts, self._stops = np.array(usable, np.int64).reshape(-1, 2).T
        labels = self._stops - self._starts - 1
        whole = np.where(labels < length, 0, (labels - overlap) // self._stride)
        tails = np.where(whole > 0, labels - overlap - whole * self._stride, labels)
        self._firsts = np.cumsum([0, *(whole + (tails >= shortest_tail))], dtype=np.int64)

    def __len__(self) -> int:
        return self._firsts.item(-1)

    def _windows(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        """Each window's first token and count of tokens, and how many of its labels the one before has."""
        stretch, room = self._firsts.searchsorted(indices, "right") - 1, self.sequence_length + 1
        number, first, stop = indices - self._firsts[stretch], self._starts[stretch], self._stops[stretch]
        regular = first + number * self._stride
        starts = np.maximum(np.minimum(regular, stop - room), first)
        seen = np.where(number > 0, regular - self._stride + self.sequence_length - starts, 0)
        return starts, np.minimum(stop - starts, room), seen

    def name(self, index: int) -> str:
        start, count, _ = (values.item() for values in self._windows(np.array([index])))
        return self._tokens.name(start) if self._named_by_file else f"tokens {start} to {start + count - 1}"

    @cached_property
    def fingerprint(self) -> str:
        extents = self._starts.tolist(), self._stops.tolist(), self.sequence_length, self._stride
        return f"{key(self._digest, repr(extents)):x}"

    @property
    def label_fingerprint(self) -> str:
        return self._tokens.fingerprint

    def read(self, indices: Indices) -> WindowRecords:
        starts, counts, seen = self._windows(indices)
        tokens = self._tokens.read(starts, counts, window_room(self.sequence_length))
        tokens = tokens if self._boundaries is None else self._boundaries.marked(tokens, starts)
        return WindowRecords(tokens, counts, seen * self._score_once, self._flag)

    def stored(self, index: int) -> NDArray[Any]:
        starts, counts, _ = self._windows(np.array([index]))
        return self._tokens.read(starts, counts, counts.item())[0]


def stream_of(records: Manifest, shards: Shards, counts: Indices, first: int = 0, flag: int = 0) -> Stream:
    """For a holdout: the files of `records`, which have `counts` items in `shards`, from item `first` on."""
    digests = partial(shards.digests, offset=first, flag=flag)
    roots = records.roots.astype(np.int64)
    return Stream(hashed(records.keys, 0), records.identities, roots, counts, digests, not shards.item_shape)
