"""Deciding how many of the records on disk to read from there, and how many to decode again."""

import statistics
import threading
from collections import deque

import numpy as np
from numpy.typing import NDArray

_WINDOW_SECONDS = 0.1
_TRIALS = 5
_LEAST_SHARE, _SMALL_SHARE = 1e-4, 0.05
_LEAST_PATIENCE = 0.5


class Pace:
    """Keeps the wait for a record from disk below half the time that decoding one takes.

    Reads go on while workers decode, so a slow disk adds what it can deliver, and holds nothing back.
    """

    def __init__(self) -> None:
        self.share, self._was_slow = 1.0, False
        self._decodes: deque[float] = deque(maxlen=3 * _TRIALS)
        self._waited, self._waited_in_all, self._reads, self._owed = 0.0, 0.0, 0, 0.0
        self._lock = threading.Lock()

    def choose(self, count: int) -> NDArray[np.bool_]:
        """Which of `count` records on disk to read from there. They are spread evenly."""
        with self._lock:
            running = self._owed + self.share * np.arange(count + 1)
            self._owed = running[-1] % 1
            chosen: NDArray[np.bool_] = np.diff(running.astype(np.int64)) > 0
            if self._waited_in_all > _WINDOW_SECONDS and len(self._decodes) < _TRIALS:
                chosen[0] = False  # Waiting has begun to count, so it is time to learn what decoding costs.
            return chosen

    def patience(self, count: int) -> float:
        """The seconds to wait for `count` records before decoding them instead."""
        with self._lock:
            return max(2 * count * statistics.median_low(self._decodes or [0.0]), _LEAST_PATIENCE)

    def decoded(self, count: int, seconds: float) -> None:
        with self._lock:
            self._decodes.append(seconds / count)

    def waited(self, count: int, seconds: float) -> None:
        with self._lock:
            self._waited += seconds
            self._waited_in_all += seconds
            self._reads += count
            if not self._decodes:
                return
            fair = self._reads * statistics.median_low(self._decodes) / 2
            # Few reads are judged only if they are all that a small share allows, and went well.
            if max(self._waited, fair) > _WINDOW_SECONDS or (self.share < _SMALL_SHARE and self._waited < fair):
                change = min(max(fair / max(self._waited, 1e-9), 0.1), 2.0)
                # One bad window may be a pause of the whole process. Shedding reads for it would cost far more.
                if change >= 1 or self._was_slow or self.share < 1:
                    self.share = min(max(self.share * change, _LEAST_SHARE), 1.0)
                self._was_slow = change < 1
                self._waited, self._reads = 0.0, 0
