"""A file object over anything that can be read by ranges."""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO, cast

Read = Callable[[int, int], bytes]
"""From a start and a length to the bytes there."""


def read_range(copy: str, start: int, length: int) -> bytes:
    """From a file in the cache."""
    with open(copy, "rb") as file:
        file.seek(start)
        return file.read(length)


class RangeFile(io.RawIOBase):
    """`local_path` makes a copy on this machine, for a caller that asks for a descriptor."""

    def __init__(self, read: Read, size: int, local_path: Callable[[], str] | None = None) -> None:
        self._read, self._size, self._local_path, self._position = read, size, local_path, 0
        self._descriptor: int | None = None

    def buffered(self, size: int = 1 << 16) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(self, size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("Cannot seek before the start of a file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        content = self._read(self._position, left if size is None or size < 0 else min(size, left)) if left else b""
        self._position += len(content)
        return content

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        content = self.read(len(view))
        view[: len(content)] = content
        return len(content)

    def fileno(self) -> int:
        if self._local_path is None:
            return super().fileno()
        if self._descriptor is None:
            self._descriptor = os.open(self._local_path(), os.O_RDONLY)
        return self._descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        super().close()
