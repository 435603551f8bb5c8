"""Recycled batch memory. A fresh large array costs more in page faults than its pixels do."""

import math
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

WORTH_KEEPING = 1 << 17
"""An array of at least so many bytes is recycled, and starts on a page."""
PAGE = 4096
"""Direct transfers to and from a disk start and end on multiples of this, in the file and in memory."""
_HUGE_PAGE = 2 << 20
_Loans = dict[int, tuple[weakref.ref[Any], NDArray[np.uint8]]]


def _give_back(lent: _Loans, free: deque[NDArray[np.uint8]], reference: weakref.ref[Any]) -> None:
    free.append(lent.pop(id(reference))[1])


class BufferPool:
    """Lends arrays. Memory comes back only when the last array or tensor on it has died, so a kept batch is safe."""

    def __init__(self) -> None:
        # No lock: the collector may return a block on any thread at any moment, and deque operations are atomic.
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=48)
        self._lent: _Loans = {}
        self._on_death = partial(_give_back, self._lent, self._free)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < WORTH_KEEPING:
            return np.empty(shape, dtype)
        block = self._block(size)
        # Views refer to the outermost array; the memoryview makes that `lent` and not `block`.
        lent = np.frombuffer(block.data, dtype)
        reference = weakref.ref(lent, self._on_death)
        self._lent[id(reference)] = reference, block
        return lent.reshape(shape)

    def release(self) -> None:
        """Give the system the memory that is not lent."""
        self._free.clear()

    def _block(self, size: int) -> NDArray[np.uint8]:
        with suppress(IndexError):  # Another thread took the last one.
            for _ in range(len(self._free)):
                block = self._free.pop()
                if len(block) == size:
                    return block
                self._free.appendleft(block)
        unit = _HUGE_PAGE if size >= _HUGE_PAGE else PAGE  # The system hands a huge page to a disk in one piece.
        block = np.empty(size + unit, np.uint8)
        start = -block.ctypes.data % unit
        return block[start : start + size]
