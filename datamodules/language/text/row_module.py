"""The base of modules whose data is rows: in files, or in anything that `datasets.load_dataset` opens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from datamodules.core.holdout import Hashes, hashed
from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.named_files import add_named_files
from datamodules.core.manifest.roots import existing
from datamodules.core.order.rng import key
from datamodules.core.schema import Count, datamodule
from datamodules.core.source import LABELLED_SPLITS, Split
from datamodules.core.splits import version1
from datamodules.core.splits.names import split_named
from datamodules.core.splits.saved import SavedSplits, packed, probes_of
from datamodules.core.splits.splits import Splits, raise_first
from datamodules.core.storage import storage
from datamodules.errors import ConfigError, NoLabelsError
from datamodules.language.store.inputs import Encoder, Input, Item, Reading, file_inputs
from datamodules.language.store.tokenise import Tokenised, tokenise
from datamodules.language.text import hub
from datamodules.language.text.files import data_files
from datamodules.language.text.hub import BUILDERS, describes_itself
from datamodules.language.text.library_dataset import LibraryDataset
from datamodules.language.text.module import TokenisingDataModule
from datamodules.language.text.rows import Rows, read_rows

_PROBED_ROWS = 1000
_NOT_PASSED = {"cache_dir", "path", "revision", "split", "streaming", "token", "trust_remote_code"}


class RowSplits(NamedTuple):
    """Every split's tokens, and which rows of their table each split has."""

    text: Tokenised
    names: list[str]
    """Of the inputs."""
    rows: dict[Split, NDArray[np.int64]]
    saved: SavedSplits


@datamodule
class RowDataModule(TokenisingDataModule):
    """Without a validation split, whole rows are held out by the hashes of their content."""

    endings: ClassVar[tuple[str, ...]] = tuple(BUILDERS)

    dataset_path: str | None = Field(
        default=None, description="In place of `data_dir`: `load_dataset`'s first argument, such as a hub name."
    )
    default_dataset: str | None = Field(
        default=None, description="For presets: the hub name to load if neither of those is set."
    )
    dataset_name: str | None = Field(default=None, description="The dataset's configuration.")
    data_files: str | list[str] | dict[str, str | list[str]] | None = Field(
        default=None, description="Files or patterns within the dataset, or a mapping from splits to them."
    )
    revision: str | None = Field(default=None, description="A branch, tag or commit on the hub.")
    load_arguments: dict[str, Any] = Field(
        default_factory=dict, description="Further arguments of `load_dataset`, such as a CSV file's `names`."
    )
    train_split: str = Field(default="train", description="The split to train on.")
    val_split: str | None = Field(
        default=None, description="The split to validate on. Null: `validation` if there is one, else a holdout."
    )
    max_rows: Count | None = Field(
        default=None, description="Use only the first rows of the training split, and no `test` split."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.data_dir or self.mixture) and self.dataset_path is not None:
            raise ConfigError("Set only one of data_dir, mixture and dataset_path.")
        if not (self.data_dir or self.mixture or self.dataset_path or self.default_dataset):
            raise ConfigError("Set data_dir to local files, or dataset_path to a dataset on the Hugging Face hub.")
        if self.revision is not None and (self.data_dir or self.mixture):
            raise ConfigError("revision is for a dataset on the hub, and these files are not. Unset it.")
        if "pandas" in (self.dataset_path, self.default_dataset):
            raise ConfigError("dataset_path=pandas reads pickles, which can run code. Save the table as Parquet.")
        if refused := _NOT_PASSED & set(self.load_arguments):
            raise ConfigError(
                f"load_arguments cannot have {', '.join(sorted(refused))}. Use the field for it; a hub token goes in "
                "HF_TOKEN, since settings are saved in checkpoints."
            )

    # What a dataset provides.

    def row_encoder(self) -> Encoder:
        """The first of its facts is the hash by which a row is held out."""
        raise NotImplementedError

    def row_items(self, encoder: Any, rows: Rows, progress: Reading) -> Iterator[Item]:
        raise NotImplementedError

    # Files.

    @property
    def roots(self) -> list[Path]:
        local = self.dataset_path and storage.find(Path(self.dataset_path).expanduser())
        return existing("dataset_path", self.dataset_path) if local else super().roots

    @property
    def _reads_files(self) -> bool:
        """False where the library finds the files and splits: on the hub, or as the dataset or the user says."""
        custom = split_named(self.train_split) != "train" or split_named(self.val_split or "val") != "val"
        if custom or self.data_files or self.dataset_name or not (roots := self.roots):
            return False
        return not any(map(describes_itself, [*roots, *self.val_roots]))

    def build_manifest(self) -> Manifest:
        if self._reads_files:
            return super().build_manifest()
        for name in ("exclude", "group_pattern"):
            if getattr(self, name) is not None:
                raise ConfigError(
                    f"{name} is for files in data_dir, and here the library chooses them. Use data_files."
                )
        return Manifest.of([], [])

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        found.expected = f"Folders are searched for {', '.join(self.endings)}, compressed or not."
        add_named_files(files, found, data_files(files, self.endings, self.text_columns()[0]))

    def own_splits(self) -> list[Splits]:
        return [self.splits] if self._reads_files else []

    # Splits.

    def _from_files(self, encoder: Encoder) -> dict[Split, list[Input]]:
        splits = self.splits
        raise_first(splits.faults("train") or splits.faults("val"))
        if self.val_split and not len(splits.rows("val")):
            raise ConfigError(f"val_split is '{self.val_split}', but {self.roots[0]} has no validation files.")
        names = LABELLED_SPLITS if splits.has("test") and not splits.faults("test") else LABELLED_SPLITS[:2]

        def read(path: Path, progress: Reading) -> Iterator[Item]:
            return self.row_items(encoder, islice(self._file_rows(path, progress), progress.most_rows), progress)

        return {name: file_inputs(self.records(name), [*self.roots, *self.val_roots], read) for name in names}

    def _file_rows(self, path: Path, progress: Reading) -> Rows:
        if not self.load_arguments and self.has_rows(path):
            yield from read_rows(path, progress, self.max_read_bytes, self.reads_column)
            return
        with hub.scratch_folder(self.store_options(self.max_read_bytes).cache.parent) as scratch:
            (rows,) = hub.load_files([str(path)], self.text_columns(), {"cache_dir": scratch} | self.load_arguments)
            progress.from_table = True
            yield from enumerate(hub.rows_of(rows, self.reads_column), 1)
        progress.advance(storage.stat(path).size)

    def _from_library(self, encoder: Encoder, stack: ExitStack) -> dict[Split, list[Input]]:
        """An input for each split; one that the dataset lacks has no rows. Local files are loaded only if need be."""
        dataset = LibraryDataset(
            path=self.dataset_path or self.default_dataset,
            roots=self.roots,
            val_roots=self.val_roots,
            name=self.dataset_name,
            data_files=self.data_files,
            revision=self.revision,
            train_split=self.train_split,
            val_split=self.val_split,
            holds_out=self.split_policy.replaces_published,
            allow_overlap=self.allow_overlap,
        )
        files = dataset.local_files()

        @cache
        def loaded() -> dict[Split, Any]:
            parent = self.store_options(self.max_read_bytes).cache.parent
            scratch = {"cache_dir": stack.enter_context(hub.scratch_folder(parent))} if files else {}
            return dataset.load(self.text_columns(), scratch | self.load_arguments)

        def read(split: Split, progress: Reading) -> Iterator[Item]:
            progress.from_table = True
            rows = hub.rows_of(loaded()[split], self.reads_column) if split in loaded() else ()
            return self.row_items(encoder, enumerate(islice(rows, progress.most_rows), 1), progress)

        version = key(storage.version(files), *files) if files else key(*map(hub.version_of, loaded().values()))
        return {
            split: [Input(f"the {split} split of {dataset}", split, repr(dataset), version, 0, partial(read, split))]
            for split in LABELLED_SPLITS
        }

    def rows_for(self, split: Split) -> list[Split]:
        """Which of `row_splits` serve a split."""
        found = self.row_splits()
        if split == "test" and self._reads_files and self.splits.has("test"):
            raise_first(self.splits.faults("test"))
        if split == "test" and not len(found.rows["test"]):
            raise NoLabelsError("The dataset has no test split. Use stage=validate.")
        if split != "predict":
            return [split]
        if len(found.rows["test"]):
            return ["test"]
        return ["val"] if len(found.rows["val"]) and not found.saved.holdout else ["train", "val"]

    def own_saved_splits(self) -> SavedSplits:
        return self.splits.saved().plus(self.row_splits().saved)

    def row_splits(self) -> RowSplits:
        return self.remember("rows", self._divide)

    def _divide(self) -> RowSplits:
        encoder, options = self.row_encoder(), self.store_options(self.max_read_bytes)
        _ = self.splits  # It refuses settings that the library would ignore.
        with ExitStack() as stack:
            inputs = self._from_files(encoder) if self._reads_files else self._from_library(encoder, stack)
            if self.max_rows is not None:
                first = _first_rows(inputs["train"], self.max_rows, lambda one: tokenise([one], encoder, options))
                inputs = {"train": list(first), "val": inputs["val"]}
            everything = list(chain(*inputs.values()))
            text = tokenise(everything, encoder, options, self.opening())
        split_of = np.repeat([LABELLED_SPLITS.index(split) for split in inputs], list(map(len, inputs.values())))[
            text.owners()
        ]
        rows = {split: np.flatnonzero(split_of == number) for number, split in enumerate(LABELLED_SPLITS)}
        # A long row has several pieces in the table, and the first has its hash.
        table, training = text.table(), rows["train"]
        opens = (np.diff(table[training, 1], prepend=-1) != 0) | (np.diff(text.owners()[training], prepend=-1) != 0)
        held, saved = self._holdout(table[training[opens], 2], has_validation=len(rows["val"]) > 0)
        if held is not None:
            held = held[opens.cumsum() - 1]
            rows["train"], rows["val"] = training[~held], training[held]
        return RowSplits(text, [each.name for each in everything], rows, saved)

    def _holdout(self, hashes: Hashes, *, has_validation: bool) -> tuple[NDArray[np.bool_] | None, SavedSplits]:
        if has_validation or not (policy := self.split_policy).description:
            return None, SavedSplits(probes=tuple(probes_of(hashes[:_PROBED_ROWS])))
        groups = hashed(map(str, hashes.tolist()), policy.seed)
        held = version1.held_rows(len(groups), policy) if policy.rules == 1 else policy.hold_out(groups, hashes)
        chosen = packed(np.unique(groups[held]))
        return held, SavedSplits(holdout=policy.description, held=chosen, probes=tuple(probes_of(hashes)))


def _first_rows(inputs: list[Input], count: int, tokenised: Callable[[Input], Tokenised]) -> Iterator[Input]:
    """The inputs, cut short after `count` rows in all."""

    def read(whole: Input, most: int, progress: Reading) -> Iterator[Item]:
        progress.most_rows = most
        return whole.read(progress)

    for each in inputs:
        if count > 0:
            yield (cut := each._replace(folder=f"{each.folder} {count}", read=partial(read, each, count)))
            count -= len(np.unique(tokenised(cut).table()[:, 1]))
