"""What the commands print."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def printable(text: str) -> str:
    """Names come from users' files: a control character in one must not steer the terminal, nor a stray byte crash."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    try:
        print(printable(text), flush=True)
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None


def progress(items: Iterable[T], total: int, label: str) -> Iterable[T]:
    """A bar on a terminal, and nothing in a log."""
    return tqdm(items, label, total, leave=False, disable=not sys.stderr.isatty())


def table(rows: Sequence[Sequence[Any]], align: str, indent: str = "") -> str:
    """`align` has `<` or `>` for each column."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))
        for row in cells
    )
    return "\n".join(indent + line.rstrip() for line in lines)


def size(count: float) -> str:
    return tqdm.format_sizeof(count, "B")
