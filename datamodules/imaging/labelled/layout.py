"""Telling, among a dataset's folders, which are splits and which are classes. What could be either is refused."""

import re
from collections.abc import Collection, Iterable
from functools import cache

from datamodules.core.manifest import Listing
from datamodules.core.manifest.exclude import exclude_setting
from datamodules.core.manifest.listing import joined, name_of, parent_of
from datamodules.core.source import Split
from datamodules.core.splits.names import folded, paired_splits, sibling_splits
from datamodules.errors import DataError
from datamodules.imaging.files import images_in

KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
_DEEPEST = 3
_PART = re.compile(r"(images?|imgs?|part|shard|batch|chunk)[-_ ]?\d+", re.IGNORECASE)
_ALSO_CLASSES = ("train", "training", "valid")  # Everyday words: a train is a vehicle.
_UNLABELLED = re.compile(r"(un|not?[-_ ]?)label(l?ed|s)?([-_ ]?(images|data|set))?[-_ ]?\d*", re.IGNORECASE)
_WORK_FOLDERS = re.compile(
    r"(lightning_)?logs|docs|checkpoints|ckpts|outputs|results|runs|wandb|mlruns|tensorboard|cache|te?mp|scripts|src|"
    r"notebooks|annotations|labels|metadata",
    re.IGNORECASE,
)
_THUMBNAILS = ("thumbs.db", "desktop.ini")


class FolderTree:
    """A listing's folders and their images. `classes` are names that are known to be classes.

    With `every_folder`, any folder among the classes is one, as it was for the checkpoints of release 0.1.0.
    """

    def __init__(self, files: Listing, classes: Collection[str], *, every_folder: bool = False) -> None:
        self.files, self._classes, self._every_folder = files, set(map(folded, classes)), every_folder
        self.images = cache(lambda folder: images_in(files, folder))

    def know(self, classes: Collection[str]) -> None:
        self._classes.update(map(folded, classes))

    def _has_images(self, folder: str) -> bool:
        return any(map(self.images, self.files.folders(folder)))

    def _is_unlabelled(self, name: str) -> bool:
        """Whether a folder's name says that its images have no class, as COCO's `unlabeled2017` does."""
        return bool(_UNLABELLED.fullmatch(name)) and folded(name) not in self._classes and not self._every_folder

    def _is_class(self, folder: str) -> bool:
        """A folder without images is a class only if it is empty, and is not named as a project's own folders are."""
        name = name_of(folder)
        if self._every_folder or folded(name) in self._classes:
            return True
        if self._has_images(folder):
            return not self._is_unlabelled(name)
        is_empty = all(name_of(path).lower() in _THUMBNAILS for path in self.files.below(folder))
        return is_empty and not _WORK_FOLDERS.fullmatch(name) and not self._is_unlabelled(name)

    def classes_in(self, top: str) -> list[str]:
        return [name for name in self.files.subfolders(top) if self._is_class(joined(top, name))]

    def unlabelled_beside(self, splits: Iterable[str]) -> list[str]:
        """The folders of unlabelled images that lie beside these folders of splits."""
        parents = {parent_of(folder) for folder in splits if folder}
        return [joined(at, name) for at in parents for name in self.files.subfolders(at) if self._is_unlabelled(name)]

    def _only(self, folder: str) -> str | None:
        """The folder in `folder` that has all its images."""
        inner = (joined(folder, name) for name in self.files.subfolders(folder))
        holders = filter(self._has_images, inner)
        first = None if self.images(folder) else next(holders, None)
        return first if next(holders, None) is None else None

    def _holds_classes(self, folder: str) -> bool:
        return not self._classes.isdisjoint(map(folded, self.files.subfolders(folder)))

    def _all_splits(self, folder: str) -> dict[str, Split]:
        """The folders of images in `folder`, if each is named after a split, as `train_aug` and `test_orig` are."""
        labelled = (name for name in self.files.subfolders(folder) if not self._is_unlabelled(name))
        names = [name for name in labelled if self._has_images(joined(folder, name))]
        certain = sibling_splits(names)[0]
        return certain if len(certain) == len(names) else {}

    def _splits_in(self, folder: str) -> dict[Split, str]:
        """The splits directly in `folder`."""
        files = self.files
        names = [name for name in files.subfolders(folder) if not self._is_unlabelled(name)]
        named = self._all_splits(folder) | paired_splits(names)
        nested = [name for name in named if files.subfolders(joined(folder, name))]
        named = {name: split for name, split in named.items() if folded(name) not in self._classes or name in nested}
        if not named:
            return {}
        splits = {split: joined(folder, name) for name, split in named.items()}
        others = (name for name in names if name not in named and self._has_images(joined(folder, name)))
        if (other := next(others, None)) is not None:
            first = next((name for name in named if named[name] != "train"), next(iter(named)))
            if len(named) == 1 and not nested and folded(first) in _ALSO_CLASSES:
                return {}
            if "train" not in splits or name_of(splits["train"]) not in nested:
                raise DataError(
                    f"{files.location(folder)} has both '{first}', named as a split, and '{other}', which could be a "
                    "class. Put the classes in a folder 'train', leave one of the two out with exclude or, if both "
                    "are classes, list all the classes in classes."
                )
        for name, split in named.items():
            if (path := joined(folder, name)) != splits[split]:
                raise DataError(
                    f"Both {files.location(path)} and {files.location(splits[split])} exist, and they mean the same "
                    f"split. Merge them, or set {exclude_setting(path)}."
                )
        return splits

    def splits(self) -> dict[Split | None, str]:
        """The folders of `train`, `val` and `test` that exist. Without any, the root names no split."""
        folder: str | None = KAGGLE_IMAGENET if self.files.subfolders(KAGGLE_IMAGENET) else ""
        for _ in range(_DEEPEST + 1):
            if folder is None:
                break
            if splits := self._splits_in(folder):
                return dict(splits.items())
            folder = None if self._holds_classes(folder) else self._only(folder)
        return {None: ""}

    def unwrapped(self, folder: str, *, guess: bool) -> str:
        """`folder`, less the levels that an archive added.

        Such a level has its parent's name or holds known classes. By a `guess`, any lone folder of folders is one.
        """
        found = folder
        for _ in range(_DEEPEST):
            if self._holds_classes(folder) or (inner := self._only(folder)) is None:
                break
            twin = folder == found and folded(name_of(inner)) == folded(self.files.folder_name(folder))
            if twin or self._holds_classes(inner) or (guess and len(self.files.subfolders(inner)) > 1):
                found = inner
            folder = inner
        return found

    def not_classes(self, top: str) -> DataError | None:
        """The error for folders that seem to be no classes, such as the parts or the versions of one dataset."""
        files = self.files
        folders = [path for name in files.subfolders(top) if self._has_images(path := joined(top, name))]
        if unlabelled := next((folder for folder in folders if self._is_unlabelled(name_of(folder))), None):
            return DataError(
                f"{files.location(unlabelled)} is named as if its images had no class. Set "
                f"{exclude_setting(unlabelled)} or, if it is a class, list all the classes in classes."
            )
        if len(folders) < 2:
            return None
        inner = {name for name in files.subfolders(folders[0]) if any(map(str.isalpha, name))}
        if all(_PART.fullmatch(name_of(folder)) for folder in folders):
            cause = "are named as parts of one dataset"
        elif len(inner) > len(folders) and all(inner <= set(files.subfolders(folder)) for folder in folders):
            cause = f"hold the same {len(inner)} folders, which seem to be the classes"
        else:
            return None
        return DataError(
            f"{files.location(folders[0])} and the folders beside it {cause}. List those that hold class folders in "
            "data_dir or, if they are the classes themselves, name them in classes."
        )

    def misplaced(self, top: str) -> DataError | None:
        """The error for a folder below the classes of `top` that is named as a split, or that repeats the classes."""
        files = self.files
        classes = {folded(name) for name in files.subfolders(top)}
        for folder in files.folders(top):
            if folder == top or not (inner := files.subfolders(folder)):
                continue
            for name in paired_splits(inner):
                if folded(name) not in self._classes and self._has_images(path := joined(folder, name)):
                    return DataError(
                        f"{files.location(path)} is named as a split, but lies within what would be a class. Lay the "
                        f"data out as <split>/<class>/, list each dataset in data_dir, or set {exclude_setting(path)}."
                    )
            own = {folded(name_of(folder))} & classes
            others = len(classes) - len(own)
            repeats = 1 < others == len(classes.intersection(map(folded, inner)) - own) and not self.images(folder)
            if repeats and parent_of(folder) == top and self._has_images(folder):
                return DataError(
                    f"{files.location(folder)} holds the same class folders as its parent, so it looks like a second "
                    f"copy of the dataset. Remove it, or set {exclude_setting(folder)}."
                )
        return None
