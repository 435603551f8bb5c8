"""Tables beside class folders: the labels of a flat ImageNet `val`, and tables that the folders contradict."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from datamodules.core.manifest.kinds import COMPRESSED, TABLES, ending_of, stem_of
from datamodules.core.manifest.listing import name_of
from datamodules.core.splits.names import folded
from datamodules.core.storage import storage
from datamodules.core.table import SEPARATORS, read_table
from datamodules.errors import DataError
from datamodules.imaging.files import IMAGE_ENDINGS
from datamodules.imaging.labelled.table_files import table_bytes

SOLUTION = "LOC_val_solution.csv"
ANNOTATIONS = "val_annotations.txt"
_SAMPLED_ROWS = 4000
_TEXT_TABLES = (".csv", ".tsv", ".jsonl")
_TABLES = tuple(ending + packing for ending in {*_TEXT_TABLES, *TABLES} for packing in ("", *COMPRESSED))
_LABEL_WORDS = re.compile("label|class|categor|target|ground.?truth|solution", re.IGNORECASE)
_ABOUT_THE_FILE = frozenset(  # A column with one of these words says how an image was made, and not what it shows.
    "width height size channel format resolution dpi exif bytes hash md checksum split set fold partition usage "  # noqa: SIM905
    "license licence copyright rights credit attribution author photographer creator owner uploader user annotator "
    "contributor source url link camera lens iso exposure aperture focal flash date time timestamp datetime created "
    "modified taken latitude longitude lat lon gps note comment".split()
)
_BOX = re.compile(r"[xywh]\d?|[xy]_?(min|max)")


def image_id(name: str) -> str:
    """An image's name without its folders, its ending and its letter case."""
    name = name.replace("\\", "/").rpartition("/")[2].lower()
    return name.rpartition(".")[0] if name.endswith(IMAGE_ENDINGS) else name


def read_solution(path: Path) -> dict[str, str]:
    """Kaggle's labels for ImageNet's flat `val`. A row has a class and a box, once for each object in the image."""
    labels: dict[str, str] = {}
    for line, row in read_table(path, ("ImageId", "PredictionString")):
        if not (image := row["ImageId"]):
            raise DataError(f"{path}, line {line}: ImageId is empty.")
        for name in row["PredictionString"].split()[::5]:
            if folded(labels.setdefault(image_id(image), name)) != folded(name):
                raise DataError(f"{path}, line {line}: {image} has two different classes.")
    return labels


def read_annotations(path: Path) -> dict[str, str]:
    """Tiny ImageNet's labels for `val/images`. It has no header, and a row is an image, its class and a box."""
    labels: dict[str, str] = {}
    text = storage.read(path).decode("utf-8-sig", "replace")
    for line, row in enumerate(text.splitlines(), 1):
        cells = re.findall(rf"[^\s\"{SEPARATORS}]+", row)
        if len(cells) > 1 and folded(labels.setdefault(image_id(cells[0]), cells[1])) != folded(cells[1]):
            raise DataError(f"{path}, line {line}: {cells[0]} has two different classes.")
    return labels


def is_table(path: str) -> bool:
    """Whether a file could hold labels. Submission templates, and Kaggle's boxes for ImageNet, do not."""
    return path.lower().endswith(_TABLES) and not re.search("submission|^loc_", name_of(path).lower())


def _sampled_rows(path: Path) -> list[list[str]]:
    """The first few lines, one of which is the header, and then rows from all over the table."""
    lines = [line for line in table_bytes(path).decode("utf-8-sig", "replace").splitlines() if line.strip()]
    lines = lines[:8] + lines[8 :: max(len(lines) // _SAMPLED_ROWS, 1)]
    if ending_of(path.name) == ".jsonl":
        records = [record for record in map(json.loads, lines) if isinstance(record, dict)]
        names = list(dict.fromkeys(name for record in records for name in record))
        return [names, *([str(record.get(name, "")) for name in names] for record in records)]
    separator = max(SEPARATORS, key=lambda each: sum(each in line for line in lines))
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]


def _describes_the_file(column: str) -> bool:
    words = re.findall(r"[a-z]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)))
    words += [word.removesuffix("s") for word in words]
    return bool(_BOX.fullmatch(folded(column))) or not _ABOUT_THE_FILE.isdisjoint(words)


def has_other_labels(path: Path, images: Iterable[tuple[str, str | None]]) -> bool:
    """Whether a table labels these images, and no column agrees with the classes that their folders give."""
    rows: list[list[str]] = []
    if ending_of(path.name) not in _TEXT_TABLES:
        return bool(_LABEL_WORDS.search(path.name)) or stem_of(path.name).lower() == "train"
    with suppress(OSError, ValueError, RecursionError, csv.Error):  # Then it is no table.
        rows = _sampled_rows(path)
    wanted, known = (
        {image_id(cell) for row in rows for cell in row},
        defaultdict[str, list[tuple[str, str | None]]](list),
    )
    for image, label in images:
        if image_id(image) in wanted:
            known[image_id(image)].append((image.lower(), label))

    def class_of(cell: str) -> set[str | None]:
        """Several folders may hold the name. The cell's own folders then tell which."""
        found, end = known.get(image_id(cell), []), "/".join(cell.replace("\\", "/").lower().split("/")[-2:])
        return {label for image, label in found if image.endswith(end)} or {label for _, label in found}

    width = max(map(len, rows), default=0)
    rows = [row + [""] * (width - len(row)) for row in rows]
    names = max(range(width), key=lambda at: len({row[at] for row in rows if image_id(row[at]) in known}), default=0)
    listed = [row for row in rows if image_id(row[names]) in known]
    if len(listed) < 2:
        return False
    header = rows[max(rows.index(listed[0]) - 1, 0)]
    header = next((row for row in rows[:8] if row not in listed and all(row)), header)
    classes = [class_of(row[names]) for row in listed]
    differs = False
    for at in (at for at in range(width) if at != names):
        cells = [folded(row[at]) for row in listed]
        pairs = {(cell, *own) for cell, own in zip(cells, classes, strict=True) if len(own) == 1}
        by_name = all(cell in {folded(n or "") for n in own} for cell, own in zip(cells, classes, strict=True))
        if by_name or 1 < len(pairs) == len({cell for cell, _ in pairs}) == len({label for _, label in pairs}):
            return False
        categorical = 1 < len(set(cells)) <= len(cells) / 2 and not _describes_the_file(header[at])
        differs |= categorical or bool(_LABEL_WORDS.search(header[at]))
    return differs
