"""Compressed files. The first bytes decide, since browsers unpack downloads and keep their names."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""What reading a damaged or truncated file may raise."""
_LONG_WINDOWS = {int(zstd.DecompressionParameter.window_log_max): 31}  # As `zstd --long=31` writes.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08[\0-\x1f]": gzip.open,  # Two bytes alone could be a token.
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: zstd.open(file, options=_LONG_WINDOWS),
}


def opener_for(start: bytes) -> Callable[[BinaryIO], BinaryIO] | None:
    """What decompresses a file that begins so: gzip, bzip2, xz or zstd. None for any other file."""
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)


def decompressing(file: Any) -> BinaryIO:
    """The content of a buffered file. That is the file itself, unless it is compressed."""
    content: BinaryIO = opener(file) if (opener := opener_for(file.peek(16))) else file
    return content
