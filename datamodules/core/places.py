"""Telling the storage how a module's data is reached: with which credentials, and through which cache."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from datamodules.core.cache.directory import CacheSettings, Space
from datamodules.core.fields import CommonFields
from datamodules.core.manifest.roots import as_list
from datamodules.core.storage import is_url, located, storage
from datamodules.core.storage.access import Access, grant
from datamodules.core.storage.urls import StorageOptions


@dataclass(frozen=True)
class _NodeCache:
    """It is looked at only once something is to be kept there, which plain local files never need."""

    chosen: str | Path | None
    size: int | None
    default: str | None
    data: tuple[str | Path, ...] = field(compare=False)

    def space(self) -> Space:
        if (settings := CacheSettings.outside(map(located, self.data), self.chosen, self.size)) is None:
            raise PermissionError("The default folder lies among the data")
        return Space(settings)


def _urls_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield from filter(is_url, (str(located(part)) for part in str(value).split("::") if is_url(part)))
    elif isinstance(value, BaseModel | dict) and not isinstance(value, StorageOptions):
        yield from _urls_in(list(dict(value).values()))
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        yield from (url for item in value for url in _urls_in(item))


class Places(CommonFields):
    """The storage is one for the whole process, so a module says this again whenever it is about to read."""

    def _urls(self) -> list[str]:
        return [url for own in fields(self) for url in _urls_in(self.__dict__[own.name])]

    @property
    def cache_bytes(self) -> int | None:
        """`cache_size` as a number; None if it is automatic."""
        return int(self.cache_size) if isinstance(self.cache_size, int) else None

    def grant_access(self) -> None:
        data = *as_list(self.data_dir), *as_list(self.val_data_dir)
        cache = _NodeCache(self.cache_dir, self.cache_bytes, os.environ.get("DATAMODULES_CACHE_DIR"), data)
        options = StorageOptions(self.storage_options or {})
        access = Access(options, cache, self.use_worker_cache, self.partitions or 1)
        for place in ("/", *self._urls()):
            grant(place, access)

    def url_tops(self) -> list[str]:
        """This module's URLs, each up to the folder where a pattern in it starts."""
        return [re.sub(r"/[^/]*[{*?[].*", "", url) for url in self._urls()]

    def refresh_places(self) -> None:
        storage.refresh(self.url_tops())
