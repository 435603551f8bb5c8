"""Following and resuming a training loader that the Trainer reaches through a wrapper."""

import logging
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loops import fetchers, fit_loop
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.tuner.lr_finder import _LRCallback
from lightning.pytorch.utilities import combined_loader
from torch.utils.data import DataLoader

from datamodules.core.loader.lightning.fit_loop import FitLoop, is_fetching, is_ours, restore, takes_iterator
from datamodules.core.loader.lightning.trainer import callers, calling_trainer, trainer_on_stack
from datamodules.core.loader.lightning.wrappers import holds_iterator, is_one_shot
from datamodules.core.loader.passes import Passes, Round
from datamodules.core.loader.state import Cursor
from datamodules.errors import ConfigError

log = logging.getLogger("datamodules")
_WRAPPED: WeakKeyDictionary[Trainer, "WrappedFit"] = WeakKeyDictionary()
# Lightning saves no state for a wrapper, and has let go of the checkpoint before it asks for a loader. It does restore
# every key of a progress tracker, as an attribute. So the state of wrapped loaders travels under this key in one.
ROUND = "datamodules_round"


def cannot_resume(cause: str) -> ConfigError:
    return ConfigError(
        f"Cannot resume exactly: {cause}. Give the Trainer the loader itself and change batches in "
        "on_after_batch_transfer, or start a new run from the weights alone."
    )


def holds_directly(trainer: Trainer) -> bool:
    """Whether each training step takes one batch of each loader, with nothing in between."""
    loop, wrapped = trainer.fit_loop, _WRAPPED.get(trainer)
    if loop._combined_loader is None or takes_iterator(trainer):
        return False
    if hasattr(loop.epoch_progress.total, ROUND) or (wrapped is not None and wrapped.in_use):
        return False
    return all(
        is_ours(loader) or (isinstance(loader, DataLoader | list | range) and sized_len(loader) is not None)
        for loader in loop._combined_loader.flattened
    )


def refuse_resume_in_thread() -> None:
    """No checkpoint knows how far a wrapper's own thread had run ahead of training."""
    if trainer_on_stack() is not None or (trainer := calling_trainer()) is None:
        return
    if trainer.state.fn == TrainerFn.FITTING and trainer.ckpt_path is not None and not holds_directly(trainer):
        raise cannot_resume("the training loader is iterated on a thread of its wrapper's")


def refuse_resume_of_early_pass() -> None:
    """A pass that began outside the Trainer's fetching could not know of the checkpoint."""
    if (trainer := trainer_on_stack()) is not None and trainer.ckpt_path is not None and is_fetching(trainer):
        raise cannot_resume("the wrapper took a batch before the Trainer began to iterate it")


class WrappedFit(FitLoop):
    """A Trainer that reaches our loaders through a wrapper, or whose `training_step` takes the iterator."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._round: Round | None = None
        self._iteration: object = None
        """Lightning's object for its latest call of `iter`."""
        self._wrappers: object = None
        """Its `CombinedLoader` at that time. It makes another when it reloads."""
        self._saved: dict[str, Any] | None = None
        """The checkpoint's round, until training starts."""
        self._replaying = self._replayed = self._has_stepped = False

    @classmethod
    def _of(cls, trainer: Trainer) -> "WrappedFit":
        callbacks = list(trainer.callbacks)  # type: ignore[attr-defined]
        if not any(isinstance(callback, _FollowWrappers) for callback in callbacks):
            # First, so that it has seen a step before a checkpoint is saved. But the Tuner looks for its own there.
            callbacks.insert(any(isinstance(first, _LRCallback) for first in callbacks[:1]), _FollowWrappers())
            trainer.callbacks = callbacks  # type: ignore[attr-defined]  # A new list, since a hook may be running.
        return _WRAPPED.setdefault(trainer, cls(trainer))

    @classmethod
    def fetching(cls) -> "WrappedFit | None":
        """None unless the calling Trainer is fetching a training batch."""
        trainer = calling_trainer()
        return cls._of(trainer) if trainer is not None and is_fetching(trainer) else None

    @classmethod
    def watch_resume(cls) -> list[dict[str, Any]]:
        """If the calling Trainer resumes, be there when training starts. Returns its wrapped loaders' states."""
        trainer = trainer_on_stack()
        if trainer is None or trainer.state.fn != TrainerFn.FITTING or trainer.ckpt_path is None:
            return []
        saved = cls._of(trainer)._saved or getattr(trainer.fit_loop.epoch_progress.total, ROUND, None)
        return saved["loaders"] if saved else []

    @property
    def in_use(self) -> bool:
        return self._round is not None

    @property
    def _one_shot(self) -> bool:
        return any(map(is_one_shot, self._combined.flattened))

    @property
    def _by_hand(self) -> bool:
        return isinstance(self._fetcher, fetchers._DataLoaderIterDataFetcher)

    def _current_iteration(self) -> object:
        if self._one_shot and not self._by_hand:
            return self._combined
        for frame in callers(combined_loader.__name__):  # A prefetcher takes a batch within `iter`.
            if frame.f_code.co_name == "__iter__" and frame.f_locals.get("self") is self._combined:
                return frame.f_locals["iterator"]
        return self._combined._iterator

    def _note_iteration(self) -> bool:
        """Whether the Trainer has called `iter` since this was last asked."""
        before, self._iteration, self._wrappers = self._iteration, self._current_iteration(), self._combined
        return self._iteration is not before and not self._replaying

    def _take_checkpoint(self) -> bool:
        if (saved := vars(self._trainer.fit_loop.epoch_progress.total).pop(ROUND, None)) is not None:
            self._saved, self._round, self._replayed = saved, Round.from_state(saved), False
            self._note_iteration()
        return saved is not None

    def _current_round(self, *, for_new_pass: bool = False) -> Round:
        assert self._round is not None
        last, reloaded = self._round, self._wrappers is not self._combined
        if self._note_iteration():
            if reloaded or (for_new_pass and not last.outlasts_epoch):
                self._round = last.following()
                self._round.starts_afresh = not reloaded and (last.starts_afresh or last.has_open_pass)
            else:
                last.go_on()
        self._round.outlasts_epoch |= self._one_shot and not self._trainer.reload_dataloaders_every_n_epochs
        return self._round

    def join(self, module: Passes, loaded: Cursor | None) -> tuple[Round, int]:
        """The round that a new pass is in, and the module's number there. `loaded` is the loader's own saved state."""
        self._take_checkpoint()
        if self._has_stepped and self._saved is None and not self._progress.total.ready:
            self._round, self._has_stepped = None, False  # A Tuner's trial runs were undone.
        if self._round is None:
            self._round = self._first_round(loaded)
            self._note_iteration()
        current = self._current_round(for_new_pass=True)
        return current, current.number(module, self._trainer.fit_loop.epoch_progress.current.processed)

    def _first_round(self, loaded: Cursor | None) -> Round:
        """That of a new run, or of a checkpoint that has no round."""
        done = self._progress.current.processed
        if loaded is not None and loaded.mid_epoch and self._fetcher.length is not None and self.alone:
            return Round([Cursor(loaded.epoch, seed=loaded.seed)], loaded.step, resumed={0: loaded})
        if self._trainer.fit_loop.is_resuming and done and not self._progress.is_last_batch:
            raise cannot_resume("the checkpoint is from the middle of an epoch, and lacks the wrapped loader's place")
        starts = [] if loaded is None else [Cursor(loaded.next_epoch(), seed=loaded.seed)]
        return Round(starts, done if self._fetcher.fetched else 0)

    def keep(self, current: Round, number: int, cursor: Cursor) -> None:
        """Note a batch that a pass of the round `current` is about to give."""
        if current is not self._round:
            if self._round is not None:
                self._round.is_partial = True
            return
        if self._note_iteration():
            current.go_on()
        current.keep(number, cursor)
        current.one_for_one = (
            current.one_for_one
            and (number, cursor.epoch, cursor.step) == (0, current.starts[0].epoch, self._fetcher.fetched + 1)
            and self.alone
            and not self._one_shot
            and (cursor.step > 1 or sized_len(self._combined.flattened[0]) == cursor.steps)
        )

    def require_replay(self) -> None:
        """Refuse to start a round again if its first batch would go straight to training."""
        before_training = any(frame.f_code.co_name == "setup_data" for frame in callers(fit_loop.__name__))
        if not (self._replayed or before_training) and (self._fetcher.length is not None or self._by_hand):
            raise cannot_resume("the wrapper changes the number of batches, and was built before the run began")

    def epoch_starts(self) -> None:
        """Keep Lightning from calling `iter` again on a generator that it has prefetched from, which loses a batch."""
        if self._round is not None and self._one_shot and getattr(self._fetcher, "batches", None):
            self._trainer.fit_loop._resuming_from_checkpoint = True

    def step_ended(self) -> None:
        if self._round is not None:
            self.level_totals()
            current, self._has_stepped = self._current_round(), True
            current.consumed = self._fetcher.fetched if self._by_hand else current.consumed + 1
            current.trained, current.ended = dict(current.delivered), self._fetcher.done

    def epoch_ended(self) -> None:
        if self._round is not None:
            self._round.ended |= self._fetcher.done or self._progress.is_last_batch

    def save(self, checkpoint: dict[str, Any]) -> None:
        if self._round is not None:
            wrappers: Any = self._wrappers
            is_kept = self._trainer.reload_dataloaders_every_n_epochs != 1
            state = self._saved or self._round.to_state(
                may_go_on=is_kept and any(map(holds_iterator, wrappers.flattened))
            )
            checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"][ROUND] = state

    def training_starts(self) -> None:
        """Bring the wrapper and the Trainer's counters to the checkpoint's place."""
        loop, fetched_early = self._trainer.fit_loop, bool(self._fetcher.fetched) or self.in_use
        if self._take_checkpoint() and fetched_early:  # As by `estimated_stepping_batches`, before the restore.
            self._fetch_again()
        restore(self._trainer)
        if loop.restarted_mid_epoch and loop.epoch_progress.current.ready == loop.epoch_progress.current.processed:
            # After an epoch's last batch, Lightning moves on to the next epoch but would never count it as begun.
            loop.reset_restart_stage()
        saved, self._saved = self._saved, None
        if saved is None:
            if self._combined_were_cut_short:
                self.restart_mid_epoch()
            return
        if saved["partial"]:
            raise cannot_resume("one wrapper keeps its iterator from epoch to epoch, and another does not")
        if saved["outlasts"] and self._trainer.reload_dataloaders_every_n_epochs > 1:
            raise cannot_resume("the wrapper keeps its iterator between reloads, whose count Lightning does not save")
        if replays := bool(saved["consumed"] or saved["earlier"]) and not saved["one_for_one"]:
            self._replay(saved["earlier"], saved["consumed"])
        if saved["ended"]:
            self._close_epoch(is_spent=replays and self._iteration is not self._combined)
        elif saved["consumed"]:
            self.restart_mid_epoch()
            if saved["one_for_one"] and self.taken >= self.steps:
                self.reopen_epoch()

    @property
    def _combined_were_cut_short(self) -> bool:
        """Only the Trainer's count has the place of several loaders. One alone rejoins its epoch by itself."""
        several = holds_directly(self._trainer) and not self.alone and any(map(is_ours, self._combined.flattened))
        resumes = self._trainer.fit_loop.is_resuming and not self._trainer.fit_loop.epoch_loop.restarting
        return several and resumes and 0 < self.taken < self.steps and not self._progress.is_last_batch

    def _fetch_again(self) -> None:
        loop = self._trainer.fit_loop
        if self._one_shot and not loop._data_source.is_module():
            raise cannot_resume("a batch was taken from the training iterator before the checkpoint was loaded")
        setattr(loop.epoch_progress.total, ROUND, self._saved)
        loop._combined_loader = None
        loop.setup_data()
        self._take_checkpoint()

    def _replay(self, earlier: list[int], count: int) -> None:
        """Discard the batches that were trained on."""
        if any(hasattr(type(loader), "load_state_dict") and not is_ours(loader) for loader in self._combined.flattened):
            raise cannot_resume("the wrapper has a state of its own, and is not one batch for one")
        log.warning(
            "Reading %d batches again, to bring the training loader's wrapper to the checkpoint.", sum(earlier, count)
        )
        fetcher, self._replayed = self._fetcher, True
        fetched, self._replaying = fetcher.fetched, True
        for number, batches in enumerate([*earlier, count]):
            if number:
                iter(fetcher)
            ahead = getattr(fetcher, "batches", [])
            for _ in range(batches):
                with suppress(StopIteration):
                    ahead.append(fetchers._DataFetcher.__next__(fetcher))
                del ahead[:1]
        self._note_iteration()
        self._replaying = False
        fetcher.fetched, fetcher.done = fetched, False  # Lightning adds its own count of steps to this.
        if self._by_hand:
            fetcher.fetched += count - self._progress.current.processed

    def _close_epoch(self, *, is_spent: bool) -> None:
        """Lightning knows a finished epoch by its count of batches, which a wrapper need not reach."""
        loop = self._trainer.fit_loop.epoch_loop
        if loop.restarted_on_train_batch_end:
            if self._progress.current.processed < self.steps:
                self._progress.increment_completed()
                self._progress.reset_on_run()
                loop.reset_restart_stage()
        elif loop.restarting:
            self._fetcher.done, self._fetcher.batches = True, []
            return
        if is_spent:  # Lightning begins the first epoch of a resumed run without calling `iter`.
            iter(self._fetcher)


class _FollowWrappers(Callback):
    """Tells a Trainer's `WrappedFit` how training goes. A loader adds it when it finds itself wrapped, or resumed."""

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        WrappedFit._of(trainer).training_starts()

    def on_train_epoch_start(self, trainer: Trainer, model: LightningModule) -> None:
        WrappedFit._of(trainer).epoch_starts()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        WrappedFit._of(trainer).step_ended()

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        WrappedFit._of(trainer).epoch_ended()

    def on_save_checkpoint(self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        WrappedFit._of(trainer).save(checkpoint)
