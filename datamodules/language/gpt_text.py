"""Text, JSON and Parquet files, tokenised once for a GPT."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import Field

from datamodules.core.demo import DEMO
from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.listing import name_of
from datamodules.core.manifest.named_files import add_named_files
from datamodules.core.manifest.roots import Root, existing, listed_root, matching
from datamodules.core.schema import Paths, Whole, datamodule
from datamodules.core.source import Split
from datamodules.core.splits import version1
from datamodules.core.splits.ranges import Ranges
from datamodules.core.splits.saved import SavedSplits
from datamodules.core.splits.stretches import StreamHoldout
from datamodules.core.storage import located, storage
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.language.demo import demo_documents, write_demo_tokenizer
from datamodules.language.source import Windows, stream_of
from datamodules.language.store.inputs import Item, Reading, file_inputs
from datamodules.language.store.tokenise import Tokenised, tokenise
from datamodules.language.text.csv_rows import CSV_ENDINGS
from datamodules.language.text.documents import DocumentEncoder
from datamodules.language.text.files import BLOCK, PLAIN_ENDINGS, RECORD_ENDINGS, TABLE_ENDINGS, data_files, open_text
from datamodules.language.text.find_tokenizer import from_merges
from datamodules.language.text.module import TextDataModule
from datamodules.language.text.rows import read_rows
from datamodules.language.text.tokenizer import Tokenizer

_NEVER_TRAINED = ("merges.txt", "readme.md")
_ENDINGS = (*PLAIN_ENDINGS, *RECORD_ENDINGS, *TABLE_ENDINGS, *CSV_ENDINGS)


def _listed(metadata: Path) -> Iterator[Path]:
    """Paths count from the working folder, as in ModelZoo, or else from the list's own."""
    with open_text(metadata) as file:
        lines = [line.strip() for line in file]
    for number, line in enumerate(lines, 1):
        if line:
            places = (located(line), metadata.parent / line)
            if (found := next(filter(storage.is_file, places), None)) is None:
                raise MissingDataError(f"Line {number} of {metadata} names {line!r:.200}, which is not a file.")
            yield found


def _lists(field: str, given: Paths | None) -> list[Root]:
    paths = [path for metadata in existing(field, given) for path in _listed(metadata)]
    if given is not None and not paths:
        raise MissingDataError(f"Found no text in {given}.")
    return [listed_root(paths)] if paths else []


def _paths(roots: list[Root]) -> list[Path]:
    return [root.path / match for root in roots for match in ([""] if root.matches is None else root.matches)]


@datamodule
class GptTextDataModule(TextDataModule):
    """A text file is one document, and so is each row of JSON Lines, a JSON array, CSV or Parquet."""

    data_dir: Paths | None = Field(  # type: ignore[assignment]
        default=None, description="Files, folders or glob patterns of text. `demo` generates a small learnable set."
    )
    metadata_files: Paths | None = Field(
        default=None, description="In place of `data_dir`: files that list one document's path on each line."
    )
    val_metadata_files: Paths | None = Field(default=None, description="The same, in place of `val_data_dir`.")
    vocab_file: str | Path | None = Field(
        default=None, description="In place of `tokenizer`: GPT-2's BPE merges, `vocab.bpe`."
    )
    encoder_file: str | Path | None = Field(default=None, description="With `vocab_file`: the ids, `encoder.json`.")
    overlap_size: Whole | None = Field(
        default=None,
        description="Positions that a sample shares with the one before; null: a quarter. Evaluation scores them once.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.data_dir, self.metadata_files, self.mixture].count(None) != 2:
            raise ConfigError("Set exactly one of data_dir, metadata_files and mixture.")
        if (self.val_data_dir or self.val_mixture) is not None and self.val_metadata_files is not None:
            raise ConfigError("Set only one of val_data_dir, val_mixture and val_metadata_files.")
        if self.val_metadata_files is not None and self.folds:
            raise ConfigError("Set val_metadata_files or folds, not both.")
        if (self.vocab_file is None) != (self.encoder_file is None) or (self.vocab_file and self.tokenizer is not None):
            raise ConfigError("Set both vocab_file and encoder_file, or else tokenizer.")

    def write_demo(self, folder: Path) -> None:
        write_demo_tokenizer(folder)
        documents = demo_documents(400)
        for number, text in enumerate(documents[:3]):
            (folder / f"story{number}.txt").write_text(text, encoding="utf-8")
        lines = (json.dumps({"text": text}) + "\n" for text in documents[3:])
        (folder / "stories.jsonl").write_text("".join(lines), encoding="utf-8")

    def prepare_data(self) -> None:
        _ = self.roots, existing("metadata_files", self.metadata_files)

    def _roots(self) -> list[Root]:
        return list(map(Root, super().roots)) if self.data_dir == DEMO else matching("data_dir", self.data_dir)

    @property
    def roots(self) -> list[Path]:
        return self.mixed_roots() or _paths(self._roots())

    @property
    def val_roots(self) -> list[Path]:
        return _paths(matching("val_data_dir", self.val_data_dir))

    def load_tokenizer(self) -> Tokenizer:
        if self.vocab_file is None:
            return super().load_tokenizer()
        return from_merges(*existing("vocab_file", self.vocab_file), *existing("encoder_file", self.encoder_file))

    def build_manifest(self) -> Manifest:
        roots = self._roots() + _lists("metadata_files", self.metadata_files)
        val_roots = matching("val_data_dir", self.val_data_dir) + _lists("val_metadata_files", self.val_metadata_files)
        return self.scan(roots, val_roots)

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        found.expected = (
            f"Folders are searched for {', '.join(_ENDINGS)}, compressed or not; a glob pattern in data_dir takes "
            "plain text of any ending."
        )
        own = [storage.find(Path(path).expanduser()) for path in (self.vocab_file, self.encoder_file) if path]
        tokenizer = [
            path for path, identity in files.files.items() if any(each and each.identity == identity for each in own)
        ]
        found.leave_out(tokenizer)
        endings = [each for each in _ENDINGS if not (self._as_version_1 and each in CSV_ENDINGS)]
        paths = data_files(files, endings, self.text_column)
        if self._as_version_1 and not files.chosen:  # Such a checkpoint trained on licences and the like.
            paperwork = (path for path in files.below("", PLAIN_ENDINGS) if name_of(path).lower() not in _NEVER_TRAINED)
            paths = sorted({*paths, *paperwork})
        add_named_files(files, found, [path for path in paths if path not in tokenizer])

    def _files(self) -> dict[Split, Manifest]:
        """Both splits of a fit, so that a fault in either shows before the training text takes long to tokenise."""
        return {"train": self.records("train"), "val": self.records("val")}

    def build_source(self, split: Split) -> Windows:
        if self.splits.within_records and split in ("train", "val"):
            text, kept, held, _ = self.remember("holdout", self._holdout)
            return self.windows(text, kept if split == "train" else held, split)
        records = self._files()[split] if split == "train" else self.records(split)
        text = self._tokenised(records if len(records) else self.records("train"))
        return self.windows(text, Ranges([(0, len(text.tokens))] if len(records) else []), split)

    def _holdout(self) -> tuple[Tokenised, Ranges, Ranges, SavedSplits]:
        text, policy = self._tokenised(records := self.records("train")), self.split_policy
        everything = Ranges([(0, len(text.tokens))])
        if policy.rules == 1:
            return (
                text,
                *version1.split_ranges(everything, policy, self.max_sequence_length),
                SavedSplits(holdout=policy.description),
            )
        first = len(self.opening())  # The end token that opens the text is no file's.
        counts = np.array([entry.length for entry in text.entries], np.int64)
        stream = stream_of(records, text.tokens, counts, first, self.encoder().flag)
        files = (holdout := StreamHoldout(policy)).files(stream)
        _, held = holdout.split(files, Ranges([(0, len(text.tokens) - first)]))
        held = Ranges((start + first, stop + first) for start, stop in held.ranges)
        return text, everything.without(held), held, holdout.saved()

    def own_saved_splits(self) -> SavedSplits:
        saved = self.splits.saved()
        return saved.plus(self.remember("holdout", self._holdout)[3]) if self.splits.within_records else saved

    def _tokenised(self, records: Manifest) -> Tokenised:
        def find() -> Tokenised:
            encoder, folders = self.encoder(), [root.path for root in self._roots()] + self.val_roots
            inputs = file_inputs(records, folders, partial(self._read, encoder))
            text = tokenise(inputs, encoder, self.store_options(self.max_read_bytes), self.opening())
            if len(text.tokens) < 2:
                raise DataError(f"There is no text in {paths[0]}{' or the files after it' * (len(paths) > 1)}.")
            return text

        paths = list(records.locations)
        return self.remember(("store", *paths), find)

    def _read(self, encoder: DocumentEncoder, path: Path, progress: Reading) -> Iterator[Item]:
        if not self.has_rows(path):
            return encoder.pieces(_blocks(path, progress), 1)
        rows = read_rows(path, progress, self.max_read_bytes, self.reads_column)
        each = ((number, one) for number, row in rows for one in (row if isinstance(row, list) else [row]))
        return encoder.rows(each, self.text_column, progress)


def _blocks(path: Path, progress: Reading) -> Iterator[str]:
    with open_text(path, progress.advance) as file:
        if "\0" in (block := file.read(BLOCK))[:64]:
            raise DataError(f"{path} holds zero bytes, as binary files and UTF-16 do. Save it as UTF-8.")
        while block:
            yield block
            block = file.read(BLOCK)
