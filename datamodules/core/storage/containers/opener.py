"""Opening a container: its members come from this node's cache, from a saved index, or else from a scan."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from datamodules.core.runtime.lru import OPEN_FILES, LruCache
from datamodules.core.storage.base import Stat, Storage, StorageError, changed
from datamodules.core.storage.containers import parquet, saved, tar, tfrecord
from datamodules.core.storage.containers import zip as zips
from datamodules.core.storage.containers.container import Container
from datamodules.core.storage.containers.kinds import Kind
from datamodules.core.storage.containers.members import Members, Span
from datamodules.core.storage.scratch import Scratch, locked
from datamodules.errors import DataError, DataModulesError

log = logging.getLogger("datamodules")
_SCANS: dict[Kind, Callable[[Span], Members]] = {
    "zip": zips.scan, "tar": tar.scan, "compressed": tar.scan, "parquet": parquet.scan, "tfrecord": tfrecord.scan,
}  # fmt: skip


class _Descriptor:
    """Closes with its last reference."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


def local_span(path: str, name: str) -> Span:
    """The local file `path`, as it is now. Errors call it `name`."""
    first = os.stat(path)
    version = first.st_ino, first.st_size, first.st_mtime_ns

    def read(start: int, length: int) -> bytes:
        try:
            file = OPEN_FILES.get((path, version), lambda: _Descriptor(path))
            content = os.pread(file.number, length, start)
            while len(content) < length and (
                more := os.pread(file.number, length - len(content), start + len(content))
            ):
                content += more
            now = os.fstat(file.number)
        except OSError as error:
            raise StorageError(f"Cannot read {name}: {error.strerror}.") from None
        if (now.st_ino, now.st_size, now.st_mtime_ns) != version:
            raise changed(name)
        return content

    return Span(name, first.st_size, read, False)


def scanned_once(scratch: Scratch, what: str, state: Stat, scan: Callable[[], Members]) -> Members:
    """One process of the node scans, and the others wait for its result."""
    place = Path(scratch.place(what, saved.FORMAT, state.version))
    place.parent.mkdir(exist_ok=True)
    with locked(place.with_suffix(".scan")):
        with suppress(OSError, ValueError):
            return Members.from_bytes(place.read_bytes())
        members = scan()
        packed = members.to_bytes()
        with suppress(OSError):  # A damaged one fails its own checksum.
            if scratch.take(len(packed)):
                place.write_bytes(packed)
        return members


class Opener:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._indexes = LruCache(8)
        self.ignores_saved = False

    def forget(self) -> None:
        self._indexes.clear()

    def open(self, span: Span, kind: Kind, state: Stat, scratch: Scratch, outermost: str) -> Container:
        """`outermost` is the container that is a file of its own: this one, or the one that it lies in."""
        try:
            index = None if self.ignores_saved else self._saved(span, state, outermost)
            if kind == "compressed" or (kind == "tar" and index is None and tar.is_compressed(span)):
                packed, place = span, scratch.place("unpacked", state.version)
                plain = local_span(scratch.copy(place, span.path, None, lambda: tar.decompressed(packed)), span.path)
                span, index = plain, None
            if index is not None:
                return Container(span, state, index[0], scratch, doubted=index[1])
            if self.ignores_saved:  # DALI's index too, which lacks the hashes that show a changed label in a copy.
                members = scanned_once(scratch, "scan", state, lambda: _SCANS[kind](span))
            else:
                members = scanned_once(scratch, "members", state, lambda: self._scan(span, kind))
            return Container(span, state, members, scratch)
        except DataModulesError:
            raise
        except (ValueError, OSError, OverflowError) as error:
            raise DataError(f"Cannot read {span.path}: {error}.") from None

    def _scan(self, span: Span, kind: Kind) -> Members:
        return (self._from_dali_index(span) if kind == "tar" else None) or _SCANS[kind](span)

    def _from_dali_index(self, span: Span) -> Members | None:
        with suppress(OSError, ValueError, StorageError):
            return tar.from_dali_index(span, self._storage.read_text(f"{span.path[: -len('.tar')]}.idx"))
        return None

    def _saved(self, span: Span, state: Stat, outermost: str) -> tuple[Members, bool] | None:
        """The members in a saved index, and whether that was made from another copy of the container."""
        folder = outermost.rpartition("/")[0]
        path = f"{folder}/{saved.INDEX_NAME}"
        if (
            entry := self._indexes.get(path, lambda: dict(self._entries(path))).get(span.path[len(folder) + 1 :])
        ) is None:
            return None
        with suppress(ValueError):
            members, is_copy = Members.from_bytes(entry.packed), entry.version != state.version
            if entry.size == span.size and (not is_copy or saved.probe(span, members) == entry.probe):
                return members, is_copy
        log.warning(
            "%s is out of date for %s, which is scanned instead. Run `datamodules index` again.", path, span.path
        )
        return None

    def _entries(self, path: str) -> Iterator[tuple[str, saved.Saved]]:
        try:
            yield from saved.from_bytes(self._storage.read(path)).containers.items()
        except ValueError as error:
            log.warning("Not using %s, since %s. Run `datamodules index` again.", path, error)
        except (OSError, StorageError):  # A signed URL allows nothing beside it.
            return
