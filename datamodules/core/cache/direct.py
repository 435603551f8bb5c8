"""Reading and writing around the page cache, which costs a small part of the CPU time of going through it."""

import errno
import fcntl
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.runtime.buffers import PAGE as PAGE
from datamodules.core.runtime.buffers import WORTH_KEEPING, BufferPool
from datamodules.core.runtime.jit import kernel
from datamodules.core.runtime.libc import close_file, open_file, pread

DIRECT: int = getattr(os, "O_DIRECT", 0)
READING = os.O_RDONLY | os.O_CLOEXEC


def padded(size: Any, unit: int = PAGE) -> Any:
    return size + -size % unit


def aligned(pool: BufferPool, size: int) -> NDArray[np.uint8]:
    """An uninitialised buffer that starts on a page. Sizes are rounded up to few kinds, so that they are reused."""
    return pool.take((max(1 << (size - 1).bit_length(), WORTH_KEEPING),), np.uint8)[:size]


def write(descriptor: int, data: NDArray[np.uint8], offset: int, *, direct: bool) -> None:
    """Write all of `data`. Where the file system refuses direct writes, ordinary ones serve."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, DIRECT * direct)
        done = 0
        while done < len(data):
            done += os.pwrite(descriptor, data[done:].data, offset + done)
    except OSError as error:
        if not direct or error.errno != errno.EINVAL:
            raise
        write(descriptor, data, offset, direct=False)


@kernel
def read(path: int, offset: int, size: int, into: int, direct: int) -> int:
    """Read from the file named at address `path`, and return how many bytes came, or -1 if it cannot be read.

    The file is opened for each read, which is cheap, so that a removed shard frees its room at once.
    """
    for flags in (READING | direct, READING):
        descriptor = open_file(path, flags)
        if descriptor >= 0:
            done, count = 0, 1
            while done < size and count > 0:
                count = pread(descriptor, into + done, size - done, offset + done)
                done += max(count, 0)
            close_file(descriptor)
            if count >= 0:
                return done
    return -1
