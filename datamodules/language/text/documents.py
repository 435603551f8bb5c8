"""From documents of text to one stream of ids."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.holdout import hashed
from datamodules.core.order.samplers import Indices
from datamodules.core.runtime.jit import kernel
from datamodules.errors import DataError
from datamodules.hints import did_you_mean
from datamodules.language.store.inputs import Encoded, Item, Reading
from datamodules.language.text.files import BLOCK
from datamodules.language.text.tokenizer import BulkEncoder, Tokenizer
from datamodules.language.text.word_cache import Ids


def require_characters(text: str) -> str:
    """`text`, unless it holds what stands for bytes that were not UTF-8, or what a JSON escape left of a character."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeError:
            raise DataError("the text is not UTF-8, or holds half of a surrogate pair. Save it as UTF-8.") from None
    return text


def column_text(record: Any, column: str) -> str:
    """The text at a dotted path, which may pass through lists. Several texts are joined with spaces."""

    def walk(value: Any, names: list[str]) -> Iterator[str]:
        if isinstance(value, list):
            for each in value:
                yield from walk(each, names)
        elif isinstance(value, dict) and ".".join(names) in value:
            yield from walk(value[".".join(names)], [])
        elif isinstance(value, dict) and names and names[0] in value:
            yield from walk(value[names[0]], names[1:])
        elif isinstance(value, dict):
            hint = (names and did_you_mean(names[0], value)) or " If the file is no data, leave it out with exclude."
            raise DataError(f"text_column '{column}' finds no text among the keys {list(value)[:20]}.{hint}")
        elif isinstance(value, str) and not names:
            yield value
        elif isinstance(value, bytes) and not names:  # Parquet from Hive or Impala does not mark its texts.
            yield value.decode(errors="surrogateescape")
        elif value is not None:
            raise DataError(f"text_column '{column}' finds {type(value).__name__} {value!r:.40}, not a text column.")

    text = record.get(column) if isinstance(record, dict) else record
    return require_characters(text if isinstance(text, str) else " ".join(walk(record, column.split("."))))


@kernel
def _framed(ids: Ids, counts: Indices, ends: Any, before: Ids, after: Ids, flag: int, out: NDArray[Any]) -> None:
    """Copy each piece's ids. `ends` says whether it is its document's first, and whether its last."""
    taken = made = 0
    for piece, count in enumerate(counts):
        start = made
        for part in (
            before[: len(before) * ends[piece, 0]],
            ids[taken : taken + count],
            after[: len(after) * ends[piece, 1]],
        ):
            for token in part:
                out[made], made = token, made + 1
        taken += count
        if ends[piece, 0] and made > start:
            out[start] |= flag


class DocumentEncoder:
    """Each document's ids, between those of `before` and `after`."""

    prepare = None

    def __init__(
        self, tokenizer: Tokenizer, before: list[int], after: list[int], *, marked: bool, hashes: bool, reader: object
    ) -> None:
        """`marked`: flag each document's first token. `hashes`: keep a table of rows. `reader`: how they are read."""
        self._tokenizer, self._marked, self.columns = tokenizer, marked, int(hashes)
        self._frame = np.array(before, np.uint32), np.array(after, np.uint32)
        self._described = repr((tokenizer.identity, before, after, marked, hashes, reader))
        self._encode = BulkEncoder(tokenizer)

    def __repr__(self) -> str:
        return self._described

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint16 if self._tokenizer.vocab_size << self._marked <= 1 << 16 else np.uint32)

    @property
    def flag(self) -> int:
        """The top bit, which marks a document's first token, or 0."""
        return self._marked << (8 * self.dtype.itemsize - 1)

    def rows(self, rows: Iterable[tuple[int, Any]], column: str, reading: Reading) -> Iterator[Item]:
        """The items of numbered rows. A blank or skipped row has one without tokens."""
        for number, row in rows:
            try:
                text = column_text(row, column)
            except DataError as error:
                text = ""
                reading.fault(number, f": {error}")
            if not text or text.isspace():
                yield Item(("", text), 0, number, False, False)
            elif len(text) <= BLOCK:
                yield Item((text, text), len(text), number)
            else:
                yield from self.pieces((text[at : at + BLOCK] for at in range(0, len(text), BLOCK)), number, text)

    def pieces(self, blocks: Iterable[str], number: int, whole: str = "") -> Iterator[Item]:
        """The items of one long document; none if it is blank. Each holds its text, and the text that is hashed."""
        held: list[str] = []
        first = True
        for piece in self._tokenizer.pieces(blocks):
            if not (first and all(map(str.isspace, held[-1:]))):
                for text in held:
                    yield Item((text, whole * first), len(text), number, first, False)
                    first = False
                held = []
            held.append(piece)
        if not (first and all(map(str.isspace, held[-1:]))):
            for position, text in enumerate(held, 1):
                yield Item((text, whole * first), len(text), number, first, position == len(held))
                first = False

    def encode(self, items: list[Item]) -> Encoded:
        ids, counts = self._encode([item.content[0] for item in items])
        ends = np.array([item[3:] for item in items], np.int64).reshape(-1, 2)
        framed = counts + ends @ np.array([len(part) for part in self._frame])
        tokens = np.empty(framed.sum(), self.dtype)
        _framed(ids, counts, ends, *self._frame, self.flag, tokens)
        hashes = hashed((item.content[1] for item in items), 0)[:, None] if self.columns else None
        return Encoded(tokens, framed, hashes)
