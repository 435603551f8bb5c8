"""From a table's cells to a class, a set of labels, or numbers."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

from datamodules.core.splits.names import folded
from datamodules.imaging.labelled.classes import Task
from datamodules.imaging.labelled.table.columns import ITEM_END, Table

Target = tuple[str, ...] | tuple[float, ...]
"""The names of the classes that apply, or a value for each column."""

_MISSING = frozenset(("", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL"))
_FLAGS = dict.fromkeys(("1", "true", "yes", "y"), True) | dict.fromkeys(("0", "false", "no", "n"), False)
_LARGEST = 3.4e38


class MissingTarget(ValueError):
    """An empty cell."""


@lru_cache(1 << 16)
def _whole(cell: str) -> str:
    """pandas writes 3 as `3.0` once its column has a gap, and NumPy prints it as `3.`."""
    return found[1] if (found := re.fullmatch(r"(0|-?[1-9]\d*)\.0*", cell)) else cell


def flag_of(cell: str) -> bool | None:
    return _FLAGS.get(folded(_whole(cell)))


def in_order(names: Collection[str]) -> list[str]:
    """Numbers by their values, so that the classes 0 to 10 keep them, and other names as torchvision sorts folders."""
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in names) else sorted(names)


def _items(cell: str) -> list[str] | None:
    """The items of a cell that held a list, also as pandas writes one to CSV. None for any other cell."""
    if cell.startswith("[") and cell.endswith("]"):
        quoted = re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)
        return list(map("".join, quoted)) or cell[1:-1].replace(",", " ").split()
    return cell.split(ITEM_END)[:-1] if ITEM_END in cell else None


def vector_columns(table: Table, column: str, task: Task) -> dict[str, list[str]] | None:
    """A column for each position, if the cells are vectors of one length: of numbers, or of a flag for each label."""
    cells = table.columns[column]
    vectors = {cell: _items(cell) or [] for cell in set(cells) - _MISSING}
    if len(widths := set(map(len, vectors.values()))) != 1 or not (width := widths.pop()):
        return None
    are_flags = width > 1 and all(flag_of(item) is not None for items in vectors.values() for item in items)
    if task != "regression" and not are_flags:
        return None
    return {f"{column}[{at}]": [vectors[cell][at] if cell in vectors else "" for cell in cells] for at in range(width)}


def has_flags(table: Table, columns: Sequence[str], task: Task) -> bool:
    """Whether each column is a class, with cells that say if it applies."""
    if task == "regression" or len(columns) > 1:
        return task != "regression"
    cells = set(table.columns[columns[0]]) - _MISSING
    return task == "multilabel" and all(flag_of(cell) is not None for cell in cells)


def _present(column: str, cell: str) -> str:
    if cell in _MISSING:
        raise MissingTarget(f"{column} is {f'{cell!r}' if cell else 'empty'}")
    return cell


def _number(column: str, cell: str) -> float:
    try:
        value = float(_present(column, cell).replace("_", "x"))
    except MissingTarget:
        raise
    except ValueError:
        value = math.nan
    if not abs(value) < _LARGEST:
        raise ValueError(f"{column} is {cell!r}, not a finite number such as 1234.5, with a point and no separators")
    return value


def _with_points(cells: list[str]) -> list[str]:
    """Decimal commas as points, if no cell has a point and some comma cannot be a thousands separator."""
    text = "\n".join(cells)
    if "." in text or not re.search(r",(\d{1,2}|\d{4,})$", text, re.MULTILINE):
        return cells
    return [cell.replace(",", ".") if cell.count(",") == 1 else cell for cell in cells]


def _without_signs(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    """CelebA has -1 for no. Beside a 0 or an empty cell, as in CheXpert, it means something else."""
    if {_whole(cell) for cells in columns.values() for cell in set(cells)} != {"-1", "1"}:
        return columns
    return {name: ["0" if cell[0] == "-" else "1" for cell in cells] for name, cells in columns.items()}


def _combinations(cells: set[str]) -> set[str]:
    """The cells that are lists, or that join other cells with a bar or a semicolon."""
    joined = {cell for cell in cells if len(parts := re.split(r"\s*[|;]\s*", cell)) > 1 and cells.issuperset(parts)}
    return joined | {cell for cell in cells if len(_items(cell) or ()) > 1 and cell[1] in "'\"0123456789"}


def _flag(column: str, cell: str) -> bool:
    if (flag := flag_of(_present(column, cell))) is None:
        raise ValueError(f"{column} is {cell!r}, not 0 or 1. For numbers, set task=regression")
    return flag


def _tag_reader(cells: Sequence[str]) -> Callable[[str], Target]:
    """Labels are in a list, or between `|`, `;` or commas, or else between spaces, as Kaggle has them."""
    text = "".join(set(cells))
    separator = next((each for each in (ITEM_END, "|", ";", ",") if each in text), None)

    def tags(cell: str) -> Target:
        if (parts := _items(cell)) is None:
            parts = [] if cell in _MISSING else cell.split(separator)
        return tuple(_whole(tag) for part in parts if (tag := part.strip()))

    return tags


def target_reader(
    table: Table, columns: Sequence[str], task: Task, classes: Collection[str]
) -> Callable[[int], Target]:
    """What gives a row's target, or raises `ValueError` with the cause. A name in `classes` is never a gap."""
    cells = {column: table.columns[column] for column in columns}
    first = cells[columns[0]]

    def flagged(row: int) -> Target:
        names = tuple(column for column, values in cells.items() if _flag(column, values[row]))
        if task == "multiclass" and len(names) != 1:
            raise ValueError(f"{len(names)} of the target columns are 1, not one of them. Set task=multilabel")
        return names

    def one_class(row: int) -> Target:
        if (cell := first[row]) in classes:
            return (cell,)
        if ITEM_END in cell or cell in combined:
            shown = cell.removesuffix(ITEM_END).replace(ITEM_END, ", ")
            raise ValueError(
                f"{columns[0]} is {shown!r}, a list of labels. Set task=multilabel or, if that is one class, list the "
                "classes in classes"
            )
        if "." in cell and re.fullmatch(r"-?\d*\.\d+(e-?\d+)?", _whole(cell)):
            raise ValueError(f"{columns[0]} is {cell}. Set task=regression or, if that is a class, list it in classes")
        return (_whole(_present(columns[0], cell)),)

    if task == "regression":
        cells = {column: _with_points(values) for column, values in cells.items()}
        return lambda row: tuple(_number(column, values[row]) for column, values in cells.items())
    if has_flags(table, columns, task):
        cells = _without_signs(cells)
        return flagged
    if task == "multilabel":
        tags = _tag_reader(first)
        return lambda row: tags(first[row])
    combined = set() if classes else _combinations(set(first))
    return one_class
