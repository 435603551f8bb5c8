"""Pictures that Python can already index, such as arrays or a torchvision dataset."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from datamodules.classification.module import ClassificationDataModule
from datamodules.core.holdout import holdout
from datamodules.core.schema import datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError
from datamodules.imaging.indexable import Indexable
from datamodules.imaging.source import ImageSource, Record

_HOLDOUT = 0.1


def _indexed(samples: Any) -> Indexable | None:
    source = samples if samples is None or isinstance(samples, Indexable) else Indexable(samples)
    if source is not None and source.labels is None:
        raise ConfigError("The targets are masks, and classification needs class indices")
    return source


_Samples = Annotated[Any, AfterValidator(_indexed)]


class _Part(ImageSource):
    def __init__(self, whole: Indexable, chosen: Any) -> None:
        assert whole.labels is not None
        self._whole, self._rows, self.labels = whole, np.flatnonzero(chosen), whole.labels[chosen]

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        return self._whole.name(self._rows.item(index))

    def read(self, record: int) -> Record:
        return self._whole.read(self._rows.item(record))


@datamodule
class IndexableDataModule(ClassificationDataModule):
    """The image folders' recipe, for `train=dataset` or `train=(pictures, labels)`."""

    data_dir: None = Field(default=None, description="Not used.")  # type: ignore[assignment]
    val_data_dir: None = Field(default=None, description="Not used.")
    train: _Samples = Field(description="Any indexable of (picture, class index), or a pair of sequences of them.")
    val: _Samples = Field(default=None, description="The same, to validate on. Null: a stratified holdout.")
    test: _Samples = Field(default=None, description="The same, to test and predict on.")

    @property
    def roots(self) -> list[Path]:
        return []

    def _given(self, name: str) -> Any:
        """A field's source, also if it was set after the module was made."""
        return self.remember(("given", name), lambda: _indexed(getattr(self, name)))

    @property
    def class_names(self) -> list[str]:
        given = [source for name in ("train", "val", "test") if (source := self._given(name)) is not None]
        count = max(int(source.labels.max(initial=-1)) + 1 for source in given)
        return list(given[0].classes) if len(given[0].classes) >= count else list(map(str, range(count)))

    def build_source(self, split: Split) -> ImageSource:
        train, val, test = map(self._given, ("train", "val", "test"))
        if split == "test" and test is None:
            raise ConfigError("There is no test data. Set test, or use stage=validate.")
        if split in ("test", "predict"):
            return next(source for source in (test, val, train) if source is not None)
        if val is not None and self.val_fraction:
            raise ConfigError("Set val or val_fraction, not both.")
        if val is not None:
            return val if split == "val" else train
        fraction = _HOLDOUT if self.val_fraction is None else self.val_fraction
        held = holdout(list(map(str, range(len(train)))), fraction, self.split_seed, train.labels)
        return _Part(train, held == (split == "val"))
