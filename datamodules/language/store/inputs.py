"""What goes into the token store: inputs that yield items, and an encoder that turns items into tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from datamodules.core.manifest import Manifest
from datamodules.core.order.rng import key
from datamodules.core.storage import storage
from datamodules.errors import DataError, reading


@dataclass
class Reading:
    """One pass over an input, under the `on_error` policy."""

    place: str
    """The input, as errors name it."""
    skips: bool
    advance: Callable[[int], Any] = lambda _: None
    """Is told of the stored bytes that have been read."""
    most_rows: int | None = None
    from_table: bool = False
    """Whether the rows have the fields of a schema, with None for those that they lack."""
    unit: str = "Row"
    """What the items' numbers count."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The cause for each row that was left out. That of the whole input, or of its rest, is under ''."""

    def fault(self, number: int, cause: object) -> None:
        """Raise the error of a row, or note it."""
        message = f"{self.unit} {number} of {self.place}{cause}"
        if not self.skips:
            raise DataError(f"{message.removesuffix('.')}. To leave such rows out, set on_error=skip.") from None
        self.skipped[f"{self.unit.lower()} {number}"] = message

    @contextmanager
    def tolerating(self, consequence: str = "") -> Iterator[None]:
        """The same for whatever stops the block."""
        try:
            yield
        except DataError as error:
            if not self.skips:
                raise
            self.skipped[""] = f"{error}{consequence}"


class Item(NamedTuple):
    """A row, or a piece of a long one."""

    content: Any
    size: int
    """About its characters."""
    number: int
    first: bool = True
    last: bool = True


class Input(NamedTuple):
    """What is tokenised as a whole, and again when it changes: a file, or a split of a Hugging Face dataset."""

    place: str
    name: str
    """Without the dataset's own path."""
    folder: str
    """Inputs of one folder are evicted together."""
    version: int
    size: int
    read: Callable[[Reading], Iterator[Item]]
    """If it raises `DataError`, the whole input is at fault."""


def file_inputs(records: Manifest, roots: list[Path], read: Callable[[Path, Reading], Iterator[Item]]) -> list[Input]:
    """An input for each record. Its folder is the root that holds it, or else its own."""
    folders, inputs = [f"{root}/" for root in roots if storage.is_folder(root)], []
    for name, place in zip(records.names, records.locations, strict=True):
        with reading(place):
            found = storage.stat(place)
        folder = next((folder for folder in folders if place.startswith(folder)), None)
        folder = folder or f"{place.removesuffix(name.partition(':')[2] or name).rpartition('/')[0]}/"
        inputs.append(Input(place, name, folder, key(found.version), found.size, _bound(read, Path(place))))
    return inputs


def _bound(read: Callable[[Path, Reading], Iterator[Item]], path: Path) -> Callable[[Reading], Iterator[Item]]:
    return lambda progress: read(path, progress)


class Encoded(NamedTuple):
    tokens: NDArray[Any]
    counts: NDArray[np.int64]
    """The tokens of each item."""
    facts: NDArray[np.int64] | None = None
    """Numbers to store beside the tokens, such as a hash: a row for each item, if the encoder has `columns`."""
    faults: dict[int, str] | None = None
    """The cause for each item that has no tokens since it is at fault, by its position."""


class Encoder(Protocol):
    """Its `repr` says all that shapes the tokens. Several threads call it at once."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def columns(self) -> int:
        """How many numbers `Encoded.facts` has for each item."""

    @property
    def prepare(self) -> Callable[[list[Any]], Any] | None:
        """A step in pure Python that takes the items' contents, and runs in processes."""

    def encode(self, items: Any, /) -> Encoded:
        """Takes a list of items, or what `prepare` made of them."""
