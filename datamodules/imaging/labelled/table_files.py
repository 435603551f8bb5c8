"""Reading a table's file, which may be compressed."""

import io
from pathlib import Path

from fsspec.compression import compr  # type: ignore[import-untyped]
from fsspec.utils import infer_compression  # type: ignore[import-untyped]

from datamodules.core.manifest.kinds import COMPRESSED
from datamodules.core.storage import storage
from datamodules.errors import DataError, reading


def table_bytes(path: Path) -> bytes:
    """The content, unpacked if the name ends as in `labels.csv.gz`."""
    if path.suffix.lower() not in COMPRESSED:
        return storage.read(path)
    if (compression := infer_compression(path.name)) is None:
        raise DataError(f"{path} is compressed in a format that is not read. Unpack it, or use gzip, bzip2 or xz.")
    with reading(path), storage.open(path) as stored, compr[compression](stored, mode="rb") as file:
        return bytes(file.read())


def table_text(path: Path) -> str:
    """The same as UTF-8, with `\\n` for every kind of line ending."""
    return io.TextIOWrapper(io.BytesIO(table_bytes(path)), "utf-8-sig").read()
