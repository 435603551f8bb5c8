"""Many whole files at once, for kernels to work on. Local ones are read in a single call, without the GIL."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.core.runtime.buffers import BufferPool
from datamodules.core.runtime.jit import kernel
from datamodules.core.runtime.libc import close_file, fadvise, lseek, open_file, pread

Ints = NDArray[np.int64]
_READING = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_WILL_NEED: int = getattr(os, "POSIX_FADV_WILLNEED", 0)
_OPEN_AT_ONCE = 12
_SLASH = ord("/")
_buffers = BufferPool()


class Contents(NamedTuple):
    """Files in memory, which stay there as long as `owner` lives."""

    addresses: Ints
    lengths: Ints
    owner: object

    @classmethod
    def of(cls, files: Sequence[bytes]) -> "Contents":
        pointers: Any = (ctypes.c_char_p * len(files))()
        pointers[:] = files
        return cls(np.frombuffer(pointers, np.int64), np.fromiter(map(len, files), np.int64, len(files)), files)

    def file(self, number: int) -> bytes:
        if isinstance(self.owner, list):
            return bytes(self.owner[number])
        return ctypes.string_at(self.addresses.item(number), self.lengths.item(number))


@kernel
def _read(paths: NDArray[np.uint8], into: NDArray[np.uint8], will_need: int) -> tuple[Ints, Ints]:
    """The system is told of each file some reads before its turn, so that a disk works on several at once."""
    starts = np.flatnonzero(paths == 0)[:-1] + 1
    addresses, lengths, descriptors = np.empty_like(starts), np.empty_like(starts), np.empty_like(starts)
    opened = done = used = 0
    count = len(starts)
    while done < count:
        while opened < min(count, done + _OPEN_AT_ONCE):
            start = starts[opened]
            descriptor = open_file(paths[start:].ctypes.data, _READING) if paths[start] == _SLASH else -1
            length = lseek(descriptor, 0, os.SEEK_END) if descriptor >= 0 else 0
            if 0 < length <= len(into) - used:
                if will_need:
                    fadvise(descriptor, 0, 0, will_need)
                addresses[opened], lengths[opened], descriptors[opened] = into[used:].ctypes.data, length, descriptor
                opened, used = opened + 1, used + length
            else:
                count = opened
                if descriptor >= 0:
                    close_file(descriptor)
        if done == opened or pread(descriptors[done], addresses[done], lengths[done], 0) != lengths[done]:
            break
        close_file(descriptors[done])
        done += 1
    for descriptor in descriptors[done:opened]:
        close_file(descriptor)
    return addresses[:done], lengths[:done]


def read_local(paths: bytes, most: int) -> Contents:
    """The first of `paths` that fit in `most` bytes, up to one that is not a plain local file or cannot be read.

    Each path stands between two zero bytes.
    """
    buffer = _buffers.take((most,), np.uint8)
    addresses, lengths = _read(np.frombuffer(paths, np.uint8), buffer, _WILL_NEED)
    return Contents(addresses, lengths, buffer)
