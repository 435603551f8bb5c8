"""The storage that everything uses. It sends each path to this machine, to a remote store, or into a container."""

import fnmatch
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from datamodules.core.storage.access import scratch_for
from datamodules.core.storage.base import Folder, Location, Stat
from datamodules.core.storage.containers.kinds import ON_THE_WAY, is_archive
from datamodules.core.storage.held import Held
from datamodules.core.storage.many import Contents, read_local
from datamodules.core.storage.mounts import SCANS_AT_ONCE, Mounts
from datamodules.core.storage.ranges import RangeFile, Read
from datamodules.core.storage.remote import AROUND_RANGES, concurrently
from datamodules.core.storage.urls import Url, is_url, split_url
from datamodules.errors import DataModulesError


def _sliced(content: Callable[[], bytes], start: int, length: int) -> bytes:
    return content()[start : start + length]


class Router(Mounts):
    """`data.zip/train/7.jpg` names a member. `stat` calls a zip or a tar a folder, but `read` gives its bytes."""

    def _after_fork(self) -> None:
        super()._after_fork()
        self.held: list[Held] = []
        """What loaders have read ahead. The list is replaced, and never changed."""

    def list(self, folder: Location) -> Folder:
        path = str(folder)
        if inside := self._split(f"{path}/"):
            return inside[0].list(inside[1].rstrip("/"))
        return self._remote.list(path) if is_url(path) else self._local.list(path)

    def stat(self, path: Location) -> Stat:
        found = self._stat(path := str(path))
        return found._replace(is_folder=True) if is_archive(path) else found

    def find(self, path: Location) -> Stat | None:
        try:
            return self.stat(path)
        except DataModulesError:  # Wrong settings, or a damaged container on the way.
            raise
        except (OSError, ValueError):
            return None

    def read(self, path: Location, start: int = 0, length: int | None = None) -> bytes:
        path = str(path)
        for held in self.held:
            if (content := held.take(path, for_good=length is None)) is not None:
                return content[start : None if length is None else start + length]
        return self._read(path, start, length)

    def _read(self, path: str, start: int, length: int | None) -> bytes:
        if path[:1] == "/" and not self._containers:
            try:
                return self._local.read(path, start, length)
            except NotADirectoryError:
                pass
        if inside := self._split(path):
            return inside[0].read(inside[1], start, length)
        return self._remote.read(path, start, length) if is_url(path) else self._local.read(path, start, length)

    def read_many(self, paths: bytes, most: int) -> Contents:
        """The first of `paths`, each between two zero bytes, that hold about `most` bytes.

        There is at least one, so only the first can raise `OSError`.
        """
        if not self.held and len((contents := read_local(paths, most)).lengths):
            return contents
        first, *others = os.fsdecode(paths[1:-1]).split("\0")
        files = [self.read(first)]
        size = len(files[0])
        with suppress(OSError):
            for path in others:
                if size >= most:
                    break
                files.append(self.read(path))
                size += len(files[-1])
        return Contents.of(files)

    def read_small(self, path: str, most: int) -> bytes | None:
        """A whole file, unless it has over `most` bytes."""
        if not self._is_local(path):
            return self._read(path, 0, None) if self._stat(path).size <= most else None
        with self._local.open(path, 0) as file:  # In few system calls, since each passes the GIL to another thread.
            size = os.fstat(file.fileno()).st_size
            return content if size <= most and len(content := file.read(size + 1)) == size else None

    def is_cached(self, path: str) -> bool:
        """Whether a member of a remote container is known to need no request."""
        try:
            inside = self._split(path) if is_url(path) else None
            return inside is not None and inside[0].is_cached(inside[1])
        except (OSError, DataModulesError):  # Whoever reads it will meet the error.
            return False

    def has_ranges(self, path: Location) -> bool:
        """Whether a file is not in this machine's file system, but a range of it can be read without the rest."""
        inside = self._split(path := str(path))
        return not inside[0].is_compressed(inside[1]) if inside else is_url(path)

    def read_ranges(self, ranges: Sequence[tuple[Location, int, int]]) -> Sequence[bytes]:
        """Each path's bytes from a start and of a length. Those that need a request are fetched side by side."""

        def read(number: int) -> bytes:
            path, start, length = ranges[number]
            if is_url(path := str(path)) and not self._split(path):
                return self._remote.read(path, start, length, around=AROUND_RANGES)
            return self._read(path, start, length)

        def is_far(path: str, start: int, length: int) -> bool:
            return is_url(path) and not self.span(path).is_cached(start, length)

        far = [number for number, (path, *part) in enumerate(ranges) if is_far(str(path), *part)]
        fetched = dict(zip(far, concurrently(read, far), strict=True))
        return [fetched[number] if number in fetched else read(number) for number in range(len(ranges))]

    def view(self, path: Location, start: int, length: int) -> NDArray[np.uint8]:
        """A range of which only a part will be looked at. It is mapped, if the file is or must be on this machine."""
        inside = self._split(path := str(path))
        if self.has_ranges(path) or (inside and inside[0].is_unpacked_in_memory(inside[1])):
            return np.frombuffer(self.read(path, start, length), np.uint8)
        return np.memmap(self.local_path(path), np.uint8, "r", start, length)

    def _is_local(self, path: str) -> bool:
        return not is_url(path) and not self._split(path)

    def open(self, path: Location, buffering: int = -1) -> BinaryIO:
        path = str(path)
        if self._is_local(path):
            return self._local.open(path, buffering)
        read: Read = partial(self.read, path)
        if (inside := self._split(path)) and inside[0].is_unpacked_in_memory(inside[1]):
            read = partial(_sliced, cache(partial(self._read, path, 0, None)))
        file = RangeFile(read, self._stat(path).size, partial(self.local_path, path))
        return file.buffered(1 << 20 if buffering == 0 else 1 << 16)

    def local_path(self, path: Location) -> str:
        """What is remote or packed is copied to the cache first: a file, or a folder with all that is in it."""
        path = str(path)
        if self.is_folder(path) and not os.path.isdir(path):
            return self._local_folder(path)
        if self._is_local(path):
            return path
        inside, modified = self._split(path), self._stat(path).modified
        copy = inside[0].local_copy(inside[1]) if inside else self._remote.local_copy(path)
        if os.stat(copy).st_mtime_ns != modified:
            os.utime(copy, ns=(modified, modified))
        return copy

    def _local_folder(self, path: str) -> str:
        files = sorted(found for found in self.glob(f"{glob.escape(path)}/**") if not self.is_folder(found))
        folder = Path(scratch_for(self.outermost(path)).place("folder", path, self.version(files)))
        for file, copy in zip(files, concurrently(self.local_path, files, SCANS_AT_ONCE), strict=True):
            (link := folder / file[len(path) + 1 :]).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(copy)
        return str(folder)

    def glob(self, pattern: Location) -> Iterable[str]:
        pattern = str(pattern)
        if is_url(pattern):
            origin, key = split_url(pattern)
            return self._matches(origin, key.split("/"))
        if ON_THE_WAY.search(pattern) and pattern.startswith("/"):
            return self._matches("", pattern[1:].split("/"))
        return self._local.glob(pattern)

    def _matches(self, path: str, parts: Sequence[str], depth: int = 0) -> Iterator[str]:
        if not parts:
            yield from [path] if self.find(path) else []
        elif not glob.has_magic(parts[0]):
            yield from self._matches(f"{path}/{parts[0]}", parts[1:])
        elif self.is_folder(path or "/") and depth < 32:  # Links may form a loop.
            found = self.list(path or "/")
            names = [name for name in (*found.folders, *found.files) if name[0] != "." or parts[0][0] == "."]
            if parts[0] == "**":
                yield from self._matches(path, parts[1:] or ["*"])
                for name in set(names).intersection(found.folders):
                    yield from self._matches(f"{path}/{name}", parts, depth + 1)
            for name in () if parts[0] == "**" else fnmatch.filter(names, parts[0]):
                yield from self._matches(f"{path}/{name}", parts[1:])

    def resolve(self, path: Location) -> Path:
        return Url(path) if is_url(str(path)) else self._local.resolve(path)
