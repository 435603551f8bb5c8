"""A cloud client for a forked process. obstore's threads do not survive a fork, so it runs in a fresh interpreter."""

import itertools
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from datamodules.core.storage.clients.base import CONNECTIONS, Client, Entries, Entry, RefusedError
from datamodules.core.storage.clients.cloud import CloudClient

_ENDED = "the process that fetches for this worker has ended"


class HelpedClient(Client):
    """The helper ends when this process does, since its connection then closes."""

    def __init__(self, origin: str, options: dict[str, Any], timeout: float) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the trainer.
            )
        self._connection, self._lock, self._numbers = Connection(ours.detach()), threading.Lock(), itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        threading.Thread(target=self._receive, name="storage-helper", daemon=True).start()
        self._call("connect", origin, options, timeout)

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, result = self._connection.recv()
                self._waiting.pop(number).set_result(result)
        with self._lock:
            self._connection.close()
            while self._waiting:
                self._waiting.popitem()[1].set_result(RefusedError(_ENDED))

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            self._waiting[number := next(self._numbers)] = answer = Future[Any]()
            try:
                self._connection.send((number, method, arguments))
            except OSError:
                raise RefusedError(_ENDED) from None
        if isinstance(result := answer.result(), Exception):
            raise result
        return result

    def head(self, key: str) -> Entry:
        return self._call("head", key)

    def list(self, key: str) -> Entries:
        return self._call("list", key)

    def get(self, key: str, start: int, stop: int, entry: Entry) -> bytes:
        return self._call("get", key, start, stop, entry)


def serve(descriptor: int) -> None:
    connection, lock, clients = Connection(descriptor), threading.Lock(), list[Client]()

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        result: Any = None
        try:
            if method == "connect":
                clients.append(CloudClient(*arguments))
            else:
                result = getattr(clients[0], method)(*arguments)
        except Exception as error:
            result = error
        with lock:
            connection.send((number, bytes(result) if isinstance(result, memoryview) else result))

    pool = ThreadPoolExecutor(CONNECTIONS)
    with suppress(EOFError, OSError):
        while True:
            pool.submit(answer, *connection.recv())
    os._exit(0)  # Nobody waits for the requests that are under way.
