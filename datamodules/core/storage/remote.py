"""Objects behind URLs. Each is read in the version that was listed, through the node's cache."""

import errno
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import xxhash

from datamodules.core.storage.access import Access, access_to, scratch_for
from datamodules.core.storage.base import Folder, Stat, StorageError, changed
from datamodules.core.storage.blocks import Blocks
from datamodules.core.storage.clients.base import CONNECTIONS, Client, Entries, Entry, NoRangesError, TransientError
from datamodules.core.storage.connection import Connection
from datamodules.core.storage.ranges import read_range
from datamodules.core.storage.scratch import is_whole
from datamodules.core.storage.urls import split_url

T = TypeVar("T")
R = TypeVar("R")
_WHOLE_BYTES, _REQUEST_BYTES, _COPY_BYTES = 4 << 20, 4 << 20, 32 << 20
AROUND_MEMBERS, AROUND_RANGES = 1 << 20, 64 << 10
"""While the cache has room, a read is widened to so many bytes, since the epoch will need its neighbours too."""


def concurrently(function: Callable[[T], R], items: Sequence[T], threads: int = CONNECTIONS) -> list[R]:
    """`map`, for calls that mostly wait."""
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(threads, len(items)), "storage") as pool:
        return list(pool.map(function, items))


def _identity(url: str) -> int:
    return xxhash.xxh3_64_intdigest(url.encode(errors="surrogatepass")) >> 1


def _plain(url: str) -> str:
    return "/".join(split_url(url)).rstrip("/")


def _bytes_in(entries: Entries) -> int:
    return sum([entry.size for entry in entries.values() if entry is not None])


def _missing(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or directory", url)


class _LastRead(threading.local):
    kept = True
    """Set to False by a read on this thread whose bytes the cache did not keep."""


LAST_READ = _LastRead()


class Remote:
    """What it learns of objects and folders stands until `forget`.

    `before_listing` is called once for each URL that was given to `forget`, and may call `use_saved`.
    """

    def __init__(self, before_listing: Callable[[str], None]) -> None:
        self._before_listing, self._tops = before_listing, set[str]()
        self._folders: dict[str, Entries] = {}
        self._objects: dict[str, Entry] = {}
        """Those that were asked for one by one, and are in no listed folder."""
        self._known_bytes = Counter[str]()
        """Of all those objects, by origin."""
        self._refused: dict[str, str] = {}
        self._blocks: dict[str, tuple[tuple[Access, int | None], Blocks]] = {}
        """Of the objects that are read in parts."""
        self._connections: dict[tuple[int, str], Connection] = {}

    def forget(self, starts: tuple[str, ...]) -> None:
        """Look again at the URLs that begin so."""
        if not starts:
            return
        for parent in {start.rpartition("/")[0] for start in starts}:
            entries = self._folders.pop(parent, {})  # It is listed again, but its other objects keep their versions.
            self._objects.update({f"{parent}/{name}": entry for name, entry in entries.items() if entry is not None})
        for url in [url for url in self._objects.copy() if url.startswith(starts)]:
            self._known_bytes[split_url(url)[0]] -= self._objects.pop(url).size
        for url in [url for url in self._folders.copy() if url.startswith(starts)]:
            self._known_bytes[split_url(url)[0]] -= _bytes_in(self._folders.pop(url))
        self._refused = {top: why for top, why in self._refused.items() if not top.startswith(starts)}
        self._blocks = {}
        self._tops.update(map(_plain, starts))

    def listed_below(self, top: str) -> dict[str, Entries]:
        return {url: entries for url, entries in sorted(self._folders.items()) if f"{url}/".startswith(f"{top}/")}

    def use_saved(self, folders: dict[str, Entries]) -> None:
        """Take these folders as listed."""
        for url, entries in folders.items():
            self._note_folder(url, entries)

    def uses_saved(self, top: str, folders: dict[str, Entries]) -> bool:
        return self._folders.get(top) is folders.get(top) and top not in self._refused

    def refuse(self, top: str, message: str) -> None:
        """From now on, any use of what lies below `top` is an error."""
        self._refused = self._refused | {top: message}

    def _call(self, url: str, request: Callable[[Client], T]) -> T:
        slot, options = (os.getpid(), split_url(url)[0]), access_to(url).options
        if (connection := self._connections.get(slot)) is None:
            connection = self._connections.setdefault(slot, Connection(slot[1], options))
        if connection.options != options:
            connection = self._connections[slot] = Connection(slot[1], options)
        return connection.call(url, request)

    def _note_folder(self, url: str, entries: Entries) -> None:
        known = _bytes_in(self._folders.get(url, {}))
        if self._objects:
            known += sum(entry.size for name in entries if (entry := self._objects.pop(f"{url}/{name}", None)))
        self._known_bytes[split_url(url)[0]] += _bytes_in(entries) - known
        self._folders[url] = entries

    def _known(self, url: str) -> Entry | None:
        parent, _, name = url.rpartition("/")
        if (entries := self._folders.get(parent)) is not None and name in entries:
            if (entry := entries[name]) is None:
                raise _missing(url)
            return entry
        return self._objects.get(url)

    def _entry(self, url: str) -> Entry:
        """An object's pinned version. A folder is not found."""
        for top, message in self._refused.items():
            if url.startswith(f"{top}/"):
                raise StorageError(message)
        if (entry := self._known(url) or self._known(url := _plain(url))) is not None:
            return entry
        if url not in self._folders:
            origin, key = split_url(url)
            with suppress(FileNotFoundError):
                entry = self._call(url, lambda client: client.head(key))
                self._known_bytes[origin] += entry.size * (url not in self._objects)
                return self._objects.setdefault(url, entry)
        raise _missing(url)

    def list_now(self, url: str) -> Entries:
        """What the store says of a folder, whatever is known of it."""
        with suppress(FileNotFoundError):
            return self._call(url, lambda client: client.list(split_url(url)[1]))
        return {}

    def _entries(self, url: str) -> Entries:
        if url in self._tops:
            self._tops.discard(url)
            self._before_listing(url)
        if url not in self._folders:
            if not (entries := self.list_now(url)):
                raise _missing(url)
            unsized = [name for name, entry in entries.items() if entry is not None and entry.size < 0]
            entries.update(zip(unsized, concurrently(partial(self._linked, url), unsized), strict=True))
            self._note_folder(url, entries)
        return self._folders[url]

    def _linked(self, folder: str, name: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return self._entry(f"{folder}/{name}")
        return None

    def is_object(self, url: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._entry(url))
        return False

    def list(self, url: str) -> Folder:
        entries = self._entries(url := _plain(url))
        files = {name: _identity(f"{url}/{name}") for name, entry in entries.items() if entry is not None}
        return Folder(_identity(url), files, [name for name in entries if name not in files], set(), {})

    def stat(self, url: str) -> Stat:
        try:
            entry = self._entry(url := _plain(url))
        except FileNotFoundError:
            self._entries(url)
            return Stat(0, 0, 0, _identity(url), True)
        return Stat(entry.size, entry.modified, _identity(repr((url, *entry.version))), _identity(url), False)

    def read(self, url: str, start: int, length: int | None, *, around: int | None = None, keep: bool = True) -> bytes:
        """`around` is for an object of many records, of which this node may need only some."""
        entry, access = self._entry(url), access_to(url)
        stop = entry.size if length is None else min(start + length, entry.size)
        if stop <= start:
            return b""
        content = self._cached(url, entry, access, around).read(start, stop, keep) if access.keeps_bytes else None
        if content is None:
            LAST_READ.kept = False
            return b"".join(self._fetch(url, entry, start, stop))
        return content

    def _cached(self, url: str, entry: Entry, access: Access, around: int | None) -> Blocks:
        if (known := self._blocks.get(url)) is not None and known[0] == (access, around or known[0][1]):
            return known[1]
        if is_small := around is None and entry.size <= _WHOLE_BYTES:
            stretch = _WHOLE_BYTES
        else:
            stretch = min(entry.size // 32, around or AROUND_RANGES) if access.partitions == 1 else 0
        scratch, fetch = scratch_for(url), partial(self._fetch, url, entry)
        expected = self._known_bytes[split_url(url)[0]] // access.partitions
        blocks = Blocks(scratch, scratch.place("blocks", self.stat(url).version), entry.size, fetch, expected, stretch)
        if not is_small:
            self._blocks[url] = (access, around), blocks
        return blocks

    def is_cached(self, url: str, start: int, length: int) -> bool:
        """Whether this process has already fetched a range, as the neighbour of another."""
        return (known := self._blocks.get(url)) is not None and known[1].has(start, start + length)

    def _fetch(self, url: str, entry: Entry, start: int, stop: int) -> Sequence[bytes | memoryview]:
        key = split_url(url)[1]

        def get(low: int) -> bytes | memoryview:
            high = min(low + _REQUEST_BYTES, stop)

            def request(client: Client) -> bytes | memoryview:
                if len(content := client.get(key, low, high, entry)) != high - low:
                    raise TransientError("the connection was dropped")
                return content

            return self._call(url, request)

        if not access_to(url).keeps_bytes or not is_whole(copy := self._copy_place(url), entry.size):
            try:
                return concurrently(get, range(start, stop, _REQUEST_BYTES), 8)
            except FileNotFoundError:
                raise changed(url) from None
            except NoRangesError:
                copy = self._download(url, entry)
        return [read_range(copy, start, stop - start)]

    def _copy_place(self, url: str) -> str:
        return f"{scratch_for(url).place('copy', self.stat(url).version)}/{url.rpartition('/')[2]}"

    def _download(self, url: str, entry: Entry) -> str:
        """From a server that sends only whole objects."""

        def request(client: Client) -> str:
            content = partial(client.stream, split_url(url)[1], entry)
            return scratch_for(url).copy(self._copy_place(url), url, entry.size, content)

        return self._call(url, request)

    def local_copy(self, url: str) -> str:
        """The whole object in the cache, under its own name."""
        entry = self._entry(url)

        def content() -> Iterator[bytes]:
            for start in range(0, entry.size, _COPY_BYTES):
                yield self.read(url, start, _COPY_BYTES, keep=False)

        if not is_whole(self._copy_place(url), entry.size):
            # A server without ranges makes the copy here, and not inside the lock.
            self._fetch(url, entry, 0, min(entry.size, 1))
        return scratch_for(url).copy(self._copy_place(url), url, entry.size, content)
