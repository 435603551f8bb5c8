"""URLs as paths, and the secrets that must not travel with them."""

import os
import re
from pathlib import Path, PosixPath
from typing import Any, Self
from urllib.parse import unquote

from datamodules.errors import ConfigError

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://?([^/]*)/?(.*)", re.DOTALL)  # `Path` leaves one of the two slashes.
_WEB_URL = re.compile(r"(https?://)(?:([^/?#]*)@)?([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.DOTALL)
_PASSWORD_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+://)([^/]*:[^/]*)@(.*)()", re.DOTALL)

URL_SECRETS: dict[str, tuple[str, str]] = {}
"""For each URL that `without_secrets` has shortened: its `user:password`, and its query."""


class Url(PosixPath):
    """A path that prints as the URL that it is, such as `s3://bucket/train`."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def absolute(self) -> Self:
        return self


class StorageOptions(dict[str, Any]):
    """Keys for a storage client, which neither print nor are saved."""

    def __repr__(self) -> str:
        return "<hidden>"


def is_url(path: str) -> bool:
    return path[:1] != "/" and _URL.match(path) is not None


def split_url(url: str) -> tuple[str, str]:
    """The origin, such as `s3://bucket`, and the key in it."""
    found = _URL.match(url)
    assert found is not None
    return f"{found[1].lower()}://{found[2]}", found[3].rstrip("/")


def without_secrets(text: str) -> str:
    """A URL without its password and signature, which are kept for its requests. Other text is unchanged."""
    found = _WEB_URL.fullmatch(text) or _PASSWORD_URL.fullmatch(text)
    if found is None or not (found[2] or found[4]):
        return text
    URL_SECRETS["/".join(split_url(found[1] + found[3])).rstrip("/")] = found[2] or "", found[4] or ""
    return found[1] + found[3]


def secrets_of(url: str) -> tuple[str, str]:
    """The `user:password` and the query that were given with a URL, with one above it, or with its pattern."""
    for given in sorted(URL_SECRETS, key=len, reverse=True):
        if url.startswith(re.split(r"[{*]", given)[0]):
            return URL_SECRETS[given]
    return "", ""


def is_beside_signed(url: str) -> bool:
    """Whether a URL has no signature, though one in its folder has. A store refuses to say if it exists."""
    folders = tuple(f"{given.rpartition('/')[0]}/" for given, (_, query) in URL_SECRETS.items() if query)
    return url.startswith(folders) and not secrets_of(url)[1]


def as_path(location: str) -> Path:
    return Url(location) if is_url(location) else Path(location)


def located(given: str | Path) -> Path:
    """A user's path or URL, as one that does not depend on the working folder."""
    text = str(given)
    if text.startswith("pipe:"):
        raise ConfigError("A 'pipe:' URL runs a shell command, which is never done. Give the URL that it reads.")
    if text.startswith("file://"):
        path = text.removeprefix("file://")  # `Path.as_uri` escapes a name, and fsspec does not.
        return Path(path if os.path.lexists(path) else unquote(path)).absolute()
    if is_url(text) and not text.partition(":")[2].strip("/"):
        raise ConfigError(f"'{text}' names no bucket or host. Give the whole URL.")
    return Url(without_secrets(text)) if is_url(text) else Path(given).expanduser().absolute()
