"""What a client offers, and how it tells its failures apart."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

CONNECTIONS = 64
"""Requests in flight for each origin. At 30 ms each, that is about 2,000 a second."""


class Entry(NamedTuple):
    size: int
    modified: int
    """In nanoseconds; 0 if unknown."""
    tag: str
    """The ETag; empty if there is none."""

    @property
    def version(self) -> tuple[int, str | int]:
        return self.size, self.tag.strip('"') or self.modified


Entries = dict[str, Entry | None]
"""A folder's content by name, with None for a subfolder."""


class TransientError(Exception):
    """A timeout, throttling, a dropped connection or a server's error."""


class RefusedError(Exception):
    """A failure that another attempt would repeat."""


class ReplacedError(Exception):
    """The object is not the version that was asked for."""


class NoRangesError(Exception):
    """The server sends only whole objects."""


class Client(ABC):
    """Reaches one bucket or host. Methods raise the errors above, or `FileNotFoundError`."""

    @abstractmethod
    def head(self, key: str) -> Entry:
        """An object. A folder is not found."""

    @abstractmethod
    def list(self, key: str) -> Entries:
        """Empty, or not found, where there is no such folder."""

    @abstractmethod
    def get(self, key: str, start: int, stop: int, entry: Entry) -> bytes | memoryview:
        """A range of the version `entry`."""

    def stream(self, key: str, entry: Entry) -> Iterator[bytes]:
        """The whole object, after `get` has raised `NoRangesError`."""
        raise NotImplementedError
