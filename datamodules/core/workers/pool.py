"""Worker threads that can be stopped from anywhere.

The garbage collector closes an abandoned iterator on whichever thread it happens to run, while that thread holds any
lock. `ThreadPoolExecutor.shutdown` takes locks that `submit` holds, so it can deadlock there, and so can
waiting for a thread.
"""

import atexit
import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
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
        self._free_cores: SimpleQueue[bool] = SimpleQueue()
        """A True for each task that waits for the disk, and a False once the pool has stopped."""
        self._has_spares = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        if not self._threads:
            self._start()
        self._tasks.put(task)

    def stop(self) -> None:
        """Begin no further task. It takes no lock."""
        self._stopped = True
        self._tasks.put(None)
        self._free_cores.put(False)

    def lend_core(self) -> None:
        """Let a spare thread run one more task, if one is queued."""
        if self._has_spares.acquire(blocking=False):
            self._add_threads(self._stand_in)
        if self._free_cores.qsize() < self._size:
            self._free_cores.put(True)

    def close(self) -> None:
        """Stop, and wait for the tasks that have begun, unless the collector may be the caller."""
        self.stop()
        if self._threads and not is_collecting():
            for thread in self._threads:
                if thread.is_alive() and thread is not threading.current_thread():
                    thread.join()
            self._threads.clear()  # A later call may come at exit, when this module's names are gone.

    def _start(self) -> None:
        _STARTED.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)  # Last, so that it runs before the clean-up of the libraries that tasks use.
        self._add_threads(self._work)

    def _add_threads(self, target: Callable[[], None]) -> None:
        for _ in range(self._size):
            thread = threading.Thread(target=target, name=f"datamodules_{len(self._threads)}", daemon=True)
            self._threads.append(thread)
            thread.start()

    def _work(self) -> None:
        _THIS_THREAD.pool = self
        while not self._stopped:
            self._run_next(wait=True)

    def _stand_in(self) -> None:
        """A spare thread's loop: it runs one task each time that a worker lends its core."""
        while self._free_cores.get():
            with suppress(Empty):
                self._run_next(wait=False)
        self._free_cores.put(False)  # For the next thread.

    def _run_next(self, *, wait: bool) -> None:
        if (task := self._tasks.get(wait)) is None:
            self._tasks.put(None)  # For the next thread.
        elif not self._stopped:
            task()


def about_to_wait() -> None:
    """Say that this task will now wait for the disk, so that another may use its core. Off a pool, nothing happens."""
    if (pool := getattr(_THIS_THREAD, "pool", None)) is not None:
        pool.lend_core()


_THIS_THREAD = threading.local()
_STARTED: WeakSet[Pool] = WeakSet()


def _close_all() -> None:
    """A thread that returns from native code while the interpreter shuts down can abort the process."""
    for pool in list(_STARTED):
        pool.close()
