"""From the paths in a field to the places that hold a dataset."""

import glob
import logging
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from datamodules.core.manifest.braces import expand_braces
from datamodules.core.manifest.kinds import is_never_data
from datamodules.core.manifest.top_folder import top_folder
from datamodules.core.schema import Paths
from datamodules.core.splits.names import split_of_path
from datamodules.core.storage import is_url, located, storage
from datamodules.core.storage.containers.kinds import is_archive, kind_of
from datamodules.core.storage.remote import concurrently
from datamodules.errors import ConfigError, MissingDataError

log = logging.getLogger("datamodules")
_BESIDE_SHARDS = (".idx", ".index", "info.json", "_stats.json", "sizes.json")


class Root(NamedTuple):
    """A folder or a file. Keys, split names and `exclude` count from here."""

    path: Path
    matches: tuple[str, ...] | None = None
    """For a glob pattern: the paths that it matches, relative to `path`, which is the folder where it starts."""
    is_list: bool = False
    """Whether the user listed each of `matches` for its split, so that their names say nothing more."""
    has_folders: bool = False
    """Whether `matches` has folders. The root is then read as a folder that holds only its matches."""
    parts: tuple[tuple[str, Path], ...] = ()
    """Archives or shards that are read together, as if `path` held them alone: each one's path there, and its own."""


def as_list(paths: Paths | None) -> list[str | Path]:
    return [] if paths is None else paths if isinstance(paths, list) else [paths]


@cache
def _warn_of_other_match(field: str, path: Path) -> None:
    log.warning("%s: a glob pattern selects only archives and shards, so matches such as %s are not read.", field, path)


def _named(field: str, given: str | Path) -> list[Path]:
    """What one entry of a field stands for: itself, its expanded braces, or the containers that it matches."""
    if "::" in str(given).partition("]")[0].partition("[")[0] and not Path(given).exists():
        return [path for part in str(given).split("::") for path in _named(field, part)]
    path = located(given)
    if ("{" not in str(path) and not glob.has_magic(str(path))) or (not is_url(str(path)) and storage.find(path)):
        return [path]
    paths = []
    for pattern in expand_braces(str(path)):
        matched = sorted(set(storage.glob(pattern))) if glob.has_magic(pattern) else []
        containers = [match for match in matched if kind_of(match)]
        if matched and not containers:
            raise ConfigError(
                f"{field}: '{located(pattern)}' matches only other things than archives and shards, which are all that "
                "a glob pattern selects here. Give the folder, a list of paths, or braces such as part-{0..9}."
            )
        others = (located(match) for match in matched if not kind_of(match) and not match.endswith(_BESIDE_SHARDS))
        if other := next((path for path in others if not is_never_data(path.name)), None):
            _warn_of_other_match(field, other)
        paths += containers or [pattern]
    return list(map(located, paths))


def existing(field: str, paths: Paths | None) -> list[Path]:
    """The absolute paths in a field's value. One that is missing or listed twice is an error."""
    found = _each_existing(field, paths)
    return [_entered(found[0])] if len(found) == 1 else found


def _entered(path: Path) -> Path:
    return path / top if (top := top_folder(path)) else path


def _each_existing(field: str, paths: Paths | None) -> list[Path]:
    found: dict[int, Path] = {}
    if "" in as_list(paths):
        raise MissingDataError(f"{field}: '' does not exist. Check the path.")
    named = [path for given in as_list(paths) for path in _named(field, given)]
    states = concurrently(storage.find, named) if named and is_url(str(named[0])) else map(storage.find, named)
    for path, state in zip(named, states, strict=True):
        if state is None:
            raise MissingDataError(f"{field}: '{path}' does not exist. Check the path.")
        if state.identity in found:
            raise ConfigError(f"{field} lists {path} twice, which would repeat its samples.")
        found[state.identity] = path
    return list(found.values())


def _matched(field: str, pattern: Path) -> list[Path]:
    """Braces name each of their files, so one that is missing is an error."""
    if "{" in str(pattern) and not glob.has_magic(str(pattern)):
        return sorted(_each_existing(field, pattern))
    return sorted({located(path) for each in expand_braces(str(pattern)) for path in storage.glob(each)})


def matching(field: str, patterns: Paths | None) -> list[Root]:
    """The same for paths that may be glob patterns. A file that several of them match counts once."""
    roots, seen = [], set[Path]()
    for given in as_list(patterns):
        pattern = located(given)
        matched = [] if storage.find(pattern) else _matched(field, pattern)
        files = [path for path in matched if storage.is_file(path)]
        if files and "**" in pattern.parts:  # It matches a folder and also its files.
            matched = files
        if matched:
            start = next(folder for folder in pattern.parents if all(path.is_relative_to(folder) for path in matched))
            new = tuple(path.relative_to(start).as_posix() for path in matched if path not in seen)
            if all(is_archive(str(path)) for path in matched):
                roots += [joined_root(fresh)] if (fresh := [start / path for path in new]) else []
            else:
                roots.append(Root(start, new, has_folders=bool(new) and len(files) < len(matched)))
        else:
            matched = _each_existing(field, given)
            roots += [Root(path) for path in matched if path not in seen]
        seen.update(matched)
    if len(roots) == 1 and roots[0] == Root(roots[0].path):
        return [Root(_entered(roots[0].path))]
    return roots


def listed_root(paths: list[Path]) -> Root:
    """Files that are listed one by one, and may repeat."""
    start = common_folder(paths)
    return Root(start, tuple(path.relative_to(start).as_posix() for path in paths), is_list=True)


def common_folder(paths: Sequence[Path]) -> Path:
    start = paths[0].parent
    for path in paths:
        while not path.is_relative_to(start):
            start = start.parent
    return start


def joined_root(paths: Sequence[Path]) -> Root:
    """Archives or shards as one root. Folders count only where they differ in a split, or the names repeat."""
    start = common_folder(paths)
    names = ["/".join(path.parts[len(start.parts) :]) for path in paths]
    if len({path.name for path in paths}) == len(paths) and not any(
        split_of_path(name.rpartition("/")[0] + "/") for name in names
    ):
        names = [path.name for path in paths]
    return Root(start if len(start.parts) > 1 else paths[0].parent, parts=tuple(zip(names, paths, strict=True)))


def inner_path(inner: Path, outer: Path) -> str | None:
    """`inner` relative to `outer`, by name or through links. Empty if they are one place, and None if it is outside."""
    for one, other in ((storage.resolve(inner), storage.resolve(outer)), (inner, outer)):
        if one.is_relative_to(other) and ".." not in (parts := one.relative_to(other).parts):
            return "/".join(parts)
    return None


def outside(folder: str | Path, roots: Iterable[Path], setting: str) -> Path:
    """`folder`, unless it lies among the data, where what is written could pass for a sample or a label."""
    folder = Path(folder).expanduser().absolute()
    for root in roots:
        if storage.resolve(folder).is_relative_to(storage.resolve(root)):
            raise ConfigError(f"{folder} is inside the dataset {root}. Set {setting} to a place outside it.")
    return folder
