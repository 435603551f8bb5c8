"""Which of a folder's files are text to train on, and reading their documents."""

import io
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from datamodules.core.manifest import Listing
from datamodules.core.manifest.kinds import COMPRESSED, TABLES, ending_of, first_bytes, is_never_data, stem_of
from datamodules.core.manifest.listing import name_of
from datamodules.core.storage import storage
from datamodules.core.storage.compression import DAMAGE, opener_for
from datamodules.errors import DataError

BLOCK = 1 << 16
"""Characters of a long document that are handled at once."""
RECORD_ENDINGS = (".jsonl", ".ndjson", ".json")
PLAIN_ENDINGS = (".txt", ".text", ".md")
TABLE_ENDINGS = (".parquet", ".arrow")
_DOCUMENTS = (".pdf", ".doc", ".docx", ".epub", ".warc", ".wet")


def data_files(files: Listing, endings: Collection[str], column: str) -> list[str]:
    """The files of a root that have one of `endings`, compressed or not, and are no paperwork or sidecar.

    `column` is where a row has its text.
    """
    if files.is_file or files.listed:
        return files.listed or list(files.files)
    paths = [path for path in files.below() if not is_never_data(name_of(path))]
    paths = paths if files.chosen else [path for path in paths if ending_of(path) in endings]
    described = {stem_of(path) for path in paths if ending_of(path) in PLAIN_ENDINGS}
    beside = (path for path in paths if not files.chosen and ending_of(path) == ".json" and stem_of(path) in described)
    sidecars = {path for path in beside if _is_sidecar(Path(files.location(path)), column)}
    return [path for path in paths if path not in sidecars]


def _is_sidecar(path: Path, column: str) -> bool:
    """Whether a JSON file could describe the text beside it. One that holds rows, or a text, is data."""
    with suppress(ValueError, RecursionError), open_text(path) as file:
        content = json.loads(file.read(16 * BLOCK))
        return isinstance(content, dict) and not {column, column.partition(".")[0]} & content.keys()
    return False


def could_be_text(path: Path) -> bool:
    """Whether a file holds documents in any format. JSON that was passed over describes the text file beside it."""
    if (ending := ending_of(path.name)) == ".json":
        return False
    if ending in (*TABLES, *_DOCUMENTS, *RECORD_ENDINGS, *PLAIN_ENDINGS) or path.name.lower().endswith(COMPRESSED):
        return True
    start = first_bytes(path)
    return bool(start) and b"\0" not in start and start.decode(errors="replace").count("\ufffd") <= 1


class _Counted(io.RawIOBase):
    """A file whose reading moves a progress bar."""

    def __init__(self, file: BinaryIO, advance: Callable[[int], Any]) -> None:
        self._file, self._advance = file, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        self._advance(count := self._file.readinto(buffer) or 0)  # type: ignore[attr-defined]
        return count


@contextmanager
def open_text(path: Path, advance: Callable[[int], Any] = lambda _: None, errors: str = "strict") -> Iterator[TextIO]:
    """A UTF-8 file, unpacked if it is compressed. Errors name it."""
    try:
        with storage.open(path, buffering=0) as raw:
            stored: Any = io.BufferedReader(_Counted(raw, advance), BLOCK)
            start = stored.peek(16)
            unpack = opener_for(start)
            if unpack is None and start and path.suffix.lower() in COMPRESSED:
                raise DataError(f"Cannot read {path}: it is not compressed with gzip, bzip2, xz or zstd. Unpack it.")
            yield io.TextIOWrapper(unpack(stored) if unpack else stored, "utf-8-sig", errors)
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except DAMAGE as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"Cannot read {path}: {error}") from None
