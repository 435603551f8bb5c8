"""The training loader: where each pass starts, and how far training has come."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from torch.utils.data import get_worker_info

from datamodules.core.loader.agreement import Meeting, View, agreed_seed, post_seed, posted_seed
from datamodules.core.loader.base import Loader, whole_number
from datamodules.core.loader.lightning import (
    Fit,
    WrappedFit,
    calling_trainer,
    refuse_resume_in_thread,
    refuse_resume_of_early_pass,
)
from datamodules.core.loader.placement import Placement, distributed
from datamodules.core.loader.spec import LoaderSpec
from datamodules.core.loader.state import Cursor, OrderFingerprint
from datamodules.core.model_inputs import MODEL_INPUTS
from datamodules.core.order.rng import key
from datamodules.core.order.steps import Order
from datamodules.errors import ConfigError

__all__ = ["Loader", "TrainingLoader"]
_MOST_PRELOADED = 16  # By a wrapper's constructor. Later batches are spared a look at the call stack.


class TrainingLoader(Loader):
    """A loader whose every pass is a new epoch, and which resumes in the middle of one."""

    follows_trainer = True

    def __init__(self, spec: LoaderSpec) -> None:
        self._seed = spec.run_seed()
        if distributed():  # Before the files are listed, which takes each rank its own time.
            post_seed(self._seed)
        super().__init__(spec)
        self._cursor = Cursor()
        self._tentative: dict[object, Cursor] = {}
        """This loader's own among `Passes.tentative`."""
        self._steered = False
        """Whether `set_epoch` or `load_state_dict` has parted this loader's count of epochs from its module's."""
        self._resuming = self._epoch_is_set = self._agreed = False
        WrappedFit.watch_resume()

    def __iter__(self) -> Iterator[Any]:
        # A generator does nothing before its first `next`: Lightning calls `iter` before it has restored its progress.
        placement = self._placement()
        if (fit := Fit.of(self)) is not None and fit.fetching:
            yield from self._pass_in_fit(placement, fit)
        elif (wrapped := WrappedFit.fetching()) is not None:
            yield from self._pass_in_wrapper(placement, wrapped)
        else:
            yield from self._pass_in_loop(placement)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch `epoch`, in a loop without a Trainer. Otherwise epochs count up by themselves."""
        epoch, (last, resuming) = whole_number("epoch", epoch), self._last(self._placement())
        self._resuming = resuming and last.epoch == epoch
        self._cursor = last if self._resuming else Cursor(epoch, seed=last.seed)
        self._steered = self._epoch_is_set = True

    def state_dict(self) -> dict[str, Any]:
        """What training has consumed; prefetched batches do not count. It is the same on every rank."""
        if (fit := Fit.of(self)) is not None:
            cursor = fit.cursor()
        else:
            cursor = next(reversed(self._tentative.values()), None) or self._last(self._placement())[0]
            if not cursor.position:  # A loop that stopped after one batch looks the same as one not yet begun.
                cursor = cursor._replace(layout=self._layout(self._order(self._placement())))
        state = (cursor._replace(seed=self._seed) if cursor.seed is None else cursor).to_state()
        return state | {"splits": self._spec.saved_splits(), MODEL_INPUTS: self._spec.recorded_inputs()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`, with any ranks, workers, backend or batch size."""
        if "loader" in state:  # The module's.
            state = {"splits": state.get("splits")} | state["loader"]
        cursor = Cursor.from_state(state)
        self._take_splits(state, training=True)
        order, fit = self._order(self._placement()), Fit.of(self)
        if fit is not None:
            fit.keep(cursor)
            cursor = fit.cursor()
        if cursor.mid_epoch:
            if fit is not None and fit.is_repeated:
                raise cursor.refusal("the Trainer holds one loader twice", "Give each place a loader of its own")
            self._rest(cursor, order, may_regroup=fit is None or fit.alone)
            if fit is not None and not cursor.falls_on(order):
                fit.reopen_epoch()
        elif fit is not None and cursor.step:
            fit.stretch_ended_epoch(cursor.step, len(order))
        elif fit is None and not cursor.position:
            cursor.require(self._layout(order))
        if fit is not None:
            fit.keep(cursor)
        self._cursor = cursor
        self._tentative.clear()
        self._steered, self._resuming, self._epoch_is_set = True, True, False

    # The three ways in which a loader is iterated.

    def _pass_in_fit(self, placement: Placement, fit: Fit) -> Iterator[Any]:
        """A Trainer holds this very loader. Its count of batches rules, since only it knows which were trained on."""
        fit.keep_saving()
        last, order = fit.cursor(), self._order(placement)
        if fit.is_new and (loaded := self._last(placement))[1] and loaded[0].layout is not None:
            last, self._resuming = loaded  # The user's own `load_state_dict`, before `fit`.
            if last.mid_epoch and not fit.alone:
                raise last.refusal("the Trainer has other loaders, and no checkpoint", "Pass ckpt_path")
        resuming, self._resuming = self._resuming and last.mid_epoch, False
        if regrouped := resuming and not last.falls_on(order):
            order, first = self._rest(last, order)
            fit.seat(first)
        elif resuming:
            fit.rejoin(last.step)
        if fit.taken >= (fit.steps if fit.cycles else min(fit.steps, len(order))):
            return
        if (first := fit.taken % len(order)) and not regrouped:
            last.require(self._layout(order))
        epoch = last.epoch if first or regrouped else last.next_epoch()
        start = self._start(order, epoch, first, self._seed_in_fit(last, order))

        def keep(cursor: Cursor) -> None:
            self._keep(placement, cursor)
            fit.keep(cursor)

        start = start._replace(steps=int(min(len(order), fit.steps)))
        yield from self._batches(placement, order, start, keep, repeat=fit.overfits)

    def _pass_in_wrapper(self, placement: Placement, fit: WrappedFit) -> Iterator[Any]:
        """A Trainer iterates something that iterates this loader, or hands its iterator to `training_step`."""
        current, number = fit.join(self._spec.passes, self._cursor if self._resuming else None)
        self._resuming = False
        if (saved := current.splits.get(number)) is not None and number not in current.delivered:
            self._spec.continue_splits(saved, True)
        order, last, first = self._order(placement), current.last(number), 0
        epoch = last.next_epoch()
        if (resumed := current.resumed.pop(number, None)) is not None and current.one_for_one:
            order, first = self._rest(resumed, order)
            current.keep(number, resumed)
            fit.seat(first)
        elif resumed is not None:
            fit.require_replay()
            resumed.require(self._layout(order))
        start = self._start(order, epoch, first, self._seed_in_fit(last, order))
        current.starts[number] = current.starts[number]._replace(seed=start.seed)
        current.splits[number] = self._spec.saved_splits()

        def keep(cursor: Cursor) -> None:
            self._keep(placement, cursor)
            fit.keep(current, number, cursor)

        yield from self._batches(placement, order, start, keep, repeat=fit.overfits)

    def _pass_in_loop(self, placement: Placement) -> Iterator[Any]:
        """A loop of the user's."""
        refuse_resume_in_thread()
        if get_worker_info() is not None and not self._epoch_is_set:
            raise ConfigError(
                "A DataLoader's worker has a copy of this loader, so every pass would be the same epoch. Iterate the "
                "loader itself, which has its own workers, or call set_epoch before each pass."
            )
        order, (last, resuming) = self._order(placement), self._last(placement)
        epoch, first = last.next_epoch(), 0
        if resuming and last.mid_epoch:
            epoch, (order, first) = last.epoch, self._rest(last, order)
        elif resuming and self._epoch_is_set and last.step:  # The loop asks for more of an epoch that had ended.
            self._resuming = False
            return
        # A callback's pass may happen on one rank alone, so it must not wait for the others.
        together = distributed() and "rank" not in self._chosen and calling_trainer() is None
        seed = last.seed if self._spec.shuffle_seed is None else self._seed
        if seed is None:
            seed = posted_seed(self._seed) if together else self._seed
        start = self._start(order, epoch, first, seed)
        yield from self._count_once_sure(placement, order, start, together=together)

    def _count_once_sure(self, placement: Placement, order: Order, start: Cursor, *, together: bool) -> Iterator[Any]:
        """The pass counts once it is asked for a second batch, on all ranks if they read `together`."""
        assert start.layout is not None and start.seed is not None
        name, reached, counts, meeting = object(), start, False, None
        tentative = self._tentative, self._spec.passes.tentative

        def keep(cursor: Cursor) -> None:
            nonlocal reached
            reached = cursor
            if cursor.step - start.step <= _MOST_PRELOADED:
                refuse_resume_of_early_pass()
            if counts:
                self._keep(placement, cursor)
            else:
                for cursors in tentative:
                    cursors[name] = cursor

        batches = self._batches(placement, order, start, keep)
        try:
            yield from islice(batches, 1)
            if together:
                meeting = Meeting(View.of(len(self._source), start.layout, start.seed, start.epoch))
            while meeting is not None and not meeting.all_came():
                if (batch := next(batches, None)) is None:
                    return
                yield batch
            counts, self._resuming = True, False
            self._keep(placement, reached)
            yield from batches
        finally:
            batches.close()
            for cursors in tentative:
                cursors.pop(name, None)
            if meeting is not None:
                meeting.leave()

    # What they share.

    def _batches(
        self, placement: Placement, order: Order, start: Cursor, keep: Callable[[Cursor], None], *, repeat: bool = False
    ) -> Generator[Any, None, None]:
        """The batches from `start` on. `keep` is told of each before it is given. With `repeat`, those of epoch 0."""
        assert start.seed is not None
        if start.step >= len(order):
            return
        seed = key(start.seed, placement.rank) if self._spec.duplicate_act_worker_data else start.seed
        epoch, before = 0 if repeat else start.epoch, start.position
        jobs = self._engine_for(placement).run(order, seed, epoch, start.step, look_ahead=not repeat)
        with closing(jobs):
            for step, job in enumerate(jobs, start.step + 1):
                self._report(job.skipped)
                position = order.position(step)
                keep(Cursor(start.epoch, step, start.steps, start.seed, start.layout, position, before))
                before = position
                yield job.batch()

    def _start(self, order: Order, epoch: int, first: int, seed: int) -> Cursor:
        return Cursor(epoch, first, len(order), seed, self._layout(order), order.position(first))

    def _rest(self, last: Cursor, order: Order, *, may_regroup: bool = True) -> tuple[Order, int]:
        """The order and the first step that finish the epoch of `last`."""
        layout = self._layout(order)
        last.require(layout, any_batch=may_regroup)
        if last.falls_on(order):
            return order, last.step
        if not may_regroup or (not order.drop_last and order.sampler.length - last.position < order.ranks):
            raise last.refusal("this number of ranks cannot divide what is left of it", "Use the same number of ranks")
        rest = order.resumed_at(last.position)
        return rest, rest.first

    def _last(self, placement: Placement) -> tuple[Cursor, bool]:
        """Where a loop without a Trainer stands, and whether that was loaded from a checkpoint."""
        passes = self._spec.passes
        if self._steered:
            return self._cursor, self._resuming
        if passes.loaded is not None:
            return passes.loaded, True
        return passes.cursors.get((placement.rank, placement.ranks), self._cursor), False

    def _keep(self, placement: Placement, cursor: Cursor) -> None:
        self._cursor = cursor
        self._tentative.clear()
        self._spec.passes.keep((placement.rank, placement.ranks), cursor)

    def _seed_in_fit(self, last: Cursor, order: Order) -> int:
        trainer = calling_trainer()
        several = trainer is not None and trainer.world_size > 1 and distributed()
        if several and "rank" not in self._chosen and not self._agreed:
            self._seed, self._agreed = agreed_seed(View.of(len(self._source), self._layout(order), self._seed)), True
        return self._seed if last.seed is None or self._spec.shuffle_seed is not None else last.seed

    def _layout(self, order: Order) -> OrderFingerprint:
        source, sampling = self._source, key(repr(order.sampler), order.drop_last, str(self._spec.shuffle_seed))
        return OrderFingerprint(order.global_batch, source.fingerprint, f"{sampling:x}", source.label_fingerprint)

    def _follow_checkpoint(self) -> None:
        if (fit := Fit.of(self)) is not None and (state := fit.unloaded_state()) is not None:
            self._take_splits(state, training=True)
        elif len(states := WrappedFit.watch_resume()) == 1:
            self._take_splits(states[0], training=True)
