"""How far training has come through the data: the loader's whole state, and the rules for going on from it."""

from typing import Any, NamedTuple

from datamodules.core.order.blend import Schedule
from datamodules.core.order.steps import Order
from datamodules.errors import ConfigError

STATE_VERSION = 2


class OrderFingerprint(NamedTuple):
    """All that gives a step number its meaning, besides the seed and the epoch."""

    global_batch: int
    data: str
    """The source's fingerprint."""
    sampling: str
    """A hash of the settings that shape the order."""
    labels: str | None = None
    """The source's label fingerprint. Version 1 has none."""
    mixture: str | None = None
    """A mixture's `Schedule`. Its weights and its choice of sources may change at any step."""


class Cursor(NamedTuple):
    """`step` batches of `epoch` have been consumed, which are `position` samples, of the pass's `steps`."""

    epoch: int = 0
    step: int = 0
    steps: int = 0
    seed: int | None = None
    layout: OrderFingerprint | None = None
    position: int = 0
    before: int = 0
    """The position before the last of those batches."""

    @property
    def mid_epoch(self) -> bool:
        return self.position > 0 and self.step < self.steps

    def next_epoch(self) -> int:
        """The epoch of a pass that starts from the beginning."""
        return self.epoch + (self.position > 0)

    def undone(self) -> "Cursor":
        """Without the last batch."""
        return self._replace(step=self.step - 1, position=self.before)

    def falls_on(self, order: Order) -> bool:
        """Whether `order` has this very step boundary, as it does unless the batch size or the ranks have changed."""
        same_batch = self.layout is None or self.layout.global_batch == order.global_batch
        return same_batch and order.position(self.step) == self.position

    def require(self, layout: OrderFingerprint, *, any_batch: bool = False) -> None:
        """Refuse to finish this epoch under another layout, which would repeat some samples and lose others."""
        if self.layout is None:
            return
        if self.layout.labels is None:
            layout = layout._replace(labels=None)
        if not self.position:  # Nothing has been trained on in this epoch, so its order may change.
            layout = layout._replace(sampling=self.layout.sampling)
        if any_batch or not self.position:
            layout = layout._replace(global_batch=self.layout.global_batch)
        if self.layout.mixture and layout.mixture:
            old, new = map(Schedule.from_text, (self.layout.mixture, layout.mixture))
            if new.identities != old.identities and new.has_data_of(old):
                layout = layout._replace(data=self.layout.data, labels=self.layout.labels)
            layout = layout._replace(mixture=self.layout.mixture)
        if self.layout == layout:
            return
        if self.layout.data != layout.data:
            cause, remedy = "the training data has changed since", "Restore the data"
        elif self.layout.labels != layout.labels:
            cause, remedy = "the training data's labels, their mapping or its tokens have changed since", "Restore them"
        elif self.layout.global_batch != layout.global_batch:
            cause = f"the global batch was {self.layout.global_batch} and is now {layout.global_batch}"
            remedy = f"Set global_batch_size={self.layout.global_batch}"
        else:
            cause = (
                "a setting that shapes the order (shuffle, shuffle_seed, drop_last, sampling, partitions or the global "
                "batch under them) has changed since"
            )
            remedy = "Restore the setting"
        raise self.refusal(cause, remedy)

    def refusal(self, cause: str, remedy: str) -> ConfigError:
        return ConfigError(
            f"Cannot resume exactly: the checkpoint is from step {self.step} of an epoch, and {cause}. "
            f"{remedy}, resume from a checkpoint saved at an epoch's end, or start a new run from the weights alone."
        )

    def to_state(self) -> dict[str, Any]:
        """Primitives only, so that checkpoints load with `weights_only=True`."""
        layout = None if self.layout is None else self.layout._asdict()
        return {"version": STATE_VERSION, **self._asdict(), "layout": layout}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Cursor":
        if "version" not in state or "layout" not in state:
            raise ConfigError("This loader state was not saved by datamodules. Start a new run from the weights alone.")
        if state["version"] not in (1, STATE_VERSION):
            raise ConfigError(
                f"This loader state has version {state['version']}, and this release reads up to {STATE_VERSION}. "
                "Upgrade datamodules."
            )
        layout = state["layout"] and OrderFingerprint(**state["layout"])
        step, position = state["step"], state["position"]
        if "before" in state:
            before = state["before"]
        else:  # Version 1, whose steps all began at multiples of the global batch.
            position, before = (position, (step - 1) * layout.global_batch) if step and layout else (0, 0)
        return cls(state["epoch"], step, state["steps"], state["seed"], layout, position, before)
