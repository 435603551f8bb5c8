"""Describing flat files of tokens: the `.bin` of Megatron, llm.c, lit-gpt and nanoGPT, and NumPy's `.npy`."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from datamodules.core.hdf5.stamps import Stamp
from datamodules.core.npy import read_npy_header
from datamodules.core.order.samplers import Indices
from datamodules.core.storage import storage
from datamodules.core.storage.compression import opener_for
from datamodules.errors import ConfigError, DataError, reading
from datamodules.language.pretokenized.token_files import ChunkLayout, Shard

_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_NO_VOCABULARY_IS_LARGER = 1 << 24
_LIT_GPT = struct.Struct("<7sQBQ")
_LLM_C, _LLM_C_BYTES = struct.Struct("<iii"), 1024
_LLM_C_KINDS = {(20240520, 1): ("uint16", 50256), (20240801, 7): ("uint32", 128000)}
"""By magic number and version: the tokens' type, and the token that opens a document, for GPT-2 and Llama 3."""

Contents = tuple[np.dtype[Any], tuple[int, ...], int]
"""The tokens' type, their shape, and the address of the first."""


def index_of(path: Path) -> Path | None:
    """Megatron's index of a `.bin`, if it has one."""
    index = path.with_suffix(".IDX" if path.suffix.isupper() else ".idx")
    return index if storage.is_file(index) else None


def flat_shard(path: Path, token_dtype: str | None) -> Shard:
    with reading(path):
        by_ranges = storage.has_ranges(path)
        stamp = Stamp(*storage.stat(path)[:3], 0) if by_ranges else Stamp.at(path)
        if index := index_of(path):
            dtype = indexed_dtype(index, stamp.size)
            return Shard(path, stamp, dtype, (stamp.size // dtype.itemsize,), ChunkLayout(), by_ranges=by_ranges)
        if (contents := _header(path)) is None:
            if kind := _container(path, stamp.size):
                raise DataError(f"{path} is {kind}, and not bare tokens. Save its tokens with numpy.save.")
            dtype = _stated_dtype(path, stamp.size, token_dtype)
            contents = dtype, (stamp.size // dtype.itemsize,), 0
    dtype, shape, address = contents
    if (described := address + math.prod(shape) * dtype.itemsize) != stamp.size:
        raise DataError(f"{path} has {stamp.size:,} bytes, but its header describes {described:,}. It is damaged.")
    return Shard(path, stamp, dtype, shape, ChunkLayout(address), by_ranges=by_ranges)


def _header(path: Path) -> Contents | None:
    """What a file's header says; None for a file of bare tokens."""
    start = storage.read(path, 0, _LLM_C_BYTES).ljust(_LLM_C_BYTES, b"\xff")
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_header(path)
    magic, release, code, count = _LIT_GPT.unpack_from(start)
    if magic == b"LITPKDS":
        if release != 1 or code not in _TYPES:
            raise DataError(f"{path} has version {release} and type code {code}. Version 1 with integers is read.")
        return np.dtype(_TYPES[code]), (count,), _LIT_GPT.size
    magic, release, count = _LLM_C.unpack_from(start)
    if (magic, release) in _LLM_C_KINDS:
        return np.dtype(_LLM_C_KINDS[magic, release][0]), (count,), _LLM_C_BYTES
    # llm.c and its forks take a date as their magic number, and leave most of the header empty.
    if 20_200_000 < magic < 21_000_000 and (not any(start[64:]) or magic in dict(_LLM_C_KINDS.keys())):
        raise DataError(f"{path} has an llm.c header of an unknown kind: magic number {magic}, version {release}.")
    return None


def _container(path: Path, size: int) -> str | None:
    """What a file is, if its first bytes show a format that is not read. Its framing would pass for tokens."""
    start = storage.read(path, 0, 16).ljust(16, b"\xff")
    items, first = struct.unpack_from("<II", start)  # litdata counts a chunk's items, and then lists their edges.
    if first == 4 * (items + 2) <= size and int.from_bytes(storage.read(path, first - 4, 4), "little") == size:
        return "a chunk of litdata"
    if start.startswith(b"PK\3\4"):
        return "a zip file, as torch.save writes"
    return "compressed" if opener_for(start) else None


def _npy_header(path: Path) -> Contents:
    """Rows of tokens follow one another as a stream does. Three axes are samples, as in HDF5."""
    with storage.open(path) as file:
        shape, by_column, dtype = read_npy_header(file)
        if dtype.kind not in "iu" or not dtype.isnative or by_column or not 1 <= len(shape) <= 3 or 0 in shape[1:]:
            raise DataError(
                f"{path} holds {dtype.str} {shape}{' in Fortran order' * by_column}. Save token ids as a C-ordered "
                "array of little-endian integers, with up to three axes."
            )
        return dtype, shape if len(shape) == 3 else (math.prod(shape),), file.tell()


def flat_form(shard: Shard) -> str:
    """What gave a flat file's type."""
    if not shard.layout.address:
        return "with a Megatron index" if index_of(shard.path) else "as token_dtype says"
    headers = {_LLM_C_BYTES: "an llm.c", _LIT_GPT.size: "a lit-gpt"}
    return f"after {headers.get(shard.layout.address, 'a NumPy')} header"


def opening_id(shard: Shard) -> int | None:
    """For a file with an llm.c header: the token that opens each document there."""
    if shard.layout.address != _LLM_C_BYTES:
        return None
    kind = _LLM_C_KINDS.get(_LLM_C.unpack(storage.read(shard.path, 0, _LLM_C.size))[:2])
    return kind and kind[1]


def document_starts(index: Path, shard: Shard) -> Indices:
    """The offset of each document's first token, from a Megatron index that `indexed_dtype` has accepted."""
    with reading(index):
        *_, sequences, boundaries = _HEADER.unpack(storage.read(index, 0, _HEADER.size))
        tables = np.frombuffer(storage.read(index, _HEADER.size + 4 * sequences, 8 * (sequences + boundaries)), "<i8")
    offsets, firsts = np.append(tables[:sequences] // shard.dtype.itemsize, shard.shape[0]), tables[sequences:]
    if (np.diff(offsets, prepend=0) < 0).any() or (np.diff(firsts, prepend=0, append=sequences) < 0).any():
        raise DataError(f"{index} is damaged: its documents are out of order.")
    return offsets[firsts]


def indexed_dtype(index: Path, size: int) -> np.dtype[Any]:
    """The tokens' type, from an index that fits a `.bin` of `size` bytes. Its tables are never loaded."""
    with storage.open(index) as file:
        if len(header := file.read(_HEADER.size)) < _HEADER.size or not header.startswith(b"MMIDIDX\0\0"):
            raise DataError(f"{index} is not a Megatron index: it does not begin with a whole MMIDIDX header.")
        _, release, code, sequences, boundaries = _HEADER.unpack(header)
        if release != 1 or code not in _TYPES:
            raise DataError(f"{index} has version {release} and type code {code}. Version 1 with integers is read.")
        tables, held = _HEADER.size + 12 * sequences + 8 * boundaries, storage.stat(index).size
        if held not in (tables, tables + sequences):  # Multimodal indices add a byte for each sequence.
            raise DataError(f"{index} has {held:,} bytes, but its header describes {tables:,}. It is damaged.")
        dtype, end = np.dtype(_TYPES[code]), 0
        if sequences:
            length = _number(file, _HEADER.size + 4 * sequences - 4, 4)
            end = _number(file, _HEADER.size + 12 * sequences - 8, 8) + length * dtype.itemsize
    if end != size or size % dtype.itemsize:
        raise DataError(f"{index} describes {end:,} bytes of {dtype}, but its .bin has {size:,}. One is damaged.")
    return dtype


def _number(file: BinaryIO, offset: int, width: int) -> int:
    file.seek(offset)
    return int.from_bytes(file.read(width), "little")


def _stated_dtype(path: Path, size: int, token_dtype: str | None) -> np.dtype[Any]:
    if token_dtype is None:
        raise ConfigError(
            f"{path} has no header or .idx to give its tokens' type. Set token_dtype; nanoGPT writes uint16."
        )
    dtype = np.dtype(token_dtype)
    if size % dtype.itemsize:
        raise DataError(f"{path} has {size:,} bytes, which is no whole number of {dtype} tokens. Check token_dtype.")
    head = np.frombuffer(storage.read(path, 0, 4096 * dtype.itemsize), dtype).astype(np.int64)
    # Read too wide, two tokens make one huge id. Read too narrow, every other id is a high half, and so tiny.
    too_wide = len(head) and np.abs(head).max() >= _NO_VOCABULARY_IS_LARGER
    too_narrow = len(head) >= 64 and head[1::2].max() <= 4 < np.median(head[::2])
    if too_wide or too_narrow:
        raise DataError(f"Read as {dtype}, {path} begins {head[:6].tolist()}, which is not text. Check token_dtype.")
    return dtype
