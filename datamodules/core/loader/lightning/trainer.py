"""Finding the Trainer that is using a loader."""

import inspect
import threading
from collections.abc import Iterator
from types import FrameType
from weakref import WeakSet

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.tuner import batch_size_scaling

_SEEN: WeakSet[Trainer] = WeakSet()


def callers(module: str) -> Iterator[FrameType]:
    """The frames of the current call stack whose code is in `module`, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back


def trainer_on_stack() -> Trainer | None:
    owners = (frame.f_locals.get("self") for frame in callers(Trainer.__module__))
    return next((owner for owner in owners if isinstance(owner, Trainer)), None)


def calling_trainer() -> Trainer | None:
    """The Trainer whose method is running.

    Lightning tells a loader nothing. `datamodule.trainer` is unset for a loader passed straight to `fit`, and stale
    once a run has ended; the call stack is right in both cases. A wrapper's own thread has no Trainer on its stack.
    """
    if (trainer := trainer_on_stack()) is not None:
        _SEEN.add(trainer)
        return trainer
    if threading.current_thread() is threading.main_thread():
        return None
    return next((trainer for trainer in _SEEN if trainer.state.status == TrainerStatus.RUNNING), None)


def tuned_batch_field() -> str | None:
    """The field that the Tuner is scaling, if it is the caller."""
    names = (frame.f_locals.get("batch_arg_name") for frame in callers(batch_size_scaling.__name__))
    return next(filter(None, names), None)
