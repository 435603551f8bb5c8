"""From a module's fields to the source of each split: list the files, divide the manifest, and keep the results."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from datamodules.core.demo import DEMO, demo_folder
from datamodules.core.fields import LoadingFields, SplitFields
from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.exclude import Exclusion
from datamodules.core.manifest.roots import Root, as_list, existing, outside
from datamodules.core.manifest.scan import Scanner, with_validation
from datamodules.core.manifest.shard_classes import with_class_numbers
from datamodules.core.manifest.shards import SampleParts
from datamodules.core.memo import Continued, Memo
from datamodules.core.places import Places
from datamodules.core.source import Source, Split
from datamodules.core.splits.policy import SplitPolicy
from datamodules.core.splits.saved import SavedSplits, would_leak
from datamodules.core.splits.splits import Splits, raise_first
from datamodules.core.storage import located
from datamodules.errors import ConfigError, DataError, DataModulesError, MissingDataError

T = TypeVar("T")
_VERSION_1 = (
    "its run began in release 0.1.0, and the data, the settings that divide it, or the files that count as samples "
    "(see the changelog) have changed"
)


class Sources(Places):
    """The part of a DataModule that finds its samples. A dataset writes `find_records` and `build_source`."""

    default_val_fraction: ClassVar[float | None] = 0.1
    """What is held out if the data has no validation split. None is about 1%, for tokens."""

    splits_whole_records: ClassVar[bool] = True
    """False where a file holds so much that the holdout is taken from within it."""

    manifest_fields: ClassVar[tuple[str, ...]] = ("exclude", "folds", "group_pattern")
    """The fields that work through the manifest, and so are refused by a dataset without one."""

    _memo: Memo
    _memo_settings: str

    # What a dataset provides.

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        """The layout rule: add one root's records to `found`."""
        raise NotImplementedError

    def could_be_data(self, path: Path) -> bool:
        """Whether a file that `find_records` did not use could be a sample or a label, and so is an error."""
        return True

    @property
    def sample_parts(self) -> SampleParts | None:
        """What this dataset takes from each sample of a shard, where no `find_records` runs. None: it reads none."""
        return None

    def build_source(self, split: Split) -> Source:
        """What reads `self.records(split)`. An empty validation source means that there is none."""
        raise NotImplementedError

    def write_demo(self, folder: Path) -> None:
        """Write a small, learnable dataset in the real layout. It depends on no field."""
        raise ConfigError(f"{type(self).__name__} has no demo data. Set data_dir to the dataset's folder.")

    @property
    def customary_holdout(self) -> str:
        """If records are added with `validates`: the rule that chose them, with its settings."""
        return ""

    # Roots.

    @property
    def roots(self) -> list[Path]:
        """`data_dir` as absolute paths that exist."""
        self._reach()
        return [demo_folder(self.write_demo)] if self.data_dir == DEMO else existing("data_dir", self.data_dir)

    @property
    def val_roots(self) -> list[Path]:
        """The same for `val_data_dir`; empty if that is not set."""
        self._reach()
        return existing("val_data_dir", self.val_data_dir)

    def _reach(self) -> None:
        """Give the storage this module's credentials, and have it look at the URLs again once for each memo."""
        self.grant_access()
        self._current_memo().get("refreshed", self.refresh_places)

    def output_folder(self, folder: str | Path, setting: str = "the output") -> Path:
        """`folder`, unless it lies among the data."""
        roots = []
        with suppress(MissingDataError):  # `data_dir` names a dataset on a hub.
            roots = [*self.roots, *self.val_roots]
        return outside(folder, roots, setting)

    # Manifest and splits.

    @property
    def has_manifest(self) -> bool:
        kind = type(self)
        return kind.find_records is not Sources.find_records or kind.build_manifest is not Sources.build_manifest

    def build_manifest(self) -> Manifest:
        """Every record of `data_dir` and `val_data_dir`. Data that is not in files overrides this."""
        return self.scan(list(map(Root, self.roots)), list(map(Root, self.val_roots)))

    def scan(self, roots: Sequence[Root], val_roots: Sequence[Root]) -> Manifest:
        scanner = self.scanner()
        return with_validation(scanner.scan(roots, "data", val_roots), scanner.scan(val_roots, "val"))

    def scanner(self) -> Scanner:
        order = saved.roots if (saved := self._current_memo().continued.splits) else ()
        exclusion, parts = Exclusion(self.exclude), self.sample_parts
        return Scanner(self.find_records, self._is_unaccounted, exclusion, self.allow_overlap, order, parts)

    def _is_unaccounted(self, path: Path) -> bool:
        return not any(map(path.is_relative_to, self._predict_paths(check=False))) and self.could_be_data(path)

    def _predict_paths(self, *, check: bool) -> list[Path]:
        given = getattr(self, "predict_dir", None)
        return existing("predict_dir", given) if check else list(map(located, as_list(given)))

    def labelled(self, manifest: Manifest) -> Manifest:
        """A family's last word on a manifest, such as numbering its classes."""
        return manifest

    @property
    def split_policy(self) -> SplitPolicy:
        return SplitPolicy(
            val_fraction=self.val_fraction,
            default_fraction=self.default_val_fraction,
            folds=self.folds,
            fold=self.fold,
            seed=self.split_seed,
            group_pattern=self.group_pattern,
            allow_overlap=self.allow_overlap,
            skip_errors=self.on_error == "skip",
            custom=self.customary_holdout,
            saved=self._current_memo().continued.splits,
        )

    @property
    def splits(self) -> Splits:
        def divide() -> Splits:
            self._reach()
            manifest, place = self.labelled(with_class_numbers(self.build_manifest())), self.data_dir or "The data"
            return Splits(manifest, self.split_policy, place, whole_records=self.splits_whole_records)

        return self.remember("splits", divide)

    def all_splits(self) -> list[Splits]:
        """What `check` reports on: one, or one for each source of a mixture, or none without a manifest."""
        return [self.splits] if self.has_manifest else []

    def records(self, split: Split) -> Manifest:
        """A split's rows of the manifest, or the error for its first fault."""
        if split != "predict" or not (paths := self._predict_paths(check=True)):
            return self.splits.records(split)
        found = self.remember("predict_dir", lambda: self.scanner().scan(list(map(Root, paths)), "predict"))
        raise_first([fault.error for fault in found.faults if not fault.labels_only])
        return found

    def source(self, split: Split) -> Any:
        """`build_source`'s result, kept until a field changes."""
        if split == "val" and self._current_memo().continued.lost_holdout:
            self.split_policy.refuse(_VERSION_1)
        return self.remember(split, lambda: self._checked_source(split))

    def _checked_source(self, split: Split) -> Source:
        self._reach()
        source, memo = self.build_source(split), self._current_memo()
        if split != "val" and not len(source):
            place = (split == "predict" and getattr(self, "predict_dir", None)) or self.data_dir
            raise DataError(f"Found no {split} samples in {place}.")
        if "splits" in memo.results:
            source.skipped = {**self.splits.skipped.get(split, {}), **source.skipped}
        if (saved := memo.continued.splits) and saved.rules == 1 and split in ("train", "val"):
            trained = source if split == "train" else self.source("train")
            if trained.fingerprint != saved.fingerprint:
                raise would_leak(_VERSION_1)
        return source

    # Checkpoints.

    def build_saved_splits(self) -> SavedSplits:
        return self.splits.saved()

    def saved_splits(self) -> dict[str, Any] | None:
        """What a checkpoint keeps of the splits."""

        def find() -> dict[str, Any]:
            saved, continued = self.build_saved_splits(), self._current_memo().continued.splits
            return (replace(continued, roots=saved.roots) if continued and continued.rules == 1 else saved).to_state()

        return self.remember("saved", find) if self.has_manifest else None

    def continue_splits(self, state: dict[str, Any], training: bool) -> None:
        """Divide the data as the checkpoint with these `saved_splits` did. `training`: whether it goes on."""
        memo, saved = self._current_memo(), SavedSplits.from_state(state)
        memo.continued.lost_holdout = False
        if not self.has_manifest or saved == memo.continued.splits:
            return
        if saved.rules == 1:
            lost = memo.continued.tried.get(saved)
            lost = self._continue_version_1(saved) if lost is None else lost
            if lost and training:
                self.split_policy.refuse(_VERSION_1)
            memo.continued.lost_holdout = lost  # Testing and predicting need no holdout.
            return
        unchanged = "train" in memo.results and self.saved_splits() == state
        memo.continued.splits = saved
        memo.continued.revision += not unchanged

    def _continue_version_1(self, saved: SavedSplits) -> bool:
        """Such a checkpoint has only a fingerprint of its training data. Take the rules that give that one.

        True if none do, and validation would then be a holdout from what it may have trained on.
        """
        continued = self._current_memo().continued
        before = continued.splits
        with suppress(DataModulesError):
            if not saved.roots and self.source("train").fingerprint == saved.fingerprint:
                return False
        with suppress(DataModulesError):
            continued.splits, continued.revision = saved, continued.revision + 1
            self.source("train")
            return False
        continued.splits, continued.revision = before, continued.revision + 1
        lost = False
        with suppress(DataModulesError):  # The training data is at fault, and says so when it is read.
            lost = self.build_saved_splits().holdout not in ("", self.customary_holdout)
        continued.tried[saved] = lost
        return lost

    # The memo.

    def remember(self, name: Hashable, find: Callable[[], T]) -> T:
        """`find()`, done once for this module and its snapshots until a field that bears on the data changes."""
        return self._current_memo().get(name, find)

    def knows(self, split: Split) -> bool:
        """Whether a split's source has been built."""
        return split in self._current_memo().results

    def _current_memo(self) -> Memo:
        """Assignment is noticed as it happens. This notices a list or a mapping that was changed in place."""
        if self._memo_settings != (settings := self._data_settings()):
            self._forget()
            self._memo_settings = settings
        return self._memo

    def _data_settings(self) -> str:
        return repr([self.__dict__[field.name] for field in dataclasses.fields(self) if _bears_on_data(field.name)])

    def _share_memo(self, original: "Sources") -> None:
        self._memo, self._memo_settings = original._current_memo(), self._data_settings()
        self.grant_access()

    def _forget(self, *, checkpoint: bool = False) -> None:
        self._memo = Memo(Continued() if checkpoint else self._memo.continued)
        self._memo_settings = ""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__ and _bears_on_data(name) and "_memo" in self.__dict__:
            self._forget(checkpoint=name in SplitFields.__dataclass_fields__)
        super().__setattr__(name, value)

    def _check_split_fields(self) -> None:
        for name in ("val_fraction", "folds"):
            if self.val_data_dir is not None and getattr(self, name):
                raise ConfigError(f"Set val_data_dir or {name}, not both.")
        if self.fold >= (self.folds or 1):
            raise ConfigError(f"fold is {self.fold}, and counts from 0, so folds must be {self.fold + 1} or more.")
        own = (kind for kind in type(self).__mro__ if not kind.__module__.startswith("datamodules."))
        declared = {name for kind in own for name in inspect.get_annotations(kind)}
        for name in () if self.has_manifest else self.manifest_fields:
            if getattr(self, name) is not None and name not in declared:
                raise ConfigError(f"{type(self).__name__} has no manifest of records, so it cannot take {name}.")


def _bears_on_data(field: str) -> bool:
    return field == "on_error" or field not in LoadingFields.__dataclass_fields__
