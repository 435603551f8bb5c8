"""Handing a disk many reads at once, through Linux's asynchronous I/O, so that a worker renders meanwhile."""

import ctypes
import os
import platform
import sys
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from datamodules.core.cache import direct
from datamodules.core.runtime.jit import kernel
from datamodules.core.runtime.libc import LIBC, close_file, open_file, syscall

Ints = NDArray[np.int64]
PATH, INTO, SIZE, OFFSET, COUNT = range(5)
"""The first columns of a request. `PATH` and `INTO` are addresses, and `COUNT` is how many bytes came."""
PENDING = -(1 << 62)
"""The count of a request that has not ended."""
_CALLS = {"x86_64": (206, 208, 209), "aarch64": (0, 4, 2)}
_SETUP, _GET_EVENTS, _SUBMIT = _CALLS.get(platform.machine(), (0, 0, 0))
_AVAILABLE = sys.platform == "linux" and platform.machine() in _CALLS
_DEPTH = 64
_MOST_FILES = 16  # Open at once on each thread, since a process may be allowed only 1,024.
_SUBMITTED, _IN_FLIGHT = range(2)
# In 64-bit words, `struct iocb` and `struct io_event`. A read's operation code is 0.
_TAG, _DESCRIPTOR, _BUFFER, _BLOCK_WORDS = 0, 2, 3, 8
_RESULT, _EVENT_WORDS = 2, 4

_idle: deque[int] = deque()  # Contexts are kept, because destroying one waits for tens of milliseconds.
_left: deque["Queue"] = deque()  # Closed while the disk could still write into their buffers.
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_left.clear)


def _context() -> int:
    """The system's handle on a queue, or 0 where it offers none."""
    with suppress(IndexError):  # Another thread took the last one.
        for _ in range(len(_left)):
            _left.popleft().close()
    with suppress(IndexError):
        return _idle.pop()
    made = ctypes.c_ulong(0)
    if _AVAILABLE:
        LIBC.syscall(ctypes.c_long(_SETUP), ctypes.c_long(_DEPTH), ctypes.byref(made))
    return made.value


@kernel
def _submit(context: int, requests: Ints, progress: Ints, stop: int, flags: int) -> None:
    """Begin the requests before `stop` that the queue has room for. One that cannot begin ends with no bytes."""
    blocks = np.zeros((_DEPTH, _BLOCK_WORDS), np.int64)
    pointers = np.int64(blocks.ctypes.data) + np.arange(_DEPTH) * blocks.strides[0]
    paths, descriptors = np.empty(_MOST_FILES, np.int64), np.empty(_MOST_FILES, np.int64)
    while progress[_SUBMITTED] < stop and progress[_IN_FLIGHT] < _DEPTH:
        count = files = 0
        while progress[_SUBMITTED] < stop and progress[_IN_FLIGHT] + count < _DEPTH and files < _MOST_FILES:
            number, file = progress[_SUBMITTED], 0
            progress[_SUBMITTED] += 1
            requests[number, COUNT], paths[files] = 0, requests[number, PATH]
            while paths[file] != paths[files]:
                file += 1
            if file == files:
                descriptors[file] = open_file(np.uintp(paths[file]), np.int32(flags)) if context else -1
                files += 1
            if descriptors[file] >= 0:
                blocks[count, _TAG], blocks[count, _DESCRIPTOR] = number, descriptors[file] << 32
                for column in (INTO, SIZE, OFFSET):
                    blocks[count, _BUFFER + column - INTO] = requests[number, column]
                count += 1
        begun = max(syscall(_SUBMIT, context, count, np.int64(pointers.ctypes.data), 0, 0), 0) if count else 0
        progress[_IN_FLIGHT] += begun
        for block in blocks[:begun]:
            requests[block[_TAG], COUNT] = PENDING
        for descriptor in descriptors[:files]:
            if descriptor >= 0:
                close_file(descriptor)


@kernel
def _collect(context: int, requests: Ints, progress: Ints, least: int, seconds: float) -> bool:
    """Note the requests that have ended. False if fewer than `least` do within `seconds`."""
    events = np.empty((_DEPTH, _EVENT_WORDS), np.int64)
    timeout = np.array([int(seconds), int(seconds % 1 * 1e9)])
    came = syscall(_GET_EVENTS, context, least, _DEPTH, np.int64(events.ctypes.data), np.int64(timeout.ctypes.data))
    for event in events[: max(came, 0)]:
        requests[event[_TAG], COUNT] = event[_RESULT]
        progress[_IN_FLIGHT] -= 1
    return bool(came >= least or came < 0)  # Below 0, a signal has interrupted the wait.


@kernel
def _advance(
    context: int, requests: Ints, progress: Ints, start: int, stop: int, ahead: int, flags: int, seconds: float
) -> bool:
    progress[_SUBMITTED] = max(progress[_SUBMITTED], start)
    while True:
        _submit(context, requests, progress, stop, flags)
        pending = (requests[start:stop, COUNT] == PENDING).sum()
        if not pending:
            _submit(context, requests, progress, ahead, flags)
            return True
        if not _collect(context, requests, progress, min(pending, progress[_IN_FLIGHT]), seconds):
            return False


class Queue:
    """One thread's reads, which begin in order. Where one ends with too few bytes, an ordinary read may still succeed.

    It must be closed, and keeps `owner` alive for as long as the disk may write into the requests' memory.
    """

    def __init__(self, requests: Ints, owner: object) -> None:
        self._context, self._requests, self._owner = _context(), requests, owner
        self._progress, self._process = np.zeros(2, np.int64), os.getpid()
        requests[:, COUNT] = PENDING
        self.overlaps = self._context != 0
        """False where nothing is read ahead."""

    def advance(self, start: int, stop: int, ahead: int, seconds: float) -> bool:
        """Wait for the requests from `start` to `stop`, then begin those up to `ahead`. False if `seconds` pass first.

        Later ones do not begin sooner, because a virtual disk may answer only once it has done all that it was given.
        """
        flags = direct.READING | direct.DIRECT
        return bool(_advance(self._context, self._requests, self._progress, start, stop, ahead, flags, float(seconds)))

    def close(self) -> None:
        """It never waits and takes no lock, since the garbage collector may call it on any thread."""
        if self._context and self._process == os.getpid():
            if self._progress[_IN_FLIGHT]:
                _collect(self._context, self._requests, self._progress, 0, 0.0)
            if self._progress[_IN_FLIGHT]:
                _left.append(self)
            else:
                _idle.append(self._context)
