"""Telling containers by their names."""

import re
from typing import Literal

Kind = Literal["zip", "tar", "compressed", "parquet", "tfrecord"]
_NAMES = (
    r"(?P<zip>\.zip)|(?P<tar>\.tar)|(?P<compressed>\.(?:tar\.(?:gz|bz2|xz)|tgz|tbz2|txz))|(?P<parquet>\.parquet)"
    r"|(?P<tfrecord>\.(?:tfrec(?:ords?)?|records?)(?:-[\d-]+(?:of-\d+)?)?|\d-of-\d+|_records/[^/.]+)"
)
_AT_END = re.compile(rf"(?:{_NAMES})\Z", re.IGNORECASE)
ON_THE_WAY = re.compile(rf"(?:{_NAMES})(?=/)", re.IGNORECASE)
"""Finds where a path may lead into a container."""
_ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tbz2", ".txz")


def kind_of(path: str) -> Kind | None:
    found = _AT_END.search(path)
    return found and found.lastgroup  # type: ignore[return-value]


def is_archive(path: str) -> bool:
    """Whether a file is named as a zip or a tar, which is a folder wherever a folder is wanted."""
    return path[-8:].lower().endswith(_ARCHIVE_ENDINGS)
