"""Telling, among a dataset's folders, which are splits and which are classes. What could be either is refused."""

from pathlib import Path

from datamodules.core.files import find_files, subfolders
from datamodules.errors import DataError
from datamodules.imaging.decode import IMAGE_ENDINGS

_SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_SPLIT_OF = {spelling: split for split, spellings in _SPELLINGS.items() for spelling in spellings}
_KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
_DEEPEST = 3


def _has_loose_pictures(folder: Path) -> bool:
    return any(entry.name[0] != "." and entry.suffix.lower() in IMAGE_ENDINGS for entry in folder.iterdir())


def _with_pictures(folder: Path, names: list[str]) -> str | None:
    return next((name for name in names if find_files(folder / name, IMAGE_ENDINGS)), None)


def _splits(folder: Path) -> dict[str, Path]:
    """The splits directly in `folder`. A vehicle may be a `train` and a ticket `valid`: those are classes."""
    names = subfolders(folder)
    named = [name for name in names if name.lower() in _SPLIT_OF]
    if not named:
        return {}
    splits = {_SPLIT_OF[name.lower()]: folder / name for name in named}
    if (other := _with_pictures(folder, [name for name in names if name not in named])) is not None:
        nested = [name for name in named if subfolders(folder / name)]
        if len(named) == 1 and not nested and named[0].lower() in ("train", "training", "valid"):
            return {}
        if not (len(splits) > 1 and "train" in splits and splits["train"].name in nested):
            raise DataError(
                f"{folder} has both '{named[0]}', named as a split, and '{other}', which could be a class. Set "
                "data_dir to a folder that holds the classes and nothing else, or put the classes in a folder 'train'."
            )
    for name in named:
        if (twin := splits[_SPLIT_OF[name.lower()]]).name != name:
            raise DataError(f"Both {folder / name} and {twin} exist, and they mean the same split. Rename one.")
    return splits


def unwrapped(folder: Path, *, guess: bool) -> Path:
    """`folder`, or its only entry where an archive made one. Without `guess`, that must repeat the folder's name."""
    for _ in range(_DEEPEST):
        names = subfolders(folder)
        if len(names) != 1 or _has_loose_pictures(folder):
            break
        if names[0].lower() != folder.name.lower() and not (guess and len(subfolders(folder / names[0])) > 1):
            break
        folder /= names[0]
    return folder


def find_splits(root: Path, *, guess: bool) -> dict[str, Path]:
    """The folders of `train`, `val` and `test` that exist. If `root` has none of them, it is `all`."""
    if not root.is_dir():
        raise DataError(f"{root} is a file. Unpack it, and give the folder.")
    folder = root / _KAGGLE_IMAGENET if (root / _KAGGLE_IMAGENET).is_dir() else root
    for _ in range(_DEEPEST):
        if splits := _splits(folder):
            return {split: unwrapped(path, guess=guess and split == "train") for split, path in splits.items()}
        names = subfolders(folder)
        deeper = [name for name in names if any(inner.lower() in _SPLIT_OF for inner in subfolders(folder / name))]
        if len(deeper) > 1 or (deeper and _with_pictures(folder, [name for name in names if name != deeper[0]])):
            raise DataError(
                f"{folder / deeper[0]} has a folder named as a split, and other folders beside it have pictures too. "
                "Set data_dir to the one dataset to use, laid out as <split>/<class>/."
            )
        if len(deeper or names) != 1 or (not deeper and _has_loose_pictures(folder)):
            break
        folder /= (deeper or names)[0]
    return {"all": unwrapped(root, guess=guess)}
