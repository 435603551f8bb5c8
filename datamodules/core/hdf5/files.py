"""Reading HDF5 files from threads and from forked or spawned processes."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import h5py
from numpy.typing import NDArray

from datamodules.core.hdf5.arrays import Located, read_contiguous, read_deflated
from datamodules.core.hdf5.chunks import native_type
from datamodules.core.hdf5.stamps import Stamp
from datamodules.core.runtime.limits import files_to_keep
from datamodules.core.runtime.lru import OPEN_FILES
from datamodules.core.storage import storage
from datamodules.errors import DataError, reading

_OPEN_FILES = 256
_BUFFER_BYTES = 4096  # An example's headers lie together, and each system call hands the GIL to another thread.
_OPENED_FOR = weakref.WeakKeyDictionary[object, dict[str, Stamp]]()


@contextmanager
def _opened(path: str, buffering: int) -> Iterator[tuple[int, Any]]:
    """A descriptor, and the `h5py.File` that reads through it.

    Opened by name, HDF5 would share a descriptor with every other user of the file in this process and in its parent,
    and lock it against the user's own writing.
    """
    with storage.open(path, buffering) as raw, h5py.File(raw, "r") as file:
        yield raw.fileno(), file


@contextmanager
def open_hdf5(path: str) -> Iterator[Any]:
    """An `h5py.File`, whose errors name it. It is an error if the file changes within the block."""
    with reading(path), _opened(path, 0) as (descriptor, file):
        stamp = Stamp.of(descriptor)
        try:
            yield file
        finally:
            stamp.confirmed(descriptor, path)


class OpenFile:
    """A file of many small arrays, which closes with its last reference."""

    def __init__(self, path: str, stamp: Stamp) -> None:
        self._path, self._stamp, stack = path, stamp, ExitStack()
        self._descriptor, self._file = stack.enter_context(_opened(path, _BUFFER_BYTES))
        weakref.finalize(self, stack.close)
        self.require_unchanged()
        # Room for the index of names, and little else. By default each file would come to hold many megabytes.
        cache = self._file.id.get_mdc_config()
        cache.initial_size = cache.min_size = cache.max_size = min((1 << 16) + 96 * len(self._file), 1 << 24)
        cache.set_initial_size = 1
        self._file.id.set_mdc_config(cache)
        self._direct, self._contiguous = not self._file.userblock_size, dict[str, Located]()

    def require_unchanged(self) -> None:
        self._stamp = self._stamp.confirmed(self._descriptor, self._path)

    def array(self, name: str, max_values: int) -> tuple[Any, Callable[[], NDArray[Any]]]:
        """The `shape` and `dtype` of an array that is safe to read, and the function that reads it."""
        found, identifier = (self._contiguous[name], None) if name in self._contiguous else self._locate(name)
        if found is None or not 0 < math.prod(found.shape) <= max_values:
            array = array_in(self._file, name, self._path, max_values)
            return array, lambda: array[()]

        def read() -> NDArray[Any]:
            if found.address is None:
                values = read_deflated(self._descriptor, found, identifier)
            else:
                values = read_contiguous(self._descriptor, found)
            return array_in(self._file, name, self._path, max_values)[()] if values is None else values

        return found, read

    def _locate(self, name: str) -> tuple[Located | None, Any]:
        with suppress(KeyError, ValueError):  # `array_in` says what is wrong.
            identifier = h5py.h5d.open(self._file.id, name.encode())
            if self._direct and (dtype := native_type(self._file.id, identifier)) is not None:
                found = Located(identifier.shape or (0,), dtype, identifier.get_offset())
                if found.address is not None:
                    self._contiguous[name] = found
                return found, identifier
        return None, None


@contextmanager
def kept_open(path: str, owner: object, listed: Stamp | None = None) -> Iterator[OpenFile]:
    """A file that stays open until `owner` is collected or many others have been read.

    It is an error if it has changed since it was `listed`, or else since `owner` first read it.
    """
    with reading(path):
        if owner not in _OPENED_FOR:
            weakref.finalize(owner, OPEN_FILES.discard, _OPENED_FOR.setdefault(owner, {}).items()).atexit = False
        stamps = _OPENED_FOR[owner]
        stamp = stamps.get(path) or stamps.setdefault(path, listed or Stamp.at(path))
        file = OPEN_FILES.get((path, stamp), lambda: OpenFile(path, stamp), _weight)
        try:
            yield file
        finally:
            file.require_unchanged()


def _weight(_: OpenFile) -> int:
    """HDF5 holds memory for each file, so these count for more than bare descriptors."""
    return -(-files_to_keep() // _OPEN_FILES)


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
