"""Reading a table's file, which may be compressed."""

import io
from pathlib import Path

from datamodules.core.storage import storage
from datamodules.core.storage.compression import decompressing
from datamodules.errors import reading


def table_bytes(path: Path) -> bytes:
    with reading(path), storage.open(path) as stored:
        return decompressing(stored).read()


def table_text(path: Path) -> str:
    """As UTF-8, with `\\n` for every kind of line ending."""
    return io.TextIOWrapper(io.BytesIO(table_bytes(path)), "utf-8-sig").read()
