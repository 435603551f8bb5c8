"""Starting from the folders in a saved index, where listing a million objects would take minutes.

A sample of them is compared with the store before the start, and all the others while the run goes on.
"""

import json
import logging
import threading
import time
import zlib
from collections import deque
from contextlib import suppress
from functools import partial

from datamodules.core.storage.base import StorageError
from datamodules.core.storage.clients.base import CONNECTIONS, Entries, Entry
from datamodules.core.storage.connection import MOOD
from datamodules.core.storage.containers import saved
from datamodules.core.storage.remote import Remote, concurrently

log = logging.getLogger("datamodules")
FEW = 5000
"""So many entries are listed in a moment. An index does not save them, and a start compares as many."""
_THREADS, _RETRY_SECONDS = 4, 10
_START_SECONDS = 5e-6
"""About what each entry adds to a start. The comparison waits so long, since it would take the GIL from that."""
Folders = dict[str, Entries]
"""By URL."""


def to_bytes(top: str, folders: Folders) -> bytes:
    columns = {}
    for url, entries in folders.items():
        files = {name: entry for name, entry in entries.items() if entry is not None and name != saved.INDEX_NAME}
        subfolders = [name for name, entry in entries.items() if entry is None]
        columns[url[len(top) :]] = [subfolders, list(files), *(list(zip(*files.values(), strict=True)) or [(), (), ()])]
    return zlib.compress(json.dumps(columns).encode(), 1)


def from_bytes(top: str, packed: bytes) -> Folders:
    """Raises `ValueError` if they are damaged."""
    folders = Folders()
    try:
        for path, (subfolders, names, *facts) in json.loads(zlib.decompress(packed)).items():
            entries = map(Entry._make, zip(*facts, strict=True))
            folders[top + path] = Entries(zip(names, entries, strict=True)) | dict.fromkeys(subfolders)
    except (zlib.error, TypeError, AttributeError):
        raise ValueError("it is damaged") from None
    return folders


def _is_same(then: Entry | None, now: Entry | None) -> bool:
    if then is None or now is None:
        return then is now
    return now.size < 0 or now.version == then.version  # A page of links has only names. A read checks the rest.


def _difference(remote: Remote, folders: Folders, url: str) -> str | None:
    """Something in a folder that is not as the index has it."""
    then, now = folders[url], remote.list_now(url)
    now.pop(saved.INDEX_NAME, None)
    for name in then.keys() ^ now.keys():
        return f"{url}/{name} was {'added' if name in now else 'removed'}"
    return next((f"{url}/{name} was changed" for name in then if not _is_same(then[name], now[name])), None)


def _sample(folders: Folders) -> list[str]:
    """Folders that can be listed in one round of requests: those with subfolders, and others from all over."""
    parents = [url for url, entries in folders.items() if None in entries.values()]
    spread = list(folders)[:: max(sum(map(len, folders.values())) // FEW, 1)]
    chosen, room = list[str](), FEW
    for url in dict.fromkeys([*parents, *spread]):
        if len(folders[url]) <= room and len(chosen) < CONNECTIONS:
            chosen.append(url)
            room -= len(folders[url])
    return chosen


def _compare_later(remote: Remote, top: str, folders: Folders, waiting: deque[str]) -> None:
    MOOD.hasty = True
    time.sleep(sum(map(len, folders.values())) * _START_SECONDS)
    while remote.uses_saved(top, folders):
        try:
            url = waiting.popleft()
        except IndexError:
            return
        try:
            difference = _difference(remote, folders, url)
        except StorageError:  # Training may need no request, and so outlast an outage.
            waiting.append(url)
            time.sleep(_RETRY_SECONDS)
            continue
        if difference and remote.uses_saved(top, folders):
            remote.refuse(
                top,
                f"{top}/{saved.INDEX_NAME} is out of date: {difference}. Run `datamodules index` again, or remove it.",
            )
            return


def start_from_index(remote: Remote, top: str) -> None:
    """Have `remote` take the folders below `top` from the index there, if that has any and seems current."""
    path, folders = f"{top}/{saved.INDEX_NAME}", Folders()
    with suppress(OSError, StorageError):  # A signed URL allows nothing beside it.
        try:
            if packed := saved.from_bytes(remote.read(path, 0, None)).folders:
                folders = from_bytes(top, packed)
        except ValueError as error:
            log.warning("Not using %s, since %s. Run `datamodules index` again.", path, error)
    if not folders:
        return
    sample = _sample(folders)
    if difference := next(filter(None, concurrently(partial(_difference, remote, folders), sample)), None):
        log.warning(
            "%s is out of date: %s. Listing the folders instead. Run `datamodules index` again.", path, difference
        )
        return
    remote.use_saved(folders)
    waiting = deque(url for url in folders if url not in sample)
    for _ in range(min(_THREADS, len(waiting))):
        arguments = remote, top, folders, waiting
        threading.Thread(target=_compare_later, args=arguments, name="storage-index", daemon=True).start()
