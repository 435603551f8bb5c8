"""The layout rule of tables: which columns mean what, and a record for each row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from datamodules.core.manifest import Listing, ManifestBuilder
from datamodules.core.manifest.listing import name_of, parent_of
from datamodules.core.source import Split
from datamodules.core.splits.names import SPELLINGS, folded, split_named, splits_of_files
from datamodules.errors import ConfigError, DataError, MissingDataError, NoLabelsError
from datamodules.imaging.labelled.classes import Task
from datamodules.imaging.labelled.table.columns import Table
from datamodules.imaging.labelled.table.paths import ImageFinder, split_of_folders
from datamodules.imaging.labelled.table.targets import (
    MissingTarget,
    Target,
    flag_of,
    has_flags,
    target_reader,
    vector_columns,
)

_TARGET_NAMES = re.compile(r"(label|target|class|category)(s|es)?")
_SPLIT_NAMES = re.compile(r"(data[-_ ]?)?(split|set|subset|partition|usage|phase|stage|mode)|is_val(id)?")
_PATH_NAMES = re.compile(r"path|file|image|img")
_SPELLINGS = {spelling for spellings in SPELLINGS.values() for spelling in spellings}
_SAMPLED_ROWS = 32


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named. The others are found, where the table leaves no doubt."""

    path: str | None
    targets: Sequence[str] | None
    group: str | None
    split: str | None


@dataclass
class RowRule:
    """Adds the rows of one root's tables to `found`."""

    files: Listing
    found: ManifestBuilder
    finder: ImageFinder
    named: Columns
    task: Task
    classes: Sequence[str]
    needs_labels: bool
    listed: dict[str, Target | None] = field(default_factory=dict)
    """Each image that has a row so far, and its target."""
    missing: list[tuple[DataError, Split | None]] = field(default_factory=list)
    """The rows whose images are not there."""

    def _path_column(self, table: Table, folder: str) -> str:
        if self.named.path is not None:
            return table.require(self.named.path, "path_column")
        if header := next((name for name in table.columns if "." in name and self.finder(name, folder)), None):
            raise DataError(f"{table.source} starts with the image {header}. Add a first line that names the columns.")
        step, scores = len(table) // _SAMPLED_ROWS + 1, {}
        for name, cells in table.columns.items():
            # Small numbers pass for ids, so the column that names the most different images wins.
            hits = [bool(cell and self.finder(cell, folder)) for cell in cells[::step]]
            images = len(set(cells)) * sum(hits) / len(hits)
            is_label = _TARGET_NAMES.fullmatch(folded(name)) or name in (self.named.targets or ())
            scores[name] = (0 if is_label else images, bool(_PATH_NAMES.search(folded(name))))
        best = [name for name, score in scores.items() if score == max(scores.values())]
        if not best or not scores[best[0]][0]:
            raise DataError(
                f"No column of {table.source} ({', '.join(table.columns)}) names images in {self.files.root}. Set "
                "data_dir to the folder that holds them, and path_column to their column."
            )
        if any(self._files_of(table, other, folder) != self._files_of(table, best[0], folder) for other in best[1:]):
            raise ConfigError(f"In {table.source}, {' and '.join(best)} could each name the images. Set path_column.")
        return best[0]

    def _files_of(self, table: Table, column: str, folder: str) -> list[list[str]]:
        return [self.finder(cell, folder) for cell in table.columns[column]]

    def _split_column(self, table: Table) -> str | None:
        if self.named.split is not None:
            return table.require(self.named.split, "split_column")
        free = (name for name in table.columns if name not in (*(self.named.targets or ()), self.named.group))
        values = {
            name: set(map(folded, set(table.columns[name])))
            for name in free
            if not _TARGET_NAMES.fullmatch(folded(name))
        }
        for name, cells in values.items():
            if _SPLIT_NAMES.fullmatch(folded(name)) and (
                any(map(split_named, cells)) or folded(name).startswith("is_")
            ):
                return name
        return next((name for name, cells in values.items() if len(cells) > 1 and cells <= _SPELLINGS), None)

    def _splits(self, table: Table, column: str) -> list[Split]:
        meanings: dict[str, Split] = {}
        for cell in dict.fromkeys(cells := table.columns[column]):
            split = split_named(cell)
            if split is None and folded(column).startswith("is_val") and (flag := flag_of(cell)) is not None:
                split = "val" if flag else "train"
            if split is None:
                raise DataError(
                    f"{table.place(cells.index(cell))}: {column} is {cell!r}, which is not train, val or test. Correct "
                    "it, or set split_column to another column."
                )
            meanings[cell] = split
        return [meanings[cell] for cell in cells]

    def _target_columns(self, table: Table, others: list[str], split: Split | None) -> list[str]:
        """Empty if the table has no targets."""
        if (names := self.named.targets) is not None:
            if split == "test" and not any(map(table.find, names)):
                return []
            return [table.require(name, "target_columns") for name in names]
        usual = [name for name in others if _TARGET_NAMES.fullmatch(folded(name))]
        if not usual and self.task == "multilabel":
            usual = [name for name in others if folded(name) == "tags"]
        if len(usual) == 1 or not self.needs_labels:
            return usual if len(usual) == 1 else []
        are_flags = all(flag_of(cell) is not None for name in others for cell in set(table.columns[name]))
        if len(others) == 1 or (others and are_flags and self.task != "regression"):
            return others
        choice = f"could have its targets in any of {', '.join(others)}" if others else "has no column of targets"
        raise ConfigError(f"{table.source} {choice}. Set target_columns.")

    def add(self, table: Table, folder: str, table_split: Split | None) -> None:
        """`folder` holds the table, and `table_split` is what its name says. The training table comes first."""
        if not len(table):
            raise DataError(f"{table.source} has no rows below a header.")
        path_column = self._path_column(table, folder)
        split_column = self._split_column(table) if table_split in ("train", None) else None
        group_column = self.named.group
        if group_column is not None:
            group_column = (
                table.find(group_column) if table_split == "test" else table.require(group_column, "group_column")
            )
        others = [name for name in table.columns if name not in (path_column, split_column, group_column)]
        targets = self._target_columns(table, others, table_split)
        if targets and self.named.targets is None:
            self.named = replace(self.named, targets=targets)
        labels = table
        if len(targets) == 1 and (columns := vector_columns(table, targets[0], self.task)):
            labels, targets = Table(table.source, columns.items()), list(columns)
        if targets and not self.found.classes and (self.task == "regression" or has_flags(labels, targets, self.task)):
            self.found.classes += targets
        target_of = target_reader(labels, targets, self.task, self.classes) if targets else None
        splits = self._splits(table, split_column) if split_column else [table_split] * len(table)
        paths = [self._path(table, path_column, row, folder, split) for row, split in enumerate(splits)]
        if split_column is None and table_split in ("train", None):
            splits = self._published(paths, table_split)
        for row, (path, split) in enumerate(zip(paths, splits, strict=True)):
            if path is None:
                continue
            target, fault = None, None
            try:
                target = None if target_of is None else target_of(row)
            except MissingTarget as error:
                kind = NoLabelsError if split == "test" else DataError
                remedy = "Use stage=predict" if split == "test" else "Fill it in, or set on_error=skip"
                fault = kind(f"{table.place(row)}: {error}. {remedy}.") if self.needs_labels else None
            except ValueError as error:
                fault = DataError(f"{table.place(row)}: {error}.")
            if target_of is None and self.needs_labels:
                fault = NoLabelsError(f"{table.source} has no targets. Use stage=predict.")
            group = table.columns[group_column][row] if group_column else None
            if group == "":
                fault = DataError(f"{table.place(row)}: {group_column} is empty. Fill it in, or set on_error=skip.")
            if self.listed.setdefault(path, target) != target:
                remedy = " Put all of its labels in one row." * (self.task == "multilabel")
                conflict = DataError(f"{table.place(row)}: an earlier row gives {path} another target.{remedy}")
                self.found.fault(conflict, split, labels_only=True)
            self.found.add(path, split=split, values=target, group=group or None, fault=fault)

    def _path(self, table: Table, column: str, row: int, folder: str, split: Split | None) -> str | None:
        """None for an image that is excluded, or at fault."""
        cell = table.columns[column][row]
        paths = self.finder(cell, folder, split) if cell else []
        kept = [path for path in paths if path in self.files.files]
        if len(kept) == 1:
            return kept[0]
        if kept:
            cause = f"{cell!r} could be {kept[0]} or {kept[1]}. Give longer paths, or leave some files out with exclude"
            self.found.fault(DataError(f"{table.place(row)}: {cause}."), split, first=True)
        elif not paths and not (cell and self.files.excludes(cell)):
            cause = f"there is no image {cell!r} in {self.files.root}" if cell else f"{column} is empty"
            message = f"{table.place(row)}: {cause}. Correct the row or data_dir, or set on_error=skip."
            self.missing.append((MissingDataError(message), split))
        return None

    def _published(self, paths: list[str | None], default: Split | None) -> list[Split | None]:
        """The splits that the images' own folders or names give."""
        by_folder = {folder: split_of_folders(f"{folder}/") for folder in {parent_of(path or "") for path in paths}}
        if any(by_folder.values()):
            return [by_folder[parent_of(path or "")] or default for path in paths]
        by_name = iter(splits_of_files(name_of(path) for path in paths if path) or ())
        return [next(by_name, default) if path else default for path in paths]
