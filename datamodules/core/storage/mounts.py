"""Which containers are open, where a path enters one, and the indexes that spare their scans."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from datamodules.core.storage import listings
from datamodules.core.storage.access import scratch_for
from datamodules.core.storage.base import Location, Stat, Storage
from datamodules.core.storage.containers import tar
from datamodules.core.storage.containers.container import Container
from datamodules.core.storage.containers.kinds import ON_THE_WAY, kind_of
from datamodules.core.storage.containers.members import Span
from datamodules.core.storage.containers.opener import Opener, local_span, scanned_once
from datamodules.core.storage.containers.saved import Index, Saved, probe
from datamodules.core.storage.local import LocalStorage
from datamodules.core.storage.remote import AROUND_MEMBERS, Remote, concurrently
from datamodules.core.storage.scratch import progress_bar
from datamodules.core.storage.urls import is_url
from datamodules.errors import DataError

SCANS_AT_ONCE = 16


class Mounts(Storage):
    """The part of `Router` that knows where each path leads."""

    def __init__(self) -> None:
        self._local, self._remote, self._opener = LocalStorage(), Remote(self._start_from_index), Opener(self)
        self._containers: dict[str, Container] = {}
        self._after_fork()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._opening: dict[str, threading.Lock] = {}

    def _stat(self, path: str) -> Stat:
        if path[:1] == "/" and not self._containers:
            try:
                return self._local.stat(path)
            except NotADirectoryError:
                pass
        if inside := self._split(path):
            return inside[0].stat(inside[1])
        return self._remote.stat(path) if is_url(path) else self._local.stat(path)

    def _split(self, path: str) -> tuple[Container, str] | None:
        """The innermost container on a path, and the name within it."""
        folder, _, name = path.rpartition("/")
        if (container := self._containers.get(folder)) is not None:  # As for every sample of a shard.
            return container, name
        inside = None
        for found in ON_THE_WAY.finditer(path):
            prefix = path[: found.end()]
            if (container := self._containers.get(prefix)) is None:
                if not self._is_file(prefix, inside and inside[0]):
                    continue
                container = self.container(prefix)
            inside = container, path[found.end() + 1 :]
        return inside

    def _is_file(self, path: str, outer: Container | None) -> bool:
        if outer is not None:
            return path[len(outer.span.path) + 1 :] in outer.members.rows
        return self._remote.is_object(path) if is_url(path) else os.path.isfile(path)

    def is_container(self, path: str) -> bool:
        """Whether a file has a container's name. A folder may be called `data.zip` too."""
        return kind_of(path) is not None and not self._stat(path).is_folder

    def span(self, path: str) -> Span:
        """A file's bytes, to be read by ranges."""
        if inside := self._split(path):
            outer, name = inside
            return local_span(outer.local_copy(name), path) if outer.is_compressed(name) else outer.part(name)
        if is_url(path):
            read = partial(self._remote.read, path, around=AROUND_MEMBERS)
            return Span(path, self._remote.stat(path).size, read, True, partial(self._remote.is_cached, path))
        return local_span(path, path)

    def outermost(self, path: str) -> str:
        """The file of its own that a container is, or lies in."""
        while inside := self._split(path):
            path = inside[0].span.path
        return path

    def container(self, location: Location, progress: Callable[[int], object] = lambda _: None) -> Container:
        """Opened at its first use. One that cannot be read raises `DataError`."""
        with self._opening.setdefault(path := str(location), threading.Lock()):
            if (opened := self._containers.get(path)) is None:
                kind, outermost = kind_of(path), self.outermost(path)
                assert kind is not None
                span = self.span(path)._replace(progress=progress)
                opened = self._opener.open(span, kind, self._stat(path), scratch_for(outermost), outermost)
                self._containers[path] = opened
            return opened

    def open_containers(self, locations: Sequence[Location]) -> dict[str, DataError]:
        """Open many at once, with a progress bar. Returns the error of each that cannot be read."""
        paths, errors = [path for path in map(str, locations) if path not in self._containers], dict[str, DataError]()
        if not paths:
            return errors
        with progress_bar("Scanning", sum(self._stat(path).size for path in paths)) as bar:

            def attempt(path: str) -> None:
                try:
                    self.container(path, bar.update)
                except DataError as error:
                    errors[path] = error

            concurrently(attempt, paths, SCANS_AT_ONCE)
        return errors

    def shadowed(self, folder: Location) -> Collection[str]:
        """The names in a zip's folder that stand for several different files."""
        inside = self._split(f"{folder}/") if self._containers else None
        return inside[0].shadowed.get(inside[1].rstrip("/"), ()) if inside else ()

    def names_in_compressed(self, path: str) -> Sequence[str]:
        """The files in a compressed tar, which is read through once for each node, and is not unpacked."""
        state, scratch = self._stat(path), scratch_for(self.outermost(path))
        with progress_bar(f"Scanning {os.path.basename(path)}", state.size) as bar:
            span = self.span(path)._replace(progress=bar.update)
            return scanned_once(scratch, "names", state, partial(tar.file_names, span)).names

    # Saved indexes.

    @contextmanager
    def without_indexes(self) -> Iterator[None]:
        """Scan and list everything, whatever was saved."""
        self._opener.ignores_saved = True
        try:
            yield
        finally:
            self._opener.ignores_saved = False

    def _start_from_index(self, top: str) -> None:
        if not self._opener.ignores_saved:
            listings.start_from_index(self._remote, top)

    def indexes(self, tops: Iterable[str]) -> dict[str, Index]:
        """By folder: the containers opened since the last `refresh`, and what was listed below large `tops`."""
        found: dict[str, Index] = {}
        for top in tops:
            if top in (folders := self._remote.listed_below(top)) and sum(map(len, folders.values())) > listings.FEW:
                found[top] = Index({}, listings.to_bytes(top, folders))
        for path, container in sorted(self._containers.copy().items()):
            if (
                kind_of(outermost := self.outermost(path)) != "compressed"
                and container.span.size == self._stat(path).size
            ):
                folder, members = outermost.rpartition("/")[0], container.members
                entry = Saved(
                    container.span.size, container.state.version, probe(container.span, members), members.to_bytes()
                )
                found.setdefault(folder, Index({})).containers[path[len(folder) + 1 :]] = entry
        return found

    def refresh(self, urls: Iterable[str]) -> None:
        """Take containers, and all that begins with these URLs, as they are now. Until then a change is an error."""
        self._remote.forget(tuple(urls))
        self._opener.forget()
        self._containers = {}
