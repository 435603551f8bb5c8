"""A dataset whose files and splits Hugging Face's `datasets` finds: on the hub, or as its card or the user says."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.core.manifest import Listing
from datamodules.core.manifest.roots import Root, as_list
from datamodules.core.source import Split
from datamodules.core.splits.names import split_named
from datamodules.core.splits.overlap import OverlapError
from datamodules.core.storage import storage
from datamodules.errors import ConfigError
from datamodules.language.text import hub


@dataclass(frozen=True)
class LibraryDataset:
    """Its `repr` says all that decides each split's rows."""

    path: str | None
    """`load_dataset`'s first argument, which counts if there are no `roots`."""
    roots: list[Path]
    val_roots: list[Path]
    name: str | None
    data_files: str | list[str] | dict[str, str | list[str]] | None
    revision: str | None
    train_split: str
    val_split: str | None
    holds_out: bool
    """Whether a holdout replaces a published validation split."""
    allow_overlap: bool

    def __str__(self) -> str:
        return str(next(iter(self.roots), self.path))

    def local_files(self) -> list[str]:
        """All that the rows may depend on; none for a dataset on the hub."""
        roots = self.roots
        if not roots and self.path in hub.BUILDERS.values():
            roots = [path for paths in self._named_files().values() for path in paths]
        listings = (Listing(Root(root)) for root in (*roots, *self.val_roots) if roots)
        return [str(files.location(path)) for files in listings for path in files.below()]

    def load(self, columns: list[str], options: dict[str, Any]) -> dict[Split, Any]:
        """The `datasets.Dataset` of each split that there is. `columns` hold text."""
        options = options | {"name": self.name, "data_files": self.data_files}
        own = self._published(self.roots, columns, options)
        apart = self._published(self.val_roots, columns, options) if self.val_roots else {}
        for field, name in (("train_split", self.train_split), ("val_split", not apart and self.val_split)):
            if name and name not in own:
                raise ConfigError(f"{field} is '{name}', but the dataset has {', '.join(own)}.")
        val, test = self._val_name(own, apart), next((name for name in own if split_named(name) == "test"), None)
        if not self.allow_overlap:
            own_val = val if not apart or _identities(self.val_roots) == _identities(self.roots) else None
            self._refuse_overlap(own_val)
            test = None if test in (self.train_split, own_val) else test
        splits: dict[Split, Any] = {"train": own[self.train_split]}
        if val is not None:
            splits["val"] = (apart or own)[val]
        if test is not None:
            splits["test"] = own[test]
        return splits

    def _published(self, roots: list[Path], columns: list[str], options: dict[str, Any]) -> dict[str, Any]:
        if roots:
            found = hub.load_folder(roots, columns, options)
        else:
            found = hub.load(self.path, columns, revision=self.revision, **options)
        return dict(found) if isinstance(found, dict) else {self.train_split: found}

    def _val_name(self, own: dict[str, Any], apart: dict[str, Any]) -> str | None:
        """`apart` has the splits of `val_data_dir`. Any of those validates, if none is named so."""
        if self.val_split in (apart or own):
            return self.val_split
        if apart:
            return next((name for name in apart if split_named(name) == "val"), next(iter(apart)))
        published = (name for name in own if split_named(name) == "val" and name != self.train_split)
        return None if self.holds_out else next(published, None)

    def _named_files(self) -> dict[str, list[Path]]:
        """The local files that `data_files` names for each split."""
        groups = self.data_files if isinstance(self.data_files, dict) else {self.train_split: self.data_files or []}
        start = next(iter(self.roots), Path.cwd())
        return {
            name: [Path(path) for pattern in as_list(group) for path in sorted(storage.glob(start / pattern))]  # type: ignore[arg-type]
            for name, group in groups.items()
        }

    def _refuse_overlap(self, val: str | None) -> None:
        files = self._named_files()
        trained = _identities(files.pop(self.train_split, []))
        shared = [path for paths in files.values() for path in paths if storage.stat(path).identity in trained]
        if shared or val == self.train_split:
            what = shared[0] if shared else f"The split '{val}'"
            raise OverlapError(f"{what} is both trained and evaluated on. Use other data, or set allow_overlap=true.")


def _identities(paths: list[Path]) -> set[object]:
    return {storage.stat(path).identity for path in paths}
