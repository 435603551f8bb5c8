"""What the training loop has counted and loaded."""

from typing import Any
from weakref import ref

from lightning.pytorch import Trainer
from lightning.pytorch.loops import fetchers
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from datamodules.core.loader.lightning.trainer import callers


def restore(trainer: Trainer) -> None:
    """Load what Lightning left unloaded: it skips loaders' states at an epoch's end, or if it built them early."""
    loop = trainer.fit_loop
    if loop._combined_loader is not None and (states := loop._combined_loader_states_to_load):
        loop._combined_loader_states_to_load = []
        loop._combined_loader._load_state_dicts(states)


def is_ours(loader: object) -> bool:
    return hasattr(type(loader), "follows_trainer")


def takes_iterator(trainer: Trainer) -> bool:
    return is_param_in_hook_signature(trainer.lightning_module.training_step, "dataloader_iter", explicit=True)


def is_fetching(trainer: Trainer) -> bool:
    """Whether the training loop itself wants a batch, and not validation or a callback that takes a look."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and any(frame.f_locals.get("self") is fetcher for frame in callers(fetchers.__name__))


class FitLoop:
    """A Trainer's count of training batches."""

    def __init__(self, trainer: Trainer) -> None:
        self._reference = ref(trainer)

    @property
    def _trainer(self) -> Any:
        return self._reference()

    @property
    def _progress(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    @property
    def _combined(self) -> Any:
        return self._trainer.fit_loop._combined_loader

    @property
    def _fetcher(self) -> Any:
        return self._trainer.fit_loop._data_fetcher

    @property
    def alone(self) -> bool:
        return len(self._combined.flattened) == 1

    @property
    def overfits(self) -> bool:
        return bool(self._trainer.overfit_batches)

    @property
    def taken(self) -> int:
        """Batches that the Trainer counts as behind it in this epoch."""
        return int(self._progress.current.ready)

    @property
    def steps(self) -> float:
        """Batches that the Trainer takes in an epoch."""
        return float(self._trainer.num_training_batches)

    def seat(self, step: int) -> None:
        """Make the Trainer count the batch that it is fetching as number `step` of the epoch."""
        self._fetcher.fetched = step
        if not takes_iterator(self._trainer):
            self._count(step - self.taken)

    def reopen_epoch(self) -> None:
        """Keep the Trainer from taking a count of smaller batches for a finished epoch, until `seat` corrects it."""
        self._count(-self._progress.current.processed)

    def restart_mid_epoch(self) -> None:
        """After `max_steps` or early stopping, Lightning would begin a new epoch, with new loaders."""
        loop = self._trainer.fit_loop
        loop._last_train_dl_reload_epoch = self._trainer.current_epoch
        if not loop.epoch_loop.restarting:
            loop.epoch_loop._restarting = True
            loop.epoch_loop.update_restart_stage()

    def level_totals(self) -> None:
        """Lightning tells where a checkpoint was saved by how its totals of begun and finished batches differ.

        A step that raised or was skipped stays in that difference for the rest of the run, and of those that resume
        it. Each later checkpoint from a batch's end would then have its last batch trained on again.
        """
        total, current = self._progress.total, self._progress.current
        for counter in ("started", "processed", "completed"):
            setattr(total, counter, total.ready - current.ready + getattr(current, counter))

    def _count(self, extra: int) -> None:
        current = self._progress.current
        for counter in ("ready", "started", "processed", "completed"):
            setattr(current, counter, getattr(current, counter) + extra)
