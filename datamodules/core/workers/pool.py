"""Worker threads that can be stopped from anywhere.

The garbage collector closes an abandoned iterator on whichever thread it happens to run, while that thread holds any
lock. `ThreadPoolExecutor.shutdown` takes locks that `submit` holds, so it can deadlock there, and so can
waiting for a thread.
"""

import atexit
import gc
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from weakref import WeakSet


def is_collecting() -> bool:
    """Whether the garbage collector is running, in which case it ignores a request to run."""
    before = gc.get_stats()
    gc.collect(0)
    return gc.get_stats() == before


class Pool:
    """Runs tasks in the order given. A task keeps its own result and errors. Threads start with the first task."""

    def __init__(self, threads: int) -> None:
        self._size, self._stopped = threads, False
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, task: Callable[[], object]) -> None:
        if not self._threads:
            self._start()
        self._tasks.put(task)

    def stop(self) -> None:
        """Begin no further task. It takes no lock."""
        self._stopped = True
        self._tasks.put(None)

    def close(self) -> None:
        """Stop, and wait for the tasks that have begun, unless the collector may be the caller."""
        self.stop()
        if self in _STARTED and not is_collecting():
            for thread in self._threads:
                if thread.is_alive() and thread is not threading.current_thread():
                    thread.join()

    def _start(self) -> None:
        _STARTED.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)  # Last, so that it runs before the clean-up of the libraries that tasks use.
        names = (f"datamodules_{number}" for number in range(self._size))
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for name in names]
        for thread in self._threads:
            thread.start()

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            if not self._stopped:
                task()
            del task  # An idle thread must not keep a batch alive.
        self._tasks.put(None)  # For the next thread.


_STARTED: WeakSet[Pool] = WeakSet()
os.register_at_fork(after_in_child=_STARTED.clear)


def _close_all() -> None:
    """A thread that returns from native code while the interpreter shuts down can abort the process."""
    for pool in list(_STARTED):
        pool.close()
