"""Running pure Python on several cores, which threads cannot do.

`multiprocessing` is not used for this. Its children close stdin and flush stdout, and hang if another thread held those
at the fork, and a daemon process may have none. These touch nothing but their pipe, and end when it closes.
"""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, NoReturn

Work = Callable[[Any], Any]
_FORKING = threading.Lock()  # Or two children could hold each other's pipes open.


@contextmanager
def in_processes(work: Work, count: int) -> Iterator[Work]:
    """A stand-in for `work` that many threads may call. Whatever the processes cannot do is done on the thread.

    They are forked, since a new interpreter takes seconds to import torch. So `work` must need no lock or thread pool.
    """
    children: dict[int, Connection] = {}
    idle = SimpleQueue[Connection]()

    def call(argument: Any) -> Any:
        pipe = idle.get()
        try:
            with suppress(EOFError, OSError, RecursionError):  # The process has ended, or a row is too deep to pickle.
                pipe.send(argument)
                return pipe.recv()
        finally:
            idle.put(pipe)
        return work(argument)

    try:
        with suppress(OSError):  # The system has no room for another process.
            while sys.platform == "linux" and count > 1 and len(children) < count:
                idle.put(_fork(work, children))
        yield call if children else work
    finally:
        for pid, pipe in children.items():
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            pipe.close()


def _fork(work: Work, children: dict[int, Connection]) -> Connection:
    """Add a child. It keeps the signals blocked, so Ctrl-C and the handlers of a Trainer act in the parent alone."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with _FORKING:
            ours, theirs = Pipe()
            with theirs:
                if not (pid := os.fork()):
                    _serve(work, theirs, [ours, *children.values()])
                children[pid] = ours
        return ours
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _serve(work: Work, pipe: Connection, inherited: list[Connection]) -> NoReturn:
    """An error ends the child. The parent then does the work itself, and raises it with its traceback."""
    try:
        gc.freeze()  # The collector would copy all the parent's pages, and release its file locks.
        for each in inherited:
            each.close()
        while True:
            pipe.send(work(pipe.recv()))
    finally:
        os._exit(0)
