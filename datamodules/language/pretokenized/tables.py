"""An `input_ids` column of Parquet, Arrow or JSON Lines, which is copied into the token store to be read at random."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.manifest import Manifest
from datamodules.core.manifest.kinds import ending_of
from datamodules.errors import DataError
from datamodules.language.store.inputs import Encoded, Item, Reading, file_inputs
from datamodules.language.store.tokenise import StoreOptions, Tokenised, tokenise
from datamodules.language.text.files import TABLE_ENDINGS
from datamodules.language.text.rows import Rows, read_rows, table_batches

ENDINGS = (*TABLE_ENDINGS, ".jsonl")
_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_COLUMNS = ("input_ids", "attention_mask", *_MASKS)


class _Copier:
    dtype, columns, prepare = np.dtype(np.uint32), 1, None

    def __repr__(self) -> str:
        return "input_ids"

    def encode(self, items: list[Item]) -> Encoded:
        tokens = np.concatenate([np.empty(0, self.dtype), *(item.content for item in items)])
        counts = np.array([len(item.content) for item in items], np.int64)
        return Encoded(tokens, counts, np.zeros((len(items), 1), np.int64))


def copied_ids(records: Manifest, options: StoreOptions) -> Tokenised:
    """The rows' ids end to end, without the padding that an `attention_mask` marks."""
    return tokenise(file_inputs(records, [], partial(_items, options.max_read_bytes)), _Copier(), options)


def _items(most: int, path: Path, progress: Reading) -> Iterator[Item]:
    rows = _table_rows(path, progress) if ending_of(path.name) in TABLE_ENDINGS else read_rows(path, progress, most)
    for number, row in rows:
        try:
            ids = _ids(row)
        except ValueError as error:
            progress.fault(number, f": {error}")
        else:
            yield Item(ids, len(ids), number)


def _table_rows(path: Path, progress: Reading) -> Rows:
    number = 1
    for batch in table_batches(path, progress, _COLUMNS.__contains__):
        names, columns = batch.schema.names, (column.to_numpy(zero_copy_only=False) for column in batch.columns)
        yield from enumerate((dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)), number)
        number += len(batch)


def _ids(row: Any) -> NDArray[np.uint32]:
    if not isinstance(row, dict) or "input_ids" not in row:
        raise DataError("it has no input_ids. For text use data=gpt_text; leave other files out with exclude.")
    ids = np.asarray(row["input_ids"])
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < 1 << 31)):
        raise DataError(f"input_ids must be a list of token ids, and is {row['input_ids']!r:.40}.")
    own = {name: np.asarray(row[name]) for name in _COLUMNS[1:] if row.get(name) is not None}
    own = {name: values for name, values in own.items() if values.ndim}  # A lone number is a class, and no mask.
    if any(values.shape != ids.shape for values in own.values()):
        raise DataError(f"{' and '.join(own)} must be as long as input_ids.")
    real = own.pop("attention_mask") != 0 if "attention_mask" in own else slice(None)
    for name, values in own.items():
        if (values != (ids if name == "labels" else 1))[real].any():
            raise DataError(f"its {name} would be lost, since every token is scored. For conversations use data=chat.")
    return ids[real].astype(np.uint32)
