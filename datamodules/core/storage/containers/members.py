"""What a scan finds in a container: where each member lies, and the labels among them."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple
from weakref import WeakSet

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.storage.ranges import RangeFile, Read

PLAIN, IN_ROW_GROUP = -1, -2
"""Methods. Those from 0 are a zip's own."""
MOST_GAP = 1 << 16
_PROBE_BYTES = 1 << 13
_ALL_WINDOWS_BYTES = 64 << 20


class Span(NamedTuple):
    """A container's bytes."""

    path: str
    size: int
    read: Read
    is_remote: bool
    is_cached: Callable[[int, int], bool] = lambda start, length: False
    """Whether a remote range is known to be on this machine."""
    progress: Callable[[int], object] = lambda _: None

    def open(self) -> RangeFile:
        return RangeFile(self.read, self.size)


class Member(NamedTuple):
    offset: int
    size: int
    method: int = PLAIN
    stored: int = 0
    """In a zip, its compressed size. For `PLAIN`, how many bytes before it `check` covers. Else its row group."""
    check: int = 0
    """In a zip, its CRC. For `PLAIN`, a hash of the headers and labels before it, which shows a stale index."""


def gap_hash(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content) >> 1


@dataclass
class Members:
    names: list[str]
    table: NDArray[np.int64]
    """A `Member` in each row."""
    notes: dict[str, Any] = field(default_factory=dict)
    """`labels` by sample, `classes`, `links` and their targets, empty `folders`, a `repeated` name, and `probes`.

    A zip has `shadowed` names. Records have a `count`, and Parquet's `columns` may be `image_columns` or, where
    several could hold the class, `class_columns`.
    """

    @classmethod
    def of(cls, members: dict[str, Member], **notes: Any) -> "Members":
        table = np.array(list(members.values()), np.int64).reshape(-1, len(Member._fields))
        return cls(list(members), table, {name: note for name, note in notes.items() if note})

    @cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def to_bytes(self) -> bytes:
        text = json.dumps([self.names, self.notes]).encode()
        return zlib.compress(len(text).to_bytes(8, "little") + text + self.table.astype("<i8").tobytes(), 1)

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Members":
        """Raises `ValueError` if they are damaged."""
        try:
            content = zlib.decompress(packed)
            end = 8 + int.from_bytes(content[:8], "little")
            names, notes = json.loads(content[8:end])
            return cls(names, np.frombuffer(content[end:], "<i8").reshape(len(names), len(Member._fields)), notes)
        except (zlib.error, TypeError) as error:
            raise ValueError(str(error)) from None

    def probes(self, size: int) -> list[tuple[int, int]]:
        """The starts and lengths of a few ranges that tell this container from another of its size."""
        each = min(_PROBE_BYTES, size // 128 + 1)
        last = max(int((self.table[:, 0] + self.table[:, 1]).max(initial=0)) - each // 2, 0)
        return [(0, each), (min(last, size - each), each), (size - each, each), *self.notes.get("probes", ())]


def member_name(raw: str) -> str:
    """A name as it would be unpacked. One that leads outside the archive raises `ValueError`."""
    if raw[:1] not in "./" and "/." not in raw and "\\" not in raw and "//" not in raw and raw[-1] != "/":
        return raw
    parts = [part for part in raw.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts:
        raise ValueError(f"its member {raw!r} leads outside the archive")
    return "/".join(parts)


def image_ending(start: bytes) -> str | None:
    """The usual ending of an image that begins so."""
    starts = {b"\xff\xd8": "jpg", b"\x89PNG": "png", b"RIFF": "webp", b"II*\0": "tif", b"MM\0*": "tif", b"II+\0": "tif",
              b"GIF8": "gif", b"BM": "bmp"}  # fmt: skip
    return next((ending for magic, ending in starts.items() if start.startswith(magic)), None)


class Window:
    """Reads forwards through a container in few requests, and leaps over large members."""

    _open: ClassVar["WeakSet[Window]"] = WeakSet()

    def __init__(self, span: Span) -> None:
        self._span, self._start, self._content = span, 0, b""
        self._least, self._most = (1 << 16, 16 << 20) if span.is_remote else (1 << 13, 1 << 13)
        self._length = self._least
        self._open.add(self)

    def read(self, start: int, length: int) -> bytes:
        end = self._start + len(self._content)
        if start < self._start:
            return self._span.read(start, length)
        if start + length > end:
            leaps = start - end > self._most // 4
            share = max(_ALL_WINDOWS_BYTES // max(len(self._open), 1), self._least)  # Many are scanned at once.
            self._length = self._least if leaps else min(16 * self._length, self._most, share)
            # Without a leap, the members on the way are fetched too, since the cache keeps them for the first epoch.
            begin, kept = (start, b"") if leaps else (end, self._content[max(start - MOST_GAP - self._start, 0) :])
            self._content = kept + self._span.read(begin, max(self._length, start + length - begin))
            self._start = begin - len(kept)
            self._span.progress(self._start + len(self._content) - end)
        return self._content[start - self._start : start - self._start + length]
