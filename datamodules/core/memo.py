"""What a DataModule has found out about its data."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from datamodules.core.splits.saved import SavedSplits
from datamodules.core.storage.access import Handover

T = TypeVar("T")


@dataclass
class Continued:
    """The splits of the checkpoint that a module continues. Its snapshots and loaders share this."""

    splits: SavedSplits | None = None
    revision: int = 0
    """Counts the times that those differed from the splits in use."""
    lost_holdout: bool = False
    """The checkpoint is of version 1 and no rules give its training data, so there is nothing safe to validate on."""
    tried: dict[SavedSplits, bool] = field(default_factory=dict)
    """`lost_holdout` for each such checkpoint, since finding it lists the files twice."""


class Memo:
    """Results by name, for one set of settings. A checkpoint with other splits empties it."""

    def __init__(self, continued: Continued) -> None:
        self.continued = continued
        continued.lost_holdout, continued.tried = False, {}  # They were found under other settings, or other files.
        self._results: dict[Hashable, Any] = {}
        self._revision = continued.revision
        self._handover = Handover()

    @property
    def results(self) -> dict[Hashable, Any]:
        if self._revision != self.continued.revision:
            self._results, self._revision = {}, self.continued.revision
        return self._results

    def get(self, name: Hashable, find: Callable[[], T]) -> T:
        if name not in (results := self.results):
            results[name] = find()
        return results[name]
