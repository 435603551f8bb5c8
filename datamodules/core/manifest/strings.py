"""A column of strings."""

import os
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from datamodules.core.runtime.jit import brief


@brief
def _gather(packed: NDArray[np.uint8], ends: NDArray[np.int64], rows: NDArray[np.int64]) -> NDArray[np.uint8]:
    chosen, at = np.zeros((ends[rows + 1] - ends[rows]).sum() + 1, np.uint8), 0
    for row in rows:
        string = packed[ends[row] : ends[row + 1]]
        for number in range(len(string)):
            chosen[at + number] = string[number]
        at += len(string)
    return chosen


class Strings:
    """Many strings in two arrays: small, and never copied by a forked worker as a list's objects are."""

    packed: bytes
    _ends: NDArray[np.int64]

    def __init__(self, strings: Iterable[object] | bytes) -> None:
        """Bytes are taken as `packed`: each string between two zero bytes."""
        if isinstance(strings, Strings):
            self.packed, self._ends = strings.packed, strings._ends
        else:
            packed = isinstance(strings, bytes) and strings
            self.packed = packed or os.fsencode("\0".join(["", *map(str, strings), ""]))
            self._ends = np.flatnonzero(np.frombuffer(self.packed, np.uint8) == 0)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.packed[self._ends.item(index) + 1 : self._ends.item(index + 1)])

    def __iter__(self) -> Iterator[str]:
        return iter(os.fsdecode(self.packed).split("\0")[1:-1])

    def take(self, rows: NDArray[np.int64]) -> "Strings":
        return Strings(_gather(np.frombuffer(self.packed, np.uint8), self._ends, rows).tobytes())
