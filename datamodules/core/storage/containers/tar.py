"""Scanning a tar. `tarfile` takes several times as long for each member, and a dataset has millions."""

import json
import math
import os
import posixpath
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from datamodules.core.storage.compression import DAMAGE, decompressing, opener_for
from datamodules.core.storage.containers.members import (
    MOST_GAP,
    PLAIN,
    Member,
    Members,
    Span,
    Window,
    gap_hash,
    member_name,
)
from datamodules.core.storage.ranges import Read
from datamodules.core.storage.remote import concurrently

_BLOCK, _MOST_HEADER_BYTES, _CHUNK = 512, 1 << 20, 1 << 22
_MOST_PADDING = 2 << 20
_END, _FILE_KINDS = bytes(_BLOCK), b"0\x007"
_LABEL_ENDINGS = (".cls", ".json")
LABEL_NAMES = ("label", "labels", "cls", "class", "target", "fine_label", "class_id", "class_label", "category")
"""Columns and JSON keys that hold a class, the likeliest first."""
SPLIT = "split"
"""The column or JSON key that puts a sample in a split."""
FREE_BYTES, MOST_RATIO = 256 << 20, 200
"""Content may grow to this size, and beyond it to so many times its compressed size."""


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(field.strip(b" \0") or b"0", 8)


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])


def _is_header(header: bytes) -> bool:
    with suppress(ValueError, IndexError):
        # Adler-32's low half is one more than the sum of the bytes, and a half header cannot overflow it.
        total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
        return len(header) == _BLOCK and total - sum(header[148:156]) + 256 == _number(header[148:156])
    return False


def _pax(content: bytes) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while at < len(content) and content[at]:
        if (length := int(content[at : content.index(b" ", at)])) < 5:
            raise ValueError("it has a damaged extended header")
        name, _, value = content[at : at + length - 1].partition(b" ")[2].partition(b"=")
        fields[name], at = value, at + length
    return fields


def field_name(name: str) -> str:
    """Letter case does not matter in the name of a class or a split."""
    return lower if (lower := name.lower()) in LABEL_NAMES or lower == SPLIT else name


def label_value(value: object) -> int | str | None:
    """pandas stores whole numbers as floats where one is missing, and that one as NaN."""
    if isinstance(value, float) and (value.is_integer() or math.isnan(value)):
        return None if math.isnan(value) else int(value)
    return value if isinstance(value, int | str | None) else repr(value)


def _label(name: str, content: bytes) -> Any:
    """A `.cls` member's text, or the fields of a `.json` member that could be a class or a split."""
    if name.lower().endswith(".cls"):
        return content.decode("utf-8-sig", "replace").strip()
    with suppress(ValueError, RecursionError, AttributeError):
        fields = ((field_name(name), value) for name, value in json.loads(content).items())
        return {
            name: label_value(value)
            for name, value in fields
            if (name in LABEL_NAMES and isinstance(value, int | float | str))
            or (("label" in name or name == SPLIT) and isinstance(value, int | str))
        } or None
    return None


def _entries(read: Read, end: int) -> Iterator[tuple[str, bytes, int, int, str]]:
    """Each member's name, type, offset, size and link. It reads only forwards."""
    at, extended = 0, dict[bytes, bytes]()
    while (header := read(at, _BLOCK)) != _END:
        if not _is_header(header):
            cause = "it is cut short" if len(header) < _BLOCK else "it is damaged" if at else "it is not a tar"
            raise ValueError(f"{cause} (at byte {at:,})")
        kind, size, at = header[156:157], _number(header[124:136]), at + _BLOCK
        if kind in b"xLK":
            if not 0 <= size <= _MOST_HEADER_BYTES:
                raise ValueError("it has a damaged extended header")
            content = read(at, size)
            extended |= _pax(content) if kind == b"x" else {b"path" if kind == b"L" else b"linkpath": content}
        elif kind != b"g":
            prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
            name = _text(extended.get(b"path") or (prefix + b"/" + header[:100] if prefix else header[:100]))
            size = 0 if kind in b"12345" else int(extended.get(b"size", size))
            if kind == b"S" or b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
                raise ValueError(f"its member {name!r} is sparse. Pack it again without --sparse")
            if size < 0 or at + size > end:
                raise ValueError(f"it is cut short, within {name!r}")
            link = _text(extended.get(b"linkpath") or header[157:257]) if kind in b"12" else ""
            yield member_name(name), b"5" if name.endswith("/") else kind, at, size, link
            extended = {}
        at += size + -size % _BLOCK
    rest = read(at + _BLOCK, min(end - at - _BLOCK, _MOST_PADDING))
    after = (len(rest) - len(rest.lstrip(b"\0"))) // _BLOCK * _BLOCK
    if after == _MOST_PADDING or _is_header(rest[after : after + _BLOCK]):
        raise ValueError(f"it goes on after its end (at byte {at:,}), as joined tars and unfinished downloads do")


def scan(span: Span) -> Members:
    members, labels, links, folders = dict[str, Member](), {}, {}, []
    window, covered, repeated, after_label = Window(span), 0, None, False
    for name, kind, offset, size, link in _entries(window.read, span.size):
        if kind == b"5":
            folders.append(name)
        elif kind in b"12":
            links[name] = posixpath.normpath(link if kind == b"1" else posixpath.join(posixpath.dirname(name), link))
        elif kind in _FILE_KINDS and name:
            repeated = name if name in members else repeated
            if size < MOST_GAP // 2 and name[-5:].lower().endswith(_LABEL_ENDINGS):
                members[name], after_label = Member(offset, size), True
                if (label := _label(name, window.read(offset, size))) is not None:
                    labels[name] = label
            else:
                start = max(covered, offset - MOST_GAP) if after_label else offset - _BLOCK
                members[name] = Member(
                    offset, size, PLAIN, offset - start, gap_hash(window.read(start, offset - start))
                )
                covered, after_label = offset + size, False
    probes = [(covered, min(span.size - covered, MOST_GAP))] if after_label else []
    return Members.of(members, labels=labels, links=links, folders=folders, repeated=repeated, probes=probes)


def from_dali_index(span: Span, text: str) -> Members | None:
    """The members that the index of DALI's `wds2idx` gives, or None if it does not fit this tar."""
    members = dict[str, Member]()
    with suppress(ValueError, IndexError, StopIteration):
        heading, *lines = text.splitlines()
        if heading.split() != ["v1.2", str(len(lines))]:
            return None
        for cells in map(str.split, lines):
            for offset, size, name in zip(cells[1::4], cells[2::4], cells[3::4], strict=True):
                members[member_name(name)] = Member(int(offset), int(size))

        def content(name: str) -> bytes:
            """Reads a member with its header, which must agree with the index."""
            offset, size = members[name][:2]
            found = span.read(offset - _BLOCK, _BLOCK + min(size, MOST_GAP // 2))
            if not _is_header(found[:_BLOCK]) or _number(found[124:136]) != size:
                raise ValueError
            if len(name) < 100 and name.isascii() and not name.endswith(member_name(_text(found[:100]))):
                raise ValueError
            return found[_BLOCK:]

        last = max(members, key=lambda name: members[name].offset)
        end = members[last].offset + members[last].size
        if span.read(end + -end % _BLOCK, _BLOCK) != _END:
            return None
        labelled = [name for name in members if name.lower().endswith(_LABEL_ENDINGS)]
        checked = [*labelled, next(iter(members)), last]
        contents = concurrently(content, checked, 16 if span.is_remote else 1)
        labels = {
            name: label for name, found in zip(labelled, contents, strict=False) if (label := _label(name, found))
        }
        return Members.of(members, labels=labels)
    return None


@contextmanager
def _decompressing(span: Span) -> Iterator[Any]:
    """The tar inside, whatever its name says of the compression."""

    def read(start: int, length: int) -> bytes:
        span.progress(length)
        return span.read(start, length)

    try:
        yield decompressing(span._replace(read=read).open().buffered(_CHUNK))
    except DAMAGE as error:
        raise ValueError(f"it is damaged or cut short ({error})") from None


def is_compressed(span: Span) -> bool:
    start = span.read(0, _BLOCK)
    return opener_for(start) is not None and not _is_header(start)


def decompressed(span: Span) -> Iterator[bytes]:
    """The plain tar. No member's name or link ever reaches the file system, since it stays one file."""
    total = 0
    with _decompressing(span) as file:
        while chunk := file.read(_CHUNK):
            if (total := total + len(chunk)) > max(FREE_BYTES, MOST_RATIO * span.size):
                raise ValueError(f"it grows to over {MOST_RATIO} times its size. If it is sound, unpack it yourself")
            yield chunk


def first_files(span: Span, most: int, each: int) -> dict[str, tuple[int, bytes]]:
    """The sizes and the first `each` bytes of the files within `most` bytes of a compressed tar's start."""
    found = {}
    for name, offset, size, start in _streamed(span, each):
        found[name] = size, start
        if offset + size > most:
            break
    return found


def file_names(span: Span) -> Members:
    """Of a compressed tar, without unpacking it. Their places are of no use."""
    return Members.of({name: Member(offset, size) for name, offset, size, _ in _streamed(span, 0)})


def _streamed(span: Span, each: int) -> Iterator[tuple[str, int, int, bytes]]:
    """The name, offset, size and first `each` bytes of every file in a compressed tar."""
    with _decompressing(span) as file:

        def read(start: int, length: int) -> bytes:
            file.seek(start)
            return bytes(file.read(length))

        for name, kind, offset, size, _ in _entries(read, max(FREE_BYTES, MOST_RATIO * span.size)):
            if kind in _FILE_KINDS and name:
                yield name, offset, size, read(offset, min(each, size))
