"""Every file below a root. A layout rule works on this, so each folder is listed once."""

from bisect import insort
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from datamodules.core.manifest.exclude import Exclusion, exclude_setting
from datamodules.core.manifest.kinds import is_hidden_name, stem_of
from datamodules.core.manifest.roots import Root
from datamodules.core.order.rng import key
from datamodules.core.splits.names import folded
from datamodules.core.storage import Folder, is_url, storage
from datamodules.core.storage.containers.kinds import is_archive
from datamodules.core.storage.remote import concurrently
from datamodules.core.storage.urls import as_path
from datamodules.errors import DataError, MissingDataError

_DIGESTED_FILES, _DIGESTED_BYTES = 8, 1 << 16


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def folders_above(path: str) -> list[str]:
    """The folders that hold a path, outermost first, without the root."""
    return list(accumulate(path.split("/")[:-1], joined))


def is_hidden(path: str) -> bool:
    return any(map(is_hidden_name, path.split("/")))


def _listed(folder: Path) -> Folder | None:
    with suppress(OSError):  # It is reported when the walk comes to it.
        return storage.list(folder)
    return None


class Listing:
    """Paths are relative to `base`, with `/` between their parts, and the base itself is the empty path.

    `elsewhere` holds the files and folders that belong to another root, such as a `val_data_dir` inside this one.
    """

    def __init__(self, root: Root, exclusion: Exclusion | None = None, elsewhere: Collection[str] = ()) -> None:
        self.root, self._elsewhere = root.path, elsewhere
        self.has_others, self.root_parts = bool(elsewhere), root.parts
        self.is_file = not root.parts and not storage.is_folder(root.path)
        self.base = root.path.parent if self.is_file else root.path
        self._exclusion = (exclusion or Exclusion(None)).within(self.base)
        self.chosen = self.is_file or (root.matches is not None and not root.has_folders)
        """Whether the user named these very files, which are then samples whatever their endings."""
        self.files: dict[str, int] = {}
        """Each file and its identity, which links share."""
        self.links: set[str] = set()
        self.excluded: list[str] = []
        self.hidden: list[str] = []
        self.broken: dict[str, str] = {}
        """Links that may have been folders, and their missing targets."""
        self.broken_files: dict[str, str] = {}
        """The same for links that are named like files. They are in `files`, and fail when they are read."""
        self.moved: dict[str, str] = {}
        """The location of each file that is not at its path, since it is in an archive or was listed from elsewhere."""
        self.clashes: dict[str, str] = {}
        """Paths that a second archive also has, and the location there."""
        self.shadowed: list[str] = []
        """Paths under which a zip has several different files."""
        self._names: dict[str, list[str]] = {"": []}
        self._subfolders: dict[str, list[str]] = {"": []}
        self._only: dict[str, set[str]] = {}
        """Where a pattern matches folders: the folders above the matches, and the names in each that lead to one."""
        for match in root.matches if root.matches and root.has_folders else ():
            for path in (*folders_above(match), match):
                self._only.setdefault(parent_of(path), set()).add(name_of(path))
        for path, part in root.parts:
            self.add_file(path, str(part), storage.stat(part).identity)
        if self.is_file:
            self._add_chosen(root.path.name)
        elif not self.chosen and not root.parts:
            self._walk("", self.base, ())
        for path in root.matches if root.matches and self.chosen else ():
            if self._exclusion(path):
                self.excluded.append(path)
            else:
                self._add_chosen(path)
        self.listed = [path for path in root.matches or () if root.is_list and path in self.files]
        """The files of a user's list, in its order and with its repeats."""

    def _add_chosen(self, path: str) -> None:
        parts = path.split("/")
        if not any("/".join(parts[: depth + 1]) in self._elsewhere for depth in range(len(parts))):
            self.files[path] = storage.stat(self.base / path).identity
            self._names.setdefault(parent_of(path), []).append(name_of(path))

    def _make_folder(self, folder: str) -> None:
        if folder not in self._subfolders:
            self._names.setdefault(folder, [])
            self._subfolders[folder] = []
        if folder and name_of(folder) not in self.subfolders(parent := parent_of(folder)):
            self._make_folder(parent)
            insort(self._subfolders[parent], name_of(folder))

    def add_file(self, path: str, location: str, identity: int) -> None:
        """Show a file from elsewhere at `path`."""
        if self._exclusion(path):
            self.excluded.append(path)
        elif path in self.files:
            self.clashes[path] = location
        else:
            self._make_folder(parent_of(path))
            self._names[parent_of(path)].append(name_of(path))
            self.files[path], self.moved[path] = identity, location

    def remove_file(self, path: str) -> None:
        del self.files[path]
        self._names[parent_of(path)].remove(name_of(path))

    def remove_folder(self, folder: str) -> None:
        """Hide a folder from layout rules. Its files must still be accounted for."""
        if name_of(folder) in (siblings := self.subfolders(parent_of(folder))):
            siblings.remove(name_of(folder))

    def unpack(self, archive: Path, folder: str) -> None:
        """Show an archive's content in `folder`, beside whatever is there."""
        only, self._only = self._only, {}
        if folder not in self._elsewhere and self._walk(folder, archive, (), moved=True):
            self._make_folder(folder)
        self._only = only

    def _walk(
        self, folder: str, source: Path, above: tuple[int, ...], entries: Folder | None = None, *, moved: bool = False
    ) -> bool:
        """List `source` and all below it as `folder`. False if it is to count as absent."""
        prefix, excluded, before = joined(folder, ""), bool(folder) and self._exclusion(folder), len(self.excluded)
        try:
            entries = entries or storage.list(source)
        except OSError as error:
            if excluded:
                return False
            remedy = f" To leave it out, set {exclude_setting(folder)}." if folder else ""
            raise DataError(f"Cannot list {source}: {error.strerror}.{remedy}") from None
        if entries.identity in above:  # A link back to a parent.
            return False
        files, folders, broken = entries.files, list(entries.folders), entries.broken
        if (only := self._only.get(folder)) is not None:
            files = {name: identity for name, identity in files.items() if name in only}
            broken = {name: target for name, target in broken.items() if name in only}
            folders = [name for name in folders if name in only]
        for name, target in broken.items():
            if "." in name:
                files[name], self.broken_files[prefix + name] = key(str(self.base), prefix, name), target
            elif not self._exclusion(prefix + name):
                self.broken[prefix + name] = target
        self.hidden += [prefix + name for name in (*files, *folders) if is_hidden_name(name)]
        names = [name for name in files if name[0] != "."]
        if self._elsewhere:
            names = [name for name in names if prefix + name not in self._elsewhere]
        if self._exclusion:
            self.excluded += (left_out := [prefix + name for name in names if self._exclusion(prefix + name)])
            names = [name for name in names if not self._exclusion(prefix + name)] if left_out else names
        if shadowed := storage.shadowed(source):
            self.shadowed += [prefix + name for name in names if name in shadowed]
        if moved:
            place = f"{source}/"
            self.clashes.update({prefix + name: place + name for name in names if prefix + name in self.files})
            names = [name for name in names if prefix + name not in self.files]
            self.moved.update({prefix + name: place + name for name in names})
        self.files.update({prefix + name: files[name] for name in names})
        self.links.update(prefix + name for name in entries.links)
        inner = (name for name in folders if not is_hidden_name(name) and prefix + name not in self._elsewhere)
        sources, above = {name: source / name for name in sorted(inner)}, (*above, entries.identity)
        ahead = concurrently(_listed, list(sources.values())) if is_url(str(source)) else [None] * len(sources)
        subfolders = [
            name
            for name, listed in zip(sources, ahead, strict=True)
            if self._walk(prefix + name, sources[name], above, listed, moved=moved)
        ]
        if excluded or (folder and len(self.excluded) > before and not names and not subfolders):
            return False
        if moved:
            names, subfolders = self.names_in(folder) + names, sorted({*self.subfolders(folder), *subfolders})
        self._names[folder], self._subfolders[folder] = names, subfolders
        return True

    def location(self, path: str) -> Path:
        return as_path(self.moved[path]) if path in self.moved else self.base / path

    def folder_name(self, folder: str) -> str:
        """A folder's own name. An archive has that of the folder that it would unpack to."""
        name = self.location(folder).name
        return stem_of(name) if is_archive(name) else name

    def names_in(self, folder: str) -> list[str]:
        """The files directly in a folder, in the order that the storage lists them."""
        return self._names.get(folder, [])

    def subfolders(self, folder: str) -> list[str]:
        """The sorted names of the folders directly in a folder."""
        return self._subfolders.get(folder, [])

    def folders(self, top: str = "") -> Iterator[str]:
        """`top` and every folder below it."""
        yield top
        for name in self.subfolders(top):
            yield from self.folders(joined(top, name))

    def below(self, folder: str = "", endings: Sequence[str] = ("",)) -> list[str]:
        """The sorted paths of all files below a folder whose names end so, in any letter case."""
        wanted = tuple(ending.lower() for ending in endings)
        if self.chosen:
            return [
                path for path in self.files if path.startswith(joined(folder, "")) and path.lower().endswith(wanted)
            ]
        paths = (joined(inner, name) for inner in self.folders(folder) for name in self.names_in(inner))
        return sorted(path for path in paths if path.lower().endswith(wanted))

    def child(self, folder: str, name: str) -> str | None:
        """The path of the entry of `folder` called `name`, in any letter case."""
        entries = [*self.subfolders(folder), *self.names_in(folder)]
        alike = (entry for entry in entries if folded(entry) == folded(name))
        return None if (found := name if name in entries else next(alike, None)) is None else joined(folder, found)

    def locate(self, folder: str, name: str, remedy: str) -> str:
        """`child`, or the same one folder down, past any lone folders that archives add. Otherwise an error."""
        if self.is_file:
            raise DataError(f"{self.root} is a file. Unpack it, and give the folder.")
        top = folder
        while not (found := self.child(top, name)) and len(folders := self.subfolders(top)) == 1:
            top = joined(top, folders[0])
        if found:
            return found
        deeper = [found for inner in folders if (found := self.child(joined(top, inner), name))]
        if len(deeper) > 1:
            first, second = map(self.location, deeper[:2])
            raise DataError(f"Both {first} and {second} exist. Set data_dir to the folder that holds the right one.")
        if not deeper:
            raise MissingDataError(f"{self.location(folder)} has no '{name}'. {remedy}")
        return deeper[0]

    def excludes(self, path: str) -> bool:
        """Whether `exclude` covers a path, such as one that a table names."""
        return self._exclusion(path)

    @cached_property
    def digest(self) -> int:
        """Tells this root from a dataset's others, wherever they lie: its paths, and the content of a few files."""
        paths = sorted(self.files)
        sampled = paths[:: max(len(paths) // _DIGESTED_FILES, 1)]
        return key("\0".join(paths), *(storage.digest(self.location(path), _DIGESTED_BYTES) for path in sampled))
