"""Which split each of a user's images was published in: by its folder, by lists of names, or by its own name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from datamodules.core.manifest import Listing, ManifestBuilder
from datamodules.core.manifest.exclude import exclude_setting
from datamodules.core.manifest.kinds import is_never_data, stem_of
from datamodules.core.manifest.listing import joined, name_of, parent_of
from datamodules.core.manifest.named_files import key_of, published_splits
from datamodules.core.source import Split
from datamodules.core.splits.names import folded, split_named, split_of_path, splits_of_files
from datamodules.core.storage import storage
from datamodules.errors import DataError, MissingDataError, NoLabelsError, reading

Published = dict[str, list[Split | None]]
"""Each image's split. An image that two lists name has both, which is an overlap."""
_VOC = re.compile(r"(.*/|)imagesets/(.+)/[^/]+", re.IGNORECASE)
_MORE_TRAINING = re.compile(r"train[-_]?val|(train[-_]?)?aug|train[-_]?(val[-_]?aug|aug[-_]?val)")


class _Names:
    """Finds the images that a line of a list names: by a path or a name, with any ending or none, then more columns."""

    def __init__(self, images: Collection[str]) -> None:
        self.by_stem = defaultdict[str, list[str]](list)
        for image in images:
            self.by_stem[folded(stem_of(name_of(image)))].append(image)

    def find(self, line: str) -> list[str]:
        line = folded(line).replace("\\", "/")
        for cell in (line, re.split(r"[,;\t]", line)[0], line.split()[0]):
            cell = cell.strip("\"' ")
            for path in (cell, stem_of(cell)):
                if fits := self.by_stem.get(name_of(path)):
                    stems = {image: f"/{folded(stem_of(image))}" for image in fits}
                    closer = [i for i in fits if stems[i].endswith(f"/{path}") or f"/{path}".endswith(stems[i])]
                    return closer or fits
        return []


def _list_folders(files: Listing, found: ManifestBuilder, names: _Names) -> dict[str, list[str]]:
    """By folder, the text files that are named after splits. Pascal VOC has lists for its other tasks too."""
    folders = defaultdict[str, list[str]](list)
    for path in files.below("", [".txt"]):
        stem = folded(stem_of(name_of(path)))
        if (voc := _VOC.fullmatch(path)) and voc[2].lower() not in ("segmentation", "segmentationaug"):
            found.leave_out([path], "for other tasks")
        elif (split_named(stem) or _MORE_TRAINING.fullmatch(stem)) and stem not in names.by_stem:
            folders[parent_of(path)].append(path)
    return folders


def _lines(files: Listing, path: str) -> list[tuple[int, str]]:
    with reading(location := files.location(path)):
        lines = enumerate(map(str.strip, storage.read_text(location).split("\n")), 1)
    return [(at, line) for at, line in lines if line and not line.startswith("#")]


def _listed(files: Listing, found: ManifestBuilder, path: str, names: _Names) -> Iterator[str]:
    """The images in one list."""
    found.use(path)
    split, location = split_named(stem_of(name_of(path))), files.location(path)
    for at, line in _lines(files, path):
        images = names.find(line)
        if len(kept := [image for image in images if image in files.files]) == 1:
            yield kept[0]
        elif kept:
            error = DataError(f"{location}, line {at}: '{line}' could be {kept[0]} or {kept[1]}. Give its folder too.")
            found.fault(error, split)
        elif not images:
            missing = f"{location}, line {at}: there is no image '{line[:80]}' in {files.root}."
            found.fault(MissingDataError(f"{missing} Add it, or remove the line."), split, labels_only=True)


def _by_lists(files: Listing, found: ManifestBuilder, images: Sequence[str], labelled: Collection[str]) -> Published:
    """The splits that lists such as `val.txt` give. Empty if there are none."""
    candidates = [*images, *(path for path in files.excluded if not path.lower().endswith(".txt"))]
    names, splits, more = _Names(candidates), defaultdict[str, dict[Split | None, None]](dict), set[str]()
    training = None
    for lists in _list_folders(files, found, names).values():
        # Each year of VOC has its own lists, and images of the same names.
        voc = _VOC.fullmatch(lists[0])
        own = _Names([image for image in candidates if image.startswith(voc[1])]) if voc and voc[1] else names
        lines = [line for path in lists for _, line in _lines(files, path)]
        if not lines and split_of_path(lists[-1]) in ("val", "test"):
            empty = f"{files.location(lists[-1])} is empty, so the images that it should list would be trained on."
            found.fault(
                DataError(f"{empty} Fill it, or set {exclude_setting(lists[-1])}."), labels_only=True, first=True
            )
        if not any(map(own.find, lines)):
            continue  # They are some other text.
        for path in lists:
            split = split_named(stem_of(name_of(path)))
            for image in _listed(files, found, path, own):
                training = path if split == "train" else training
                more.add(image) if split is None else splits[image].setdefault(split)
    if not splits:
        return {}
    published: Published = {}
    for image in images:
        if image in splits:
            published[image] = list(splits[image])
        elif image not in labelled and image not in more:
            found.leave_out([image], "without labels, and in no split's list")
        elif training is None or image in more:
            published[image] = ["train"]
        else:
            unlisted = f"{files.location(image)} has labels, but is not in {training} or another split's list."
            found.refuse(image, DataError(f"{unlisted} Add it to one, or set {exclude_setting(image)}."))
    return published


def image_splits(files: Listing, found: ManifestBuilder, images: Sequence[str], labelled: Collection[str]) -> Published:
    """Images that are left out or refused are not in the result."""
    splits = published_splits(files, found, images, by_file_name=False)
    if not any(splits.values()):
        if listed := _by_lists(files, found, images, labelled):
            return listed
        if found.role == "data":
            splits = dict(zip(images, splits_of_files(map(name_of, images)) or splits.values(), strict=True))
    return {image: [split] for image, split in splits.items()}


def wrapping_folders(files: Listing) -> list[str]:
    """The folders that hold nothing but the next one, or at last the dataset, as an archive's top folder does."""
    folder = ""
    while len(inner := files.subfolders(folder)) == 1 and all(map(is_never_data, files.names_in(folder))):
        folder = joined(folder, inner[0])
    return folder.split("/") if folder else []


def record_key(path: str, wrapping: Sequence[str]) -> str:
    """Without the `wrapping_folders`, so that a folder and a zip of it have the same holdout."""
    for folder in wrapping:
        path = path.removeprefix(f"{folder}/")
    return key_of(path)


def refuse_unlabelled_test(
    files: Listing, found: ManifestBuilder, splits: Mapping[str, Collection[Split | None]], labelled: Collection[str]
) -> bool:
    """Whether the test split has no labels at all. That is no fault of its images, but it cannot be scored."""
    tested = [image for image, own in splits.items() if "test" in own]
    if unlabelled := bool(tested) and not any(image in labelled for image in tested):
        error = NoLabelsError(f"The test split of {files.root} has no masks. Without labels it serves stage=predict.")
        found.fault(error, "test", labels_only=True)
    return unlabelled
