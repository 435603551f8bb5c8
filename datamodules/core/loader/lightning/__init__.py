"""A loader's view of the Trainer that uses it. All that rests on Lightning's private state is in this package."""

from datamodules.core.loader.lightning.checkpoint import unloaded_states
from datamodules.core.loader.lightning.fit import Fit, training_epoch
from datamodules.core.loader.lightning.trainer import calling_trainer, tuned_batch_field
from datamodules.core.loader.lightning.wrapped import (
    WrappedFit,
    refuse_resume_in_thread,
    refuse_resume_of_early_pass,
)

__all__ = [
    "Fit",
    "WrappedFit",
    "calling_trainer",
    "refuse_resume_in_thread",
    "refuse_resume_of_early_pass",
    "training_epoch",
    "tuned_batch_field",
    "unloaded_states",
]
