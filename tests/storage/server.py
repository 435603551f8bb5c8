"""A file server on loopback that injects latency and faults. It speaks plain HTTP, and enough of S3 to be read."""

import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape


def etag(path):
    return f'"{(state := path.stat()).st_mtime_ns:x}-{state.st_size:x}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path, query = server.folder / unquote(url.path).lstrip("/"), parse_qs(url.query)
        if url.query == "count":
            return self.answer(200, str(server.requests).encode())
        with server.lock:
            server.requests += 1
            server.active += 1
            server.most_active = max(server.most_active, server.active)
            fault = server.fault(server.requests, self)
        time.sleep(server.latency)
        with server.lock:
            server.active -= 1
        if fault == "stall":
            time.sleep(1)
            self.close_connection = True
        elif isinstance(fault, int):
            self.answer(fault)
        elif "list-type" in query:
            self.list_bucket(path, query.get("prefix", [""])[0])
        elif path.is_file():
            self.send_file(path, drop=fault == "drop")
        elif path.is_dir() and url.path.endswith("/") and "Authorization" not in self.headers:
            links = (quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir())
            page = "".join(f'<a href="{link}">x</a>' for link in ("../", "?C=N", *links))
            self.answer(200, page.encode(), Content_Type="text/html")
        else:
            self.answer(404)

    do_HEAD = do_GET

    def list_bucket(self, bucket, prefix):
        parts = []
        for entry in (bucket / prefix).iterdir() if (bucket / prefix).is_dir() else ():
            key = escape(prefix + entry.name)
            date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.stat().st_mtime))
            facts = f"<Size>{entry.stat().st_size}</Size><ETag>{etag(entry)}</ETag><LastModified>{date}</LastModified>"
            folder = f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
            parts.append(folder if entry.is_dir() else f"<Contents><Key>{key}</Key>{facts}</Contents>")
        self.answer(200, f"<ListBucketResult>{''.join(sorted(parts))}</ListBucketResult>".encode())

    def send_file(self, path, drop):
        state, span = path.stat(), self.headers.get("Range") if self.server.ranges else None
        if self.headers.get("If-Match", etag(path)) != etag(path):
            return self.answer(412)
        first, last = span.removeprefix("bytes=").split("-") if span else (0, "")
        start, stop = int(first), min(int(last or state.st_size) + 1, state.st_size)
        headers = {"ETag": etag(path), "Last_Modified": formatdate(state.st_mtime, usegmt=True)}
        headers |= {"Content_Range": f"bytes {start}-{stop - 1}/{state.st_size}"} if span else {}
        self.answer(206 if span else 200, length=stop - start, Accept_Ranges="bytes", **headers)
        if self.command == "GET" and (count := (stop - start) // (1 + drop)):
            with self.server.lock:
                self.server.sent += count
            with path.open("rb") as file:
                self.connection.sendfile(file, start, count)
        self.close_connection |= drop


class Server(ThreadingHTTPServer):
    """`fault(number, request)` gives None, a status, "drop" or "stall". `sent` counts the bytes of files."""

    request_queue_size = 512

    def __init__(self, folder, latency=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.latency, self.ranges, self.lock = Path(folder), latency, True, threading.Lock()
        self.requests = self.sent = self.active = self.most_active = 0
        self.fault = lambda number, request: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.options = {"endpoint_url": self.url, "key": "dummy-key", "secret": "dummy-secret"}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


if __name__ == "__main__":
    server = Server(sys.argv[1], float(sys.argv[2]))
    print(server.url, flush=True)
    server.serve_forever()
