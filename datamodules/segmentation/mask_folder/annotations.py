"""The layout rule for images whose labels are in COCO's or labelme's JSON files."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pydantic_core import to_json

from datamodules.core.manifest import Listing, ManifestBuilder
from datamodules.core.manifest.exclude import Exclusion, exclude_setting
from datamodules.core.manifest.kinds import stem_of
from datamodules.core.manifest.listing import joined, name_of, parent_of
from datamodules.core.manifest.named_files import published_splits
from datamodules.core.manifest.roots import Root, inner_path
from datamodules.core.source import Split
from datamodules.core.splits.names import folded, sibling_splits, split_of_path
from datamodules.core.storage import storage
from datamodules.errors import DataError, MissingDataError, reading
from datamodules.imaging.files import UNREAD, images_below
from datamodules.segmentation.mask_folder.coco import read_coco
from datamodules.segmentation.mask_folder.labelme import read_labelme
from datamodules.segmentation.mask_folder.shapes import Drawing
from datamodules.segmentation.mask_folder.splits import (
    image_splits,
    record_key,
    refuse_unlabelled_test,
    wrapping_folders,
)


class _Json(NamedTuple):
    location: Path
    path: str | None
    """In the root's listing, unless it lies elsewhere."""
    named: bool
    """Whether `annotations` names this very file, and not a folder or a pattern."""


def _outside(place: Path) -> Iterator[_Json]:
    if not storage.is_folder(place):
        yield _Json(place, None, True)
    else:
        found = (place / path for path in Listing(Root(place)).below("", [".json"]))
        yield from (_Json(path, None, False) for path in found)


def _json_files(files: Listing, entry: str) -> list[_Json]:
    """What one entry of `annotations` names: in the root if anything there fits, and else elsewhere."""
    place = Path(entry).expanduser().absolute()
    inside = inner_path(place, files.base) if Path(entry).expanduser().is_absolute() else posixpath.normpath(entry)
    paths = files.below("", [".json"])
    for wanted in () if inside is None else (inside, f"**/{inside}"):
        exact = [path for path in paths if wanted in ("", ".", path) or path.startswith(f"{wanted}/")]
        if found := exact or list(filter(Exclusion(wanted), paths)):
            return [_Json(files.location(path), path, path == wanted) for path in found]
    for place in (files.base / entry, place):  # noqa: B020
        if storage.find(place) and (inside := inner_path(place, files.base)) is None:
            return list(_outside(place))
        if storage.find(place) and inside in files.files:
            return [_Json(place, inside, True)]
    return []


def _read(file: _Json) -> tuple[list[Drawing], list[str], bool] | None:
    """Its drawings and categories, and whether it is labelme's. None if it is some other file in a folder."""
    with reading(file.location):
        content = json.loads(storage.read(file.location))
        try:
            if isinstance(content, dict) and "shapes" in content:
                return [read_labelme(content)], [], True
            if isinstance(content, dict) and "images" in content:
                return *read_coco(content), False
        except KeyError as error:
            raise ValueError(f"an entry has no {error}.") from None
        except (TypeError, AttributeError) as error:
            raise ValueError(f"an entry is not of the type that the format gives it ({error}).") from None
        if file.named:
            raise ValueError("it has neither COCO's 'images' nor labelme's 'shapes'.")
    return None


class _Images:
    """Finds the image that an annotation names, which may have been moved, renamed or written on another system."""

    def __init__(self, paths: Sequence[str], folder: str) -> None:
        self._folder, self._by_stem = folder, defaultdict[str, list[str]](list)
        for path in paths:
            self._by_stem[folded(stem_of(name_of(path)))].append(path)

    def find(self, name: str, file: _Json, split: Split | None, *, is_labelme: bool) -> list[str]:
        """The images that fit best."""
        name, beside = name.replace("\\", "/"), parent_of(file.path or "")
        namesakes = self._by_stem.get(folded(file.location.stem), []) if is_labelme else []
        fits = [path for path in namesakes if parent_of(path) == beside and file.path]
        fits = fits or self._by_stem.get(folded(stem_of(name_of(name))), []) or namesakes
        places = [posixpath.normpath(joined(folder, name)) for folder in (self._folder, beside, "")]
        for test in (
            lambda path: folded(name_of(path)) == folded(name_of(name)),
            *(place.__eq__ for place in places),
            lambda path: f"/{path}".endswith(f"/{name}") or name.endswith(f"/{path}"),
            lambda path: split_of_path(path) == split,
            lambda path: f"/{self._folder}/" in f"/{path}",
            lambda path: PurePosixPath(path).parent.name == file.location.parent.name,
        ):
            fits = list(filter(test, fits)) or fits if len(fits) > 1 else fits
        return fits


def _splits_by_name(jsons: Sequence[_Json]) -> dict[_Json, Split | None]:
    """The split that each JSON file is named after. A lone file that the user names has none, so its images decide."""
    if len(jsons) == 1 and jsons[0].named:
        return {jsons[0]: None}
    certain, doubtful = sibling_splits(file.location.stem for file in jsons)
    named = doubtful | certain
    return {file: named.get(file.location.stem) or split_of_path(file.path or file.location.name) for file in jsons}


class Annotations(NamedTuple):
    """Finds the JSON files that the `annotations` setting names, and adds a record for each of their images."""

    entries: Sequence[str]
    images_dir: str
    shared: bool
    """Whether there are several roots, so that an entry or a file may be meant for another."""

    def _jsons(self, files: Listing) -> list[_Json]:
        jsons = {entry: _json_files(files, entry) for entry in self.entries}
        if (missing := [entry for entry in jsons if not jsons[entry]]) and (not self.shared or not any(jsons.values())):
            raise MissingDataError(
                f"annotations: '{missing[0]}' is no JSON file, or folder of them, in {files.root} or elsewhere."
            )
        return list({file.location: file for own in jsons.values() for file in own}.values())

    def _drawn(self, files: Listing, found: ManifestBuilder, paths: list[str]) -> Iterator[tuple[str, Any, Any]]:
        """Each annotated image, the split that its JSON file is named after, and its columns."""
        images = _Images([*paths, *files.excluded], self.images_dir)
        for file, split in _splits_by_name(self._jsons(files)).items():
            if file.path is not None:
                found.use(file.path)
            try:
                if (content := _read(file)) is None:
                    continue
            except DataError as error:
                found.fault(error, split_of_path(file.path or ""), labels_only=True, first=True)
                continue
            drawings, categories, is_labelme = content
            fits = [images.find(each.image, file, split, is_labelme=is_labelme) for each in drawings]
            if (self.shared and file.path is None and not any(fits)) or not (is_labelme or categories):
                continue  # It is another root's, or only lists a test split's images.
            found.classes += categories
            for drawing, fit in zip(drawings, fits, strict=True):
                if len(kept := [path for path in fit if path in files.files and not path.endswith(".json")]) == 1:
                    yield kept[0], None if is_labelme else split, _columns(file, drawing, is_labelme)
                elif kept or not fit:
                    found.fault(_no_image(files, file, drawing, kept), split, labels_only=True, first=bool(kept))

    def add_records(self, files: Listing, found: ManifestBuilder) -> None:
        paths = images_below(files)
        found.expected = f"No file of annotations names an image in its folder. {UNREAD}"
        drawn: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)
        for path, split, columns in self._drawn(files, found, paths):
            drawn[path].append((split, columns))
        folders = set(map(parent_of, drawn))
        found.leave_out(_visualizations(paths, drawn), "labelme's pictures of the annotations")
        paths = [path for path in paths if parent_of(path) in folders or split_of_path(path) == "test"]
        if any(split for own in drawn.values() for split, _ in own):
            published = {
                path: [split] for path, split in published_splits(files, found, paths, by_file_name=False).items()
            }
        else:
            published = image_splits(files, found, paths, drawn)
        unlabelled = refuse_unlabelled_test(files, found, published, drawn)
        key_of = partial(record_key, wrapping=wrapping_folders(files))
        for path, splits in sorted(published.items(), key=lambda item: key_of(item[0])):
            for split in splits:
                own = [(_evaluation_first(named, split), columns) for named, columns in drawn.get(path, ())]
                if not own:
                    fault = None if unlabelled and split == "test" else _not_annotated(files, path)
                    found.add(path, key=key_of(path), split=split, fault=fault)
                elif len(own) > len(dict(own)):
                    twice = f"{files.location(path)} is in {own[0][1]['annotation']} and in {own[1][1]['annotation']}."
                    found.refuse(path, DataError(f"{twice} Keep one entry, or narrow annotations."))
                for final, columns in dict(own).items():
                    found.add(path, key=key_of(path), split=final, **columns)


def _visualizations(paths: Sequence[str], drawn: Collection[str]) -> list[str]:
    """labelme's export to COCO draws each image's shapes in a folder beside the images' own."""
    beside = {joined(parent_of(parent_of(path)), f"Visualization/{stem_of(name_of(path))}.jpg") for path in drawn}
    return [path for path in paths if path in beside]


def _evaluation_first(*splits: Split | None) -> Split | None:
    return min(splits, key=("val", "test", "train", None).index)


def _columns(file: _Json, drawing: Drawing, is_labelme: bool) -> dict[str, Any]:
    fault = drawing.fault and DataError(
        f"{file.location}, for {drawing.image}: {drawing.fault}. To leave such images out, set on_error=skip."
    )
    return {
        "annotation": str(file.location),
        "size": drawing.size,
        "is_labelme": is_labelme,
        "shapes": to_json(drawing.shapes).decode(),  # Text takes a tenth of the memory of Python's lists.
        "labels": tuple(dict.fromkeys(name for name, _, _ in drawing.shapes)),
        "fault": fault,
    }


def _no_image(files: Listing, file: _Json, drawing: Drawing, fits: list[str]) -> DataError:
    if fits:
        return DataError(
            f"{file.location} names '{drawing.image}', which could be {files.location(fits[0])} or "
            f"{files.location(fits[1])}. Set images_dir to the right folder, or {exclude_setting(fits[1])}."
        )
    return MissingDataError(
        f"{file.location} names the image '{drawing.image}', which is not in {files.root}. Add it, or remove its entry."
    )


def _not_annotated(files: Listing, image: str) -> MissingDataError:
    return MissingDataError(
        f"{files.location(image)} is in no file of annotations. To leave such images out, set exclude or on_error=skip."
    )
