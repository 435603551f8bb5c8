"""The file that `datamodules index` writes beside the data, so that no machine has to scan or list that again."""

import io
import json
import zipfile
from typing import NamedTuple

import xxhash

from datamodules.core.storage.containers.members import Members, Span
from datamodules.core.storage.remote import concurrently

INDEX_NAME = "datamodules.index"
FORMAT = 3


class Saved(NamedTuple):
    """One container's entry."""

    size: int
    version: int
    """Of the file that was scanned. A copy has another."""
    probe: str
    packed: bytes


class Index(NamedTuple):
    containers: dict[str, Saved]
    """By each one's path from the index's folder."""
    folders: bytes = b""
    """The listing of a large remote folder; see `listings.py`."""


def probe(span: Span, members: Members) -> str:
    """A hash of a few ranges, which every copy of a container shares."""
    pieces = concurrently(lambda piece: span.read(*piece), members.probes(span.size), 8 if span.is_remote else 1)
    return xxhash.xxh3_64_hexdigest(b"".join(pieces))


def to_bytes(index: Index) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        listed = {name: entry[:3] for name, entry in index.containers.items()}
        archive.writestr("containers.json", json.dumps({"format": FORMAT, "containers": listed}))
        for number, entry in enumerate(index.containers.values()):
            archive.writestr(str(number), entry.packed)
        if index.folders:
            archive.writestr("folders", index.folders)
    return content.getvalue()


def from_bytes(content: bytes) -> Index:
    """Raises `ValueError` for a file that is damaged, or of another format."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("it is not an index")
            if (found := json.loads(archive.read("containers.json")))["format"] != FORMAT:
                raise ValueError("another release wrote it")
            listed = enumerate(found["containers"].items())
            containers = {
                name: Saved(size, version, probe, archive.read(str(at)))
                for at, (name, (size, version, probe)) in listed
            }
            return Index(containers, archive.read("folders") if "folders" in archive.namelist() else b"")
    except (zipfile.BadZipFile, KeyError, TypeError):
        raise ValueError("it is damaged") from None
