"""Telling whether an archive has been unpacked among the other files of its root."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal

from datamodules.core.manifest.kinds import ARCHIVES, first_bytes, stem_of
from datamodules.core.manifest.listing import Listing, joined, name_of, parent_of
from datamodules.core.storage import storage
from datamodules.core.storage.containers import tar
from datamodules.core.storage.containers.kinds import kind_of
from datamodules.errors import DataError

_COMPARED_FILES, _COMPARED_BYTES, _PEEKED_BYTES = 16, 1 << 12, 64 << 20
_MOST_CANDIDATES = 2000


@contextmanager
def _naming(archive: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DataError(f"Cannot read {archive}: {error}.") from None


class Twins:
    """Members are sought by their last names, since unpacked files are often sorted into other folders."""

    def __init__(self, files: Listing, is_data: Callable[[str], bool]) -> None:
        self._files, self._is_data = files, is_data

    @cached_property
    def _named(self) -> dict[str, list[str]]:
        named = defaultdict(list)
        for path in (*self._files.files, *self._files.excluded):
            named[name_of(path)].append(path)
        return dict(named)

    @cached_property
    def _folders(self) -> set[str]:
        return {name_of(folder) for folder in self._files.folders() if self._files.names_in(folder)}

    def _candidates(self, archive: str, member: str) -> list[Path]:
        """The likeliest first. The listing lacks what belongs to another root, such as `val_data_dir`."""
        files = self._files
        paths = sorted(self._named.get(name_of(member), ()), key=lambda path: not path.endswith(member))
        usual = (files.base / joined(folder, member) for folder in (parent_of(archive), stem_of(archive)))
        unlisted = filter(storage.is_file, usual) if files.has_others and not paths else ()
        return [*(files.location(path) for path in paths[:_MOST_CANDIDATES] if path != archive), *unlisted]

    def _is_folder_now(self, member: str) -> bool:
        """As are the tars in ImageNet's tar."""
        return member.lower().endswith(ARCHIVES) and stem_of(name_of(member)) in self._folders

    def verdict(self, archive: str) -> tuple[Literal["all", "some", "none"], str]:
        """How much of an archive is unpacked and, for `some`, a member that is not."""
        location, peeked = self._files.location(archive), None
        if kind_of(archive) == "compressed":  # Contents are compared only near its start.
            with _naming(location):
                peeked = tar.first_files(storage.span(str(location)), _PEEKED_BYTES, _COMPARED_BYTES)
        members = list(filter(self._is_data, storage.container(location).members.names if peeked is None else peeked))

        def is_there(member: str) -> bool:
            if not (candidates := self._candidates(archive, member)):
                return self._is_folder_now(member)
            if peeked and member not in peeked:
                return True
            inner = location / member
            size, start = peeked[member] if peeked else (storage.stat(inner).size, first_bytes(inner, _COMPARED_BYTES))
            alike = (path for path in candidates if (found := storage.find(path)) and found.size == size)
            return any(first_bytes(path, _COMPARED_BYTES) == start for path in alike)

        sampled = members[:: len(members) // _COMPARED_FILES + 1]
        others = [member for member in sampled if not is_there(member)]
        if len(others) == len(sampled):
            return "none", ""
        if 2 * len(others) > len(sampled):
            return "some", others[0]
        if peeked:
            with _naming(location):
                members = list(filter(self._is_data, storage.names_in_compressed(str(location))))
        absent = (m for m in members if name_of(m) not in self._named and not is_there(m))
        return ("some", member) if (member := next(absent, None)) else ("all", "")
