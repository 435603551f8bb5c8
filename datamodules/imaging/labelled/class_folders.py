"""Images sorted into a folder for each class."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import Field

from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.exclude import exclude_setting
from datamodules.core.manifest.listing import joined, name_of, parent_of
from datamodules.core.manifest.roots import Root
from datamodules.core.manifest.scan import with_validation
from datamodules.core.manifest.shards import SampleParts
from datamodules.core.schema import Count, Paths, Share, datamodule
from datamodules.core.source import Split
from datamodules.core.splits.names import folded, splits_of_files
from datamodules.core.storage import storage
from datamodules.errors import DataError, NoLabelsError
from datamodules.imaging.depth import Depth
from datamodules.imaging.files import IMAGE_ENDINGS, UNREAD, images_below
from datamodules.imaging.labelled.bands import BandsDataModule
from datamodules.imaging.labelled.label_tables import (
    ANNOTATIONS,
    SOLUTION,
    has_other_labels,
    image_id,
    is_table,
    read_annotations,
    read_solution,
)
from datamodules.imaging.labelled.layout import FolderTree
from datamodules.imaging.labelled.photographs import find_depth, spread_over

log = logging.getLogger("datamodules")


@datamodule
class FolderDataModule(BandsDataModule):
    """`data_dir/{train,val,test}/<class>/`, or class folders alone. The training classes number every split."""

    predict_dir: Paths | None = Field(
        default=None, description="Pictures to predict on. Null: `test`, else `val`, else all of `data_dir`."
    )
    max_side: Count | None = Field(
        default=None, description="Shrink larger pictures to this longer side once, so that more fit the cache."
    )
    full_resolution: bool = Field(
        default=False,
        description="Crop photographs of over 3 megapixels from all their pixels, not from a smaller copy.",
    )
    hw_decoder_load: Share | None = Field(
        default=None,
        description="DALI on a GPU: the share of JPEGs for its hardware decoder. Null: more where workers are few.",
    )

    def jpeg_settings(self) -> tuple[bool, float | None]:
        return self.full_resolution, self.hw_decoder_load

    def build_manifest(self) -> Manifest:
        """Folders of `val_data_dir` are told from the levels above them by the classes of `data_dir`."""
        roots, val_roots = list(map(Root, self.roots)), list(map(Root, self.val_roots))
        data = self.scanner().scan(roots, "data", val_roots)
        rule = partial(self._find_records, known=data.classes)
        return with_validation(data, replace(self.scanner(), rule=rule).scan(val_roots, "val"))

    @property
    def sample_parts(self) -> SampleParts | None:
        return SampleParts(IMAGE_ENDINGS, needs_label=self.needs_labels)

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        self._find_records(files, found, known=self.class_names if found.role == "predict" else ())

    def _find_records(self, files: Listing, found: ManifestBuilder, known: Sequence[str]) -> None:
        if files.is_file:
            raise DataError(f"{files.root} is a file. Unpack it, and give the folder.")
        found.expected, chosen = UNREAD, self.classes or []
        tree = FolderTree(files, [*chosen, *known], every_folder=self.split_policy.rules == 1)
        folders: dict[Split | None, str] = {None: ""} if found.role == "predict" else tree.splits()
        labelled: list[tuple[str, str | None]] = []
        tables = list(filter(is_table, files.files)) if self.needs_labels else []
        for split in sorted(folders, key=lambda split: split not in ("train", None)):
            trains = split in ("train", None) and found.role == "data"
            top = tree.unwrapped(folders[split], guess=not trains or found.roots == 1)
            if trains and top != (inner := tree.unwrapped(folders[split], guess=True)):
                found.fault(_wrapped_or_class(files, inner), split)
            if not trains and files.child(top, ANNOTATIONS) and files.subfolders(top) == ["images"]:
                top = joined(top, "images")
            if found.role != "predict" and (error := tree.misplaced(top) or (trains and self._no_classes(tree, top))):
                found.fault(error, split)
            with found.reading(split):
                labelled += self._add_images(tree, found, top, split, keep=bool(tables))
            if trains or (found.role == "data" and not found.classes and "train" not in folders):
                found.classes += tree.classes_in(top)
                tree.know(found.classes)
        if found.role == "data" and not self.needs_labels:
            for folder in tree.unlabelled_beside(folders.values()):
                for path in images_below(files, folder):
                    found.add(path, key=path.removeprefix(joined(parent_of(folder), "")), split="train")
        for path in tables if found.role != "predict" else ():
            if has_other_labels(files.location(path), labelled):
                found.fault(_labels_in_table(files, path), labels_only=True, first=True)

    def _no_classes(self, tree: FolderTree, top: str) -> DataError | None:
        return tree.not_classes(top) if self.needs_labels and self.classes is None else None

    def _add_images(
        self, tree: FolderTree, found: ManifestBuilder, top: str, split: Split | None, *, keep: bool
    ) -> list[tuple[str, str | None]]:
        """Add the images below `top`. With `keep`, also return each one's path and class."""
        files, prefix = tree.files, joined(top, "")
        paths = sorted(
            f"{folder}/{name}" if folder else name for folder in files.folders(top) for name in tree.images(folder)
        )
        by_name = splits_of_files(map(name_of, paths)) if split is None and found.role == "data" else None
        loose = self._loose_labels(tree, found, top, split) if tree.images(top) else {}
        names = files.subfolders(top) if self.needs_labels else tree.classes_in(top)
        classes, add, start = {name: name for name in names}, found.add, len(prefix)
        kept = []
        for number, path in enumerate(paths):
            key = path[start:]
            label = classes.get(key.partition("/")[0]) or loose.get(key)
            add(path, key=key, split=by_name[number] if by_name else split, label=label)
            if keep:
                kept.append((path, label))
        return kept

    def _loose_labels(self, tree: FolderTree, found: ManifestBuilder, top: str, split: Split | None) -> dict[str, str]:
        """The classes of the images that are in no class folder, from ImageNet's table in `top` or above it."""
        files, places = tree.files, [top]
        while places[-1]:
            places.append(parent_of(places[-1]))
        if own := next(
            filter(None, (files.child(at, name) for at in places for name in (ANNOTATIONS, SOLUTION))), None
        ):
            found.use(own)
        roots = () if found.role == "predict" and self.predicts_new_files else self.roots
        tables = [files.location(own)] if own else [root / SOLUTION for root in roots]
        table = next(filter(storage.is_file, tables), None)
        read = read_annotations if own and folded(name_of(own)) == ANNOTATIONS else read_solution
        solution = {} if table is None else read(table)
        labels = {name: solution[image_id(name)] for name in tree.images(top) if image_id(name) in solution}
        if self.needs_labels and found.role != "predict":
            if split == "test" and not labels and not files.subfolders(top):
                found.fault(_no_test_labels(files, top), split, labels_only=True)
                return {}
            for name in sorted(set(tree.images(top)) - labels.keys()):
                found.fault(_unlabelled(files, joined(top, name), table), split, labels_only=True)
        return labels

    def labelled(self, manifest: Manifest) -> Manifest:
        manifest = super().labelled(manifest)
        targets = manifest.optional["target"][manifest.rows_of("train", None)]
        if (
            self.trained_on is None
            and len(targets)
            and len(empty := np.setdiff1d(np.arange(len(manifest.classes)), targets))
        ):
            first = manifest.classes[empty[0]]
            log.warning("%d class folders are empty, such as '%s'. They keep their numbers.", len(empty), first)
        return manifest

    def find_depth(self) -> Depth | None:
        return find_depth(self.decoder, spread_over(self.splits.manifest), self.bands)


def _wrapped_or_class(files: Listing, folder: str) -> DataError:
    return DataError(
        f"{files.location(parent_of(folder))} holds only '{name_of(folder)}', which could be a class or a folder of "
        f"classes. List {files.location(folder)} in data_dir if it holds the classes, or else name them in classes."
    )


def _labels_in_table(files: Listing, path: str) -> DataError:
    return DataError(
        f"{files.location(path)} seems to hold the images' labels, and only class folders are read. Read it with "
        f"the dataset 'table' or, if the folders are the classes, set {exclude_setting(path)}."
    )


def _no_test_labels(files: Listing, folder: str) -> DataError:
    return NoLabelsError(f"{files.location(folder)} has no class folders, so no labels. Use stage=predict.")


def _unlabelled(files: Listing, path: str, table: Path | None) -> DataError:
    if table is not None:
        return DataError(f"{files.location(path)} is in no class folder, and {table} gives it no class.")
    return DataError(
        f"{files.location(path)} is in no class folder, so it has no label. Move it into one, set "
        f"{exclude_setting(path)} or, for ImageNet's flat val, put {SOLUTION} in data_dir. Unlabelled pictures serve "
        "stage=predict."
    )
