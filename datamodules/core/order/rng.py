"""Randomness as a pure function of a key, so that no generator has state to share, fork or save.

Checkpoints resume through these functions: a change to their results breaks every stored run.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from datamodules.core.runtime.jit import brief, inlined

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 10


def key(*parts: int | str) -> int:
    """Hash the parts to 63 bits. Unlike a sum, neighbouring seeds and epochs share nothing."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode(errors="surrogateescape")) >> 1


recent_key = lru_cache(1024, typed=True)(key)
"""For the short keys that every batch needs again, since xxhash gives up the GIL at each call."""


@brief
def _mix(state: Any, word: Any) -> Any:
    """One SplitMix64 output: element `word` of the stream that starts at `state`."""
    x = np.uint64(state) + (np.uint64(word) + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inlined
def _feistel(x: Any, half: Any, state: Any) -> Any:
    """A keyed bijection of the numbers of twice `half` bits."""
    mask = (np.uint64(1) << half) - np.uint64(1)
    left, right = x >> half, x & mask
    for turn in range(_ROUNDS):
        left, right = right, left ^ (_mix(state, right * np.uint64(_ROUNDS) + np.uint64(turn)) & mask)
    return (left << half) | right


@brief
def permute(positions: NDArray[np.int64], size: int, secret: int, window: int) -> NDArray[np.int64]:
    """Where a keyed bijection of `range(size)` sends `positions`. Each stretch of `window` maps onto itself.

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    starts, result = positions - positions % window, np.empty(len(positions), np.int64)
    counts, walking = np.minimum(window, size - starts).astype(np.uint64), np.arange(len(positions))
    xs, halves, states = (positions - starts).astype(np.uint64), np.empty_like(counts), np.empty_like(counts)
    for i, count in enumerate(counts):
        half = np.uint64(4)  # Narrower halves mix poorly.
        while (count - np.uint64(1)) >> (half + half):
            half += np.uint64(1)
        halves[i], states[i] = half, _mix(secret, starts[i])
    left = len(positions)
    while left:
        for i in range(left):  # A loop of its own, so that it is vectorised.
            xs[i] = _feistel(xs[i], halves[i], states[i])
        walked, left = left, 0
        for i in range(walked):
            x, which = xs[i], walking[i]
            result[which] = starts[which] + np.int64(x)
            xs[left], halves[left], states[left], walking[left] = x, halves[i], states[i], which
            left += x >= counts[which]
    return result


@brief
def _uniform(secret: int, positions: NDArray[np.int64], first: int, count: int) -> NDArray[np.float64]:
    result = np.empty((len(positions), count))
    for i, position in enumerate(positions):
        state = _mix(secret, position)
        for j in range(count):
            result[i, j] = (_mix(state, first + j) >> np.uint64(11)) * 2.0**-53
    return result


class Draws:
    """Random numbers with a row for each position. A row depends on the key and its position alone.

    Successive calls give fresh numbers, so make the same calls whatever earlier ones returned.
    """

    def __init__(self, secret: int, positions: NDArray[np.int64]) -> None:
        self._secret, self._positions, self._used = secret, positions, 0

    def child(self, name: int | str) -> "Draws":
        """An independent stream for the same positions."""
        return Draws(recent_key(self._secret, name), self._positions)

    def units(self, count: int) -> NDArray[np.float64]:
        """`(positions, count)` numbers in [0, 1)."""
        self._used += count
        numbers: NDArray[np.float64] = _uniform(self._secret, self._positions, self._used - count, count)
        return numbers

    def uniform(self, low: float = 0.0, high: float = 1.0) -> NDArray[np.float64]:
        """One number in [low, high) for each position."""
        return low + (high - low) * self.units(1)[:, 0]

    def chance(self, probability: float) -> NDArray[np.bool_]:
        """One coin for each position."""
        return self.units(1)[:, 0] < probability

    def below(self, limits: ArrayLike) -> NDArray[np.int64]:
        """Whole numbers from 0 to just under `limits`: one for each position, or a row for each if that is 2-D."""
        limits = np.asarray(limits)
        units = self.units(limits.shape[1]) if limits.ndim == 2 else self.units(1)[:, 0]
        return (units * limits).astype(np.int64)
