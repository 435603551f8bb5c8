"""Scanning a zip, and reading its members from any number of threads."""

import bz2
import os
import posixpath
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import deflate

from datamodules.core.storage.containers.members import Member, Members, Span, member_name
from datamodules.core.storage.containers.tar import FREE_BYTES, MOST_RATIO

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8, _DEFLATE64 = 0x1, 0x800, 9
HEADER_GUESS, _CHUNK = 256, 1 << 22


def scan(span: Span) -> Members:
    members, links, folders, shadowed = dict[str, Member](), {}, [], []
    try:
        entries = zipfile.ZipFile(span.open()).infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error) as error:
        raise ValueError(f"it is not a zip, is cut short, or is one of several parts ({error})") from None
    for entry in entries:
        name = entry.filename
        if not name.isascii() and not entry.flag_bits & _UTF8:  # macOS writes UTF-8 without saying so.
            with suppress(UnicodeError):  # Windows writes its own code page, or a second name that is already read.
                name = name.encode("cp437").decode()
        member = Member(entry.header_offset, entry.file_size, entry.compress_type, entry.compress_size, entry.CRC)
        if name.endswith(("/", "\\")):
            folders.append(member_name(name))
        elif entry.flag_bits & _ENCRYPTED:
            raise ValueError("it is encrypted. Unpack it with its password")
        elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2):
            method = "Deflate64" if entry.compress_type == _DEFLATE64 else f"method {entry.compress_type}"
            raise ValueError(f"it is compressed with {method}, which is not read. Unpack it, as with 7-Zip")
        elif member.size > max(FREE_BYTES, MOST_RATIO * member.stored) or member.offset + member.stored > span.size:
            raise ValueError(f"its member {name!r} claims {member.size:,} bytes. If that is so, unpack it yourself")
        elif stat.S_ISLNK(entry.external_attr >> 16):
            name = member_name(name)
            links[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), os.fsdecode(read(span, member))))
        elif name := member_name(name):
            if name in members and members[name].check != member.check:
                shadowed.append(name)
            members[name] = member
    if sum(member.stored for member in members.values()) > span.size:
        raise ValueError("its members overlap")
    return Members.of(members, links=links, folders=folders, shadowed=shadowed)


def _header_length(start: bytes) -> int:
    magic, name, extra = _LOCAL_HEADER.unpack_from(start.ljust(_LOCAL_HEADER.size))
    if magic != b"PK\x03\x04":
        raise OSError("its header in the zip is damaged")
    return int(_LOCAL_HEADER.size + name + extra)


def content_offset(span: Span, member: Member) -> int:
    return member.offset + _header_length(span.read(member.offset, _LOCAL_HEADER.size))


def read(span: Span, member: Member) -> bytes:
    """A whole member, usually in one read."""
    if member.method == zipfile.ZIP_BZIP2:
        return b"".join(chunks(span, member))
    raw = span.read(member.offset, member.stored + HEADER_GUESS)
    start = _header_length(raw)
    if start > HEADER_GUESS:
        raw = span.read(member.offset, start + member.stored)
    content: Any = memoryview(raw)[start : start + member.stored]
    try:
        if member.method == zipfile.ZIP_DEFLATED:
            content = deflate.deflate_decompress(content, member.size) if member.size else b""
    except deflate.DeflateError:
        raise OSError("it is damaged in its zip") from None
    if len(content) != member.size or deflate.crc32(content) != member.check:
        raise OSError("it fails its zip's checksum")
    return bytes(content)


def chunks(span: Span, member: Member) -> Iterator[bytes]:
    """A compressed member in pieces, and never more than the size that it claims."""
    start, total, checksum = content_offset(span, member), 0, 0
    decompressor: Any = bz2.BZ2Decompressor() if member.method == zipfile.ZIP_BZIP2 else zlib.decompressobj(-15)
    try:
        for at in range(0, member.stored, _CHUNK):
            pending = span.read(start + at, min(_CHUNK, member.stored - at))
            while not decompressor.eof and total <= member.size and (chunk := decompressor.decompress(pending, _CHUNK)):
                total, checksum = total + len(chunk), deflate.crc32(chunk, checksum)
                pending = getattr(decompressor, "unconsumed_tail", b"")
                yield chunk
    except zlib.error:
        raise OSError("it is damaged in its zip") from None
    if total != member.size or checksum != member.check:
        raise OSError("it fails its zip's checksum")
