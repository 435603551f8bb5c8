"""Reading the rows of JSON Lines, JSON, CSV, Parquet and Arrow files, in bounded memory."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from datamodules.core.manifest.kinds import ending_of
from datamodules.core.storage import storage
from datamodules.errors import DataError, MissingDependencyError, reading
from datamodules.language.store.inputs import Reading
from datamodules.language.text.csv_rows import CSV_ENDINGS, csv_rows
from datamodules.language.text.files import BLOCK, PLAIN_ENDINGS, RECORD_ENDINGS, TABLE_ENDINGS, open_text

Rows = Iterator[tuple[int, Any]]
"""Each row's number, from 1, and its content."""
_SPACE = re.compile(r"\s*")
_LEFT_OUT = " The rest of the file is left out."


def holds_rows(path: Path, most: int) -> bool:
    """Whether a file holds JSON rows, Parquet or Arrow. Its content decides if its name does not, as for `shard.gz`."""
    if (ending := ending_of(path.name)) in (*RECORD_ENDINGS, *TABLE_ENDINGS):
        return True
    return ending not in PLAIN_ENDINGS and _holds_json_lines(path, most)


def read_rows(path: Path, progress: Reading, most: int, wanted: Callable[[str], bool] = lambda _: True) -> Rows:
    """A row has `most` characters at most. Of a table, only the `wanted` columns are read, if it has any."""
    with progress.tolerating(_LEFT_OUT):
        if (ending := ending_of(path.name)) in TABLE_ENDINGS:
            progress.from_table = True
            yield from enumerate(_table_rows(path, progress, wanted), 1)
            return
        if ending in CSV_ENDINGS:
            yield from csv_rows(path, progress, most, wanted)
            return
        by_line = _holds_json_lines(path, most) if ending == ".json" else not _is_indented(path)
        with open_text(path, progress.advance, errors="surrogateescape") as file:
            rows = _lines(file, progress, most) if by_line else enumerate(_Values(file, path, most), 1)
            for number, row in islice(rows, 1):
                if not (table := _rows_within(row, wanted)):
                    yield number, row
                elif next(rows, None) is None:
                    progress.unit = "Row"
                    yield from enumerate(table, 1)
                else:
                    raise DataError(f"{path} has a whole table in each of its rows. Save the tables' own rows.")
            yield from rows


def _rows_within(whole: Any, wanted: Callable[[str], bool]) -> list[Any] | None:
    """The rows of a file that is one object: from pandas' `to_json`, or a list under a name such as `data`."""
    if not isinstance(whole, dict):
        return None
    columns = list(whole.values())
    if any(map(wanted, whole)):
        by_label = all(isinstance(each, dict) and each.keys() == columns[0].keys() for each in columns)
        if by_label and all(map(str.isdigit, columns[0])):
            return [{name: column[label] for name, column in whole.items()} for label in columns[0]]
        return None
    names, cells = whole.get("columns"), whole.get("data")
    if isinstance(names, list) and isinstance(cells, list) and any(map(wanted, map(str, names))):  # orient="split"
        fits = all(isinstance(row, list) and len(row) == len(names) for row in cells)
        return [dict(zip(map(str, names), row, strict=True)) for row in cells] if fits else None
    if all(label.isdigit() and isinstance(row, dict) for label, row in whole.items()):  # orient="index"
        return columns if columns and any(map(wanted, columns[0])) else None
    lists = [each for each in columns if isinstance(each, list) and each and isinstance(each[0], dict)]
    return lists[0] if len(lists) == 1 and any(map(wanted, lists[0][0])) else None


def _holds_json_lines(path: Path, most: int) -> bool:
    """Whether the first line that is not blank is a whole JSON object."""
    with open_text(path, errors="surrogateescape") as file:
        while (first := file.read(1)).isspace():
            pass
        if first == "{":
            with suppress(ValueError, RecursionError):
                return bool(json.loads(first + file.readline(most)))
    return False


def _is_indented(path: Path) -> bool:
    """Whether a file that is named as JSON Lines holds an indented array, or indented objects as `jq` prints them."""
    with open_text(path, errors="surrogateescape") as file:
        return bool(re.match(r'\[\s*\n|\{\s*\n\s+"', file.read(64)))


def _lines(file: TextIO, progress: Reading, most: int) -> Rows:
    progress.unit = "Line"
    for number, line in enumerate(iter(lambda: file.readline(most + 1), ""), 1):
        if len(line) > most:
            progress.fault(number, " is very long. If that is right, raise max_read_bytes.")
            while line and not line.endswith("\n"):
                line = file.readline(BLOCK)
        elif not line.isspace():
            try:
                row = json.loads(line.removeprefix("\ufeff"))  # Files that were joined keep their byte order marks.
            except (ValueError, RecursionError) as error:
                advice = "Save it as UTF-8." if "\0" in line else "Each line must hold one whole record."
                progress.fault(number, f" is not JSON ({error}). {advice}")
            else:
                yield number, row


class _Values:
    """The elements of a file's top-level JSON arrays, and its other top-level values, one at a time."""

    def __init__(self, file: TextIO, path: Path, most: int) -> None:
        self._file, self._path, self._most = file, path, most
        self._text, self._at, self._count = "", 0, 0
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[Any]:
        while first := self._peek():
            if first != "[":
                yield self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._value()
                if (after := self._peek()) not in (",", "]"):
                    raise self._fault("Expecting ',' or ']'")
                self._at += after == ","
            self._at += 1

    def _read_more(self) -> bool:
        block = self._file.read(max(len(self._text) - self._at, 4 * BLOCK))
        self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def _peek(self) -> str:
        """The next character that is no white space; empty at the end."""
        while (at := _SPACE.match(self._text, self._at).end()) == len(self._text):  # type: ignore[union-attr]
            self._at = at
            if not self._read_more():
                return ""
        self._at = at
        return self._text[at]

    def _value(self) -> Any:
        while True:
            try:
                value, self._at = self._decode(self._text, self._at)
            except RecursionError as error:
                raise self._fault(error) from None
            except ValueError as error:
                cause = getattr(error, "msg", str(error))
                # Only a value that the end of the buffer has cut can be mended by reading on.
                cut = cause.startswith("Unterminated") or getattr(error, "pos", 0) > len(self._text) - 16
                if cut and len(self._text) - self._at > self._most:
                    raise DataError(
                        f"Row {self._count + 1} of {self._path} is very long. If that is right, raise max_read_bytes."
                    ) from None
                if not (cut and self._read_more()):
                    raise self._fault(cause) from None
            else:
                self._count += 1
                return value

    def _fault(self, cause: object) -> DataError:
        advice = " Save it as UTF-8." * ("\0" in self._text[:64])
        return DataError(f"{self._path} is not JSON from row {self._count + 1} on ({cause}).{advice}")


def table_batches(path: Path, progress: Reading, wanted: Callable[[str], bool]) -> Iterator[Any]:
    """The `pyarrow.RecordBatch`es of a Parquet or Arrow file."""
    try:
        from pyarrow import ipc, parquet  # noqa: PLC0415
    except ImportError:
        raise MissingDependencyError(f"{path} needs `pyarrow`. Install it with `pip install pyarrow`.") from None
    with reading(path), storage.open(path) as file:
        magic, size = file.read(6), storage.stat(path).size
        file.seek(0)
        if ending_of(path.name) == ".parquet":
            table = parquet.ParquetFile(file)
            names = list(filter(wanted, table.schema_arrow.names)) or None
            for batch in table.iter_batches(256, columns=names):
                progress.advance(size * len(batch) // max(table.metadata.num_rows, 1))
                yield batch
            return
        reader = ipc.open_file(file) if magic == b"ARROW1" else ipc.open_stream(file)
        names = list(filter(wanted, reader.schema.names)) or reader.schema.names
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if magic == b"ARROW1" else reader:
            yield batch.select(names)
        progress.advance(size)


def _table_rows(path: Path, progress: Reading, wanted: Callable[[str], bool]) -> Iterator[Any]:
    for batch in table_batches(path, progress, wanted):
        with reading(path):
            rows = batch.to_pylist()
        yield from rows
