"""What the loader needs to know of any split."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import xxhash

Split = Literal["train", "val", "test", "predict"]
LABELLED_SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Source(ABC):
    """One split's samples. Each family adds how to read them. A source is shared by threads, and pickles."""

    skipped: Mapping[str, str] = {}
    """With `on_error=skip`: the name and fault of each record that was left out before loading began."""

    @abstractmethod
    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """Which file or row a sample is, without the dataset's own path, which may differ between machines."""
        return f"sample {index}"

    @cached_property
    def fingerprint(self) -> str:
        """Changes when an index comes to mean another sample. Override it where samples are too many to name."""
        digest = xxhash.xxh3_64()
        for index in range(len(self)):
            digest.update(self.name(index).encode(errors="surrogateescape") + b"\0")
        return digest.hexdigest()

    @property
    def label_fingerprint(self) -> str:
        """Changes when the samples that `fingerprint` names come to have other labels, or other tokens."""
        return ""
