"""Requests to one bucket or host: a limit on those in flight, retries, and errors without secrets."""

import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from datamodules.core.storage.base import StorageError, changed
from datamodules.core.storage.clients.base import CONNECTIONS, Client, RefusedError, ReplacedError, TransientError
from datamodules.core.storage.clients.cloud import SCHEMES, CloudClient
from datamodules.core.storage.clients.helper import HelpedClient
from datamodules.core.storage.urls import URL_SECRETS
from datamodules.errors import ConfigError

T = TypeVar("T")
_SECONDS = {"timeout": 20.0, "retry_seconds": 60.0}
_FIRST_CONTACT_SECONDS, _DOWN_SECONDS, _HASTY_ATTEMPTS = 10.0, 2.0, 3
_PUBLIC = re.compile("endpoint|region|profile|project|account_name")
_TRUST = "To trust your own certificate authority, set the variable SSL_CERT_FILE to its file."
_CREDENTIALS = (
    "Check the URL, the region and the credentials, in the environment or in storage_options. A public bucket needs "
    "storage_options={anon: true}."
)
_inherited_obstore = False


class _Mood(threading.local):
    hasty = False
    """True on a thread that reads ahead. It gives up early, since whoever needs the bytes will ask again."""


MOOD = _Mood()


def _secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from () if _PUBLIC.search(str(name)) else _secrets_in(inner)
    elif isinstance(value, str) and len(value) > 3:
        yield value


class Connection:
    """It belongs to the process that made it."""

    def __init__(self, origin: str, options: dict[str, Any]) -> None:
        self._origin, self.options = origin, options
        seconds = {name: options.get(name, default) for name, default in _SECONDS.items()}
        for name, value in seconds.items():
            if not isinstance(value, int | float) or not 0 < value < 1e6:
                raise ConfigError(f"storage_options.{name} must be a number of seconds above 0.")
        self._timeout, self._patience = seconds["timeout"], seconds["retry_seconds"]
        self._client: Client | None = None
        self._lock, self._slots = threading.Lock(), threading.Semaphore(CONNECTIONS)
        self._answered = False
        self._outage: tuple[float, str] = 0.0, ""
        """Until when requests fail at once, and with what message. Each thread would otherwise wait in turn."""

    def _connect(self, url: str) -> Client:
        options = {name: value for name, value in self.options.items() if name not in _SECONDS}
        if (scheme := self._origin.partition(":")[0]) in SCHEMES:
            from fsspec.config import conf  # type: ignore[import-untyped]  # noqa: PLC0415

            options = conf.get(SCHEMES[scheme], {}) | options
            return (HelpedClient if _inherited_obstore else CloudClient)(self._origin, options, self._timeout)
        if scheme in ("http", "https"):
            from datamodules.core.storage.clients.web import WebClient  # noqa: PLC0415

            return WebClient(self._origin, options, self._timeout)
        from datamodules.core.storage.clients.other import FsspecClient  # noqa: PLC0415

        return FsspecClient(self._origin, options, url)

    def _attempt(self, url: str, request: Callable[[Client], T]) -> T:
        with self._lock:
            if self._client is None:
                self._client = self._connect(url)
        with self._slots:
            if time.monotonic() < self._outage[0]:
                raise StorageError(self._outage[1])
            result = request(self._client)
        self._answered = True
        return result

    def call(self, url: str, request: Callable[[Client], T]) -> T:
        began, attempts = time.monotonic(), 0
        while True:
            try:
                return self._attempt(url, request)
            except ReplacedError:
                raise changed(url) from None
            except RefusedError as error:
                cause = self._cleaned(error)
                remedy = _TRUST if "certificate" in cause.lower() else _CREDENTIALS
                raise StorageError(f"Cannot read {url}: {cause}. {remedy}") from None
            except TransientError as error:
                cause = self._cleaned(error)
            attempts, waited = attempts + 1, time.monotonic() - began
            if MOOD.hasty and attempts >= _HASTY_ATTEMPTS:
                raise StorageError(cause)
            if waited > (self._patience if self._answered else min(self._patience, _FIRST_CONTACT_SECONDS)):
                message = (
                    f"Gave up on {url} after {attempts} attempts in {waited:.0f} s: {cause}. Check the URL and the "
                    "network. storage_options={retry_seconds: N} sets how long an outage is waited out."
                )
                self._outage = time.monotonic() + min(_DOWN_SECONDS, self._patience), message
                raise StorageError(message)
            # Not the global generator, whose draws a user's training may depend on.
            time.sleep(
                min(0.02 * 2 ** min(attempts, 10), 3, self._patience / 4) * random.SystemRandom().uniform(0.5, 1)
            )

    def _cleaned(self, error: Exception) -> str:
        text = re.sub(r"\?\S+", "", str(error))  # A query may hold a signature.
        logins = (login for login, _ in URL_SECRETS.values() if login)
        for secret in (*_secrets_in(self.options), *logins):
            text = text.replace(secret, "<hidden>")
        return text.strip(" .:")


def _after_fork() -> None:
    global _inherited_obstore
    _inherited_obstore = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)
