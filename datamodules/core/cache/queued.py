"""Handing a disk many reads at once, through Linux's asynchronous I/O.

With one read at a time, the disk stands idle whenever the reading thread has to wait for a core.
"""

import ctypes
import os
import platform
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from datamodules.core.runtime.jit import kernel
from datamodules.core.runtime.libc import LIBC, close_file, open_file, syscall

Ints = NDArray[np.int64]
PATH, INTO, SIZE, OFFSET = range(4)
"""The columns of a request. The first two are addresses."""
_CALLS = {"x86_64": (206, 208, 209), "aarch64": (0, 4, 2)}
_SETUP, _GET_EVENTS, _SUBMIT = _CALLS.get(platform.machine(), (0, 0, 0))
_AVAILABLE = sys.platform == "linux" and platform.machine() in _CALLS
_DEPTH = 32
# In 64-bit words, `struct iocb` and `struct io_event`. A read's operation code is 0.
_TAG, _DESCRIPTOR, _BUFFER, _BLOCK_WORDS = 0, 2, 3, 8
_RESULT, _EVENT_WORDS = 2, 4

_idle: deque[int] = deque()  # Queues are kept, because destroying one waits for tens of milliseconds.
os.register_at_fork(after_in_child=_idle.clear)


@contextmanager
def disk_queue() -> Iterator[int]:
    """A queue for this thread to use, or 0 where the system offers none."""
    try:
        queue = _idle.pop()
    except IndexError:
        made = ctypes.c_ulong(0)
        if _AVAILABLE:
            LIBC.syscall(ctypes.c_long(_SETUP), ctypes.c_long(_DEPTH), ctypes.byref(made))
        queue = made.value
    yield queue
    _idle.append(queue)


@kernel
def _collect(queue: int, submitted: int, counts: Ints) -> None:
    events, ended = np.zeros((_DEPTH, _EVENT_WORDS), np.int64), 0
    while ended < submitted:
        left = submitted - ended
        came = syscall(_GET_EVENTS, queue, left, left, np.int64(events[ended:].ctypes.data), 0)
        if came > 0:  # Otherwise a signal has interrupted the wait.
            ended += came
    for event in events[:ended]:
        counts[event[_TAG]] = event[_RESULT]


@kernel
def read_queued(queue: int, requests: Ints, flags: int) -> Ints:
    """How many bytes came for each request. Where that is too few, an ordinary read may still succeed."""
    counts = np.zeros(len(requests), np.int64)
    blocks = np.zeros((_DEPTH, _BLOCK_WORDS), np.int64)
    pointers = np.int64(blocks.ctypes.data) + np.arange(_DEPTH) * blocks.strides[0]
    for first in range(0, len(requests) if queue else 0, _DEPTH):
        opened = 0
        for number in range(first, min(first + _DEPTH, len(requests))):
            descriptor = open_file(np.uintp(requests[number, PATH]), np.int32(flags))
            if descriptor >= 0:
                blocks[opened, _TAG], blocks[opened, _DESCRIPTOR] = number, np.int64(descriptor) << 32
                for column in (INTO, SIZE, OFFSET):
                    blocks[opened, _BUFFER + column - INTO] = requests[number, column]
                opened += 1
        submitted = syscall(_SUBMIT, queue, opened, np.int64(pointers.ctypes.data), 0, 0)
        for block in blocks[:opened]:
            close_file(block[_DESCRIPTOR] >> 32)
        _collect(queue, submitted, counts)
    return counts
