"""Noticing that a volume's file was rewritten after setup."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from datamodules.core.hdf5.stamps import Stamp
from datamodules.core.storage import is_url, storage
from datamodules.errors import reading


class Stamps:
    """The sizes and times of local files at setup. The storage itself watches remote files and archives' members."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._stamps: dict[str, Stamp] = {}
        for path in paths:
            if not is_url(path) and storage.outermost(path) == path:
                with suppress(OSError):  # It is reported when it is read.
                    self._stamps[path] = Stamp.at(path)

    @contextmanager
    def unchanged(self, *paths: str) -> Iterator[None]:
        """It is an error if one of the files has changed by the end of the block, whatever the block made of it."""
        try:
            yield
        finally:
            for path in filter(self._stamps.__contains__, paths):
                with reading(path), storage.open(path, buffering=0) as file:
                    self._stamps[path] = self._stamps[path].confirmed(file.fileno(), path)
