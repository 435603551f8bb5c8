"""Following and resuming a training loader that the Trainer holds directly."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from datamodules.core.loader.lightning.fit_loop import FitLoop, is_fetching, restore
from datamodules.core.loader.lightning.trainer import calling_trainer
from datamodules.core.loader.lightning.wrapped import holds_directly
from datamodules.core.loader.state import Cursor
from datamodules.core.order.steps import AFTER_TRAINING

# The place in the data belongs to the run, not to a loader, which the Trainer may replace at every epoch.
_CURSORS: WeakKeyDictionary[Trainer, dict[int, Cursor]] = WeakKeyDictionary()


class Fit(FitLoop):
    """One of the training loaders that a Trainer holds directly."""

    def __init__(self, trainer: Trainer, slot: int) -> None:
        super().__init__(trainer)
        self._slot = slot

    @classmethod
    def of(cls, loader: Any) -> "Fit | None":
        """None unless the calling Trainer trains on `loader`."""
        trainer = calling_trainer()
        if trainer is None or (combined := trainer.fit_loop._combined_loader) is None or not holds_directly(trainer):
            return None
        return next((cls(trainer, slot) for slot, other in enumerate(combined.flattened) if other is loader), None)

    @property
    def fetching(self) -> bool:
        return is_fetching(self._trainer)

    @property
    def cycles(self) -> bool:
        """Whether a loader that is shorter than the others starts again."""
        return bool(self._combined._mode == "max_size_cycle")

    @property
    def is_repeated(self) -> bool:
        """Whether this very loader stands in another slot too, so that its passes cannot be told apart."""
        loaders = self._combined.flattened
        return sum(other is loaders[self._slot] for other in loaders) > 1

    def unloaded_state(self) -> dict[str, Any] | None:
        """This loader's state in the checkpoint, until it has been loaded."""
        loaders, states = self._combined.flattened, self._trainer.fit_loop._combined_loader_states_to_load
        stateful = [slot for slot, loader in enumerate(loaders) if hasattr(loader, "load_state_dict")]
        return states[stateful.index(self._slot)] if len(states) == len(stateful) else None

    def cursor(self) -> Cursor:
        """The run's place, less any batch that was fetched but not trained on."""
        restore(self._trainer)
        cursor = _CURSORS.get(self._trainer, {}).get(self._slot)
        if cursor is None or (cursor.step and not self._progress.total.ready):  # A Tuner's trial runs were undone.
            return Cursor(epoch=self._trainer.current_epoch)
        in_hand = self.taken > self._progress.current.processed
        if (
            in_hand
            and cursor.step
            and cursor.step == ((self.taken - 1) % cursor.steps + 1 if self.cycles else self.taken)
        ):
            return cursor.undone()
        return cursor

    def stretch_ended_epoch(self, was: int, length: int) -> None:
        """Make an epoch that ended after `was` batches count as ended under a loader of another `length` too."""
        if self.alone and self.taken == was:
            self._count(min([length, *(self._combined.limits or ())]) - was)

    def rejoin(self, step: int) -> None:
        """Make an epoch that the Trainer is beginning start at `step`.

        A checkpoint from the end of an epoch that `max_steps` or early stopping cut short has it start a new one.
        """
        if self.alone and not self.taken and step < self.steps:
            self.seat(step)

    @property
    def is_new(self) -> bool:
        """Whether the run has neither trained on this loader's slot nor come from a checkpoint."""
        return self._slot not in _CURSORS.get(self._trainer, {}) and self._trainer.ckpt_path is None

    def keep_saving(self) -> None:
        """`validate`, `test` and `predict` drop the training loaders, so a checkpoint after them would lack a place."""
        loop = self._trainer.fit_loop
        loop.on_save_checkpoint = partial(_save_with, loop, self._combined)

    def keep(self, cursor: Cursor) -> None:
        _CURSORS.setdefault(self._trainer, {})[self._slot] = cursor


def _close_skipped_epoch(trainer: Trainer) -> None:
    """If `on_train_batch_start` has returned -1, nothing of this epoch is left to resume."""
    current: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    if current.started < current.processed:
        current.started = current.completed = current.processed
        cursors = _CURSORS.get(trainer, {})
        cursors.update({slot: cursor._replace(steps=cursor.step) for slot, cursor in cursors.items()})


def _save_with(loop: Any, combined: Any) -> Any:
    _close_skipped_epoch(loop.trainer)
    FitLoop(loop.trainer).level_totals()
    held = loop._combined_loader
    loop._combined_loader = combined if held is None else held
    try:
        return type(loop).on_save_checkpoint(loop)
    finally:
        loop._combined_loader = held


def training_epoch() -> int:
    """The data epoch that the calling Trainer is in, for evaluation that follows a schedule."""
    trainer = calling_trainer()
    if trainer is None or trainer.state.fn != TrainerFn.FITTING:
        return AFTER_TRAINING
    return Fit(trainer, 0).cursor().epoch
