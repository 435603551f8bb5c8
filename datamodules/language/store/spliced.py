"""Stretches of the store's parts, read as one stream."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.cache.shard import map_shard
from datamodules.core.hdf5.btree import pieces_of
from datamodules.core.order.samplers import Indices
from datamodules.core.runtime.limits import files_to_keep
from datamodules.errors import DataError, reading
from datamodules.language.pretokenized.token_files import Handle, Shard, Shards

_HASHED_AT_ONCE = 1 << 20


def _inode(part: Shard) -> int | None:
    with suppress(OSError):
        return part.path.stat().st_ino
    return None


def _mapped(part: Shard) -> tuple[int | None, Shard]:
    """A mapping keeps a deleted file's content, and takes no descriptor."""
    with reading(part.path):
        return _inode(part), Shard.in_memory(map_shard(part.path, part.stamp.size).view(part.dtype))


class Spliced(Shards):
    """At first, the parts end to end. `select` gives another order of their tokens, and copies none."""

    def __init__(self, parts: Sequence[Shard], keeps: object) -> None:
        """A reference to `keeps` is held, so that the cache does not evict the parts while they are in use."""
        super().__init__(parts)
        # So that the cache may be deleted during a run: as many parts as may stay open do, and the others are mapped.
        self._pinned = {part: Handle(part) for part in parts[: files_to_keep()]}
        self._mapped = {part: _mapped(part) for part in parts[files_to_keep() :] if part.values is None}
        self._files, self._offsets = np.arange(len(parts)), np.zeros(len(parts), np.int64)
        self._keeps = keeps
        self._inputs: tuple[Sequence[str], Indices] = ["tokens"], self.ends[-1:]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_keeps": None, "_pinned": {}, "_mapped": {}}

    def _handle(self, shard: Shard) -> Handle:
        try:
            return self._pinned.get(shard) or super()._handle(shard)
        except DataError:
            if shard not in self._mapped or _inode(shard) == self._mapped[shard][0]:
                raise  # If the very file was changed, so was its mapping.
            return Handle(self._mapped[shard][1])

    def select(self, starts: Indices, counts: Indices, names: Sequence[str] | None = None) -> Self:
        """These runs of the stream, end to end. With `names`, each run counts as a file."""
        chosen = copy.copy(self)
        chosen.__dict__.pop("digest", None)
        chosen.__dict__.pop("fingerprint", None)
        chosen._pinned, chosen._mapped, chosen._keeps = self._pinned, self._mapped, self._keeps
        chosen._inputs = (["tokens"], counts.sum(keepdims=True)) if names is None else (names, counts.cumsum())
        starts, counts = starts[counts > 0], counts[counts > 0]
        firsts = np.flatnonzero(starts != np.append(-1, (starts + counts)[:-1]))  # Runs that touch are read as one.
        pieces = (
            self._pieces(starts[firsts], np.add.reduceat(counts, firsts), 0) if len(firsts) else np.zeros((1, 4), int)
        )
        chosen._files, chosen._offsets, chosen.ends = pieces[:, 0], pieces[:, 1], pieces[:, 2].cumsum()
        return chosen

    def _pieces(self, starts: Indices, counts: Indices, room: int) -> NDArray[np.int64]:
        pieces: NDArray[np.int64] = pieces_of(self.ends, starts, counts, room)
        pieces[:, 1] += self._offsets[pieces[:, 0]]
        pieces[:, 0] = self._files[pieces[:, 0]]
        return pieces

    @property
    def counts(self) -> Indices:
        return np.diff(self._inputs[1], prepend=0)

    def name(self, item: int) -> str:
        names, ends = self._inputs
        file = int(ends.searchsorted(item, "right"))
        return f"{names[file]} token {item - (ends.item(file - 1) if file else 0)}"

    @property
    def listing(self) -> str:
        return self.digest

    @cached_property
    def digest(self) -> str:
        """A hash of the tokens, which is the same on every machine. Checkpoints depend on it."""
        digest = xxhash.xxh3_64()
        for start in range(0, len(self), _HASHED_AT_ONCE):
            count = min(_HASHED_AT_ONCE, len(self) - start)
            digest.update(self.read(np.array([start]), np.array([count]), count).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()
