"""Which epoch the next pass is, for the loaders that no Trainer holds directly."""

from dataclasses import dataclass, field
from typing import Any

from datamodules.core.loader.state import Cursor
from datamodules.core.order.blend import Schedule


def _start(epoch: int, last: Cursor) -> Cursor:
    """The beginning of an epoch. It keeps a mixture's layout, which says how far each source has come."""
    return Cursor(epoch, seed=last.seed, layout=last.layout if last.layout and last.layout.mixture else None)


@dataclass(eq=False)
class Passes:
    """What all the training loaders of one module share, so that a new loader goes on where the last one was."""

    cursors: dict[tuple[int, int], Cursor] = field(default_factory=dict)
    """By rank and number of ranks: a pass over another shard, as for statistics on rank 0, moves no other."""
    latest: Cursor | None = None
    loaded: Cursor | None = None
    """From the module's `load_state_dict`, until a pass has taken it up."""
    tentative: dict[object, Cursor] = field(default_factory=dict)
    """Open passes that do not count as an epoch yet: they have given only one batch, or run on one rank alone."""

    @property
    def place(self) -> Cursor | None:
        return next(reversed(self.tentative.values()), None) or self.loaded or self.latest

    def keep(self, shard: tuple[int, int], cursor: Cursor) -> None:
        self.cursors[shard] = self.latest = cursor
        self.loaded = None
        self.tentative.clear()


@dataclass(eq=False)
class Round:
    """One iteration by a Trainer over whatever wraps our loaders. As a rule that is one of the Trainer's epochs.

    A wrapper may drop, join or hold back batches. So a round resumes by starting again, and discarding the batches that
    were trained on. Only where the wrapper gave one batch for each that it took does the loader seek instead.

    Modules are numbered in the order in which they were first asked for a batch.
    """

    starts: list[Cursor] = field(default_factory=list)
    """Where each module's first pass of this round starts."""
    consumed: int = 0
    """The wrapper's batches that have been trained on, since the Trainer last called `iter` on it."""
    earlier: list[int] = field(default_factory=list)
    """The same for each call before that, if the wrapper went on where it was."""
    ended: bool = False
    one_for_one: bool = True
    outlasts_epoch: bool = False
    """The wrapper keeps its iterator from one of the Trainer's epochs to the next."""
    starts_afresh: bool = False
    """The wrapper has been seen to give up a pass that had not ended."""
    is_partial: bool = False
    """Training has also had batches from a pass of an earlier round."""
    modules: list[Passes] = field(default_factory=list)
    delivered: dict[int, Cursor] = field(default_factory=dict)
    trained: dict[int, Cursor] = field(default_factory=dict)
    """`delivered` as it was at the end of the last training step."""
    splits: dict[int, Any] = field(default_factory=dict)
    resumed: dict[int, Cursor] = field(default_factory=dict)
    """A checkpoint's `trained`, until each module's first pass has been checked against it."""

    def number(self, module: Passes, epoch: int) -> int:
        """The module's number. One that is new to the run starts at `epoch`."""
        if module not in self.modules:
            self.modules.append(module)
        if len(self.starts) < len(self.modules):
            self.starts.append(Cursor(epoch))
        return self.modules.index(module)

    def last(self, number: int) -> Cursor:
        return self.delivered.get(number, self.starts[number])

    def keep(self, number: int, cursor: Cursor) -> None:
        if cursor.epoch >= self.last(number).epoch:  # Two passes over one module may overlap.
            self.delivered[number] = cursor

    @property
    def has_trained(self) -> bool:
        return bool(self.consumed or self.earlier)

    @property
    def has_open_pass(self) -> bool:
        return any(cursor.mid_epoch for cursor in self.delivered.values())

    def go_on(self) -> None:
        """The Trainer has called `iter` again, and the wrapper has not started again."""
        self.earlier.append(self.consumed)
        self.consumed, self.ended, self.outlasts_epoch = 0, False, True

    def following(self) -> "Round":
        """The next round. Batches that were fetched in a round that trained on none use up no epoch."""
        starts = list(map(self._next_start, range(len(self.starts))))
        return Round(starts, splits=self.splits, is_partial=self.is_partial)

    def _next_start(self, number: int) -> Cursor:
        """What a mixture's last epoch had left after the last training step opens its next."""
        last = self.last(number) if self.has_trained else self.starts[number]
        start, trained = _start(last.next_epoch(), last), self.trained.get(number, last)
        if not (start.layout and start.layout.mixture and trained.mid_epoch and trained.epoch == last.epoch):
            return start
        schedule = Schedule.from_text(start.layout.mixture).cut_short(trained.epoch, trained.position)
        return start._replace(layout=start.layout._replace(mixture=schedule.to_text()))

    def to_state(self, *, may_go_on: bool) -> dict[str, Any]:
        """`may_go_on`: whether the wrapper could keep its iterator for the next epoch, though it has not yet."""
        in_doubt = self.ended and may_go_on and self.has_open_pass and not self.starts_afresh
        outlasts = self.outlasts_epoch or in_doubt
        saved = self.following() if self.ended and not outlasts else self
        loaders = [
            saved.trained.get(number, start).to_state() | {"splits": self.splits.get(number)}
            for number, start in enumerate(saved.starts)
        ]
        return {
            "loaders": loaders,
            "first_epochs": [start.epoch for start in saved.starts],
            "consumed": saved.consumed,
            "earlier": list(saved.earlier),
            "ended": self.ended,
            "one_for_one": saved.one_for_one and not outlasts,
            "outlasts": outlasts,
            "partial": self.is_partial,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Round":
        cursors = [Cursor.from_state(loader) for loader in state["loaders"]]
        return cls(
            [_start(epoch, cursor) for epoch, cursor in zip(state["first_epochs"], cursors, strict=True)],
            state["consumed"],
            list(state["earlier"]),
            state["ended"] and bool(state["consumed"]),
            state["one_for_one"],
            outlasts_epoch=bool(state["earlier"]),
            trained=dict(enumerate(cursors)),
            splits={number: loader["splits"] for number, loader in enumerate(state["loaders"])},
            resumed=dict(enumerate(cursors)) if state["consumed"] or state["earlier"] else {},
        )
