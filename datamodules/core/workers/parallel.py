"""Looking at many files at once, outside a loader."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from datamodules.core.loader.placement import current_placement
from datamodules.core.storage import is_url

T = TypeVar("T")
R = TypeVar("R")
THREADS_FOR_URLS = 32


def parallel_map(
    function: Callable[[T], R], items: Sequence[T], workers: int | None = None, ahead: int = 64
) -> Iterator[R]:
    """`map` on threads, each at most `ahead` items ahead. By default there is one for each of this process's cores."""
    workers = current_placement().cores() if workers is None else max(workers, 1)
    if items and isinstance(items[0], str) and is_url(items[0]):  # They wait for the network more than they work.
        workers, ahead = max(workers, THREADS_FOR_URLS), max(ahead // 4, 1)
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(items), ahead * workers):
            yield from pool.map(function, items[start : start + ahead * workers])
