"""What the modules that tokenise text share."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from datamodules.core.demo import DEMO
from datamodules.core.manifest.kinds import ending_of
from datamodules.core.schema import Count, Share, Whole, datamodule
from datamodules.core.source import Split
from datamodules.core.splits.ranges import Ranges
from datamodules.errors import ConfigError
from datamodules.language.source import Windows
from datamodules.language.store.tokenise import Tokenised
from datamodules.language.text.csv_rows import CSV_ENDINGS
from datamodules.language.text.documents import DocumentEncoder
from datamodules.language.text.files import could_be_text
from datamodules.language.text.find_tokenizer import TokenizerField, find_tokenizer
from datamodules.language.text.rows import holds_rows
from datamodules.language.text.sources import SourceModules
from datamodules.language.text.tokenizer import Tokenizer

_GPT2 = "openai-community/gpt2"


@datamodule
class TokenisingDataModule(SourceModules):
    """Has a tokenizer, and keeps its tokens in the token store."""

    tokenizer: TokenizerField | None = Field(
        default=None,
        description="A hub name, a folder, a `tokenizer.json` or an object. Null: the one in `data_dir`, else GPT-2's.",
    )
    max_read_bytes: Count = Field(
        default=1 << 28, description="Bounds memory while files are read: a longer row of JSON is refused."
    )

    def text_tokenizer(self) -> Tokenizer:
        return self.remember("tokenizer", self.load_tokenizer)

    def load_tokenizer(self) -> Tokenizer:
        given = self.tokenizer_folder() or _GPT2 if self.tokenizer is None else self.tokenizer
        return find_tokenizer(given, as_published=self._as_version_1)

    @property
    def _as_version_1(self) -> bool:
        """A run that began in release 0.1.0 goes on with that release's tokens: `tokenizer.json` alone, and no BOS."""
        return self.split_policy.rules == 1

    def text_columns(self) -> list[str]:
        """The columns that are read. One with a dot also names the column before the dot."""
        raise NotImplementedError

    def reads_column(self, column: str) -> bool:
        return any(f"{name}.".startswith(f"{column}.") for name in self.text_columns())

    def opening(self) -> list[int]:
        """The tokens that precede the first row."""
        return []

    def has_rows(self, path: Path) -> bool:
        """Whether `read_rows` reads a file. A run that began in release 0.1.0 goes on with that release's CSV."""
        if ending_of(path.name) in CSV_ENDINGS:
            return not self._as_version_1
        return holds_rows(path, self.max_read_bytes)

    def found_settings(self) -> dict[str, Any]:
        chosen = self.tokenizer is not None or getattr(self, "vocab_file", None) or self.data_dir == DEMO
        return {} if chosen or (folder := self.tokenizer_folder()) is None else {"tokenizer": folder}

    def could_be_data(self, path: Path) -> bool:
        return could_be_text(path)


@datamodule
class TextDataModule(TokenisingDataModule):
    """Documents are tokenised once, joined with end tokens, and cut into windows as they are read."""

    demo_defaults: ClassVar[dict[str, Any]] = {"max_sequence_length": 64, "batch_size": 16}

    max_sequence_length: Count = Field(default=1024, le=1 << 24, description="Positions in a sample.")
    text_column: str = Field(default="text", description="Where a record's text is; dotted, as in `answers.text`.")
    overlap_size: Whole | None = Field(
        default=0, description="Positions that a sample shares with the one before. Evaluation scores them once."
    )
    short_sequence_prob: Share = Field(
        default=0.0, description="The chance that a training sample is cut to a random length and padded."
    )
    add_special_tokens: bool = Field(
        default=True, description="Add what the tokenizer adds, such as BOS, and an end token between documents."
    )
    eos_tokens: str | None = Field(default=None, description="The end token. Null: the tokenizer's.")
    pad_tokens: str | None = Field(default=None, description="The padding token. Null: the end token.")
    use_vsl: bool = Field(
        default=False, description="Add `position_ids` and `attention_span`, which keep a sample's documents apart."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.overlap_size or 0) >= self.max_sequence_length:
            raise ConfigError(
                f"overlap_size is {self.overlap_size}, which must be less than max_sequence_length, "
                f"{self.max_sequence_length}."
            )

    def infer_overlap_size(self) -> int:
        return self.max_sequence_length // 4

    def shortening(self) -> float:
        return self.short_sequence_prob

    def special_ids(self) -> tuple[int | None, int]:
        tokenizer = self.text_tokenizer()
        end = tokenizer.end_id(by_name=self._as_version_1)
        end = end if self.eos_tokens is None else tokenizer.id_of("eos_tokens", self.eos_tokens)
        if end is None and self.add_special_tokens:
            raise ConfigError(
                f"{tokenizer.origin} has no known end token. Set eos_tokens, or add_special_tokens=false."
            )
        return end, end or 0 if self.pad_tokens is None else tokenizer.id_of("pad_tokens", self.pad_tokens)

    def reading_notes(self) -> list[str]:
        tokenizer, (before, after) = self.text_tokenizer(), self._frame()
        start, end = (", ".join(f"{tokenizer.decode([i])} ({i})" for i in ids) or "nothing" for ids in (before, after))
        return [f"Each document starts with {start} and ends with {end}.", *super().reading_notes()]

    def text_columns(self) -> list[str]:
        return [self.text_column]

    def _frame(self) -> tuple[list[int], list[int]]:
        """A document has the ids that the tokenizer gives it by default, and ends with the end token."""
        end = self.opening()
        before, after = self.text_tokenizer().frame if end and not self._as_version_1 else ([], [])
        return before, after if after[-1:] == end else after + end

    def encoder(self, *, hashes: bool = False, reader: object = None) -> DocumentEncoder:
        tokenizer, (before, after) = self.text_tokenizer(), self._frame()
        options = {"marked": self.use_vsl, "hashes": hashes}
        return DocumentEncoder(tokenizer, before, after, **options, reader=(self.text_column, reader))

    def opening(self) -> list[int]:
        """What precedes the first document, so that its first token is scored too."""
        end = self.special_ids()[0]
        return [end] if self.add_special_tokens and end is not None else []

    def windows(self, text: Tokenised, stretches: Ranges, split: Split) -> Windows:
        options: dict[str, Any] = {"overlap": self.overlap_size or 0, "score_once": split != "train"}
        tokens, length = text.tokens, self.max_sequence_length
        windows = Windows(tokens, tokens.digest, stretches, length, flag=self.encoder().flag, **options)
        windows.skipped = text.skipped
        return windows
