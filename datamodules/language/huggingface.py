"""Anything that `datasets.load_dataset` opens, from the hub or from local files."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from datamodules.core.schema import datamodule
from datamodules.core.source import Split
from datamodules.core.splits.ranges import Ranges
from datamodules.errors import ConfigError
from datamodules.language.demo import demo_documents, write_demo_tokenizer
from datamodules.language.source import Windows
from datamodules.language.store.inputs import Item, Reading
from datamodules.language.store.tokenise import Tokenised
from datamodules.language.text.documents import DocumentEncoder
from datamodules.language.text.module import TextDataModule
from datamodules.language.text.row_module import RowDataModule
from datamodules.language.text.rows import Rows


@datamodule
class HuggingFaceDataModule(TextDataModule, RowDataModule):
    """Each row is one document. Without a validation split, whole rows are held out by their texts' hashes."""

    def write_demo(self, folder: Path) -> None:
        """Rows with a plain `text`, and with ELI5's columns."""
        write_demo_tokenizer(folder)
        texts = demo_documents(1200)
        with (folder / "train.jsonl").open("w", encoding="utf-8") as file:
            for number, (text, *answers) in enumerate(zip(texts[::3], texts[1::3], texts[2::3], strict=True)):
                row = {"q_id": str(number), "text": text, "answers": {"text": answers, "score": [2, 1]}}
                file.write(json.dumps(row) + "\n")

    def row_encoder(self) -> DocumentEncoder:
        return self.encoder(hashes=True, reader=(self.load_arguments, self._as_version_1))

    def row_items(self, encoder: DocumentEncoder, rows: Rows, progress: Reading) -> Iterator[Item]:
        for _, row in (first := list(islice(rows, 1))):
            if isinstance(row, dict) and not any(map(self.reads_column, row)):
                raise ConfigError(f"text_column is '{self.text_column}', but the columns are {list(row)}.")
        return encoder.rows(chain(first, rows), self.text_column, progress)

    def _stream(self) -> tuple[Tokenised, dict[Split, tuple[int, int]]]:
        """The splits' tokens end to end, and where each split lies there."""
        text, _, rows, _ = self.row_splits()
        counts = np.append(len(self.opening()), text.table()[:, 0])
        # Run 0 is the opening token, which each split with any text starts with.
        runs = [np.append(0, each + 1) if counts[each + 1].any() else each[:0] for each in rows.values()]
        order, ends = np.concatenate(runs), np.cumsum([counts[each].sum() for each in runs]).tolist()
        tokens = text.tokens.select((counts.cumsum() - counts)[order], counts[order])
        return text._replace(tokens=tokens), dict(zip(rows, zip([0, *ends], ends, strict=False), strict=True))

    def build_source(self, split: Split) -> Windows:
        text, extents = self.remember("stream", self._stream)
        return self.windows(text, Ranges(extents[name] for name in self.rows_for(split)), split)
