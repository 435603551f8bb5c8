"""Telling a folder's splits apart, so that validation data that lies beside the training data is never trained on."""

import re
from collections.abc import Callable
from pathlib import Path

from datamodules.core.files import subfolders
from datamodules.core.source import Split

_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"),
    "test": "test",
}
Files = dict[Split, list[Path]]


def _named_split(path: Path) -> Split | None:
    return next((_WORDS[word] for word in re.findall("[a-z]+", path.name.lower()) if word in _WORDS), None)


def split_files(root: Path, find: Callable[[Path], list[Path]]) -> Files:
    """The files of each split: by folders called `train`, `val` and `test`, or by those words in every file's name.

    Where neither tells splits apart, all files are under "train".
    """
    if not root.is_dir():
        return {"train": [root]}
    files: Files = {}
    folders = {name: _WORDS[name.lower()] for name in subfolders(root) if name.lower() in _WORDS}
    if "train" in folders.values():
        for name, split in folders.items():
            files.setdefault(split, []).extend(find(root / name))
        if files["train"]:
            return files
    found = find(root)
    named = [_named_split(path) for path in found]
    if None in named or "train" not in named:
        return {"train": found}
    return {split: [path for path, own in zip(found, named, strict=True) if own == split] for split in named if split}


def gather(roots: list[Path], val_roots: list[Path], find: Callable[[Path], Files]) -> Files:
    """The splits of several roots. `val_roots` replace their validation data."""
    files: Files = {"train": [], "val": [], "test": []}
    for root in roots:
        for split, paths in find(root).items():
            files[split] += paths
    if val_roots:
        files["val"] = [path for found in map(find, val_roots) for path in found.get("val") or found["train"]]
    return files
