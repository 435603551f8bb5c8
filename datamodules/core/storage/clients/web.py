"""Plain HTTP servers. A folder is a page of links, as nginx, Apache and `python -m http.server` give."""

import html
import re
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import urllib3

from datamodules.core.storage.clients.base import (
    CONNECTIONS,
    Client,
    Entries,
    Entry,
    NoRangesError,
    RefusedError,
    ReplacedError,
    TransientError,
)
from datamodules.core.storage.urls import is_beside_signed, secrets_of
from datamodules.errors import ConfigError

UNKNOWN = Entry(-1, 0, "")
"""A file in a page of links, which must be asked for its size."""
_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)
_ESCAPE = re.compile(r"%(?=[0-9a-fA-F]{2})")
"""A key may have escapes, as a URL that a user pastes does. So a listed name that looks like one is escaped itself."""
_MOST_PAGE_BYTES = 1 << 28


def _quoted(key: str) -> str:
    return "%".join(quote(part, "/+=,@:", errors="surrogateescape") for part in _ESCAPE.split(key))


def _entry(response: Any) -> Entry:
    headers, modified = response.headers, 0
    with suppress(ValueError):
        modified = int(parsedate_to_datetime(headers.get("Last-Modified", "")).timestamp()) * 10**9
    size = headers.get("Content-Length", "") if response.status == 200 else headers.get("Content-Range", "")
    if not (size := size.rpartition("/")[2]).isdigit():
        if response.status != 416:  # That is the answer for an empty file.
            raise RefusedError("the server does not say how large it is")
        size = "0"
    return Entry(int(size), modified, headers.get("ETag", ""))


def _require_version(response: Any, entry: Entry) -> None:
    found = _entry(response)
    if found.size != entry.size or (found.tag != entry.tag if entry.tag else found.modified != entry.modified):
        raise ReplacedError


class WebClient(Client):
    def __init__(self, origin: str, options: dict[str, Any], timeout: float) -> None:
        self._origin = origin
        if not isinstance(options.get("headers", {}), dict):
            raise ConfigError("storage_options.headers must map names to values.")
        self._headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
        redirects_only = urllib3.Retry(None, connect=0, read=0, redirect=8, status=0, other=0,
                                       respect_retry_after_header=False)  # fmt: skip
        settings: dict[str, Any] = {"maxsize": CONNECTIONS, "timeout": timeout, "retries": redirects_only}
        address = urlsplit(origin)
        proxy = None if urllib.request.proxy_bypass(address.netloc) else urllib.request.getproxies().get(address.scheme)
        self._pool = urllib3.ProxyManager(proxy, **settings) if proxy else urllib3.PoolManager(**settings)

    @contextmanager
    def _response(self, key: str, span: tuple[int, int] | None = None) -> Iterator[Any]:
        login, query = secrets_of(f"{self._origin}/{key}")
        headers = self._headers | (urllib3.make_headers(basic_auth=unquote(login)) if login else {})
        if span is not None:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        url = f"{self._origin}/{_quoted(key)}{'?' * bool(query)}{query}"
        try:
            response = self._pool.urlopen("GET", url, headers=headers, preload_content=False, decode_content=False)
            try:
                status = response.status
                if status in (404, 410) or (status == 403 and is_beside_signed(f"{self._origin}/{key}")):
                    raise FileNotFoundError
                if status >= 300 and status != 416:
                    is_transient = status >= 500 or status in (408, 429)
                    raise (TransientError if is_transient else RefusedError)(f"HTTP {status} {response.reason}")
                yield response
            finally:
                if not response.closed:  # A connection with unread content cannot serve again.
                    response.close()
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", None) or error
            raise (RefusedError if "CERTIFICATE_VERIFY" in str(cause) else TransientError)(str(cause)) from None

    def head(self, key: str) -> Entry:
        with self._response(key, (0, 1)) as response:  # A signed URL allows GET alone.
            is_page = response.headers.get("Content-Type", "").startswith("text/html")
            if not key or (is_page and not key.lower().endswith((".html", ".htm"))):
                raise FileNotFoundError
            if response.status == 206:
                response.read(2)
            return _entry(response)

    def list(self, key: str) -> Entries:
        with self._response(f"{key}/".lstrip("/")) as response:
            if not response.headers.get("Content-Type", "").startswith("text/html"):
                raise FileNotFoundError
            page = response.read(_MOST_PAGE_BYTES).decode(errors="replace")
        base, entries = f"{self._origin}/{_quoted(key)}/" if key else f"{self._origin}/", Entries()
        for quoted in _LINK.findall(page):
            target = unquote(urljoin(base, html.unescape("".join(quoted))).partition("?")[0].partition("#")[0])
            name = target.removeprefix(unquote(base)).removesuffix("/")
            if "/" not in name and name not in ("", ".", ".."):
                entries[_ESCAPE.sub("%25", name)] = None if target.endswith("/") else UNKNOWN
        return entries

    def get(self, key: str, start: int, stop: int, entry: Entry) -> bytes:
        with self._response(key, (start, stop)) as response:
            _require_version(response, entry)
            if response.status == 200 and stop - start < entry.size:
                raise NoRangesError
            if response.status == 206 and not response.headers["Content-Range"].startswith(f"bytes {start}-"):
                raise RefusedError("the server sent another range than was asked for")
            return bytes(response.read(stop - start))

    def stream(self, key: str, entry: Entry) -> Iterator[bytes]:
        with self._response(key) as response:
            _require_version(response, entry)
            yield from response.stream(1 << 22, decode_content=False)
