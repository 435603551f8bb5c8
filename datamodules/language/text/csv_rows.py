"""Reading the rows of a CSV file, as a spreadsheet may have saved it. Every cell is text."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path

from datamodules.core.manifest.kinds import ending_of
from datamodules.core.table import SEPARATORS
from datamodules.errors import DataError
from datamodules.language.store.inputs import Reading
from datamodules.language.text.files import open_text

CSV_ENDINGS = (".csv", ".tsv")
_TITLE_LINES = 20


def csv_rows(
    path: Path, progress: Reading, most: int, wanted: Callable[[str], bool]
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row's first line and its cells, with None for an empty one. Titles and empty rows are passed over."""
    progress.unit = "Line"
    csv.field_size_limit(max(csv.field_size_limit(), most))  # It is the process's own, so it is only ever raised.
    with open_text(path, progress.advance, errors="surrogateescape") as file:
        lines = iter(lambda: _line(file.readline(most + 1), path, most), "")
        top = list(islice(lines, _TITLE_LINES))
        titles, separator = _find_header(top, "\t" if ending_of(path.name) == ".tsv" else ",", wanted)
        spaced = f"{separator} " in "".join(top[titles : titles + 1])
        rows = csv.reader(chain(top[titles:], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
        number = titles + 1
        try:
            names = [_column(cell, wanted) for cell in next(rows, [])]
            if twice := [name for name in names if wanted(name) and names.count(name) > 1]:
                raise DataError(f"{path} has two columns named {twice[0]}. Rename one.")
            number = titles + rows.line_num + 1
            for cells in rows:
                if any(cells[len(names) :]):
                    advice = f"Put quotes around a text that holds {separator!r}."
                    progress.fault(number, f" has {len(cells)} cells under {len(names)} columns. {advice}")
                elif any(map(str.strip, cells)):
                    yield number, {name: cell or None for name, cell in zip_longest(names, cells[: len(names)])}
                number = titles + rows.line_num + 1
        except csv.Error as error:
            raise DataError(f"Line {number} of {path} is not CSV ({error}). Check its quotes.") from None


def _line(line: str, path: Path, most: int) -> str:
    if len(line) > most:
        raise DataError(f"A line of {path} is very long. If that is right, raise max_read_bytes.")
    if "\0" in line[:4]:
        raise DataError(f"{path} holds zero bytes, as binary files and UTF-16 do. Save it as 'CSV UTF-8'.")
    return line


def _column(cell: str, wanted: Callable[[str], bool]) -> str:
    """A header's name for a column, without the spaces or capitals that would hide a wanted one."""
    return next(filter(wanted, (cell.strip().lower(), cell.strip(), cell)), cell)


def _find_header(lines: list[str], usual: str, wanted: Callable[[str], bool]) -> tuple[int, str]:
    """The first line that names a wanted column, and the separator that shows most of them."""
    for number, line in enumerate(lines):
        found = {
            separator: sum(wanted(_column(cell.strip().strip('"'), wanted)) for cell in line.split(separator))
            for separator in usual + SEPARATORS
        }
        if any(found.values()):
            return number, max(found, key=found.__getitem__)
    return 0, usual
