"""Conversations through a model's chat template, scored on what the assistant says."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from datamodules.core.order.samplers import Indices
from datamodules.core.schema import Count, datamodule
from datamodules.core.source import Split
from datamodules.core.splits.saved import SavedSplits
from datamodules.core.storage import storage
from datamodules.errors import ConfigError, DataError, MissingDataError, reading
from datamodules.language.chat.encoder import ChatEncoder
from datamodules.language.chat.formats import COLUMNS, without_nulls
from datamodules.language.chat.renderer import TrainOn
from datamodules.language.chat.source import Conversations
from datamodules.language.chat.template import ChatTemplate, prints_date
from datamodules.language.demo import END, demo_conversations, write_demo_tokenizer
from datamodules.language.store.inputs import Item, Reading
from datamodules.language.text.csv_rows import CSV_ENDINGS
from datamodules.language.text.files import RECORD_ENDINGS, TABLE_ENDINGS
from datamodules.language.text.find_tokenizer import TokenizerField
from datamodules.language.text.row_module import RowDataModule
from datamodules.language.text.rows import Rows
from datamodules.language.text.tokenizer import Tokenizer

log = logging.getLogger("datamodules")

_PACKED_LENGTH = 2048
_ROW_CHARACTERS = 1024  # Stands for any row's size, in sharing rows among workers.
_DEMO_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def _write_demo(folder: Path, rows: list[Any]) -> None:
    write_demo_tokenizer(folder)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": END}), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(_DEMO_TEMPLATE, encoding="utf-8")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


@dataclass(frozen=True)
class RowNames:
    """Says which file and row a conversation is from."""

    inputs: list[str]
    owners: Indices
    numbers: Indices

    def __call__(self, row: int) -> str:
        return f"{self.inputs[self.owners[row]]} {self.numbers[row]}"


@datamodule
class ChatDataModule(RowDataModule):
    """Rows of `messages`, ShareGPT, Alpaca, or `prompt` and `completion`. Batches are padded to their longest row."""

    views: ClassVar[int] = 1
    labels_are_inputs: ClassVar[bool] = True
    endings: ClassVar[tuple[str, ...]] = (*RECORD_ENDINGS, *TABLE_ENDINGS, *CSV_ENDINGS)

    tokenizer: TokenizerField | None = Field(
        default=None,
        description="A hub name, a folder or an object. Null: the one in `data_dir`, or under `model=hf` the model's.",
    )
    chat_template: str | Path | None = Field(
        default=None, description="A Jinja template, or a file that holds one. Null: the tokenizer's."
    )
    train_on: TrainOn = Field(
        default="assistant", description="What is scored: the assistant's turns, its last one, or every token."
    )
    pack: bool = Field(default=False, description="Fill each row with whole conversations, which are kept apart.")
    max_sequence_length: Count | None = Field(
        default=None,
        le=1 << 24,
        description="The most tokens in a row. Null: no limit; packed rows have 2,048, or the longest conversation's.",
    )
    on_overflow: Literal["raise", "truncate", "skip"] = Field(
        default="raise", description="For a longer conversation. `truncate` keeps its start."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.on_overflow != "raise" and self.max_sequence_length is None:
            raise ConfigError(f"on_overflow={self.on_overflow} needs max_sequence_length.")

    def write_demo(self, folder: Path) -> None:
        _write_demo(folder, [{"messages": messages} for messages, _ in demo_conversations(600)])

    # The tokenizer and its template.

    def load_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None and self.tokenizer_folder() is None:
            raise ConfigError("Set tokenizer to the model's, as a hub name or a folder.")
        return super().load_tokenizer()

    def special_ids(self) -> tuple[int | None, int]:
        tokenizer = self.text_tokenizer()
        end, pad = tokenizer.end_id(), tokenizer.special_tokens.get("pad_token")
        return end, tokenizer.vocabulary.get(pad, end or 0) if pad else end or 0

    def _templates(self) -> dict[str, str]:
        given, own = self.chat_template, self.text_tokenizer().chat_template
        named = {"default": own} if isinstance(own, str) else dict(own or {})
        if given is None and "default" not in named:
            raise ConfigError(
                f"{self.text_tokenizer().origin} has no chat template. Set chat_template to one, or to its file."
            )
        if given is None:
            return {name: named[name] for name in ("default", "tool_use") if name in named}
        if isinstance(given, str) and ("{{" in given or "{%" in given or given in named):
            return {"default": named.get(given, given)}
        if not storage.is_file(path := Path(given).expanduser()):
            raise MissingDataError(f"chat_template: '{given}' is neither a template nor a file. Check the path.")
        with reading(path):
            return {"default": storage.read_text(path)}

    def _date(self) -> str:
        """For a template that prints the date: the day on which the run began, so that it resumes exactly."""
        if not any(map(prints_date, self._templates().values())):
            return ""
        saved = self.split_policy.saved
        return (saved and saved.date) or self.remember("date", lambda: date.today().isoformat())

    def own_saved_splits(self) -> SavedSplits:
        return replace(super().own_saved_splits(), date=self._date())

    # Rows.

    def text_columns(self) -> list[str]:
        return list(COLUMNS)

    def reads_column(self, column: str) -> bool:
        return column.lower() in COLUMNS

    def row_encoder(self) -> ChatEncoder:
        tokenizer, sources, day = self.text_tokenizer(), self._templates(), self._date()
        today = date.fromisoformat(day) if day else date.today()
        templates = {name: ChatTemplate(source, tokenizer.special_tokens, today) for name, source in sources.items()}
        described = sources, tokenizer.special_tokens, day, self.load_arguments
        return ChatEncoder(tokenizer, templates, self.train_on, self.views, described)

    def row_items(self, encoder: ChatEncoder, rows: Rows, progress: Reading) -> Iterator[Item]:
        for number, row in rows:
            yield Item(without_nulls(row) if progress.from_table else row, _ROW_CHARACTERS, number)

    def build_source(self, split: Split) -> Conversations:
        text, names, rows_of, _ = self.row_splits()
        table, owners = text.table(), text.owners()
        rows = np.sort(np.concatenate([rows_of[name] for name in self.rows_for(split)]))
        rows = rows[table[rows, 0] > 0]  # The others are faulty, and were skipped.
        lengths, firsts = np.hsplit(table[rows, 3:], 2)
        starts = (table[:, 0].cumsum() - table[:, 0])[rows, None] + lengths.cumsum(axis=1) - lengths
        inputs = [f"{name} {entry.unit.lower()}" for name, entry in zip(names, text.entries, strict=True)]
        overflows = self._overflows(lengths, firsts, RowNames(inputs, owners[rows], table[rows, 1]))
        kept = np.setdiff1d(np.arange(len(rows)), list(overflows))
        lengths = np.minimum(lengths[kept], self.max_sequence_length or 1 << 62)
        room = self.max_sequence_length or max(_PACKED_LENGTH, table[:, 3 : 3 + self.views].max(initial=0).item())
        name = RowNames(inputs, owners[rows[kept]], table[rows[kept], 1])
        source = Conversations(text.tokens, starts[kept], lengths, room if self.pack else None, name)
        source.skipped = text.skipped | dict(overflows.values())
        return source

    def _overflows(self, lengths: Indices, firsts: Indices, name: RowNames) -> dict[int, tuple[str, str]]:
        """The name and cause of each row that is left out for its length."""
        most, longest = self.max_sequence_length or 1 << 62, lengths.max(axis=1)
        over = np.flatnonzero(longest > most)
        cause = f"is longer than max_sequence_length={most}"
        advice = f"Raise that to {longest.max(initial=0)}, or set on_overflow to truncate or skip"
        if self.on_overflow == "truncate" and len(over):
            log.info("Truncated %d of %d rows to %d tokens.", len(over), len(lengths), most)
            over = np.flatnonzero(firsts.max(axis=1) >= most)
            cause = f"has nothing to score within max_sequence_length={most}"
            advice = "Raise that, or set on_error=skip"
        if len(over) and self.on_overflow != "skip" and (self.on_overflow == "raise" or self.on_error == "raise"):
            others = f", like {len(over) - 1:,} more" * (len(over) > 1)
            raise DataError(f"{name(over[0])} has {longest[over[0]]:,} tokens, and so {cause}{others}. {advice}.")
        if len(over):
            log.warning("Skipped %d of %d rows, such as %s, which %s.", len(over), len(lengths), name(over[0]), cause)
        return {row: (name(row), f"{name(row)} {cause}.") for row in over.tolist()}

    def reading_notes(self) -> list[str]:
        notes, source = super().reading_notes(), self.source("train")
        if isinstance(source, Conversations) and source.packed:
            notes.append(f"The {len(source):,} training rows are {source.fullness:.1%} full.")
        return notes

    def export(self, folder: Path) -> None:
        if self.views > 1 or not self.pack:
            raise ConfigError("ModelZoo's files hold rows of one length, so only chat with pack=true can be exported.")
        super().export(folder)


@datamodule
class PreferenceDataModule(ChatDataModule):
    """Rows of `chosen` and `rejected`. A batch has the chosen conversations, then the rejected in the same order."""

    views: ClassVar[int] = 2

    def write_demo(self, folder: Path) -> None:
        rows = [
            {"prompt": messages[:-1], "chosen": messages[-1]["content"], "rejected": wrong}
            for messages, wrong in demo_conversations(600)
        ]
        _write_demo(folder, rows)
