"""A mixture of text or conversations, as one module for each of its sources."""

from functools import reduce
from itertools import permutations
from pathlib import Path
from typing import Any, Self

import numpy as np

from datamodules.core.manifest.roots import as_list, matching
from datamodules.core.memo import Memo
from datamodules.core.mixing import MixtureEntry, weighted
from datamodules.core.schema import datamodule, rebuilt
from datamodules.core.source import Source, Split
from datamodules.core.splits.overlap import OverlapError
from datamodules.core.splits.ranges import Ranges
from datamodules.core.splits.saved import SavedSplits
from datamodules.core.splits.splits import Splits
from datamodules.errors import ConfigError, DataError, NoLabelsError
from datamodules.language.combined import Selection, mixture_of
from datamodules.language.mixing import MixedTokenDataModule
from datamodules.language.source import TokenSource


@datamodule
class SourceModules(MixedTokenDataModule):
    """Adds mixtures to a module that reads one `data_dir`: each source is read by its own copy of the module."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_mixture is not None and self.data_dir is None and self.mixture is None:
            raise ConfigError("val_mixture needs data_dir or mixture.")

    @property
    def _has_sources(self) -> bool:
        return self.mixture is not None or self.val_mixture is not None

    def entry_roots(self, entry: MixtureEntry) -> list[Path]:
        return [root.path for root in matching("mixture", entry.data_dir)]

    def _module_for(self, data_dir: Any, val_data_dir: Any) -> Self:
        def make() -> Any:
            own: dict[str, Any] = dict.fromkeys(("mixture", "val_mixture", "num_samples", "val_num_samples"))
            own |= self.found_settings() | {"data_dir": data_dir, "val_data_dir": val_data_dir}
            own |= {"val_fraction": None} if self.val_mixture else {}
            module = rebuilt(self, self.settings() | own)
            module._memo, module._memo_settings = Memo(self._current_memo().continued), module._data_settings()
            return module

        return self.remember(("source module", repr((data_dir, val_data_dir))), make)

    def _training(self) -> list[tuple[MixtureEntry, Self]]:
        entries = weighted(self.mixture) or [MixtureEntry(data_dir=self.data_dir or "", weight=1)]
        apart = list(dict.fromkeys(path for each in weighted(self.val_mixture) for path in as_list(each.data_dir)))
        return [(entry, self._module_for(entry.data_dir, apart or self.val_data_dir)) for entry in entries]

    def _parts(self, split: Split) -> list[tuple[MixtureEntry, TokenSource]]:
        training = self._training()
        if split == "val" and self.val_mixture:
            first = training[0][0].data_dir
            parts = [
                (each, self._module_for(first, each.data_dir).source(split)) for each in weighted(self.val_mixture)
            ]
            return [(entry, _subset(source, entry)) for entry, source in parts]
        if split == "train":
            self._refuse_shared_files(training)
            return [(entry, _subset(module.source(split), entry)) for entry, module in training]
        tested = [each for each in training if _has_test(each[1])] if split != "val" else []
        if split == "test" and not tested:
            raise NoLabelsError("The data has no test split. Use stage=validate.")
        chosen = tested or training[: 1 if self.val_data_dir or self.val_mixture else None]
        once = {id(module): (entry, module.source(split)) for entry, module in chosen}
        return [each for each in once.values() if len(each[1])] or list(once.values())[:1]

    def _refuse_shared_files(self, training: list[tuple[MixtureEntry, Self]]) -> None:
        """Each source keeps its own splits apart. This sees that none trains on a file that another evaluates on."""
        found = [(entry, splits) for entry, module in training for splits in module.all_splits()]
        for (entry, own), (other, theirs) in () if self.allow_overlap else permutations(found, 2):
            evaluated = [theirs.rows("val"), theirs.rows("test"), *[theirs.rows("train")] * theirs.within_records]
            trained = own.manifest.identities[own.rows("train")]
            if own is not theirs and np.isin(trained, theirs.manifest.identities[np.concatenate(evaluated)]).any():
                raise OverlapError(
                    f"{entry.data_dir} trains on files that {other.data_dir} is evaluated on. Give each source files "
                    "of its own, or set allow_overlap=true."
                )

    def _checked_source(self, split: Split) -> Source:
        limit = None if split == "train" else self.val_num_samples
        if not self._has_sources:
            source: Any = super()._checked_source(split)
            return mixture_of([source], [""], [1], limit) if limit else source
        entries, sources = zip(*self._parts(split), strict=True)
        return mixture_of(sources, [str(each.data_dir) for each in entries], [each.weight for each in entries], limit)

    def all_splits(self) -> list[Splits]:
        if not self._has_sources:
            return self.own_splits()
        modules = {id(module): module for _, module in self._training()}
        return [splits for module in modules.values() for splits in module.own_splits()]

    def own_splits(self) -> list[Splits]:
        return super().all_splits()

    def build_saved_splits(self) -> SavedSplits:
        if not self._has_sources:
            return self.own_saved_splits()
        return reduce(SavedSplits.plus, (module.own_saved_splits() for _, module in self._training()))

    def own_saved_splits(self) -> SavedSplits:
        return super().build_saved_splits()


def _has_test(module: SourceModules) -> bool:
    try:
        return bool(len(module.source("test")))
    except NoLabelsError:
        return False


def _subset(source: TokenSource, entry: MixtureEntry) -> TokenSource:
    if not len(chosen := Ranges.subset(len(source), entry.data_subset)):
        raise DataError(f"{entry.data_dir} has no sample within data_subset {entry.data_subset}.")
    return Selection(source, chosen)
