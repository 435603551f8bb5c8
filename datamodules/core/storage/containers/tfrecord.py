"""Images in a TFRecord file of `tf.train.Example`s. Record 7's image is the member `0000007.image.jpg`."""

import struct
from collections.abc import Iterator
from typing import Any

from datamodules.core.storage.containers.members import (
    MOST_GAP,
    PLAIN,
    Member,
    Members,
    Span,
    Window,
    gap_hash,
    image_ending,
)
from datamodules.core.storage.containers.tar import LABEL_NAMES, SPLIT, field_name
from datamodules.errors import MissingDependencyError

_HEADER = struct.Struct("<QI")
_IMAGES = {"image/encoded": "image", "image": "image", "image_raw": "image", "mask": "mask",
           "image/segmentation/class/encoded": "mask", "segmentation_mask": "mask"}  # fmt: skip
_IMAGENET_LABEL = "image/class/label"
_LABELS = ("image/class/synset", _IMAGENET_LABEL, *LABEL_NAMES)
_BYTES, _INTEGERS = 1, 3


def _varint(content: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (content[at] & 0x7F) << shift, at + 1
        if content[at - 1] < 0x80:
            return value, at
    raise IndexError


def _fields(content: bytes, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each field of a protocol buffer."""
    while start < stop:
        tag, start = _varint(content, start)
        if tag & 7 == 2:
            length, start = _varint(content, start)
        else:
            length = _varint(content, start)[1] - start if tag & 7 == 0 else {1: 8, 5: 4}[tag & 7]
        yield tag >> 3, start, start + length
        start += length


def _features(record: bytes) -> dict[str, tuple[int, int, int]]:
    """The kind of each feature that has a value, and the start and end of its first."""
    found = {}
    for _, *features in _fields(record, 0, len(record)):
        for _, *pair in _fields(record, *features):
            parts = {number: (start, stop) for number, start, stop in _fields(record, *pair)}
            for kind, *values in _fields(record, *parts.get(2, (0, 0))):
                if first := next(_fields(record, *values), None):
                    found[field_name(record[slice(*parts[1])].decode())] = kind, *first[1:]
    return found


def _label(record: bytes, kind: int, start: int, stop: int) -> int | str | None:
    if kind == _BYTES:
        return record[start:stop].decode(errors="replace")
    if kind != _INTEGERS or start == stop:
        return None
    number, end = _varint(record, start)
    return None if end < stop else number - (number >> 63 << 64)


def _take_images(record: bytes, features: dict[str, tuple[int, int, int]]) -> list[tuple[int, int, str]]:
    """Remove the features that have a usual name of images, or hold a JPEG or a PNG. Gives their places and parts."""
    names = [
        name
        for name, (kind, start, _) in features.items()
        if name in _IMAGES or (kind == _BYTES and record.startswith((b"\xff\xd8\xff", b"\x89PNG"), start))
    ]
    return sorted((*features.pop(name)[1:], _IMAGES.get(name) or name.replace("/", "_")) for name in names)


def _records(span: Span, window: Window) -> Iterator[tuple[int, bytes]]:
    try:
        from google_crc32c import value as crc32c  # noqa: PLC0415
    except ImportError:
        raise MissingDependencyError(
            f"{span.path} needs google-crc32c. Run: pip install 'datamodules[shards]'"
        ) from None

    def masked(content: bytes) -> int:
        checksum = int(crc32c(content))
        return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF

    at = 0
    while at < span.size:
        header = window.read(at, _HEADER.size)
        length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
        if masked(header[:8]) != checksum or at + length + 16 > span.size:
            cause = "it is damaged or cut short" if at else "it is cut short, compressed, or no TFRecord file"
            raise ValueError(f"{cause} (at byte {at:,})")
        record = window.read(at + _HEADER.size, length + 4)
        if masked(record[:-4]) != int.from_bytes(record[-4:], "little"):
            raise ValueError(f"the record at byte {at:,} fails its checksum")
        yield at + _HEADER.size, record[:-4]
        at += length + 16


def scan(span: Span) -> Members:
    members, labels, window = dict[str, Member](), dict[str, Any](), Window(span)
    count, covered, from_one = 0, 0, False
    for offset, record in _records(span, window):
        try:
            features = _features(record)
        except (IndexError, KeyError, UnicodeDecodeError):
            raise ValueError(f"record {count} is not a tf.train.Example") from None
        for start, stop, part in _take_images(record, features):
            before = window.read(begin := max(covered, offset + start - MOST_GAP), offset + start - begin)
            name = f"{count:07}.{part}.{image_ending(record[start : start + 8]) or 'img'}"
            members[name] = Member(offset + start, stop - start, PLAIN, len(before), gap_hash(before))
            covered = offset + stop
        if source := next((name for name in _LABELS if name in features), None):
            labels[f"{count:07}.cls"], from_one = _label(record, *features[source]), source == _IMAGENET_LABEL
        if SPLIT in features:
            labels[f"{count:07}.json"] = {SPLIT: _label(record, *features[SPLIT])}
        count += 1
    return Members.of(members, labels=labels, count=count, may_count_from_one=from_one)
