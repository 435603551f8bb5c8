"""A manifest, divided into splits."""

import logging
from dataclasses import replace
from functools import cached_property

import numpy as np

from datamodules.core.holdout import Hashes, hashed
from datamodules.core.manifest.kinds import stem_of
from datamodules.core.manifest.listing import name_of
from datamodules.core.manifest.table import NEVER_HELD_OUT, Fault, Manifest, Rows
from datamodules.core.source import Split
from datamodules.core.splits import version1
from datamodules.core.splits.groups import group_hashes
from datamodules.core.splits.overlap import overlaps
from datamodules.core.splits.policy import SplitPolicy
from datamodules.core.splits.saved import SavedSplits, packed, probes_of
from datamodules.errors import DataModulesError, MissingDataError, NoLabelsError

log = logging.getLogger("datamodules")
_NO_ROWS = np.zeros(0, np.int64)


class Splits:
    """Validation is `val_data_dir`; else a holdout that was asked for; else the published split; else a holdout.

    With `whole_records=False` the holdout is left to the dataset, which takes it from within its files of tokens.
    """

    def __init__(self, manifest: Manifest, policy: SplitPolicy, place: object, *, whole_records: bool = True) -> None:
        self.policy, self._place = policy, place
        faulty = {fault.split for fault in manifest.faults}
        self._published_val = manifest.has_val_roots or (
            not policy.replaces_published
            and (len(manifest.rows_of("val")) > 0 or (policy.val_fraction is None and "val" in faulty))
        )
        self._unsplit = manifest
        if not self._published_val:
            manifest = manifest.without(manifest.rows_of("val"), "replaced by the holdout")
            manifest = replace(manifest, faults=tuple(fault for fault in manifest.faults if fault.split != "val"))
        self.manifest = manifest
        self.has_holdout = not self._published_val and bool(policy.description)
        self.within_records = self.has_holdout and not whole_records and policy.group_pattern is None
        """Whether the dataset must still take the holdout from `train`."""
        self.skipped: dict[Split, dict[str, str]] = {}
        """With `on_error=skip`: the names and faults of the records that have no label."""
        self._faults = [fault._replace(split=fault.split or "train") for fault in manifest.faults]
        self._published: dict[Split, Rows] = {
            "train": self._labelled("train", manifest.rows_of("train", None)),
            "val": self._labelled("val", manifest.rows_of("val")),
            "test": self._labelled("test", manifest.rows_of("test")),
        }
        if policy.compares_files and not policy.allow_overlap:
            self._faults += overlaps(manifest, self._published, policy.group_pattern)

    def _labelled(self, split: Split, rows: Rows) -> Rows:
        """The rows that have their labels. The others are faults, or are skipped."""
        if "fault" not in self.manifest.optional:
            return rows
        errors = self.manifest.optional["fault"][rows]
        if not (faulty := errors.astype(np.bool_)).any():
            return rows
        if self.policy.skip_errors and not faulty.all():
            self.skipped[split] = {
                self.manifest.names[row]: str(error)
                for row, error in zip(rows[faulty].tolist(), errors[faulty], strict=True)
            }
            for cause in self.skipped[split].values():
                log.warning("Skipped a %s record: %s", split, cause)
        else:
            self._faults += [Fault(error, split, labels_only=True) for error in errors[faulty]]
        return rows[~faulty]

    def faults(self, split: Split) -> list[DataModulesError]:
        """All that stops a labelled split from being read."""
        own = "train" if split == "val" and self.has_holdout else split
        return [fault.error for fault in self._faults if fault.split == own]

    def has(self, split: Split) -> bool:
        """Whether the data has such a split of its own, with or without labels."""
        return len(self.manifest.rows_of(split)) > 0

    def records(self, split: Split) -> Manifest:
        """A split's records, or the error for its first fault."""
        if split == "predict":
            return self._predicted()
        raise_first(self.faults(split))
        if split == "test" and not self.has("test"):
            raise NoLabelsError(f"{self._place} has no test split. Use stage=validate.")
        if not len(self._published["train"]) and (split == "train" or (split == "val" and not self._published_val)):
            others = " It has only evaluation data, and no 'train' folder or file." * (len(self._unsplit) > 0)
            raise MissingDataError(f"Found no train samples in {self._place}.{others}")
        return self.manifest.take(self.rows(split))

    def rows(self, split: Split) -> Rows:
        """The records that a labelled split has, whatever its faults."""
        if split == "test" or not self.has_holdout or self.within_records:
            return self._published[split]
        held = self._holdout[0]
        return held if split == "val" else np.setdiff1d(self._published["train"], held, assume_unique=True)

    def _predicted(self) -> Manifest:
        """The test split, else the published validation split, else everything."""
        manifest = self._unsplit
        faulty = {fault.split for fault in manifest.faults if not fault.labels_only}
        published: tuple[Split, ...] = ("test", "val")
        own = next(
            ((split,) for split in published if len(manifest.rows_of(split)) or split in faulty), ("train", None)
        )
        raise_first([fault.error for fault in manifest.faults if fault.split in own and not fault.labels_only])
        return manifest.take(manifest.rows_of(*own))

    @cached_property
    def _key_hashes(self) -> Hashes:
        return hashed(self.manifest.keys, 0)

    def _stem_hashes(self, rows: Rows) -> Hashes:
        return hashed((stem_of(name_of(key)) for key in self.manifest.keys.take(rows)), 0)

    def _was_renamed(self) -> bool:
        """Whether the checkpoint's records are here, but all under other keys."""
        saved, rows = self.policy.saved, self._published["train"]
        if saved is None or not saved.stems or np.isin(saved.probes, self._key_hashes[rows]).any():
            return False
        return bool(np.isin(saved.stems, self._stem_hashes(rows)).mean() > 0.5)

    @cached_property
    def _holdout(self) -> tuple[Rows, Hashes]:
        """The rows that validate, and the hashes of their groups."""
        manifest, policy, rows = self.manifest, self.policy, self._published["train"]
        strata = manifest.optional.get("stratum")
        if strata is not None:
            rows = rows[strata[rows] != NEVER_HELD_OUT]
            strata = np.array([stratum or 0 for stratum in strata[rows]] if strata.dtype == object else strata[rows])
        customary = manifest.column("validates")[rows].astype(np.bool_)
        if policy.rules == 1:
            held = customary if policy.is_customary else version1.held_records(manifest.take(rows), strata, policy)
            return rows[held], _NO_ROWS
        hashes = self._key_hashes[rows]
        if self._was_renamed():
            policy.refuse("its files were moved or converted, so its holdout cannot be found")
        groups = group_hashes(manifest, rows, hashes, policy.group_pattern, policy.seed)
        if strata is not None:  # A group in several strata belongs to the first, whatever the order of its records.
            group_of = np.unique(groups, return_inverse=True)[1]
            np.minimum.at(first := np.full(len(rows), np.iinfo(np.int64).max), group_of, strata)
            strata = first[group_of]
        held = policy.hold_out(groups, hashes, strata, customary)
        return rows[held], np.unique(groups[held])

    def saved(self) -> SavedSplits:
        """For a checkpoint. A dataset that takes the holdout from within its files adds that."""
        rows = self._published["train"]
        probes = probes_of(self._key_hashes[rows])
        stems = np.unique(self._stem_hashes(rows[np.isin(self._key_hashes[rows], probes)]))
        saved = SavedSplits(roots=self.manifest.root_digests, probes=tuple(probes), stems=tuple(stems.tolist()))
        if not self.has_holdout or self.within_records:
            return saved
        return replace(saved, holdout=self.policy.description, held=packed(self._holdout[1]))


def raise_first(errors: list[DataModulesError]) -> None:
    if len(errors) > 1 and not isinstance(errors[0], NoLabelsError):
        more = f" This is the first of {len(errors):,} faults, which `datamodules check` lists."
        raise type(errors[0])(f"{errors[0]}{more}")
    if errors:
        raise type(errors[0])(str(errors[0]))
