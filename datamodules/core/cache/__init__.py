"""Decoded records in memory-mapped files on this node. It is disposable: any fault in it costs speed only."""

from datamodules.core.cache.space import CacheSettings
from datamodules.core.cache.store import RecordCache

__all__ = ["CacheSettings", "RecordCache"]
