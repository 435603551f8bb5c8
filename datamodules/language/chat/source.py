"""A split's conversations, as rows of a batch."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices
from datamodules.core.runtime.jit import kernel
from datamodules.language.batch.collate import IGNORED, Planes
from datamodules.language.chat.packing import pack
from datamodules.language.source import TokenSource
from datamodules.language.store.spliced import Spliced


@kernel
def _place(tokens: Any, bounds: Any, lengths: Any, flag: int, pad: int, rows: Any, out: Planes) -> Any:
    """Each sample has the conversations between its `bounds`. View `v` of it goes into part `v` of the batch's rows."""
    highest, masked, views = np.zeros(len(rows), np.uint64), len(out) % 2 == 1, lengths.shape[1]
    for sample, first_row in enumerate(rows):
        stored, taken = tokens[sample], 0
        for view in range(views):
            row = first_row + view * (out.shape[1] // views)
            out[2:, row] = 0
            inputs, labels, at = out[0, row], out[1, row], 0
            inputs[:], labels[:] = pad, pad if masked else IGNORED
            for length in lengths[bounds[sample, 0] : bounds[sample, 1], view]:
                for i in range(length):
                    inputs[at + i] = token = np.int64(stored[taken + i]) & ~flag
                    highest[sample] = max(highest[sample], np.uint64(token))
                    scored = np.int64(stored[taken + i]) & flag != 0
                    if i and (masked or scored):
                        labels[at + i - 1] = token
                    if i and masked:
                        out[-1, row, at + i - 1] = scored
                    if len(out) >= 4:
                        out[2, row, at + i], out[3, row, at + i] = length - 1 - i, i
                at, taken = at + length, taken + length
    return highest


class ConversationRecords(NamedTuple):
    tokens: NDArray[Any]
    bounds: Indices
    lengths: Indices

    def place(self, first: int, pad: int, rows: Indices, out: Planes) -> NDArray[np.uint64]:
        flag = 1 << 8 * self.tokens.itemsize - 1
        highest: NDArray[np.uint64] = _place(
            self.tokens[first:], self.bounds[first:], self.lengths, flag, pad, rows, out
        )
        return highest


class Conversations(TokenSource):
    """A sample is one conversation or one pair, or as many as fill a row of `room` tokens."""

    fixed_width = False

    def __init__(
        self, tokens: Spliced, starts: Indices, lengths: Indices, room: int | None, name: Callable[[int], str]
    ) -> None:
        """`starts` and `lengths` have a row for each conversation or pair, and a column for each of its views."""
        self.views, self.packed, self._name = lengths.shape[1], room is not None, name
        count, longest = len(lengths), lengths.max(axis=1)
        self._order, ends = (np.arange(count), np.arange(count) + 1) if room is None else pack(longest, room)
        self._bounds = np.column_stack([np.append(0, ends)[:-1], ends])
        self._lengths, self.sequence_length = lengths[self._order], room or int(longest.max(initial=1))
        self._widths = longest if room is None else np.full(len(ends), room)
        # In the stream, a sample's conversations lie together, view by view.
        sample = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
        runs = np.argsort((sample[:, None] * self.views + np.arange(self.views)).ravel(), kind="stable")
        self._tokens = tokens.select(starts[self._order].ravel()[runs], self._lengths.ravel()[runs])
        self._edges = np.append(0, self._lengths.sum(axis=1).cumsum())[np.append(0, ends)]

    def __len__(self) -> int:
        return len(self._bounds)

    def name(self, index: int) -> str:
        first, end = self._bounds[index].tolist()
        return self._name(self._order.item(first)) + f" and {end - first - 1} more" * (end - first > 1)

    @cached_property
    def fingerprint(self) -> str:
        sizes = xxhash.xxh3_64_intdigest(self._lengths.tobytes() + self._bounds.tobytes())
        return f"{key(sizes, self._tokens.digest):x}"

    @property
    def fullness(self) -> float:
        """The share of the rows' positions that is not padding."""
        return int(self._lengths.sum()) / max(int(self._widths.sum()) * self.views, 1)

    def width(self, indices: Indices) -> int:
        return int(self._widths[indices].max(initial=1))

    def read(self, indices: Indices) -> ConversationRecords:
        starts, counts = self._edges[indices], self._edges[indices + 1] - self._edges[indices]
        room = 1 << int(counts.max(initial=1) - 1).bit_length()  # Buffers of few sizes can be recycled.
        return ConversationRecords(self._tokens.read(starts, counts, room), self._bounds[indices], self._lengths)
