"""Worker threads that can be stopped from anywhere.

The garbage collector closes an abandoned iterator on whichever thread it happens to run, while that thread holds any
lock. `ThreadPoolExecutor.shutdown` takes locks that `submit` holds, so it can deadlock there. `Pool.stop` takes none.
"""

import atexit
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from weakref import WeakSet


class Pool:
    """Runs tasks in the order given. A task keeps its own result and errors. Threads start with the first task."""

    def __init__(self, threads: int) -> None:
        self._size, self.stopped = threads, False
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, task: Callable[[], object]) -> None:
        if not self._threads:
            self._start()
        self._tasks.put(task)

    def stop(self) -> None:
        """Begin no further task. Those that have begun run to their end."""
        self.stopped = True
        self._tasks.put(None)

    def join(self) -> None:
        """Stop, and wait for the tasks that have begun. Not for a finalizer."""
        self.stop()
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _start(self) -> None:
        _STARTED.add(self)
        atexit.unregister(_join_all)
        atexit.register(_join_all)  # Last, so that it runs before the clean-up of the libraries that tasks use.
        names = (f"datamodules_{number}" for number in range(self._size))
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for name in names]
        for thread in self._threads:
            thread.start()

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            if not self.stopped:
                task()
            del task  # An idle thread must not keep a batch alive.
        self._tasks.put(None)  # For the next thread.


_STARTED: WeakSet[Pool] = WeakSet()
os.register_at_fork(after_in_child=_STARTED.clear)


def _join_all() -> None:
    """A thread that returns from native code while the interpreter shuts down can abort the process."""
    pools = list(_STARTED)
    for pool in pools:
        pool.stop()
    for pool in pools:
        pool.join()
