"""The fields of a table of images, and its manifest."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import ArgsKwargs

from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.kinds import COMPRESSED, ending_of, stem_of
from datamodules.core.manifest.listing import name_of, parent_of
from datamodules.core.manifest.roots import inner_path
from datamodules.core.manifest.shards import SampleParts
from datamodules.core.manifest.table import Fault
from datamodules.core.schema import datamodule
from datamodules.core.source import Split
from datamodules.core.splits.names import folded, paired_splits, sibling_splits
from datamodules.core.splits.overlap import OverlapError
from datamodules.core.storage import located, storage
from datamodules.errors import ConfigError, DataError, MissingDataError, NoLabelsError
from datamodules.hints import did_you_mean
from datamodules.imaging.files import images_below
from datamodules.imaging.labelled.class_folders import FolderDataModule
from datamodules.imaging.labelled.classes import UNLABELLED, ClassNumbers, as_trained, class_names_of, numbered
from datamodules.imaging.labelled.module import LabelledDataModule
from datamodules.imaging.labelled.table.columns import ENDINGS, Table, read_columns
from datamodules.imaging.labelled.table.paths import ImageFinder, split_of_folders
from datamodules.imaging.labelled.table.rows import Columns, RowRule
from datamodules.imaging.labelled.table.targets import in_order

log = logging.getLogger("datamodules")
_FOR_TABLES = ("path_column", "target_columns", "group_column", "split_column", "skip_unlisted")


def _path_or_frame(value: Any) -> Any:
    return value if value is None or isinstance(value, str | Path | Table) else Table.of_frame(value)


@datamodule
class TabularDataModule(FolderDataModule):
    """While `reads_table` holds, a table says which images there are and what their targets are."""

    table: Annotated[str | Path | Table | None, BeforeValidator(_path_or_frame)] = Field(
        default=None,
        description="A CSV, Parquet or JSON Lines file, or a DataFrame. A relative path is looked for in `data_dir` "
        "first.",
    )
    path_column: str | None = Field(
        default=None, description="The column of the images' paths, names or ids. Null: the one that names images."
    )
    target_columns: str | Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None, description="The column or columns of targets. Null: the one called `label`, or the only other."
    )
    group_column: str | None = Field(
        default=None, description="Rows with the same value here, such as a patient's id, stay in one split."
    )
    split_column: str | None = Field(
        default=None, description="The column that says train, val or test. Null: one that plainly does, if any."
    )
    skip_unlisted: bool = Field(
        default=False, description="Leave out the images that no row names, as after filtering a table."
    )

    @model_validator(mode="before")
    @classmethod
    def _beside_table(cls, arguments: Any) -> Any:
        """Without `data_dir`, the images are in the table's folder."""
        given = arguments.kwargs or {} if isinstance(arguments, ArgsKwargs) else {}
        if "data_dir" in given or not isinstance(table := given.get("table"), str | Path):
            return arguments
        folder, _, name = str(table).rpartition("/")
        return ArgsKwargs(arguments.args, given | {"data_dir": folder or ".", "table": name})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.table is not None and isinstance(self.data_dir, list) and len(self.data_dir) > 1:
            raise ConfigError("With table, data_dir is one folder. Give the folder that holds all the images.")
        for name in () if self.reads_table else _FOR_TABLES:
            if getattr(self, name):
                raise ConfigError(f"{name} is about a table of images, so set table too.")

    @property
    def reads_table(self) -> bool:
        return self.table is not None

    @property
    def sample_parts(self) -> SampleParts | None:
        """The table gives the targets, so a tar is a folder of images and not a shard, except in `predict_dir`."""
        parts = super().sample_parts
        return parts and parts._replace(only_to_predict=self.reads_table)

    def build_manifest(self) -> Manifest:
        return LabelledDataModule.build_manifest(self) if self.reads_table else super().build_manifest()

    # Finding the tables and their rows.

    @property
    def _columns(self) -> Columns:
        targets = [self.target_columns] if isinstance(self.target_columns, str) else self.target_columns
        return Columns(self.path_column, targets, self.group_column, self.split_column)

    def _tables(self, files: Listing, found: ManifestBuilder) -> Iterator[tuple[Table, str, Split | None]]:
        """Each table with its folder and its split. Those named `val` and `test` come with the one named `train`."""
        named = self._columns
        known = list(filter(None, [named.path, named.group, named.split, *(named.targets or ())]))
        given = self.table if found.role == "data" else None
        paths = _table_files(files)
        if isinstance(given, Table):
            yield given, "", None
            return
        if given is None:
            chosen = _own_tables(files, paths)
        else:
            if isinstance(path := _find_table(files, given), Path):
                yield read_columns(path, known), "", None
                return
            splits = _by_split([path, *(other for other in paths if ending_of(other) == ending_of(path))])
            chosen = splits if splits.get(path) == "train" else {path: None}
        for path, split in sorted(chosen.items(), key=lambda each: each[1] not in ("train", None)):
            found.use(path)
            yield read_columns(files.location(path), known), parent_of(path), split

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        if not self.reads_table or found.role == "predict":
            return super().find_records(files, found)
        if files.is_file:
            raise DataError(f"{files.root} is a file. Give the images' folder as data_dir, and the table as table.")
        found.expected = "No row of the table names it. If you have filtered the table, set skip_unlisted=true."
        images = images_below(files)
        finder = ImageFinder(files, images)
        rule = RowRule(files, found, finder, self._columns, self.target_kind, self.classes or (), self.needs_labels)
        for table, folder, split in self._tables(files, found):
            rule.add(table, folder, split)
        for error, split in rule.missing:
            if self.on_error == "skip":
                log.warning("Skipped a row: %s", error)
            else:
                found.fault(error, split)
        return self._add_unlisted([path for path in images if path not in rule.listed], files, found)

    def _add_unlisted(self, paths: list[str], files: Listing, found: ManifestBuilder) -> None:
        """Those in a test folder are there to be predicted on, as Kaggle has them."""
        others = []
        for path in paths:
            if found.role == "data" and split_of_folders(path) == "test":
                error = NoLabelsError(f"No row gives {files.location(path)} a target. Use stage=predict.")
                found.add(path, split="test", fault=error if self.needs_labels else None)
            else:
                others.append(path)
        if self.skip_unlisted:
            found.leave_out(others, "in no row of the table")

    # Targets.

    def labelled(self, manifest: Manifest) -> Manifest:
        if not self.reads_table:
            return super().labelled(manifest)
        if "group" in manifest.optional and not self.allow_overlap:
            manifest = manifest.with_faults(*self._shared_groups(manifest))
        values = manifest.column("values")
        if self.target_kind != "multiclass":
            return as_trained(self._with_vectors(manifest), self.trained_on, self.target_kind)
        manifest = manifest.with_columns(label=np.array([value and value[0] for value in values], object))
        names = list(manifest.classes) or in_order(class_names_of(manifest, self.classes, self.split_policy.rules))
        is_single = len(names) == 1 and not any(manifest.column("fault"))  # Faulty rows may hold the other classes.
        if is_single and self.needs_labels and self.classes is None and self.trained_on is None:
            error = DataError(f"The table has the single class '{names[0]}'. Check target_columns, or set classes.")
            manifest = manifest.with_faults(Fault(error, labels_only=True))
        return LabelledDataModule.labelled(
            self, numbered(manifest, list(dict.fromkeys(names)), chosen=bool(self.classes))
        )

    def _with_vectors(self, manifest: Manifest) -> Manifest:
        """With a float target for each label or column. A record without any has NaN."""
        values, names = manifest.column("values"), list(dict.fromkeys(manifest.classes))
        rows = [row for row, value in enumerate(values) if value is not None]
        names = names or in_order(
            {folded(tag): tag for tag in sorted({tag for row in rows for tag in values[row]})}.values()
        )
        targets, number = np.full((len(manifest), len(names)), np.nan, np.float32), cache(ClassNumbers(names))
        if self.target_kind == "regression":
            if any(len(values[row]) != len(names) for row in rows):
                raise DataError("The tables have different columns of targets. Set target_columns.")
            targets[rows] = np.reshape([values[row] for row in rows], (len(rows), len(names)))
        else:
            pairs = np.array([(row, number(tag)) for row in rows for tag in values[row]], np.int64).reshape(-1, 2)
            if (pairs[:, 1] == UNLABELLED).any():
                raise DataError("The tables have their labels in different columns. Set target_columns.")
            targets[rows] = 0
            targets[pairs[:, 0], pairs[:, 1]] = 1
        for name in self.classes or ():
            if names and number(name) == UNLABELLED:
                raise ConfigError(
                    f"classes names '{name}', which is no target of the table.{did_you_mean(name, names)}"
                )
        if self.classes and names:
            targets, names = np.ascontiguousarray(targets[:, list(map(number, self.classes))]), self.classes
        return replace(manifest, classes=tuple(names)).with_columns(target=targets)

    def _shared_groups(self, manifest: Manifest) -> Iterator[Fault]:
        """A fault for each group that two published splits share."""
        first: dict[str, Any] = {}
        replaced = "val" if self.split_policy.replaces_published else None
        for group, published in dict.fromkeys(zip(manifest.optional["group"], manifest.splits, strict=True)):
            split: Any = published or "train"
            if group is not None and split != replaced and (other := first.setdefault(group, split)) != split:
                error = OverlapError(
                    f"{self.group_column} '{group}' is in both {other} and {split}, so the score would mean little. "
                    "Keep it in one of them, or set allow_overlap=true."
                )
                yield from (Fault(error, each, labels_only=True) for each in (other, split))

    def records(self, split: Split) -> Manifest:
        records = super().records(split)
        if self.target_kind == "multiclass" or records.optional["target"].ndim == 2:
            return records
        return records.with_columns(target=np.full((len(records), len(self.class_names)), np.nan, np.float32))


def _table_files(files: Listing) -> list[str]:
    """The tables in a root, except submission templates and compressed ones that are also there unpacked."""
    paths = files.below("", [ending + packing for ending in ENDINGS for packing in ("", *COMPRESSED)])
    packed = {path for path in paths if path.lower().endswith(COMPRESSED) and path.rpartition(".")[0] in files.files}
    return [path for path in paths if path not in packed and "submission" not in name_of(path).lower()]


def _find_table(files: Listing, given: str | Path) -> str | Path:
    """Its path in the listing, or else its location elsewhere."""
    if (path := str(given)) in files.files:
        return path
    if place := next(filter(storage.is_file, (files.base / given, located(given))), None):
        return inner_path(place, files.base) or place
    if len(deeper := [other for other in files.files if other.endswith(f"/{path}")]) == 1:  # As an archive has it.
        return deeper[0]
    raise MissingDataError(f"table: '{given}' is neither in {files.root} nor in the working folder.")


def _by_split(paths: list[str]) -> dict[str, Split | None]:
    """The tables whose names, or whose folders' names, are those of splits."""
    stems = {path: stem_of(name_of(path)) for path in paths}
    named = sibling_splits(set(stems.values()))[0] | paired_splits(stems.values())
    splits = {path: named.get(stem) or split_of_folders(path) for path, stem in stems.items()}
    return {path: split for path, split in splits.items() if split}


def _own_tables(files: Listing, paths: list[str]) -> dict[str, Split | None]:
    """A root's only table, or one for each split."""
    if not paths:
        raise MissingDataError(f"{files.root} holds no CSV, Parquet or JSON Lines file. Set table to the table's path.")
    named = _by_split(paths)
    if len(paths) > 1 and ("train" not in named.values() or len(set(named.values())) < len(named)):
        raise ConfigError(f"{files.root} holds several tables, such as {paths[0]} and {paths[1]}. Set table to one.")
    return named or {paths[0]: None}
