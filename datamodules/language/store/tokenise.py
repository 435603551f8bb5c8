"""Tokenising what the store lacks, on every core, and sharing that work with other processes."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from datamodules.core.cache import CacheSettings
from datamodules.core.loader.placement import current_placement
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices
from datamodules.language.pretokenized.token_files import Shard
from datamodules.language.store.bundles import PART_BYTES, Bundle, BundleFolder, Entry, MemoryBudget
from datamodules.language.store.forked import in_processes
from datamodules.language.store.inputs import Encoded, Encoder, Input, Item, Reading
from datamodules.language.store.spliced import Spliced

log = logging.getLogger("datamodules")

Encode = Callable[[list[Item]], Encoded]
_FORMAT = 3
_BATCH_CHARACTERS = 1 << 19
_BUNDLE_BYTES, _MOST_BUNDLES = 1 << 20, 512  # Small inputs share a bundle, since a file for each would be slow to read.
_MOST_THREADS, _MOST_LOGGED = 16, 20
_WORTH_A_FORK = 1 << 18  # Bytes of input for each process.


class StoreOptions(NamedTuple):
    cache: CacheSettings
    skips: bool
    max_read_bytes: int


class Tokenised(NamedTuple):
    """Some inputs' tokens, end to end."""

    tokens: Spliced
    """Each input counts as a file of it."""
    entries: list[Entry]
    skipped: dict[str, str]

    def table(self) -> NDArray[np.int64]:
        return np.concatenate([entry.table for entry in self.entries])

    def owners(self) -> Indices:
        """The input of each row of the table."""
        return np.repeat(np.arange(len(self.entries)), [len(entry.table) for entry in self.entries])


def tokenise(
    inputs: Sequence[Input], encoder: Encoder, options: StoreOptions, opening: Sequence[int] = ()
) -> Tokenised:
    """The inputs' tokens after those of `opening`, from the store where it has them."""
    store = _Store(inputs, encoder, options)
    store.complete()
    parts = [Shard.in_memory(np.array(opening, encoder.dtype))]
    firsts, total = dict[int, int](), len(opening)
    for bundle, _ in (found := [store.found[each.place] for each in inputs]):
        if id(bundle) not in firsts:
            firsts[id(bundle)], total = total, total + sum(part.shape[0] for part in bundle.parts)
            parts += bundle.parts
    parts = [part for part in parts if part.shape[0]] or parts
    runs = np.array([(0, len(opening)), *((firsts[id(each)] + entry.start, entry.length) for each, entry in found)])
    tokens = Spliced(parts, store.folders).select(*runs.T)
    runs = np.array([(0, entry.length + len(opening) * (not number)) for number, (_, entry) in enumerate(found)])
    tokens = tokens.select(runs[:, 1].cumsum() - runs[:, 1], runs[:, 1], [each.name for each in inputs])
    skipped = {
        f"{each.name} {row}".strip(): cause
        for each, (_, entry) in zip(inputs, found, strict=True)
        for row, cause in entry.skipped.items()
    }
    for cause in islice(skipped.values(), _MOST_LOGGED):
        log.warning("Skipped unreadable text: %s", cause)
    if len(skipped) > _MOST_LOGGED:
        log.warning("Skipped %d more. A loader's `skipped` lists them all.", len(skipped) - _MOST_LOGGED)
    return Tokenised(tokens, [entry for _, entry in found], skipped)


@dataclass(eq=False)
class _Task:
    """The making of one bundle. Every process groups the inputs alike, so it gives the task the same name."""

    folder: BundleFolder
    name: str
    inputs: list[Input]
    lock: Any = None
    readings: list[Reading] = field(default_factory=list)
    failed: set[int] = field(default_factory=set)
    """The inputs that are left out whole."""
    bundle: Bundle = field(default_factory=lambda: Bundle([], [], []))
    unwritten: list[NDArray[Any]] = field(default_factory=list)
    counts: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    tables: defaultdict[int, list[NDArray[np.int64]]] = field(default_factory=lambda: defaultdict(list))


class _Batch(NamedTuple):
    task: _Task
    items: list[Item]
    owners: list[int]
    """Each item's input, within the task."""
    last: bool


class _Store:
    def __init__(self, inputs: Sequence[Input], encoder: Encoder, options: StoreOptions) -> None:
        self._inputs, self._encoder, self._options = {each.place: each for each in inputs}, encoder, options
        self._leniency, placement = repr(options[1:]), current_placement()
        self._threads = min(placement.cores(), _MOST_THREADS)
        memory = MemoryBudget(options.cache.parent, placement.neighbours)
        self.folders = {
            folder: BundleFolder(
                options.cache, f"tokens-{key(_FORMAT, repr(encoder), folder):x}", encoder.dtype, memory
            )
            for folder in dict.fromkeys(each.folder for each in inputs)
        }
        self.found: dict[str, tuple[Bundle, Entry]] = {}
        self._found_in: dict[str, str] = {}
        self._held: list[_Task] = []

    def complete(self) -> None:
        for folder in self.folders.values():
            for name in folder.names():
                self._look_in(folder, name)
        if not (tasks := self._tasks()):
            return
        self._remove_stale()
        missing = [each for place, each in self._inputs.items() if place not in self.found]
        log.info("Tokenising %d of %d files. Later runs reuse the tokens.", len(missing), len(self._inputs))
        total = sum(each.size for each in missing)
        with (
            self._encoding(total) as encode,
            tqdm(desc="Tokenising", total=total, unit="B", unit_scale=True, disable=None) as bar,
        ):
            while tasks:
                busy: list[_Task] = []
                self._run(self._batches(tasks, busy, bar), encode)
                if tasks := busy:
                    log.info("Waiting for another process that is tokenising the same text.")
                    busy[0].folder.lock(busy[0].name, wait=True).release()

    @contextmanager
    def _encoding(self, size: int) -> Iterator[Encode]:
        """What encodes a batch of items. `size` is the bytes of all input, or 0 if that is unknown."""
        encoder = self._encoder
        if encoder.prepare is None:
            yield encoder.encode
            return
        processes = min(self._threads, size // _WORTH_A_FORK) if size else self._threads
        with in_processes(encoder.prepare, processes) as prepare:
            yield lambda items: encoder.encode(prepare([item.content for item in items]))

    def _is_wanted(self, entry: Entry) -> bool:
        current = entry.place in self._inputs and self._inputs[entry.place].version == entry.version
        return current and (not entry.skipped or entry.skipped_under == self._leniency)

    def _look_in(self, folder: BundleFolder, name: str) -> None:
        wanted = (self._is_wanted(entry) and entry.place not in self.found for entry in folder.entries(name))
        if any(wanted) and (bundle := folder.open(name)):
            self._take(name, bundle)

    def _take(self, name: str, bundle: Bundle) -> None:
        for entry in filter(self._is_wanted, bundle.entries):
            self.found[entry.place], self._found_in[entry.place] = (bundle, entry), name

    def _tasks(self) -> list[_Task]:
        most = max(_BUNDLE_BYTES, sum(each.size for each in self._inputs.values()) // _MOST_BUNDLES)
        groups: list[list[Input]] = []
        for _, members in groupby(self._inputs.values(), lambda each: each.folder):
            size = most
            for each in members:
                if size + each.size >= most:
                    groups.append([])
                    size = 0
                groups[-1].append(each)
                size += each.size
        return [
            _Task(self.folders[group[0].folder], f"{key(*(key(each.place, each.version) for each in group)):x}", group)
            for group in groups
            if any(each.place not in self.found for each in group)
        ]

    def _remove_stale(self) -> None:
        """Remove bundles of files that have all changed since, and what killed runs left."""

        def is_stale(folder: BundleFolder, name: str) -> bool:
            inputs, entries = self._inputs, folder.entries(name)
            return all(entry.place in inputs and inputs[entry.place].version != entry.version for entry in entries)

        for folder in self.folders.values():
            for name in [*folder.names(), *folder.unfinished()]:
                if is_stale(folder, name) and (lock := folder.lock(name)):
                    if is_stale(folder, name):  # It may have been finished meanwhile.
                        folder.remove(name)
                    lock.release()

    def _batches(self, tasks: list[_Task], busy: list[_Task], bar: "tqdm[Any]") -> Iterator[_Batch]:
        """The items of the tasks that no other process has. The others go into `busy`."""
        for task in tasks:
            if (lock := task.folder.lock(task.name)) is None:
                busy.append(task)
                continue
            self._look_in(task.folder, task.name)
            if all(each.place in self.found for each in task.inputs):
                lock.release()
                continue
            # An earlier bundle of this name is replaced, so what it holds is made again.
            task.inputs = [each for each in task.inputs if self._found_in.get(each.place, task.name) == task.name]
            task.lock = lock
            self._held.append(task)
            task.folder.remove(task.name)
            yield from self._read(task, bar)

    def _read(self, task: _Task, bar: "tqdm[Any]") -> Iterator[_Batch]:
        batch, size = _Batch(task, [], [], False), 0
        for number, each in enumerate(task.inputs):
            task.readings.append(reading := Reading(each.place, self._options.skips, bar.update))
            task.failed.add(number)
            with reading.tolerating():
                for item in each.read(reading):
                    batch.items.append(item)
                    batch.owners.append(number)
                    if (size := size + item.size + 64) >= _BATCH_CHARACTERS:
                        yield batch
                        batch, size = _Batch(task, [], [], False), 0
                task.failed.remove(number)
        yield batch._replace(last=True)

    def _run(self, batches: Iterator[_Batch], encode: Encode) -> None:
        """Read on this thread, encode on the others, and write in order."""
        pending: deque[tuple[_Batch, Future[Encoded]]] = deque()

        def write(leaving: int) -> None:
            while len(pending) > leaving or (pending and pending[0][1].done()):
                batch, future = pending.popleft()
                self._write(batch, future.result())

        try:
            with ThreadPoolExecutor(self._threads) as pool:
                while True:
                    try:
                        batch = next(batches, None)
                    except Exception:
                        write(0)  # The files before a faulty one need not be tokenised again.
                        raise
                    if batch is None:
                        return write(0)
                    pending.append((batch, pool.submit(encode, batch.items)))
                    write(self._threads + 1)
        finally:
            while self._held:
                self._held.pop().lock.release()

    def _write(self, batch: _Batch, encoded: Encoded) -> None:
        task = batch.task
        for position, cause in (encoded.faults or {}).items():
            task.readings[batch.owners[position]].fault(batch.items[position].number, cause)
        owners, firsts = np.unique(batch.owners, return_index=True)
        edges = [*firsts.tolist(), len(batch.items)]
        numbers = np.array([item.number for item in batch.items] if self._encoder.columns else [], np.int64)
        for owner, first, end in zip(owners.tolist(), edges, edges[1:], strict=False):
            task.counts[owner] += encoded.counts[first:end].sum().item()
            if encoded.facts is not None:
                columns = encoded.counts[first:end], numbers[first:end], encoded.facts[first:end]
                task.tables[owner].append(np.column_stack(columns))
        task.unwritten.append(encoded.tokens)
        if (size := sum(tokens.nbytes for tokens in task.unwritten)) and (batch.last or size >= PART_BYTES):
            task.folder.add_part(task.name, task.bundle, np.concatenate(task.unwritten))
            task.unwritten.clear()
        if batch.last:
            self._finish(task)

    def _finish(self, task: _Task) -> None:
        start, no_rows = 0, np.empty((0, 2 + self._encoder.columns), np.int64)
        for number, (each, reading) in enumerate(zip(task.inputs, task.readings, strict=True)):
            kept = number not in task.failed
            table = np.concatenate([no_rows, *task.tables.pop(number, []) * kept])
            notes = reading.unit, reading.skipped, self._leniency
            task.bundle.entries.append(
                Entry(each.place, each.version, start, task.counts[number] * kept, *notes, table)
            )
            start += task.counts[number]
        task.folder.finish(task.name, task.bundle)
        self._take(task.name, task.bundle)
        self._held.remove(task)
        task.lock.release()
