"""Recognising already tokenised data from its files."""

import logging
import math
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.core.hdf5.btree import INDIRECT
from datamodules.core.manifest import Manifest
from datamodules.core.manifest.kinds import ending_of
from datamodules.core.order.samplers import Indices
from datamodules.errors import ConfigError, DataError
from datamodules.language.pretokenized import tables
from datamodules.language.pretokenized.boundaries import Boundaries
from datamodules.language.pretokenized.flat_files import document_starts, flat_form, flat_shard, index_of, opening_id
from datamodules.language.pretokenized.modelzoo_hdf5 import FEATURES, DataParams, hdf5_shard, read_params
from datamodules.language.pretokenized.token_files import Shard, Shards
from datamodules.language.source import Corpus, StoredSamples, TokenSource
from datamodules.language.store.tokenise import StoreOptions

log = logging.getLogger("datamodules")

_QUICKLY_READ = 1 << 27
_MOST_ADDED_TOKENS = 2048
_SEARCHED_TOKENS = 1 << 22


class ReadOptions(NamedTuple):
    """The fields that say how files are read."""

    max_sequence_length: int | None
    use_vsl: bool | None
    features_list: list[str] | None
    token_dtype: str | None
    vocab_size: int | None
    eos_id: int | None
    tokenizer_eos_id: int | None
    store: StoreOptions
    whole_windows: bool
    """Whether every sample must be a full window, and its rows may have any names, as for `dataset_map_fn`."""


class TokenFiles(NamedTuple):
    """One source's files, opened."""

    source: TokenSource
    shards: Shards
    params: dict[Path, DataParams]
    counts: NDArray[np.int64]
    """The items in each file."""
    skipped: dict[str, str]
    are_tables: bool

    @property
    def forms(self) -> Counter[str]:
        """How many files hold their tokens in each way."""
        if self.are_tables:
            return Counter({"a column of input_ids": len(self.counts)})
        return Counter(
            f"{shard.dtype} {'in HDF5' if shard.dataset else flat_form(shard)}" for shard in self.shards.shards
        )

    @property
    def kind(self) -> str:
        form = "corpus" if isinstance(self.source, Corpus) else "variable-length" if self.source.packed else "sample"
        return f"the {form} format with {self.source.sequence_length} positions"


def require_one_vocabulary(params: dict[Path, DataParams], covered: int | None) -> None:
    """Vocabularies may differ by added tokens, an end token among them, if the size `covered` has room for all."""
    sizes = [each.vocab_size for each in params.values() if each.vocab_size] or [0]
    for name in ("vocab_size", "eos_id"):
        recorded = {getattr(each, name): folder for folder, each in params.items() if getattr(each, name) is not None}
        by_added = 0 < max(sizes) - min(sizes) <= _MOST_ADDED_TOKENS and (
            name == "vocab_size" or sum(end < min(sizes) for end in recorded) <= 1
        )
        if len(recorded) > 1 and not (by_added and (covered or 0) >= max(sizes)):
            found = " and ".join(f"{value} in {folder / 'data_params.json'}" for value, folder in recorded.items())
            advice = f" If they differ only by added tokens, set vocab_size={max(sizes)}." * by_added
            raise DataError(f"The data was tokenised with different vocabularies: {name} is {found}.{advice}")


def open_files(records: Manifest, options: ReadOptions) -> TokenFiles:
    paths, length = list(map(Path, records.locations)), options.max_sequence_length
    params = {folder: read_params(folder) for folder in dict.fromkeys(path.parent for path in paths)}
    require_one_vocabulary(params, options.vocab_size)
    shards: Shards
    if are_tables := all(ending_of(path.name) in tables.ENDINGS for path in paths):
        copied = tables.copied_ids(records, options.store)
        shards, counts, skipped = copied.tokens, copied.tokens.counts, copied.skipped
    else:
        opened = [_shard(path, params[path.parent], options) for path in paths]
        shards, skipped = Shards([shard for shard in opened if shard.shape[0]] or opened), {}
        counts = np.array([shard.shape[0] for shard in opened], np.int64)
    if shards.item_shape:
        if length not in (None, shards.item_shape[-1]):
            raise ConfigError(
                f"max_sequence_length is {length}, but {paths[0]} has samples of {shards.item_shape[-1]}."
            )
        source: TokenSource = _samples(shards, params, options)
    elif length is None:
        raise ConfigError(f"{paths[0]} is a corpus, one stream of tokens. Set max_sequence_length to cut it.")
    elif options.use_vsl:
        rows = copied.table()[:, 0].cumsum() if are_tables else None
        source = Corpus(shards, length, _boundaries(shards, rows, params, options))
    else:
        source = Corpus(shards, length)
    if not are_tables:
        _warn_if_slow(shards, 1 if shards.item_shape else source.sequence_length)
    return TokenFiles(source, shards, params, counts, skipped, are_tables)


def _boundaries(
    shards: Shards, rows: Indices | None, params: dict[Path, DataParams], options: ReadOptions
) -> Boundaries:
    """From a table's `rows` or Megatron's indices, or else from an end token, or else as an llm.c header implies."""
    known = options.eos_id, *(each.eos_id for each in params.values()), options.tokenizer_eos_id
    end_id, nowhere = next((each for each in known if each is not None), None), np.empty(0, np.int64)
    if rows is not None:
        return Boundaries(rows, end_id)
    indices = [index_of(shard.path) for shard in shards.shards]
    if all(indices) and options.eos_id is None:
        files = zip(indices, shards.shards, shards.ends - shards.counts, strict=True)
        return Boundaries(np.concatenate([document_starts(index, shard) + at for index, shard, at in files if index]))
    if end_id is not None:
        return Boundaries(nowhere, end_id)
    opening, count = opening_id(shards.shards[0]), min(len(shards), _SEARCHED_TOKENS)
    if opening is None or opening not in shards.read(np.array([0]), np.array([count]), count):
        raise ConfigError(
            f"use_vsl needs to know where the documents of {shards.shards[0].path} end. Set eos_id, or tokenizer."
        )
    return Boundaries(nowhere, opening_id=opening)


def _shard(path: Path, params: DataParams, options: ReadOptions) -> Shard:
    if path.suffix.lower() in (".bin", ".npy"):
        shard = flat_shard(path, options.token_dtype)
    else:
        shard = hdf5_shard(path, params.dataset, options.store.max_read_bytes)
    if options.token_dtype not in (None, shard.dtype.name):
        raise DataError(f"token_dtype is {options.token_dtype}, but {path} says that it holds {shard.dtype}.")
    if (params.vocab_size or 0) > np.iinfo(shard.dtype).max + 1:
        raise DataError(
            f"{path} holds {shard.dtype}, too narrow for the vocabulary of {params.vocab_size:,} that data_params.json "
            "records, so its ids have wrapped. Write it again in 32 bits."
        )
    return shard


def _order(shard: Shard, params: DataParams, given: list[str] | None) -> list[int]:
    """Which row of a stored sample holds each of `FEATURES`, as `place_samples` takes it."""
    rows = math.prod(shard.shape[1:-1])
    names = list(params.features or given or (FEATURES[:rows] if rows in (1, 3, 5) else ()))
    if len(shard.shape) == 2:
        names = ["input_ids"]
    if len(names) != rows or "input_ids" not in names:
        raise DataError(
            f"{shard.path} has {rows} rows a sample, and the names known for them are {names}. Name each, input_ids "
            "among them, under features in data_params.json or else in features_list."
        )
    mask = next((name for name in ("loss_mask", "input_mask") if name in names), "attention_mask")
    wanted = (mask if name == "attention_mask" else name for name in FEATURES)
    return [*(names.index(name) if name in names else -1 for name in wanted), params.inverted_mask]


def _samples(shards: Shards, params: dict[Path, DataParams], options: ReadOptions) -> StoredSamples:
    if options.whole_windows:
        return StoredSamples(shards, np.array([[0, -1, -1, -1, -1, 0]] * len(shards.shards)), packed=False)
    orders = np.array([_order(shard, params[shard.path.parent], options.features_list) for shard in shards.shards])
    packed, first = bool((orders[:, 3:5] >= 0).all()), shards.shards[0].path
    if options.use_vsl and not packed:
        raise ConfigError(f"use_vsl needs attention_span and position_ids rows, and {first} does not have both.")
    if packed and options.use_vsl is False:
        log.warning("%s marks its documents, but with use_vsl=false they will attend to each other.", first)
    return StoredSamples(shards, orders, packed=packed and options.use_vsl is not False)


def _warn_if_slow(shards: Shards, items: int) -> None:
    """Warn of HDF5 files that are slow to read at random. `items` is how many stored items make one sample."""
    if slow := [shard for shard in shards.shards if shard.layout.chunk == INDIRECT and shard.shape[0]]:
        cause = "has a chunk shape, filter or file version that only h5py reads, one sample at a time"
    elif slow := [shard for shard in shards.shards if shard.layout.chunk >= 16 * items]:
        cause = (
            f"has chunks of {slow[0].layout.chunk // items} samples, and a shuffled read unpacks one for each sample"
        )
    else:
        return
    log.warning(
        "%s %s. That is slow; `datamodules export` rewrites it with a gzip chunk a sample.", slow[0].path, cause
    )


def ids_needed(opened: Collection[TokenFiles]) -> int | None:
    """A vocabulary size that covers the data: the least one if it is small enough to read, else its type's, or None."""
    sources = [each.source for each in opened]
    if sum(len(source) * source.sequence_length for source in sources) > _QUICKLY_READ:
        widest = max(each.shards.dtype.itemsize for each in opened)
        return 1 << 8 * widest if widest <= 2 else None
    highest = 0
    for source in sources:
        step = max((1 << 20) // source.sequence_length, 1)
        out = np.empty((3, step, source.sequence_length), np.int64)
        for start in range(0, len(source), step):
            indices = np.arange(start, min(start + step, len(source)))
            with suppress(DataError):  # The loader reports it, or skips it.
                tops = source.read(indices).place(0, 0, indices - start, out)
                highest = max(highest, int(tops.max(initial=0, where=tops < 1 << 31)))
    return highest + 1
