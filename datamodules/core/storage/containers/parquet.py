"""Images in a Parquet file, as Hugging Face writes them. Row 7's `image` is the member `0000007.image.jpg`.

An uncompressed value lies in the file as it is, and is read by its range. A compressed one is read from a copy of its
row group's column in the cache.
"""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from typing import Any

import xxhash

from datamodules.core.runtime.limits import usable_cores
from datamodules.core.storage.containers.members import IN_ROW_GROUP, Member, Members, Span, image_ending
from datamodules.core.storage.containers.tar import LABEL_NAMES, SPLIT, field_name, label_value
from datamodules.errors import DataError, DataModulesError, MissingDependencyError

_SOUGHT_BYTES, _TRIED = 1 << 10, 1000
_SCANS = threading.Semaphore(max(usable_cores(), 2))  # Each holds a row group twice, and that may be hundreds of MB.


@contextmanager
def _opened(span: Span) -> Iterator[Any]:
    try:
        import pyarrow  # noqa: PLC0415
        import pyarrow.parquet  # noqa: PLC0415
    except ImportError:
        raise MissingDependencyError(f"{span.path} needs pyarrow. Run: pip install 'datamodules[shards]'") from None
    try:
        yield pyarrow.parquet.ParquetFile(span.open(), pre_buffer=False)
    except DataModulesError:
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(str(error).rstrip(".")) from None


def _features(file: Any) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    return {}


def _column(file: Any, group: int, leaf: str) -> Any:
    column = file.read_row_group(group, [leaf], use_threads=False).column(0)
    return column.flatten()[0] if leaf.endswith(".bytes") else column


def _values(file: Any, group: int, leaf: str) -> Iterator[Any]:
    return (value.as_py() for value in _column(file, group, leaf))


def _image_leaves(file: Any, leaves: list[str]) -> list[str]:
    """The paths of the columns that hold images."""
    features, found = _features(file), []
    for leaf in leaves:
        name = leaf.removesuffix(".bytes")
        if name not in file.schema_arrow.names:
            continue
        if leaf != name and "_type" in features.get(name, {}):
            found += [leaf] * (features[name]["_type"] == "Image")
        elif leaf != name or "binary" in str(file.schema_arrow.field(name).type):
            values = (value for group in range(file.num_row_groups) for value in _values(file, group, leaf) if value)
            found += [leaf] * any(isinstance(value, bytes) and image_ending(value) for value in islice(values, _TRIED))
    return found


def _columns_called(names: Sequence[str], leaves: list[str]) -> list[str]:
    return [leaf for name in names for leaf in sorted(leaves, reverse=True) if field_name(leaf) == name]


def _label_columns(file: Any, leaves: list[str]) -> dict[str, list[str]]:
    """The columns that are likeliest to hold the classes, each with their names if the file has them."""
    features = (pair for pair in _features(file).items() if pair[0] in leaves and field_name(pair[0]) != SPLIT)
    classes = {name: f.get("names", []) for name, f in features if f.get("_type") == "ClassLabel"}
    usual = [n for n in _columns_called(LABEL_NAMES, leaves) if "binary" not in str(file.schema_arrow.field(n).type)]
    # Other columns, such as a picture's source, may be a `ClassLabel` too. Only `category` says less than that does.
    chosen = [name for name in usual if name in classes or name.lower() != "category"][:1] or list(classes) or usual[:1]
    return {name: list(map(str, classes.get(name, []))) for name in chosen}


def _extent(chunk: Any) -> tuple[int, int]:
    return min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset))), chunk.total_compressed_size


def _offsets(raw: bytes, column: Any) -> list[int] | None:
    """Where each value lies in an uncompressed column; None if one is stored in another form."""
    offsets, at, seen = [], 0, dict[int, int]()
    for value in (value.as_py() or b"" for value in column):
        key = xxhash.xxh3_128_intdigest(value)
        if value and key not in seen:  # A dictionary page has each value once.
            sought = len(value).to_bytes(4, "little") + value[:_SOUGHT_BYTES]
            while (at := raw.find(sought, at)) >= 0 and not raw.startswith(value, at + 4):
                at += 1
            if at < 0:
                return None
            seen[key], at = at + 4, at + 4 + len(value)
        offsets.append(seen[key] if value else 0)
    return offsets


def scan(span: Span) -> Members:
    members, labels, probes, first = dict[str, Member](), dict[str, Any](), [], 0
    span = span._replace(read=lru_cache(1)(span.read))  # pyarrow's read of a column serves `_offsets` too.
    with _SCANS, _opened(span) as file:
        leaves = [file.schema.column(number).path for number in range(file.metadata.num_columns)]
        images, choices = _image_leaves(file, leaves), _label_columns(file, leaves)
        label, classes = choices.popitem() if len(choices) == 1 else (None, [])
        split = next(iter(_columns_called([SPLIT], leaves)), None)
        split_names = dict(enumerate(_features(file).get(split or "", {}).get("names", ())))
        for group in range(file.num_row_groups if images else 0):
            layout = file.metadata.row_group(group)
            for leaf in images:
                chunk, column = layout.column(leaves.index(leaf)), _column(file, group, leaf)
                start, length = _extent(chunk)
                offsets = _offsets(span.read(start, length), column) if chunk.compression == "UNCOMPRESSED" else None
                part, unpacked = leaf.removesuffix(".bytes").replace("/", "_"), 0
                for row, value in enumerate(value.as_py() or b"" for value in column):
                    name = f"{first + row:07}.{part}.{image_ending(value) or 'img'}"
                    if value and offsets is not None:
                        members[name] = Member(start + offsets[row], len(value))
                    elif value:
                        members[name] = Member(unpacked, len(value), IN_ROW_GROUP, group, leaves.index(leaf))
                    unpacked += len(value)
                span.progress(length)
            if label is not None:
                found = enumerate(_values(file, group, label), first)
                labels |= {f"{row:07}.cls": label_value(v) for row, v in found}
            if split is not None:
                found = enumerate(_values(file, group, split), first)
                labels |= {f"{row:07}.json": {SPLIT: str(split_names.get(v, v))} for row, v in found}
            probes += [_extent(layout.column(leaves.index(leaf))) for leaf in (label, split) if leaf is not None]
            first += layout.num_rows
        about = {"count": file.metadata.num_rows, "columns": file.schema_arrow.names, "image_columns": images}
    return Members.of(members, labels=labels, classes=classes, probes=probes, class_columns=list(choices), **about)


def row_group(span: Span, member: Member) -> bytes:
    """The values, end to end, of the column and the row group that a member is in."""
    try:
        with _opened(span) as file:
            return b"".join(filter(None, _values(file, member.stored, file.schema.column(member.check).path)))
    except DataModulesError:
        raise
    except ValueError as error:
        raise DataError(f"Cannot read {span.path}: {error}.") from None
