"""Finding a dataset's files without opening them."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from datamodules.errors import DataError, MissingDataError


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries, without what operating systems, archivers and notebooks leave in it."""
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if entry.name[0] != "." and entry.name not in {"__MACOSX", "@eaDir"}]
    except NotADirectoryError:
        raise DataError(f"{folder} is a file. Give a folder, such as the one that holds it.") from None
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from None


def subfolders(folder: Path) -> list[str]:
    """The sorted names of the folders in `folder`."""
    entries = _entries(folder)
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry):
            raise MissingDataError(f"{entry.path} is a link to {os.readlink(entry)}, which does not exist.")
    return sorted(entry.name for entry in entries if entry.is_dir())


def find_files(folder: Path, endings: Collection[str]) -> list[str]:
    """Sorted paths, relative to `folder`, of all files below it whose names end so, in any letter case."""
    wanted = tuple(ending.lower() for ending in endings)

    def walk(path: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(path)) in above:  # A link back to a parent.
            return
        for entry in _entries(path):
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
            elif entry.name.lower().endswith(wanted):
                yield prefix + entry.name

    return sorted(walk(str(folder), "", ()))


def child(folder: Path, name: str) -> Path | None:
    """The entry of `folder` called `name`, in any letter case."""
    if (folder / name).exists():
        return folder / name
    return next((folder / entry.name for entry in _entries(folder) if entry.name.lower() == name.lower()), None)


def locate(root: Path, name: str, remedy: str) -> Path:
    """`root/name`, or the same one folder down, where archives tend to unpack it."""
    if found := child(root, name):
        return found
    deeper = [found for folder in subfolders(root) if (found := child(root / folder, name))]
    if len(deeper) > 1:
        raise DataError(f"Both {deeper[0]} and {deeper[1]} exist. Set data_dir to the folder that holds the right one.")
    if not deeper:
        raise MissingDataError(f"{root} has no '{name}'. {remedy}")
    return deeper[0]


def stamp(paths: Iterable[str]) -> int:
    """A number that changes whenever one of the files is edited, replaced or removed, even with its date kept."""
    try:
        return hash(tuple([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]))
    except OSError:
        return -1  # Never a hash.


class Strings:
    """Many strings in two arrays: small, and never copied by a forked worker as a list's objects are."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.packed = os.fsencode("\0".join(["", *strings, ""]))
        self._ends = np.flatnonzero(np.frombuffer(self.packed, np.uint8) == 0)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self.packed[self._ends.item(index) + 1 : self._ends.item(index + 1)])
