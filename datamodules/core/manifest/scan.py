"""From roots to a manifest: list each root, and let the dataset's layout rule say what its files are."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from datamodules.core.manifest.archives import open_archives
from datamodules.core.manifest.builder import ManifestBuilder, Role
from datamodules.core.manifest.exclude import Exclusion, exclude_setting
from datamodules.core.manifest.kinds import CouldBeData, stem_of
from datamodules.core.manifest.listing import Listing, folders_above
from datamodules.core.manifest.roots import Root, inner_path, joined_root
from datamodules.core.manifest.shards import SampleParts, add_shards, is_shard
from datamodules.core.manifest.table import Manifest
from datamodules.core.manifest.top_folder import shared_top_folder
from datamodules.core.source import Split
from datamodules.core.splits.names import mentions_split
from datamodules.core.storage import storage
from datamodules.core.storage.containers.kinds import is_archive, kind_of
from datamodules.errors import ConfigError, DataError, MissingDataError

_VALIDATION_FIRST: tuple[Split | None, ...] = ("val", None, "train", "test")


@dataclass(frozen=True)
class Scanner:
    rule: Callable[[Listing, ManifestBuilder], None]
    could_be_data: CouldBeData
    exclusion: Exclusion
    allow_overlap: bool
    root_order: Sequence[int] = ()
    """The digests of a checkpoint's roots. The same roots are read in that order, however they are listed now."""
    parts: SampleParts | None = None
    """What the dataset takes from a shard's samples; None if it reads no shards."""

    def scan(self, roots: Sequence[Root], role: Role, others: Sequence[Root] = ()) -> Manifest:
        """The records of `roots`. Those of `others` that lie inside them are not theirs, unless overlap is allowed."""
        if self.parts and self.parts.only_to_predict and role != "predict":
            return replace(self, parts=None).scan(roots, role, others)
        packed = [root.path for root in roots if self._is_packed(root)]
        if not packed:
            return self._scan(roots, role, others)
        joined = [*(root for root in roots if not self._is_packed(root)), joined_root(packed)]
        if self._is_shard(packed[0]):
            return self._scan(joined, role, others)
        if len(packed) == 1:
            return self._scan(roots, role, others)
        # Several archives are several datasets, as folders are, unless each is only a part: a split, images or masks.
        if not any(mentions_split(stem_of(path.name)) for path in packed) and not shared_top_folder(packed):
            with suppress(DataError):
                apart = self._scan(roots, role, others)
                is_whole = role != "data" or len(set(apart.roots[apart.rows_of("train", None)].tolist())) == len(roots)
                faults = [fault for fault in apart.faults if fault.split != "test"]
                if self.parts and self.parts.needs_label and not all(fault.labels_only for fault in faults):
                    faults = []  # Joining would not mend such a layout, but would make its outer folders classes.
                if is_whole and not faults:
                    return apart
        return self._scan(joined, role, others)

    def _is_packed(self, root: Root) -> bool:
        if root.matches is not None or root.parts or not kind_of(path := str(root.path)):
            return False
        return (is_archive(path) or self.parts is not None) and storage.is_container(path)

    def _is_shard(self, path: Path) -> bool:
        return self.parts is not None and (not is_archive(str(path)) or is_shard(path, self.parts))

    def _scan(self, roots: Sequence[Root], role: Role, others: Sequence[Root]) -> Manifest:
        listings = [Listing(root, self.exclusion, self._inside(root, others)) for root in roots]
        if not self.allow_overlap:
            _refuse_nested(listings)
        builders = {files: ManifestBuilder(files, role, roots=len(listings)) for files in listings}
        shards = {files: open_archives(files, builders[files], self.could_be_data, self.parts) for files in listings}
        if role == "data":
            _refuse_near_misses(self.exclusion, listings)
        places = {digest: place for place, digest in enumerate(self.root_order)}
        if len(listings) > 1 and role == "data" and all(files.digest in places for files in listings):
            listings.sort(key=lambda files: places[files.digest])
        parts = []
        for position, files in enumerate(listings):
            if self.parts is not None and (shards[files] or self.parts.tfrecords):
                add_shards(files, builders[files], shards[files], self.parts)
            else:
                self.rule(files, builders[files])
            part = builders[files].finish(self.could_be_data, position)
            parts.append(_as_validation(part, files) if role == "val" else part)
        return Manifest.join(parts)

    def _inside(self, root: Root, others: Sequence[Root]) -> set[str]:
        if self.allow_overlap or root.parts or not storage.is_folder(root.path):
            return set()
        places = (other.path / match for other in others for match in other.matches or [""])
        inside = {path for place in places if (path := inner_path(place, root.path))}
        # With nothing left, the same data was named twice, and the error should say that.
        return set() if root.matches and inside >= set(root.matches) else inside


def _refuse_near_misses(exclusion: Exclusion, listings: Sequence[Listing]) -> None:
    """A pattern may match nothing, unless it seems meant for a file at another depth or in another letter case."""
    for pattern in exclusion.patterns:
        exact, loose = Exclusion(pattern), Exclusion(f"**/{pattern.lower()}")
        if any(any(map(exact.within(files.base), files.excluded)) for files in listings):
            continue
        word = max(re.split(r"[*?/]|\[.*\]", pattern.lower()), key=len)  # Spares most paths the slower test.
        for files in listings:
            if near := next((path for path in files.files if word in path.lower() and loose(path.lower())), None):
                meant = next(path for path in (*folders_above(near), near) if loose(path.lower()))
                raise ConfigError(
                    f"exclude has '{pattern}', which matches nothing in {files.root}. Patterns count from that folder, "
                    f"and letter case matters. Set {exclude_setting(meant)}, give an absolute path, or remove it."
                )


def _refuse_nested(listings: Sequence[Listing]) -> None:
    names = [{storage.resolve(files.base), files.base} for files in listings]
    at: defaultdict[Path, list[Listing]] = defaultdict(list)
    for files, own in zip(listings, names, strict=True):
        for name in () if files.is_file else own:
            at[name].append(files)
    for inner, own in zip(listings, names, strict=True):
        for outer in (files for name in own for place in (name, *name.parents) for files in at.get(place, ())):
            if outer is inner or (path := inner_path(inner.base, outer.base)) is None:
                continue
            shared = (file for file in inner.files if f"{path}/{file}".lstrip("/") in outer.files)
            if (file := next(shared, None)) is not None:
                raise ConfigError(
                    f"{inner.root} lies inside {outer.root}, and both are listed, so {inner.location(file)} would be "
                    "read twice. List one of them, leave it out of the outer one with exclude, or set "
                    "allow_overlap=true."
                )


def _as_validation(part: Manifest, files: Listing) -> Manifest:
    """What a root of `val_data_dir` gives: its own validation split if it has several."""
    chosen = next((split for split in _VALIDATION_FIRST if len(part.rows_of(split))), "val")
    faults = tuple(fault._replace(split="val") for fault in part.faults if fault.split in (chosen, None))
    part = part.without(np.flatnonzero(part.splits != chosen), "in other splits of val_data_dir")
    if not len(part) and not faults:
        raise MissingDataError(f"Found no samples in {files.root}, which val_data_dir names.")
    return replace(part, splits=np.full(len(part), "val", object), faults=faults, classes=(), has_val_roots=True)


def with_validation(data: Manifest, validation: Manifest) -> Manifest:
    """`data`, with the records of `val_data_dir` in place of its own validation split."""
    if not validation.has_val_roots:
        return data
    data = data.without(data.rows_of("val"), "replaced by val_data_dir")
    return Manifest.join([replace(data, faults=tuple(f for f in data.faults if f.split != "val")), validation])
