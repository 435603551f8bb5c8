"""Running pure Python on several cores, which threads cannot do."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

Work = Callable[[Any], Any]
_work: Work


def _start(work: Work) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would keep the store's locks, which it has inherited."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _run(argument: Any) -> Any:
    return _work(argument)


@contextmanager
def _frozen() -> Iterator[None]:
    """Hides what exists from the collector, which would copy all its pages, and in a child release its locks."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


@contextmanager
def in_processes(work: Work, count: int) -> Iterator[Work]:
    """A stand-in for `work` that many threads may call. Whatever the processes cannot do is done on the thread.

    They are forked, since a new interpreter takes seconds to import torch. So `work` must need no thread pool.
    """
    if count < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield work
        return

    def call(argument: Any) -> Any:
        with suppress(BrokenExecutor, RecursionError):  # A process was killed, or a row is too deep to pickle.
            return pool.submit(_run, argument).result()
        return work(argument)

    with _frozen(), ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,)) as pool:
        pool.submit(int)  # Forks them all now, before the caller starts its threads.
        yield call
