"""A CSV, JSON Lines or Parquet file, or a DataFrame, as columns of text."""

import csv
import io
import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datamodules.core.manifest.kinds import ending_of
from datamodules.core.splits.names import folded
from datamodules.core.storage import storage
from datamodules.core.table import SEPARATORS
from datamodules.errors import ConfigError, DataError, MissingDependencyError, reading
from datamodules.hints import did_you_mean
from datamodules.imaging.labelled.table_files import table_text

ENDINGS = (".csv", ".tsv", ".parquet", ".jsonl")
ITEM_END = "\x1f"
"""Follows each item of a cell that held a list."""
_SAMPLED_LINES = 50


def _text(value: Any) -> str:
    """A cell as a CSV file would have it. A missing value is empty."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | tuple | set | np.ndarray):
        return "".join(_text(item) + ITEM_END for item in value) or ITEM_END
    if isinstance(value, bytes | dict):
        return "<binary>"
    if value is None or str(value) in ("nan", "<NA>", "NaT"):
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


class Table:
    """`source` names it in messages. `lines` are its rows' line numbers, if it is text."""

    def __init__(self, source: str, columns: Iterable[tuple[Any, list[str]]], lines: Sequence[int] = ()) -> None:
        self.source, self._lines = source, lines
        # A column without a name is pandas' index.
        named = [(name, cells) for raw, cells in columns if (name := _text(raw)) and not name.startswith("Unnamed: ")]
        self.columns = dict(named)
        if len(named) > len(self.columns):
            twice = Counter(name for name, _ in named).most_common(1)[0][0]
            raise DataError(f"{source} has two columns called '{twice}'. Rename one.")
        self._digest: str | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __repr__(self) -> str:
        """It follows the content, since a module notices changed settings by their `repr`."""
        self._digest = self._digest or xxhash.xxh3_64_hexdigest(ascii(self.columns).encode())
        return f"<table of {len(self)} rows, {self._digest}>"

    @classmethod
    def of_values(cls, source: str, columns: Iterable[tuple[Any, Iterable[Any]]]) -> "Table":
        return cls(source, ((name, list(map(_text, values))) for name, values in columns))

    @classmethod
    def of_frame(cls, frame: Any) -> "Table":
        """A copy of a pandas, Polars or Arrow table, or of a mapping of columns. Rows count by position."""
        if hasattr(frame, "iloc") and hasattr(frame, "columns"):
            is_named = any(name is not None and name not in frame.columns for name in frame.index.names)
            columns = (frame.reset_index() if is_named else frame).items()
        elif hasattr(frame, "to_pydict"):
            columns = frame.to_pydict().items()
        elif hasattr(frame, "get_columns"):
            columns = ((column.name, column.to_list()) for column in frame.get_columns())
        elif isinstance(frame, Mapping):
            columns = frame.items()
        else:
            raise ConfigError(f"Give a file's path or a DataFrame, not a {type(frame).__name__}")
        table = cls.of_values("The DataFrame", columns)
        if len(set(map(len, table.columns.values()))) > 1:
            raise ConfigError("The columns differ in length")
        return table

    def place(self, row: int) -> str:
        return f"{self.source}, line {self._lines[row]}" if self._lines else f"{self.source}, row {row}"

    def find(self, name: str) -> str | None:
        """The column called `name`, in any letter case."""
        alike = (column for column in self.columns if folded(column) == folded(name))
        return name if name in self.columns else next(alike, None)

    def require(self, name: str, setting: str) -> str:
        if (column := self.find(name)) is None:
            hint = did_you_mean(name, self.columns) or f" Its columns are {', '.join(self.columns)}."
            raise ConfigError(f"{setting} is '{name}', and {self.source} has no such column.{hint}")
        return column


def _layout(text: str, known: Collection[str]) -> tuple[str, int]:
    """The separator, and how many rows precede the header. Titles are narrower than the rows below them."""
    head = list(islice(io.StringIO(text), _SAMPLED_LINES))
    samples = {each: list(csv.reader(head, delimiter=each, skipinitialspace=True)) for each in SEPARATORS}

    def evenness(separator: str) -> tuple[int, int]:
        widths = Counter(len(row) for row in samples[separator] if len(row) > 1 and any(row))
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    separator = max(SEPARATORS, key=evenness)
    rows = [[folded(cell) for cell in row if cell.strip()] for row in samples[separator]]
    named = (at for at, row in enumerate(rows) if len(row) > 1 and not set(row).isdisjoint(map(folded, known)))
    least = max(map(len, rows), default=0)
    least = max(least - 1, min(least, 2))  # pandas leaves its index's name empty.
    wide = (at for at, row in enumerate(rows) if len(row) >= least and not "".join(row).startswith("# "))
    return separator, next(named, next(wide, 0))


def _read_csv(path: Path, known: Collection[str]) -> Table:
    text = table_text(path).replace("\0", "")  # Fixed-width exports pad with zero bytes.
    separator, skipped = _layout(text, known)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=False)
    header = next(islice(reader, skipped, None), [])
    rows, lines, width = [], [], len(header)
    for cells in reader:
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise DataError(
                    f"{path}, line {reader.line_num} has {len(cells)} cells, and the header has {width}. Put quotes "
                    f"around a cell that contains {separator!r}."
                )
            cells = [*cells, *[""] * width][:width]
        if "".join(cells).strip() and cells != header:
            rows.append(cells)
            lines.append(reader.line_num)
    return Table(str(path), ((name, [row[at].strip() for row in rows]) for at, name in enumerate(header)), lines)


def _read_parquet(path: Path) -> Table:
    try:
        from pyarrow import parquet  # noqa: PLC0415
    except ImportError:
        raise MissingDependencyError(f"Reading {path} needs pyarrow. Install it with: pip install pyarrow") from None
    with storage.open(path) as file:
        columns = parquet.read_table(file).to_pydict()
    return Table.of_values(str(path), (each for each in columns.items() if not each[0].startswith("__index_level_")))


def _read_json_lines(path: Path) -> Table:
    rows: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(table_text(path).split("\n"), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise DataError(f"{path}, line {number} is not a JSON object. JSON Lines has one on each line.")
        if row:
            rows[number] = row
    names = dict.fromkeys(name for row in rows.values() for name in row)
    return Table(str(path), ((name, [_text(row.get(name)) for row in rows.values()]) for name in names), list(rows))


def read_columns(path: Path, known: Collection[str] = ()) -> Table:
    """`known` are names that the header may have."""
    with reading(path):
        if (ending := ending_of(path.name)) in (".xlsx", ".xls", ".ods"):
            raise DataError(f"{path} is a workbook. Save it as 'CSV UTF-8', or give table=pandas.read_excel(...).")
        if ending in (".parquet", ".pq"):
            return _read_parquet(path)
        try:
            return _read_json_lines(path) if ending == ".jsonl" else _read_csv(path, known)
        except UnicodeDecodeError:
            raise DataError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
