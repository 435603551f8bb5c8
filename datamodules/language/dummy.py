"""Random tokens, for trying a model or timing a run without any files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from datamodules.core.demo import DEMO
from datamodules.core.order.rng import Draws, key
from datamodules.core.order.samplers import Indices
from datamodules.core.schema import Count, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError
from datamodules.language.batch.records import WindowRecords
from datamodules.language.module import TokenDataModule
from datamodules.language.source import TokenSource

_FOR_FILES = ("val_data_dir", "exclude", "folds", "group_pattern", "storage_options")


def _no_files(name: str) -> ConfigError:
    return ConfigError(f"Dummy data is generated, and read from no files. Unset {name}.")


@dataclass(eq=False)
class Generated(TokenSource):
    """Each sample is a function of its index."""

    count: int
    sequence_length: int
    shortest: int
    vocab_size: int
    counting: bool
    secret: int

    def __len__(self) -> int:
        return self.count

    @property
    def fingerprint(self) -> str:
        return f"{key(repr(self)):x}"

    def read(self, indices: Indices) -> WindowRecords:
        draws, room = Draws(self.secret, indices), self.sequence_length + 1
        counts = self.shortest + 1 + draws.below(room - self.shortest)
        tokens = draws.below(np.full((1, 1 if self.counting else room), self.vocab_size))
        if self.counting:
            tokens = (tokens + np.arange(room)) % self.vocab_size
        return WindowRecords(tokens, counts, np.zeros_like(counts))


@datamodule
class DummyDataModule(TokenDataModule):
    """Samples of random length, padded with id 0. It reads no files, so `data_dir` is left out, or is `demo`."""

    demo_defaults: ClassVar[dict[str, Any]] = {
        "pattern": "counting",
        "num_samples": 512,
        "max_sequence_length": 32,
        "vocab_size": 256,
        "batch_size": 16,
    }

    num_samples: Count = Field(
        default=10_000, description="Training samples. Validation has `val_fraction` as many more."
    )
    max_sequence_length: Count = Field(default=128, le=1 << 24, description="Positions in a sample.")
    min_sequence_length: Count | None = Field(
        default=None, description="The fewest positions that are not padding. Null: half of them."
    )
    vocab_size: Count = Field(default=32_000, lt=1 << 31, description="Ids are drawn from 0 up to this.")
    pattern: Literal["uniform", "counting"] = Field(
        default="uniform", description="`counting` goes up from a random id, which a model can learn."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.min_sequence_length or 0) > self.max_sequence_length:
            raise ConfigError("min_sequence_length must not exceed max_sequence_length.")
        for name in _FOR_FILES:
            if getattr(self, name):
                raise _no_files(name)

    def write_demo(self, folder: Path) -> None:
        """There are no files."""

    def build_source(self, split: Split) -> Generated:
        if self.data_dir not in (None, DEMO):  # Here, so that a wrong path is reported as in every other module.
            raise _no_files("data_dir")
        training, length = split == "train", self.max_sequence_length
        share = 0.1 if self.val_fraction is None else self.val_fraction
        count = self.num_samples if training else max(round(self.num_samples * share), int(share > 0))
        stream = "test" if split in ("test", "predict") else str(training)
        shortest, secret = self.min_sequence_length or max(length // 2, 1), key(self.split_seed, "dummy", stream)
        return Generated(count, length, shortest, self.vocab_size, self.pattern == "counting", secret)
