"""The loaders' states in the checkpoint that a Trainer was given."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from datamodules.core.loader.lightning.trainer import calling_trainer
from datamodules.core.loader.lightning.wrapped import ROUND, WrappedFit
from datamodules.core.model_inputs import read_checkpoint
from datamodules.core.storage import storage
from datamodules.errors import DataError

_READ_FROM_FILE: WeakKeyDictionary[Trainer, tuple[object, list[dict[str, Any]]]] = WeakKeyDictionary()


def unloaded_states() -> list[dict[str, Any]]:
    """The training loaders' states in the calling Trainer's checkpoint, unless loaders have been given them."""
    if (trainer := calling_trainer()) is None or trainer.ckpt_path is None:
        return []
    if trainer.state.fn == TrainerFn.FITTING:
        return WrappedFit.watch_resume() or trainer.fit_loop._combined_loader_states_to_load
    # Outside `fit`, Lightning drops them. They alone give the holdout of a checkpoint without a DataModule's state.
    version = str(trainer.ckpt_path), storage.version([trainer.ckpt_path])
    if trainer not in _READ_FROM_FILE or _READ_FROM_FILE[trainer][0] != version:
        states = []
        with suppress(DataError, KeyError):  # Not one local file, or weights alone.
            loop = read_checkpoint(Path(trainer.ckpt_path))["loops"]["fit_loop"]
            wrapped = loop["epoch_progress"]["total"].get(ROUND)
            states = wrapped["loaders"] if wrapped else loop["state_dict"]["combined_loader"]
        _READ_FROM_FILE[trainer] = version, states
    return _READ_FROM_FILE[trainer][1]
