"""Every other scheme, such as `hf://` and `sftp://`, through fsspec."""

import ftplib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from queue import LifoQueue
from typing import Any

import fsspec  # type: ignore[import-untyped]

from datamodules.core.storage.clients.base import Client, Entries, Entry, RefusedError, ReplacedError, TransientError
from datamodules.core.storage.urls import secrets_of
from datamodules.errors import ConfigError, MissingDependencyError

_TAGS = ("ETag", "etag", "blob_id", "sha", "generation")
_DATES = ("mtime", "LastModified", "modified", "created", "modify")
_SESSIONS = 4
_ONE_REQUEST_AT_A_TIME = ("ftp", "sftp", "ssh")
"""Threads cannot share these file systems, and their servers allow few logins."""


def _entry(info: dict[str, Any]) -> Entry | None:
    if info["type"] == "directory":
        return None
    date = next((info[name] for name in _DATES if info.get(name)), 0)
    seconds = date.timestamp() if isinstance(date, datetime) else date if isinstance(date, int | float) else 0
    tag = next((str(info[name]) for name in _TAGS if info.get(name)), date if isinstance(date, str) else "")
    return Entry(int(info["size"]), int(seconds) * 10**9, tag)


@contextmanager
def _classified() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError from None
    except (PermissionError, ftplib.error_perm, NotImplementedError, TypeError, ValueError) as error:
        raise RefusedError(str(error)) from None
    except Exception as error:  # Each file system has errors of its own.
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise (RefusedError if status in (400, 401, 403) else TransientError)(str(error)) from None


class FsspecClient(Client):
    def __init__(self, origin: str, options: dict[str, Any], url: str) -> None:
        scheme, _, host = origin.partition("://")
        try:
            kind = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise MissingDependencyError(f"{origin} needs another package: {error}") from None
        except ValueError:
            raise ConfigError(f"{origin} has an unknown scheme. Check it, or install its fsspec package.") from None
        login = secrets_of(url)[0]
        self._origin = origin
        with _classified():
            own = kind._get_kwargs_from_urls(f"{scheme}://{login}@{host}" if login else origin)
            self._connect = partial(kind, **own | options, skip_instance_cache=True)
            self._shared = None if scheme in _ONE_REQUEST_AT_A_TIME else self._connect()
        self._sessions = LifoQueue[Any]()
        for _ in range(_SESSIONS):
            self._sessions.put(None)

    @contextmanager
    def _files(self) -> Iterator[Any]:
        with _classified():
            if self._shared is not None:
                yield self._shared
                return
            session, sound = self._sessions.get(), None
            try:
                yield (session := session or self._connect())
                sound = session
            except FileNotFoundError:
                sound = session
                raise
            finally:
                self._sessions.put(sound)  # After a fault, the next request logs in again.

    def head(self, key: str) -> Entry:
        with self._files() as files:
            entry = _entry(files.info(f"{self._origin}/{key}"))
        if entry is None:
            raise FileNotFoundError
        return entry

    def list(self, key: str) -> Entries:
        with self._files() as files:
            files.invalidate_cache()
            own = files._strip_protocol(url := f"{self._origin}/{key}").rstrip("/")
            found = {info["name"].rstrip("/"): info for info in files.ls(url, detail=True)}
            return {name.rpartition("/")[2]: _entry(info) for name, info in found.items() if name != own}

    def get(self, key: str, start: int, stop: int, entry: Entry) -> bytes:
        """fsspec cannot ask for one version, so the object is looked at again after the read."""
        with self._files() as files:
            content = bytes(files.cat_file(f"{self._origin}/{key}", start=start, end=stop))
        if self.head(key) != entry:
            raise ReplacedError
        return content
