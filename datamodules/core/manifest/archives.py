"""Showing the archives in a listing as what they would unpack to, so that every layout rule reads them."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from posixpath import splitext

from datamodules.core.manifest.builder import ManifestBuilder
from datamodules.core.manifest.exclude import exclude_setting
from datamodules.core.manifest.imagenet_devkit import add_validation, is_validation
from datamodules.core.manifest.kinds import ARCHIVES, CouldBeData, is_never_data, stem_of
from datamodules.core.manifest.listing import Listing, is_hidden, joined, name_of, parent_of
from datamodules.core.manifest.shards import SampleParts, is_like_shard, is_shard, other_shards
from datamodules.core.manifest.table import IGNORED
from datamodules.core.manifest.top_folder import shared_top_folder
from datamodules.core.manifest.twins import Twins
from datamodules.core.splits.names import mentions_split, split_named, split_of_path
from datamodules.core.storage import storage
from datamodules.core.storage.containers.kinds import is_archive, kind_of
from datamodules.errors import DataError

UNPACKED = "archives that are also there unpacked"
_DEEPEST = 4
_ENDINGS = (*ARCHIVES, ".tbz2", ".txz")
_IMAGENET = re.compile(r"ILSVRC\d+_img_(train|val|test)(_v\d+)?")


def open_archives(
    files: Listing, found: ManifestBuilder, could_be_data: CouldBeData, parts: SampleParts | None
) -> list[str]:
    """Replace each archive with its members, or account for it in another way. Returns the shards, which stay."""
    archives, shards = _Archives(files, found, could_be_data, parts), list[str]()
    for depth in range(_DEEPEST + 1):
        known = set(shards)
        paths = sorted(path for path in files.files if path[-9:].lower().endswith(_ENDINGS) and path not in known)
        if not paths or files.is_file:
            break
        if depth < _DEEPEST:
            shards += archives.open(paths)
        else:
            for path in paths:
                archives.refuse(path, f"{files.location(path)} lies within {_DEEPEST} other archives. Unpack them.")
    return sorted([*shards, *other_shards(files, found, parts)]) if parts else []


class _Archives:
    def __init__(
        self, files: Listing, found: ManifestBuilder, could_be_data: CouldBeData, parts: SampleParts | None
    ) -> None:
        self._files, self._found, self._parts = files, found, parts
        self._is_data_ending = cache(lambda folder, ending: could_be_data(Path(f"/dev/null/{folder}/member{ending}")))

    def _is_data(self, path: str) -> bool:
        """By its name alone. A file without an ending may be anything."""
        folder, ending = name_of(parent_of(path)), splitext(path)[1].lower()
        if ending and not (path.lower().endswith(_ENDINGS) or kind_of(path) or self._is_data_ending(folder, ending)):
            return False
        return not is_never_data(name_of(path)) and not is_hidden(path)

    def refuse(self, path: str, message: str) -> None:
        error = DataError(f"{message} To leave it out, set {exclude_setting(path)}.")
        self._found.fault(error, split_of_path(path), first=True)
        self._found.set_aside(path, "archives that cannot be read")

    def open(self, paths: list[str]) -> list[str]:
        files = self._files
        loose = (path for path in files.files if not path.lower().endswith(_ENDINGS) and self._is_data(path))
        has_loose = files.has_others or next(loose, None) is not None
        for path in paths:
            if not is_archive(path):
                self.refuse(
                    path, f"{files.location(path)} is in a format that is not read: zip and tar are. Unpack it."
                )
        paths = [path for path in paths if is_archive(path)]
        self._scan([path for path in paths if kind_of(path) != "compressed"])
        twins = Twins(files, self._is_data)
        for path in paths:
            if path in files.files and (has_loose or kind_of(path) == "zip"):
                self._set_aside_if_unpacked(path, twins)
        self._scan(paths := [path for path in paths if path in files.files])
        paths = [path for path in paths if path in files.files]
        shards = [path for path in paths if self._parts and is_shard(files.location(path), self._parts)]
        if shards:
            shards += [path for path in set(paths) - set(shards) if is_like_shard(files.location(path))]
        self._unpack(sorted(set(paths) - set(shards)), has_loose or bool(shards))
        return shards

    def _scan(self, paths: list[str]) -> None:
        errors = storage.open_containers([self._files.location(path) for path in paths])
        for path in paths:
            if (error := errors.get(str(self._files.location(path)))) is not None:
                self.refuse(path, str(error))

    def _set_aside_if_unpacked(self, path: str, twins: Twins) -> None:
        try:
            verdict, member = twins.verdict(path)
        except DataError as error:
            return self.refuse(path, str(error))
        if verdict == "all":
            self._found.set_aside(path, UNPACKED)
        elif verdict == "some":
            location = self._files.location(path)
            self.refuse(
                path, f"{location} is unpacked only in part: '{member}' is missing or differs. Unpack it again."
            )

    def _unpack(self, paths: list[str], beside_data: bool) -> None:
        files, locations = self._files, {path: self._files.location(path) for path in paths}
        samples = {
            path: next(filter(self._is_data, storage.container(locations[path]).members.names), "") for path in paths
        }
        tops = {path: [name for name in storage.list(locations[path]).folders if not is_hidden(name)] for path in paths}
        shared = Counter(joined(parent_of(path), name) for path in paths for name in tops[path])
        holders = Counter(parent_of(path) for path in paths if samples[path])
        places = {
            path: self._place(path, samples[path], tops[path], shared, holders[parent_of(path)] == 1) for path in paths
        }
        devkit = next((locations[path] for path in paths if name_of(path).startswith("ILSVRC2012_devkit")), None)
        are_parts = set(paths) == dict(files.root_parts).keys() and set(places.values()) == {""}
        top = shared_top_folder(list(locations.values())) if are_parts else None
        for path, location in locations.items():
            # Code or annotations beside the samples would add folders that could pass for classes.
            is_extra = location == devkit or (not (samples[path] or top) and (beside_data or tops[path]))
            self._found.set_aside(path, IGNORED if is_extra else None)
            if is_validation(location) and add_validation(files, location, places[path], devkit):
                continue
            if not is_extra:
                files.unpack(location / top if top else location, places[path])

    def _place(self, path: str, sample: str, tops: list[str], shared: Counter[str], only_archive: bool) -> str:
        """The folder that an archive unpacks into: its own, or a new one that is named after it."""
        files, here, stem = self._files, parent_of(path), stem_of(name_of(path))
        if imagenet := _IMAGENET.fullmatch(stem):
            return here if tops == [imagenet[1]] else joined(here, imagenet[1])
        if not sample:
            return here
        if mentions_split(stem) and not any(map(mentions_split, [*tops, *sample.split("/")[:-1]])):
            is_numbered = split_named(stem) and re.search(r"[-_.]\d+$", stem)  # `train-0` and `train-1` are one split.
            own = split_named(stem) if is_numbered else stem
            return here if split_named(name_of(here)) == (split_named(stem) or stem) else joined(here, str(own))
        others = (name for name in files.names_in(here) if not name.lower().endswith(_ENDINGS) and self._is_data(name))
        if only_archive and not files.subfolders(here) and next(others, None) is None:
            return here
        is_part = bool(tops) and re.search(r"\d$", stem) is not None and "/" in sample
        joins = (
            name in files.subfolders(here) or shared[joined(here, name)] > 1 or mentions_split(name) for name in tops
        )
        return here if (len(tops) == 1 and "/" in sample) or is_part or any(joins) else joined(here, stem)
