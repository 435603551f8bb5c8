"""The storage's part of the cache: fetched bytes, unpacked copies and indexes, within the cache's limit.

files-<origin>/
    <id>.room   empty, but as long as the room that it reserves, which is what the cache counts
    ledger      how much of that room is used
    held/       the content
"""

import fcntl
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import xxhash
from tqdm.auto import tqdm

from datamodules.core.storage.base import StorageError

_FULL_SECONDS, _WORTH_SAYING = 10, 100_000_000


class NoRoomError(StorageError):
    """The cache cannot hold a copy."""


class Space(Protocol):
    def open(self, dataset: str) -> tuple[Path, Any]: ...

    def reserve(self, part: Path, least: int, most: int) -> int: ...


class Cache(Protocol):
    """A hashable description of the node's cache."""

    def space(self) -> Space: ...


def progress_bar(title: str, total: int | None) -> Any:
    """Of bytes. It shows only on a terminal, and only for what takes long."""
    return tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=2, leave=False, disable=None)


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """A descriptor of a file that no other thread or process has locked. A lock ends with its process."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not do, if a child was forked meanwhile.
        os.close(descriptor)


def is_whole(copy: str, size: int | None) -> bool:
    """Whether a copy exists and, if its size is known, has not been cut short."""
    try:
        return os.path.getsize(copy) >= (size or 0)
    except OSError:
        return False


class Scratch:
    """Without a usable cache, it is a temporary folder that lasts as long as the process."""

    def __init__(self, cache: Cache | None, name: str) -> None:
        self._space: Space | None = None
        self._reserved, self._full_until, self._copied = 0, 0.0, 0
        self.coming: dict[int, int] = {}
        """The bytes that will be copied here as they are read, by the version of their file."""
        with suppress(OSError):
            if cache is not None:
                space = cache.space()
                own, self._claim = space.open(name)
                self._space, self.folder = space, own.parent
        if self._space is None:
            self._claim = tempfile.TemporaryDirectory(prefix="datamodules-")
            self.folder = Path(self._claim.name)
        (self.folder / "held").mkdir(exist_ok=True)

    @property
    def is_full(self) -> bool:
        return time.monotonic() < self._full_until

    def note_full(self) -> None:
        self._full_until = time.monotonic() + _FULL_SECONDS

    def place(self, *identity: object) -> str:
        """Where the thing that `identity` describes is kept. Its folder may not exist yet."""
        digest = xxhash.xxh3_128_hexdigest(repr(identity).encode())
        return f"{self.folder}/held/{digest[:2]}/{digest[2:]}"

    def take(self, count: int, expected: int = 0) -> bool:
        """Account for `count` more bytes, if they fit. Room for `expected` is set aside, ahead of decoded records."""
        if self._space is None:
            return True
        try:
            with locked(self.folder / "ledger") as ledger:
                used = max(int.from_bytes(os.pread(ledger, 8, 0), "little") + count, 0)
                if used > self._reserved and not self._reserve(self._space, used, expected):
                    self.note_full()
                    return False
                os.pwrite(ledger, used.to_bytes(8, "little"), 0)
                return True
        except OSError:
            return False

    def _reserve(self, space: Space, used: int, expected: int) -> bool:
        self._reserved = sum(room.stat().st_size for room in self.folder.glob("*.room"))
        if (lacking := used - self._reserved) > 0:
            most = max(lacking, expected + sum(self.coming.copy().values()) - self._reserved, self._reserved // 16)
            self._reserved += space.reserve(self.folder / f"{uuid.uuid4().hex}.room", lacking, most)
        return used <= self._reserved

    def copy(self, place: str, subject: str, size: int | None, content: Callable[[], Iterable[bytes]]) -> str:
        """`place`, once it holds `content`. One process of the node writes it, and the others wait for that.

        If its `size` is known, a lack of room shows before anything is read.
        """
        if is_whole(place, size):
            return place
        draft = Path(f"{place}.draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            with locked(Path(f"{place}.lock")):
                if is_whole(place, size):
                    return place
                self._discard(draft)  # A run may have been killed while it wrote this.
                try:
                    self._write(draft, subject, size, content)
                    draft.rename(place)
                except BaseException:
                    self._discard(draft)
                    raise
        except OSError as error:
            if error.errno is None:  # A fault of the content.
                raise
            raise self._no_room(subject, str(error.strerror)) from None
        return place

    def _write(self, draft: Path, subject: str, size: int | None, content: Callable[[], Iterable[bytes]]) -> None:
        """The draft is always as long as the room that was taken for it."""
        with draft.open("wb") as file, progress_bar(f"Copying {os.path.basename(subject)}", size) as bar:

            def grow(length: int) -> None:
                if (more := length - os.fstat(file.fileno()).st_size) > 0:
                    if not self.take(more):
                        raise self._no_room(subject, f"cache_size leaves no room for {length:,} bytes")
                    file.truncate(length)
                    self._announce(subject, more)

            grow(size or 0)
            for chunk in content():
                grow(file.tell() + len(chunk))
                bar.update(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())

    def _discard(self, draft: Path) -> None:
        if draft.exists():
            self.take(-draft.stat().st_size)
            draft.unlink()

    def _announce(self, subject: str, count: int) -> None:
        before, self._copied = self._copied, self._copied + count
        if before < _WORTH_SAYING <= self._copied:
            from lightning.pytorch.utilities import rank_zero_info  # noqa: PLC0415  A fetching helper needs no torch.

            rank_zero_info(
                f"Copying {subject} and files like it to {self.folder}, since they cannot be read where they lie. "
                "That counts towards cache_size."
            )

    def _no_room(self, subject: str, cause: str) -> NoRoomError:
        return NoRoomError(
            f"{subject} must be copied to {self.folder} before it can be read, and that failed: {cause}. Raise "
            "cache_size, set cache_dir to a larger disk, or unpack the data on a local one."
        )
