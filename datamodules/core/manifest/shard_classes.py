"""Classes in shards keep the numbers that the shards give them. Only plain names are sorted, as folders are."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.core.manifest.builder import ManifestBuilder
from datamodules.core.manifest.table import Fault, Manifest
from datamodules.core.storage import storage
from datamodules.errors import DataError

LISTED, FROM_ZERO, MAYBE_FROM_ONE = "as listed", "from 0", "from 1, unless there is a 0"
_MOST_CLASSES = 1 << 21


class ClassNames:
    """From one shard's stored labels to names. A number without a name is its own, and a negative one is no class."""

    def __init__(self, found: ManifestBuilder, shard: Path, notes: dict[str, Any]) -> None:
        self._found, self._shard, self._names = found, shard, _distinct(notes.get("classes", ()))
        self._numbering = MAYBE_FROM_ONE if notes.get("may_count_from_one") else FROM_ZERO

    def __call__(self, stored: int | str) -> str | None:
        if stored == "":
            return None
        if isinstance(stored, str) and not stored.removeprefix("-").isdecimal():
            if stored[0] in "[{" or stored.removeprefix("-").replace(".", "", 1).isdecimal():
                raise DataError(f"{self._shard} has the label {stored[:40]!r}, which is not one class.")
            return stored
        if (number := int(stored)) < 0:
            return None
        if number >= (most := len(self._names) or _MOST_CLASSES):
            raise DataError(f"{self._shard} has the label {number}, but its classes are numbered below {most:,}.")
        if self._names:
            return self._names[number]
        self._found.numbering = self._found.numbering or self._numbering
        return str(number)


def list_classes(found: ManifestBuilder, shard: Path) -> None:
    """Take the names that a shard has for its classes. Where shards differ, the first gives the numbers."""
    if names := _distinct(storage.container(shard).members.notes.get("classes", ())):
        found.classes, found.numbering = list(dict.fromkeys([*found.classes, *names])), LISTED


def _distinct(names: list[str]) -> list[str]:
    """ImageNet has two classes called 'crane'. The second becomes 'crane (517)'."""
    first = {name: number for number, name in reversed(list(enumerate(names)))}
    return [name if first[name] == number else f"{name} ({number})" for number, name in enumerate(names)]


def with_class_numbers(manifest: Manifest) -> Manifest:
    """With `classes` and a `target` column, if its shards number their classes."""
    if not manifest.numbering:
        return manifest
    labels = manifest.column("label").tolist()
    names = list(dict.fromkeys(manifest.classes))
    if manifest.numbering != LISTED:
        numbers = {int(label) for label in set(labels) if label and label.isdecimal() and int(label) < _MOST_CLASSES}
        first = int(manifest.numbering == MAYBE_FROM_ONE and 0 not in numbers)
        names = list(map(str, range(first, max(numbers, default=-1) + 1)))
    known = {name: number for number, name in enumerate(names)}
    faults = []
    targets = np.fromiter((known.get(label, -1) for label in labels), np.int64, len(labels))
    unknown = (row for row in np.flatnonzero(targets < 0)[::-1].tolist() if labels[row] is not None)
    for (label, split), row in reversed({(labels[row], manifest.splits[row]): row for row in unknown}.items()):
        message = (
            f"{manifest.locations[row]} is of the class '{label}', which is not among those that the shards number."
        )
        faults.append(Fault(DataError(f"{message} Label all the data in one way."), split, True))
    return replace(manifest, classes=tuple(names)).with_columns(target=targets).with_faults(*faults)
