"""Telling the files that could be samples or labels from those that never are."""

import re
from collections.abc import Callable
from pathlib import Path
from posixpath import splitext

from datamodules.core.storage import storage

CouldBeData = Callable[[Path], bool]
"""A family's test of a file that its layout rule did not use. True makes the file an error."""

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar", *(f".tar{ending}" for ending in COMPRESSED))
TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx", ".xls")

_PAPERWORK = (
    "readme|read_me|licen[cs]e|unlicense|copying|copyright|notice|citation|changelog|changes|authors|contributing|"
    "contributors|code_of_conduct|datasheet|dataset_card|requirements|(md5|sha[0-9]*|check)sums?"
)
_TOOL_FILES = (
    "tokenizer(_config)?|special_tokens_map|added_tokens|vocab|merges|encoder|(generation_|preprocessor_)?config|"
    "data_params|dataset_infos?|dataset_dict|dataset-metadata|state"
)
_NEVER_DATA = re.compile(
    rf"({_PAPERWORK})([-_.](mit|apache|bsd|cc|gpl|data|dataset|code|en|zh|cn)\b.*)?(\.(txt|text|md|rst|html|pdf))?"
    rf"|({_TOOL_FILES})\.json|(vocab|merges)\.txt|pytorch_model.*\.bin|training_args\.bin|makefile|dockerfile"
    r"|datamodules\.index|thumbs\.db|desktop\.ini|_success"
    r"|.*\.(py|pyc|ipynb|sh|bat|ps1|m|r|yaml|yml|toml|cfg|ini|log|lock|dvc|bib|cff"
    r"|md5|sha1|sha256|sha512|crc|sfv|sig|asc|bpe|model|tiktoken|jinja|ckpt|safetensors|xmp|aae|aux\.xml|ovr)"
)
_SYSTEM = {"__MACOSX", "@eaDir", "__pycache__", "lost+found", "$RECYCLE.BIN", "System Volume Information"}


def is_hidden_name(name: str) -> bool:
    return name[0] == "." or name in _SYSTEM


def is_never_data(name: str) -> bool:
    """Whether a file is documentation, a licence, a checksum, a script, a setting, a sidecar or a tokenizer."""
    return bool(_NEVER_DATA.fullmatch(name.lower()))


def ending_of(name: str) -> str:
    """The lower-case ending that gives a file's format, under any compression: `.jsonl` for `a.JSONL.gz`."""
    stem, ending = splitext(name.lower())
    return splitext(stem)[1] if ending in COMPRESSED else ending


def stem_of(name: str) -> str:
    """A path without that ending and its compression."""
    stem, ending = splitext(name)
    return splitext(stem)[0] if ending.lower() in COMPRESSED else stem


def first_bytes(path: Path, count: int = 512) -> bytes:
    """The start of a file whose name does not give its format; empty if it cannot be read."""
    try:
        return storage.read(path, 0, count)
    except OSError:
        return b""
