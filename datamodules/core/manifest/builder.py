"""What a dataset's layout rule writes to."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any, Literal

import numpy as np

from datamodules.core.manifest.copies import nested_copy
from datamodules.core.manifest.exclude import exclude_setting
from datamodules.core.manifest.kinds import CouldBeData, is_never_data
from datamodules.core.manifest.listing import Listing, folders_above, name_of, parent_of
from datamodules.core.manifest.split_lists import unread_split_lists
from datamodules.core.manifest.strings import Strings
from datamodules.core.manifest.table import EXCLUDED, IGNORED, Fault, Manifest
from datamodules.core.source import Split
from datamodules.core.splits.names import split_of_path
from datamodules.errors import DataError, DataModulesError, MissingDataError, NoLabelsError

Role = Literal["data", "val", "predict"]


class ManifestBuilder:
    """Collects one root's records. Paths are those of its `Listing`.

    A file that the rule neither adds nor leaves out is an error if it could be data, and is otherwise ignored.
    """

    def __init__(self, files: Listing, role: Role, roots: int = 1) -> None:
        self.role = role
        """Whether the root is in `data_dir`, `val_data_dir` or `predict_dir`."""
        self.roots = roots
        """How many roots that field lists."""
        self.classes: list[str] = []
        """Classes that keep their number even without a record, as an empty class folder does."""
        self.expected = "It is not where this dataset's layout has its samples, or not in a format that it reads."
        """What the error for an unused file says of its cause."""
        self.numbering = ""
        """See `Manifest.numbering`."""
        self._files, self._prefix = files, f"{files.base}".rstrip("/") + "/"
        self._paths: list[str] = []
        self._keys: list[str] = []
        self._splits: list[Split | None] = []
        self._labels: list[str | None] = []
        self._optional: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        self._faults: list[Fault] = []
        self._left_out: defaultdict[str, list[str]] = defaultdict(list)
        self._set_aside: defaultdict[str | None, list[str]] = defaultdict(list)
        self._used: set[str] = set()
        self._masks: set[str] = set()
        self._refused: set[str] = set()

    def add(
        self, path: str, *, key: str | None = None, split: Split | None = None, label: str | None = None, **more: Any
    ) -> None:
        """A record in the file `path`.

        `key` names it without its split's folder, and is `path` by default. `split` is the one that it was published
        in, and `label` its class's name. These are optional too, and any other keyword becomes a column:

        - `mask`: the path of its mask.
        - `part`: its number, in a file of several records.
        - `group`: records with the same one stay on one side of a holdout.
        - `stratum`: a holdout takes its share of each. Classes are strata by default.
        - `validates`: whether it is in the dataset's customary holdout, which a `val_fraction` or `folds` replaces.
        - `public_id`: the publisher's name for it, by which a copy in another split is noticed.
        - `fault`: the error if its label is missing. It can still be predicted on, and `on_error=skip` skips it.
        """
        if more:
            self._add_columns(more)
        self._paths.append(path)
        self._keys.append(path if key is None else key)
        self._splits.append(split)
        self._labels.append(label)

    def _location(self, path: str) -> str:
        return self._files.moved.get(path) or self._prefix + path

    def _add_columns(self, values: dict[str, Any]) -> None:
        if (mask := values.get("mask")) is not None:
            self._masks.add(mask)
            values["mask"] = self._location(mask)
        for name, value in values.items():
            if value is not None:
                self._optional[name][len(self._paths)] = value

    def use(self, path: str) -> None:
        """Account for a file that the rule has read itself, such as a table of labels."""
        self._used.add(path)

    def set_aside(self, path: str, reason: str | None) -> None:
        """Take an archive out of the listing: for `reason`, or else because its members stand in its place."""
        self._set_aside[reason].append(self._location(path))
        self._files.remove_file(path)

    def leave_out(self, paths: Iterable[str], reason: str = IGNORED) -> None:
        """Account for files that a setting leaves out, or that the publisher ships for other tasks."""
        self._left_out[reason] += paths

    def fault(
        self, error: DataModulesError, split: Split | None = None, *, labels_only: bool = False, first: bool = False
    ) -> None:
        """Refuse one split, and go on looking at the others. `first` is for the likely cause of other faults."""
        self._faults.insert(0 if first else len(self._faults), Fault(error, split, labels_only))

    def refuse(self, path: str, error: DataModulesError, *, labels_only: bool = False) -> None:
        """Account for a file by a fault of the split that its path names."""
        self._refused.add(path)
        self.fault(error, split_of_path(path), labels_only=labels_only)

    @contextmanager
    def reading(self, split: Split | None) -> Iterator[None]:
        """An error in the block refuses that split alone. A test split may well be missing."""
        try:
            yield
        except DataModulesError as error:
            absent = split == "test" and isinstance(error, MissingDataError)
            self.fault(NoLabelsError(str(error)) if absent else error, split)

    def _used_folders(self) -> set[str]:
        parents = set(map(parent_of, chain(self._paths, self._masks, self._used)))
        return {folder for parent in parents for folder in folders_above(f"{parent}/")}

    def _account(self, could_be_data: CouldBeData) -> None:
        files = self._files
        unused = set(files.files)
        unused.difference_update(self._paths, self._masks, self._used, self._refused)
        for reason, paths in self._left_out.items():
            self._left_out[reason] = [path for path in dict.fromkeys(paths) if path in unused]
            unused -= set(paths)
        used_folders = cache(self._used_folders)
        is_stray = cache(lambda folder: folder not in used_folders() and len(files.below(folder)) > 1)
        for path in sorted(unused):
            location = files.location(path)
            if not is_never_data(name_of(path)) and could_be_data(location):
                strays = (folder for folder in folders_above(path) if is_stray(folder))
                remedy = exclude_setting(path if split_of_path(path) else next(strays, path))
                error = DataError(f"{location} would be left out. {self.expected} To allow that, set {remedy}.")
                self.fault(error, split_of_path(path))
            elif path in files.broken_files and not is_never_data(name_of(path)):
                files.broken[path] = files.broken_files[path]
            else:
                self._left_out[IGNORED].append(path)
        for path, target in files.broken.items():
            message = f"{files.location(path)} is a link to {target}, which does not exist."
            self.fault(MissingDataError(f"{message} Repair it, or set {exclude_setting(path)}."), split_of_path(path))
        for path in files.shadowed:
            if path in files.files and not is_never_data(name_of(path)):
                message = f"{files.location(path)} is the name of several different files in its zip. Pack it again"
                self.fault(DataError(f"{message}, or set {exclude_setting(path)}."), split_of_path(path))
        for path, other in files.clashes.items():
            if not is_never_data(name_of(path)):
                message = f"{files.location(path)} and {other} would both unpack to '{path}'. Leave one archive out"
                self.fault(
                    DataError(f"{message} with exclude, or list them in data_dir."), split_of_path(path), first=True
                )
        if self.role == "data" and None in self._splits:
            unsplit = (path for path, split in zip(self._paths, self._splits, strict=True) if split is None)
            for error in unread_split_lists(files, self._left_out[IGNORED], unsplit):
                self.fault(error, labels_only=True)
        self._left_out[IGNORED] += files.hidden
        self._left_out[EXCLUDED] += files.excluded

    def finish(self, could_be_data: CouldBeData, position: int = 0) -> Manifest:
        files, count = self._files, len(self._paths)
        if count and (copy := nested_copy(files)) is not None:
            self.fault(copy, first=True)
        self._account(could_be_data)
        try:
            identities = np.fromiter(map(files.files.__getitem__, self._paths), np.int64, count)
        except KeyError as error:
            raise MissingDataError(f"{files.location(*error.args)} is listed as a sample, but is not there.") from None
        for row, part in self._optional.get("part", {}).items():
            identities[row] = hash((identities.item(row), part))
        if files.links:
            self._optional["is_link"] = {row: True for row, path in enumerate(self._paths) if path in files.links}
        optional = {"label": np.array(self._labels, object)} if any(self._labels) else {}
        for name, values in self._optional.items():
            optional[name] = np.fromiter(map(values.get, range(count)), object, count)
        prefix, paths = ("", list(map(self._location, self._paths))) if files.moved else (self._prefix, self._paths)
        read = [*self._set_aside.pop(None, ()), *(self._location(p) for p in sorted(self._used) if p in files.files)]
        left_out = {why: list(map(self._location, paths)) for why, paths in self._left_out.items()}
        for reason, archives in self._set_aside.items():
            left_out.setdefault(str(reason), []).extend(archives)
        return Manifest(
            Strings(self._keys),
            Strings(os.fsencode(f"\0{prefix}".join(["", *paths]) + "\0")),
            identities,
            np.full(count, position, np.int32),
            np.array(self._splits, object),
            optional,
            tuple(self._faults),
            tuple((why, Strings(locations)) for why, locations in left_out.items() if locations),
            tuple(self.classes),
            (files.digest,) if self.roots > 1 and self.role == "data" else (),
            also_read=tuple(read),
            numbering=self.numbering,
        )
