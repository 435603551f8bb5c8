"""Making sure that all ranks walk the same order. Otherwise their shares of an epoch would overlap.

A Trainer runs the same code on every rank, so a collective call serves there. A plain loop may read on one rank alone,
so its ranks talk through the process group's store, which holds up nobody.
"""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from datamodules.core.loader.state import OrderFingerprint
from datamodules.core.order.rng import key
from datamodules.errors import ConfigError, DataError

log = logging.getLogger("datamodules")
PATIENCE_SECONDS = 10.0
_STEPS_IN_COMPANY = 3
"""After so many batches with collective calls between them, the other ranks are taken to be training too."""


class View(NamedTuple):
    """What one rank takes a pass to be."""

    samples: int
    layout: int
    seed: int = 0
    epoch: int = 0

    @classmethod
    def of(cls, samples: int, layout: OrderFingerprint, seed: int, epoch: int = 0) -> "View":
        return cls(samples, key(repr(layout)), seed, epoch)

    def require_same_data(self, rank: int, other: "View", other_rank: int) -> None:
        if self.layout != other.layout:
            raise DataError(
                f"Rank {rank} and rank {other_rank} differ in their training data ({self.samples} samples and "
                f"{other.samples}), batch size or shuffle settings. Give every rank the same files and settings."
            )


@dataclass
class _History:
    """This rank's part in one process group."""

    seeds: list[int] = field(default_factory=list)
    """The successive seeds of its loaders. Ranks match them up by their number."""
    shared: Counter[View] = field(default_factory=Counter)
    """How often all ranks have read each pass together."""
    unconfirmed: dict[View, "Meeting"] = field(default_factory=dict)


_HISTORIES: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


def _group() -> Any:
    return dist.group.WORLD


def _history() -> _History:
    return _HISTORIES.setdefault(_group(), _History())


def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def agreed_seed(view: View) -> int:
    """Rank 0's seed, once all ranks have been seen to have the same data. It is a collective call."""
    views: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(views, view)
    for rank, other in enumerate(views):
        other.require_same_data(rank, views[0], 0)
    return int(views[0].seed)


def post_seed(seed: int) -> str:
    """Leave rank 0's seed in the store. Returns its key."""
    seeds = _history().seeds
    if seeds[-1:] != [seed]:
        seeds.append(seed)
    name = f"datamodules/seed/{len(seeds)}"
    if dist.get_rank() == 0:
        _group().get_group_store().set(name, str(seed))
    return name


def posted_seed(seed: int) -> int:
    """Rank 0's seed. If rank 0 makes no loader, this rank is reading alone, and its own `seed` will do."""
    name, store = post_seed(seed), _group().get_group_store()
    return int(store.get(name)) if _soon(lambda: store.check([name])) else seed


class Meeting:
    """Finds out whether all ranks are reading one pass of a plain loop.

    A rank that is alone cannot tell whether the others are late or will never come. So it waits a little, then reads
    on, and asks again at each batch. If the pass ends first, it was this rank's own, and uses up no epoch.
    """

    def __init__(self, view: View) -> None:
        self._view, self._history, self._store = view, _history(), _group().get_group_store()
        self._name = f"datamodules/pass/{key(repr(view))}/{self._history.shared[view]}"
        self._collectives: set[int] = set()
        """How many collective calls this rank had made, each time that it found itself alone."""
        if view not in self._history.unconfirmed:  # Otherwise this takes the place of an iterator that was left open.
            self._store.add(self._name, 1)
        self._history.unconfirmed[view] = self

    def all_came(self) -> bool:
        """Ask before each batch, until it is true."""
        if not self._is_open or not (self._is_full() or self._wait()):
            return False
        del self._history.unconfirmed[self._view]
        self._history.shared[self._view] += 1
        return True

    def leave(self) -> None:
        if self._is_open:
            del self._history.unconfirmed[self._view]
            try:  # noqa: SIM105  # This may run at exit, when the store and this module's names are gone.
                self._store.add(self._name, -1)
            except RuntimeError:
                pass

    @property
    def _is_open(self) -> bool:
        return self._history.unconfirmed.get(self._view) is self

    def _is_full(self) -> bool:
        return bool(self._store.add(self._name, 0) >= dist.get_world_size())

    def _wait(self) -> bool:
        """Wait at first, and again if the other ranks evidently train along without reading this pass."""
        is_first = not self._collectives
        self._collectives.add(_group()._get_sequence_number_for_group())
        in_company = len(self._collectives) > _STEPS_IN_COMPANY
        if not (is_first or in_company):
            return False
        if in_company and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # NCCL's calls return before the other ranks have made theirs.
        # Left in place after an error, so that the other ranks raise it too.
        self._store.set(waiting := _waiting(dist.get_rank()), json.dumps([self._view, *self._history.unconfirmed]))
        if not (came := _soon(self._is_full)):
            self._refuse_other_views()
            if in_company:
                raise ConfigError(
                    f"Rank {dist.get_rank()} is training on epoch {self._view.epoch}, and other ranks are not reading "
                    "it. Iterate the loader on every rank, or call .shard(0, 1) on one that a single rank reads."
                )
            log.warning(
                "Rank %d is reading training batches alone. It gets only its share, and the pass counts as an epoch "
                "only if the other ranks join it. To read all the data on one rank, and at once, use .shard(0, 1).",
                dist.get_rank(),
            )
        self._store.set(waiting, "[]")
        return came

    def _refuse_other_views(self) -> None:
        """Ranks that wait for each other in different passes will never meet."""
        own, own_rank = self._view, dist.get_rank()
        for rank in range(dist.get_world_size()):
            posted = json.loads(self._store.get(_waiting(rank))) if self._store.check([_waiting(rank)]) else []
            views = [View(*view) for view in posted]
            if views and own not in views and (other := views[0]) not in self._history.unconfirmed:
                own.require_same_data(own_rank, other, rank)
                raise ConfigError(
                    f"Rank {own_rank} began epoch {own.epoch} with seed {own.seed}, and rank {rank} epoch "
                    f"{other.epoch} with seed {other.seed}. Set shuffle_seed, and load the state on every rank."
                )


def _waiting(rank: int) -> str:
    return f"datamodules/waiting/{rank}"
