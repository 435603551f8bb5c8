"""Reading HDF5 files from threads and from forked or spawned processes."""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py

from datamodules.core.files import stamp
from datamodules.errors import DataError
from datamodules.imaging.decode import reading
from datamodules.segmentation.recent import Recent

_OPEN_FILES = 64


@contextmanager
def open_hdf5(path: str) -> Iterator[Any]:
    """A file, whose errors name it.

    It is read through a descriptor of its own. Opened by name, HDF5 would share one with every other user of the file
    in this process and in its parent, and lock it against the user's own writing.
    """
    with reading(path), open(path, "rb", buffering=0) as raw, h5py.File(raw, "r") as file:
        yield file


class _Open:
    def __init__(self, path: str) -> None:
        stack = ExitStack()
        self.file = stack.enter_context(open_hdf5(path))
        weakref.finalize(self, stack.close)


class OpenFiles:
    """Keeps files open, each process for itself, until they change or many others have been read."""

    def __init__(self) -> None:
        self._recent = Recent(_OPEN_FILES)

    @contextmanager
    def __call__(self, path: str) -> Iterator[Any]:
        with reading(path):
            held = self._recent.get((path, stamp([path])), lambda: _Open(path))
            yield held.file


def array_in(file: Any, name: str, path: str, max_values: int) -> Any:
    """An array of numbers that the file itself holds, and that is safe to read."""
    array = file.get(name)
    if not isinstance(array, h5py.Dataset) or array.dtype.kind not in "biuf" or not array.size:
        raise DataError(f"{path} has no array of numbers called '{name}'.")
    if array.external or array.is_virtual or array.id.fileno != file.id.fileno:
        raise DataError(f"{path} keeps '{name}' in other files, which are not followed. Copy it into this one.")
    if max(array.size, math.prod(array.chunks or ())) > max_values:
        raise DataError(
            f"{path} claims a shape of {array.shape} for '{name}', more than max_pixels allows. "
            "Raise that if the file is sound."
        )
    return array
