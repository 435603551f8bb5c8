"""Finding the image that a table's cell names."""

import os
import posixpath
import re
from collections import defaultdict
from functools import cached_property

from datamodules.core.manifest import Listing
from datamodules.core.manifest.listing import joined, name_of, parent_of
from datamodules.core.source import Split
from datamodules.core.splits.names import folded, split_of_path
from datamodules.core.storage import storage
from datamodules.imaging.files import IMAGE_ENDINGS


def split_of_folders(path: str) -> Split | None:
    return split_of_path(f"{parent_of(path)}/")


def _without_ending(path: str) -> str:
    return path.rpartition(".")[0] if path.lower().endswith(IMAGE_ENDINGS) else path


def _loose(name: str) -> str:
    """A name without what tables tend to lose: its ending, its letter case and a number's leading zeros."""
    stem = folded(_without_ending(name))
    return found[1] if (found := re.fullmatch(r"0*(\d+)(\.0)?", stem)) else stem


class ImageFinder:
    """A cell is a path from the root or from the table's folder, an absolute one, or the end of one, such as an id."""

    def __init__(self, files: Listing, images: list[str]) -> None:
        self._base, self._own_name = f"{files.base}/", f"{files.folder_name('')}/"
        self._paths = {*images, *files.excluded}
        self._old_folder: str | None = None

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for path in sorted(self._paths):
            by_name[_loose(name_of(path))].append(path)
        return by_name

    def __call__(self, cell: str, folder: str = "", split: Split | None = None) -> list[str]:
        """The files that `cell` could mean, in a table in `folder` whose row is of `split`. Excluded ones count."""
        if (near := joined(folder, cell)) in self._paths:
            return [near]
        if cell in self._paths:
            return [cell]
        cell = posixpath.normpath(cell.replace("\\", "/"))
        if "/" in cell:
            absolute = os.path.abspath(os.path.expanduser(cell))
            near = posixpath.normpath(joined(folder, cell))
            for path in (near, cell, absolute.removeprefix(self._base), cell.removeprefix(self._own_name)):
                if path in self._paths:
                    return [path]
            if moved := self._moved(cell):
                return [moved]
        cell = cell.removeprefix(self._base)
        found, name = self._by_name.get(_loose(name_of(cell)), []), name_of(cell)
        if "/" in cell:
            found = [path for path in found if f"/{folded(parent_of(path))}".endswith(f"/{folded(parent_of(cell))}")]
        if name != _without_ending(name):  # Another format is another file.
            found = [path for path in found if path.lower().endswith(name[name.rindex(".") :].lower())]
        if re.match(r"0\d", stem := folded(_without_ending(name))):  # `007` is not `7`.
            found = [path for path in found if folded(_without_ending(name_of(path))) == stem]
        if len(found) > 1:
            found = [path for path in found if name in (name_of(path), _without_ending(name_of(path)))] or found
            found = [path for path in found if path.startswith(joined(folder, ""))] or found
            found = [path for path in found if split_of_folders(path) == (split or "train")] or found
        return found

    def _moved(self, cell: str) -> str | None:
        """The file whose whole path, with at least one folder, ends an absolute path of another machine.

        All such paths must start alike, or `/old/test/img/1.jpg` would pass for `/old/train/img/1.jpg`.
        """
        if not re.match(r"/|[A-Za-z]:/", cell) or cell.startswith(self._base):
            return None
        parts = cell.split("/")
        for start in range(1, len(parts) - 1):
            folder, ending = "/".join(parts[:start]), "/".join(parts[start:])
            for path in (ending, ending.removeprefix(self._own_name)):
                if path in self._paths and self._old_folder in (None, folder) and not storage.is_file(cell):
                    self._old_folder = folder
                    return path
        return None
