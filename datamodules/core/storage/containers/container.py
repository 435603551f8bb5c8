"""An open container: its members as files, in folders."""

import errno
import logging
import os
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

from datamodules.core.runtime.lru import LruCache
from datamodules.core.storage.base import Folder, Stat, StorageError
from datamodules.core.storage.containers import parquet
from datamodules.core.storage.containers import zip as zips
from datamodules.core.storage.containers.members import IN_ROW_GROUP, PLAIN, Member, Members, Span, gap_hash
from datamodules.core.storage.ranges import read_range
from datamodules.core.storage.scratch import NoRoomError, Scratch

log = logging.getLogger("datamodules")
_IN_MEMORY_BYTES, _CHUNK, _MOST_LINKS = 16 << 20, 1 << 24, 16
_ROW_GROUPS = LruCache(512 << 20)
"""The latest of those that the cache had no room for."""


@cache
def _warn_of_no_room(folder: Path) -> None:
    log.warning(
        "%s has no room to unpack all of the compressed Parquet files. Each of the other images costs a whole row "
        "group, which is slow. Raise cache_size, or write the files without compression.",
        folder,
    )


def within(span: Span, offset: int, size: int, start: int, length: int) -> bytes:
    """A range of the part of `span` that begins at `offset`."""
    return span.read(offset + start, length) if (length := min(length, size - start)) > 0 else b""


class Container:
    """`doubted`: the members come from an index of another copy of this file, so each read checks what it can."""

    def __init__(self, span: Span, state: Stat, members: Members, scratch: Scratch, *, doubted: bool = False) -> None:
        self.span, self.state, self.members = span, state, members
        self._scratch, self._doubted = scratch, doubted
        self._links: dict[str, str] = members.notes.get("links", {})
        self.shadowed: dict[str, set[str]] = {}
        """By folder: the names that stand for several different files."""
        for folder, name in map(posixpath.split, members.notes.get("shadowed", ())):
            self.shadowed.setdefault(folder, set()).add(name)
        if in_row_groups := int(members.table[members.table[:, 2] == IN_ROW_GROUP, 1].sum()):
            scratch.coming[state.version] = in_row_groups

    def _followed(self, name: str) -> str:
        """A name with its links replaced by their targets, which never leave the container."""
        for _ in range(_MOST_LINKS if self._links else 0):
            link = name
            while link and link not in self._links:
                link = link.rpartition("/")[0]
            if not link:
                break
            name = posixpath.normpath(self._links[link] + name[len(link) :])
        return "" if name == "." else name

    def _row(self, name: str) -> int | None:
        row = self.members.rows.get(name)
        return self.members.rows.get(self._followed(name)) if row is None else row

    def _missing(self, name: str) -> OSError:
        return FileNotFoundError(errno.ENOENT, "No such file or directory", f"{self.span.path}/{name}")

    def _member(self, name: str) -> Member:
        if (row := self._row(name)) is None:
            raise self._missing(name)
        return Member(*self.members.table[row].tolist())

    @cached_property
    def _tree(self) -> dict[str, Folder]:
        tree, own = dict[str, Folder](), self.state.identity

        def folder(path: str) -> Folder:
            parts = path.split("/") if path else []
            for depth in range(len(parts) + 1):
                if (inner := "/".join(parts[:depth])) not in tree:
                    tree[inner] = Folder(hash((own, -1, len(tree))), {}, [], set(), {})
                    if depth:
                        tree["/".join(parts[: depth - 1])].folders.append(parts[depth - 1])
            return tree[path]

        for path in ("", *self.members.notes.get("folders", ())):
            folder(path)
        for row, path in enumerate(self.members.names):
            parent, _, name = path.rpartition("/")
            (tree.get(parent) or folder(parent)).files[name] = hash((own, row))
        for path, target in self._links.items():
            parent, _, name = path.rpartition("/")
            if (linked := self._row(path)) is not None:
                folder(parent).files[name] = hash((own, linked))
                tree[parent].links.add(name)
            elif self._followed(path) in tree:
                folder(parent).folders.append(name)
            else:
                folder(parent).broken[name] = target
        return tree

    def list(self, name: str) -> Folder:
        if (found := self._tree.get(self._followed(name))) is None:
            raise self._missing(name)
        return found._replace(files=dict(found.files))

    def stat(self, name: str) -> Stat:
        state = self.state
        if (row := self._row(name)) is None:
            if (found := self._tree.get(self._followed(name))) is None:
                raise self._missing(name)
            return Stat(0, state.modified, state.version, found.identity, True)
        size = self.members.table.item(row, 1)
        return Stat(size, state.modified, hash((state.version, row)), hash((state.identity, row)), False)

    def read(self, name: str, start: int, length: int | None) -> bytes:
        member = self._member(name)
        whole = not start and (length is None or length >= member.size)
        length = member.size if length is None else length
        if member.method == PLAIN:
            if not (self._doubted and whole and member.stored):
                return within(self.span, member.offset, member.size, start, length)
            content = self.span.read(member.offset - member.stored, member.stored + member.size)
            if gap_hash(content[: member.stored]) != member.check:
                raise StorageError(
                    f"{self.span.path} has changed since its index was saved. Run `datamodules index` again."
                )
            return content[member.stored :]
        if member.method == zipfile.ZIP_STORED and not whole:
            return within(self.span, zips.content_offset(self.span, member), member.size, start, length)
        length = max(min(length, member.size - start), 0)
        if member.method == IN_ROW_GROUP:
            return self._from_row_group(member, member.offset + start, length)
        if whole or member.size <= _IN_MEMORY_BYTES:
            return zips.read(self.span, member)[start : start + length]
        return read_range(self.local_copy(name), start, length)

    def _from_row_group(self, member: Member, start: int, length: int) -> bytes:
        place = self._scratch.place("row group", self.state.version, member.stored, member.check)
        values = cache(partial(parquet.row_group, self.span, member))
        if not self._scratch.is_full or os.path.exists(place):
            with suppress(NoRoomError):
                return read_range(self._scratch.copy(place, self.span.path, None, lambda: [values()]), start, length)
        _warn_of_no_room(self._scratch.folder)
        return bytes(_ROW_GROUPS.get(place, values, len)[start : start + length])

    def is_cached(self, name: str) -> bool:
        """Whether a member is known to need no request."""
        member = self._member(name)
        if member.method == PLAIN:
            return self.span.is_cached(member.offset - member.stored, member.stored + member.size)
        return member.method != IN_ROW_GROUP and self.span.is_cached(member.offset, member.stored + zips.HEADER_GUESS)

    def is_compressed(self, name: str) -> bool:
        return self._member(name).method > zipfile.ZIP_STORED

    def is_unpacked_in_memory(self, name: str) -> bool:
        """Whether any read of a member unpacks all of it, and keeps nothing."""
        return self.is_compressed(name) and self._member(name).size <= _IN_MEMORY_BYTES

    def part(self, name: str) -> Span:
        """A member that is not compressed, to be read by ranges."""
        member = self._member(name)
        offset = member.offset if member.method == PLAIN else zips.content_offset(self.span, member)
        read = partial(within, self.span, offset, member.size)

        def is_cached(start: int, length: int) -> bool:
            return self.span.is_cached(offset + start, length)

        return Span(f"{self.span.path}/{name}", member.size, read, self.span.is_remote, is_cached)

    def local_copy(self, name: str) -> str:
        """A member in the cache, under its own last name."""
        member = self._member(name)

        def content() -> Iterator[bytes]:
            if self.is_compressed(name):
                return zips.chunks(self.span, member)
            return (self.read(name, start, _CHUNK) for start in range(0, member.size, _CHUNK))

        place = f"{self._scratch.place('copy', self.stat(name).version)}/{name.rpartition('/')[2][-200:]}"
        return self._scratch.copy(place, f"{self.span.path}/{name}", member.size, content)
