"""NORB's binary matrices, which end in `.mat` but are not MATLAB's.

Little-endian int32s give a magic number, the number of axes and at least three sizes. Row-major values follow.
"""

import gzip
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.storage import storage
from datamodules.core.storage.compression import decompressing
from datamodules.errors import DataError, reading

_TYPES = {0x1E3D4C51: "<f4", 0x1E3D4C53: "<f8", 0x1E3D4C54: "<i4", 0x1E3D4C55: "u1", 0x1E3D4C56: "<i2"}
_PACKED = 0x1E3D4C52
_MOST_AXES = 8
_CHUNK = 1 << 24


def _integers(file: IO[bytes], count: int, path: Path) -> tuple[int, ...]:
    if len(data := file.read(4 * count)) < 4 * count:
        raise DataError(f"{path} is too short: it ends inside its header. Download it again.")
    return struct.unpack(f"<{count}i", data)


def _header(file: IO[bytes], path: Path, limit: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
    magic, axes = _integers(file, 2, path)
    if magic == _PACKED:
        raise DataError(f"{path} is a packed matrix, which smallNORB does not use and we do not read.")
    if magic not in _TYPES:
        raise DataError(f"{path} has the magic number 0x{magic & 0xFFFFFFFF:08X}, so it is not a NORB matrix.")
    if not 1 <= axes <= _MOST_AXES:
        raise DataError(f"{path} claims {axes} axes, so its header is damaged.")
    shape = _integers(file, max(axes, 3), path)[:axes]
    if min(shape) < 1:
        raise DataError(f"{path} claims the shape {shape}, so its header is damaged.")
    if math.prod(shape) > limit:
        raise DataError(f"{path} claims the shape {shape}, more than max_pixels={limit}. Raise that if it is sound.")
    return np.dtype(_TYPES[magic]), shape


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file, and its content."""
    with reading(path), storage.open(path) as raw:
        yield raw, decompressing(raw)


def matrix_header(path: Path, limit: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
    with _opened(path) as (_, file):
        return _header(file, path, limit)


def read_matrix(path: Path, limit: int) -> NDArray[Any]:
    """A plain file mapped, or a gzipped one inflated in memory. It may hold up to `limit` values."""
    with _opened(path) as (raw, file):
        zipped = file is not raw
        dtype, shape = _header(file, path, limit)
        size, data = math.prod(shape) * dtype.itemsize, bytearray()
        # It grows with what is really there, and reading past the end makes gzip check its CRC.
        while zipped and len(data) <= size and (chunk := file.read(min(_CHUNK, size + 1 - len(data)))):
            data += chunk
        found = len(data) if zipped else storage.stat(path).size - raw.tell()
        if found != size:
            fault = f"too short: it has {found} bytes of values" if found < size else "too long"
            raise DataError(f"{path} is {fault}, where its shape {shape} needs {size}. Download it again.")
        values = np.frombuffer(data, dtype) if zipped else np.memmap(raw, dtype, "r", raw.tell())
        return np.asarray(values).reshape(shape)


def write_matrix(path: Path, values: NDArray[Any]) -> None:
    magic = next(magic for magic, dtype in _TYPES.items() if values.dtype == dtype)
    header = np.array([magic, values.ndim, *values.shape, *[1] * (3 - values.ndim)], "<i4")
    data = header.tobytes() + values.tobytes()
    path.write_bytes(gzip.compress(data, 1, mtime=0) if path.suffix == ".gz" else data)
