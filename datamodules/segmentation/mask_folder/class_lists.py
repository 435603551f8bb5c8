"""The files in which annotation tools and public datasets name their classes."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from datamodules.core.manifest import Listing
from datamodules.core.manifest.listing import name_of
from datamodules.core.storage import storage
from datamodules.core.table import read_table
from datamodules.errors import DataError, reading
from datamodules.segmentation.mask_folder.shapes import BACKGROUNDS, IGNORED, class_name
from datamodules.segmentation.samples.labels import VOID, WIDE_VOID

Names = dict[int, str]
"""Each class's name, by the value that masks have for it."""


def _label(value: object) -> int:
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal() or int(text) > WIDE_VOID:
        raise ValueError(f"'{text[:40]}' is not a whole number from 0 to {WIDE_VOID}.")
    return int(text)


def _roboflow(path: Path, drawn: bool) -> Names:
    """A `_classes.csv` of Roboflow's export of masks. Its export for classification has other columns."""
    names: Names = {}
    for line, row in () if drawn else read_table(path, ("Pixel Value", "Class"), ("filename",)):
        if "Class" not in row:
            break
        with reading(f"{path}, line {line}"):
            value, name = _label(row["Pixel Value"]), class_name(row["Class"])
            if names.setdefault(value, name) != name:
                raise ValueError(f"the value {value} is already '{names[value]}'.")
    return names


def _labelme(path: Path, drawn: bool) -> Names:
    """A name on each line. Mask files are numbered by it only if it starts with the background, as labelme's do."""
    lines = [class_name(line) for line in storage.read_text(path).split("\n") if line.strip()]
    names = list(dict.fromkeys(name for name in lines if name != IGNORED))
    if drawn and names:
        names = ["background", *(name for name in names if name.lower() not in BACKGROUNDS)]
    return dict(enumerate(names)) if names and names[0].lower() in BACKGROUNDS else {}


def _decathlon(path: Path, drawn: bool) -> Names:
    """The Medical Decathlon gives each value its name, and nnU-Net each name its value, or a region its values."""
    content = {} if drawn else json.loads(storage.read_text(path))
    labels = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(labels, dict) or not all(isinstance(each, str | int) for each in labels.values()):
        return {}
    pairs = labels.items() if all(map(str.isdecimal, labels)) else ((value, name) for name, value in labels.items())
    names = {int(value): class_name(name) for value, name in pairs if str(value).isdecimal()}
    return names if len(names) == len(labels) and max(names, default=0) <= WIDE_VOID else {}


_READERS: dict[str, Callable[[Path, bool], Names]] = {
    "_classes.csv": _roboflow,
    "labels.txt": _labelme,
    "class_names.txt": _labelme,
    "label_names.txt": _labelme,
    "dataset.json": _decathlon,
}


def class_lists(files: Listing) -> Iterator[str]:
    """The paths that are named as such files are."""
    return (path for path in files.files if name_of(path).lower() in _READERS)


def listed_classes(paths: Iterable[str], ignored: Collection[int], *, drawn: bool) -> Names:
    """The classes that those of `paths` which are lists agree on. `drawn`: for shapes, which carry their own names."""
    lists: dict[Path, Names] = {}
    for path in map(Path, paths):
        try:
            with reading(path):
                lists[path] = _READERS[path.name.lower()](path, drawn) if path.name.lower() in _READERS else {}
        except DataError as error:
            remedy = "It is read for the classes' names. Repair it, leave it out with exclude, or set class_names."
            raise DataError(f"{str(error).rstrip('.')}. {remedy}") from None
    agreed: dict[int, tuple[str, Path]] = {}
    for path, names in lists.items():
        for value, name in names.items():
            if path.suffix == ".json" and name == "ignore" and value not in ignored:
                raise DataError(f"{path} says, as nnU-Net does, that {value} is not scored. Set ignore_index={value}.")
            name = "background" if name.lower() in BACKGROUNDS else name
            if (other := agreed.setdefault(value, (name, path)))[0] != name:
                raise DataError(
                    f"Class {value} is '{other[0]}' in {other[1]} but '{name}' in {path}. Make them agree, leave one "
                    "out with exclude, or set class_names."
                )
    names = {value: agreed[value][0] for value in sorted(agreed)}
    # White is void beside other classes, and a last class that is not scored needs no output.
    unscored = {VOID, WIDE_VOID} if 2 < len(names) <= VOID else set[int]()
    unscored |= {max(names.keys() - unscored, default=0)} & set(ignored)
    return {value: name for value, name in names.items() if value not in unscored}
