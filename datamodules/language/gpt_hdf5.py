"""Already tokenised data: ModelZoo's HDF5 formats, flat `.bin` and `.npy` files, and tables of `input_ids`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from datamodules.core.demo import DEMO
from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.kinds import ending_of, is_never_data, stem_of
from datamodules.core.manifest.listing import name_of
from datamodules.core.manifest.named_files import add_named_files
from datamodules.core.manifest.roots import Root, as_list, existing
from datamodules.core.manifest.scan import with_validation
from datamodules.core.mixing import MixtureEntry, Subset
from datamodules.core.schema import Count, Paths, Whole, datamodule
from datamodules.core.source import Split
from datamodules.core.splits.saved import SavedSplits
from datamodules.core.splits.splits import Splits
from datamodules.core.storage import storage
from datamodules.errors import ConfigError, MissingDataError
from datamodules.language.demo import demo_documents, write_demo_tokenizer
from datamodules.language.mixing import MixedTokenDataModule
from datamodules.language.pretokenized import tables
from datamodules.language.pretokenized.detect import ReadOptions, ids_needed
from datamodules.language.pretokenized.mixture_splits import MixtureSplits, entries
from datamodules.language.results.export import write_samples
from datamodules.language.source import TokenSource
from datamodules.language.text.find_tokenizer import TokenizerField, find_tokenizer
from datamodules.language.text.tokenizer import Tokenizer

_ENDINGS = (".h5", ".hdf5", ".bin", ".npy")
_UNREAD = (".idx", ".npz", ".parquet", ".arrow", ".mds", ".ds", ".tfrecord")


@datamodule
class GptHdf5DataModule(MixedTokenDataModule):
    """The format is recognised from the files: samples, samples of packed documents, or a corpus."""

    demo_defaults: ClassVar[dict[str, Any]] = {"batch_size": 16}

    max_sequence_length: Count | None = Field(
        default=None, le=1 << 24, description="Positions in a sample. A corpus needs it; samples have their own."
    )
    data_subset: Subset | None = Field(
        default=None, description="The shares of `data_dir` to use, as in `0.1-0.3,0.7-1.0`."
    )
    val_data_subset: Subset | None = Field(default=None, description="The shares of `val_data_dir` to use.")
    sort_files: bool = Field(default=True, description="Order files by path. False: as the folders list them.")
    use_vsl: bool | None = Field(
        default=None, description="Give `attention_span` and `position_ids`. Null: if samples store them."
    )
    features_list: list[str] | None = Field(
        default=None, description="The names of a sample's rows, if `data_params.json` does not give them."
    )
    dataset_map_fn: Callable[..., Any] | None = Field(
        default=None, description="Turns a stored sample, a NumPy array, into a dict. Torch backend only."
    )
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = Field(
        default=None,
        description="The type of the tokens in a `.bin` with no header or `.idx`. nanoGPT writes `uint16`.",
    )
    eos_id: Whole | None = Field(
        default=None, lt=1 << 31, description="Ends a document, for `use_vsl`. Null: as the data or tokenizer records."
    )
    pad_id: Whole | None = Field(
        default=None, lt=1 << 31, description="What `pad_last` fills rows with. Null: as the data records, else 0."
    )
    tokenizer: TokenizerField | None = Field(
        default=None, description="Gives the vocabulary, and shows ids as text. Null: the one in `data_dir`, if any."
    )
    max_read_bytes: Count = Field(default=1 << 28, description="A file with larger samples or chunks is refused.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.data_dir is None) == (self.mixture is None):
            raise ConfigError("Set exactly one of data_dir and mixture.")
        if self.mixture and self.data_subset:
            raise ConfigError("data_subset does nothing beside mixture. Put it in the mixture's entries.")
        if self.val_data_subset and self.val_data_dir is None:
            raise ConfigError(
                "val_data_subset chooses from val_data_dir. Set that too, if need be to data_dir's value."
            )
        if self.dataset_map_fn is not None and (self.backend == "dali" or self.pad_last):
            raise ConfigError("dataset_map_fn makes its own samples, so it needs backend=torch and pad_last=false.")

    def write_demo(self, folder: Path) -> None:
        tokenizer, length = write_demo_tokenizer(folder), 64
        end = tokenizer.vocab_size - 1
        tokens = np.concatenate([[*ids, end] for ids in tokenizer.encode(demo_documents(500))])
        windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
        samples = np.stack([windows[:, :-1], np.ones_like(windows[:, 1:]), windows[:, 1:]], axis=1)
        for split, part in (("train", samples[50:]), ("val", samples[:50])):
            write_samples(folder / split, part, vocab_size=tokenizer.vocab_size, eos_id=end, pad_id=end)

    @property
    def roots(self) -> list[Path]:
        return [root for each in self._entries() for root in self._paths("data_dir", each.data_dir)]

    @property
    def val_roots(self) -> list[Path]:
        return [root for each in self._val_entries() for root in self._paths("val_data_dir", each.data_dir)]

    def _paths(self, field: str, given: Paths) -> list[Path]:
        """Megatron names a pair of files by their common prefix."""
        if given == DEMO == self.data_dir:
            return super().roots
        paths: list[str | Path] = []
        for each in as_list(given):
            pair = Path(f"{str(each).removesuffix('.idx')}.bin").expanduser()
            paths.append(pair if storage.is_file(pair) and not storage.is_folder(Path(each).expanduser()) else each)
        return existing(field, paths)

    def _entries(self) -> list[MixtureEntry]:
        return entries(self.mixture, self.data_dir, self.data_subset)

    def _val_entries(self) -> list[MixtureEntry]:
        return entries(self.val_mixture, self.val_data_dir, self.val_data_subset)

    def _roots_of(self, field: str, entry: MixtureEntry) -> list[Root]:
        paths = self._paths(field, entry.data_dir)
        if self.sort_files:  # As their files' whole paths sort.
            paths.sort(key=lambda path: f"{path}{'/' * storage.is_folder(path)}")
        return list(map(Root, paths))

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        found.expected = "Tokens are read from .h5, .hdf5, .bin and .npy files, or else from tables of input_ids."
        candidates = [path for path in files.files if not is_never_data(name_of(path))]
        named = [path for path in candidates if path.lower().endswith(_ENDINGS)]
        named = named or [path for path in candidates if ending_of(path) in tables.ENDINGS]
        if not (paths := list(files.files if files.is_file else named)):
            raise MissingDataError(f"{files.root} has no .h5, .bin, .npy or .parquet files.")
        indices = [stem_of(path) + ending for path in (*paths, *files.excluded) for ending in (".idx", ".IDX")]
        found.leave_out(
            (path for path in indices if stem_of(path) + ".bin" in files.excluded), "indices of excluded files"
        )
        for path in indices[: 2 * len(paths)]:
            found.use(path)
        add_named_files(files, found, sorted(paths) if self.sort_files else paths)

    def could_be_data(self, path: Path) -> bool:
        return ending_of(path.name) in (*_ENDINGS, *_UNREAD)

    def _validation(self) -> list[tuple[MixtureEntry, Manifest]]:
        def find() -> list[tuple[MixtureEntry, Manifest]]:
            given = self._val_entries()
            return [(each, self.scanner().scan(self._roots_of("val_data_dir", each), "val")) for each in given]

        return self.remember("validation", find)

    def all_splits(self) -> list[Splits]:
        def divide(entry: MixtureEntry) -> Splits:
            validation, policy = self._validation(), self.split_policy
            whole = [
                Root(path)
                for each, _ in validation
                if not each.data_subset
                for path in self._paths("val_data_dir", each.data_dir)
            ]
            data = self.scanner().scan(self._roots_of("data_dir", entry), "data", whole)
            manifest = with_validation(data, Manifest.join([records for _, records in validation]))
            if entry.data_subset or any(each.data_subset for each, _ in validation):
                # Parts of one file may be in two splits. `MixtureSplits` compares those.
                policy = replace(policy, compares_files=False)
            return Splits(manifest, policy, entry.data_dir, whole_records=False)

        return self.remember("all splits", lambda: list(map(divide, self._entries())))

    def _division(self) -> MixtureSplits:
        def divide() -> MixtureSplits:
            tokenizer = self.text_tokenizer() if self.use_vsl else None
            options = ReadOptions(
                self.max_sequence_length,
                self.use_vsl,
                self.features_list,
                self.token_dtype,
                self.settings()["vocab_size"],
                self.eos_id,
                tokenizer.end_id() if tokenizer else None,
                self.store_options(self.max_read_bytes),
                whole_windows=self.dataset_map_fn is not None,
            )
            training = list(zip(self._entries(), self.all_splits(), strict=True))
            return MixtureSplits(training, self._validation(), options, self.split_policy)

        return self.remember("division", divide)

    def build_saved_splits(self) -> SavedSplits:
        return self._division().saved()

    def build_source(self, split: Split) -> TokenSource:
        return self._division().source(split, None if split == "train" else self.val_num_samples)

    def special_ids(self) -> tuple[int | None, int]:
        ends = self.eos_id, *(params.eos_id for params in self._division().params)
        end = next((end for end in ends if end is not None), None)
        pads = self.pad_id, *(params.pad_id for params in self._division().params), end, 0
        return end, next(pad for pad in pads if pad is not None)

    def recorded_vocab_size(self) -> int | None:
        if recorded := max(params.vocab_size or 0 for params in self._division().params):
            return max(recorded, *((each or 0) + 1 for each in self.special_ids()))
        return super().recorded_vocab_size()

    def infer_vocab_size(self) -> int | None:
        """As recorded; else enough for every id, if the data is small enough to look at or its type is narrow."""
        return self.recorded_vocab_size() or self.remember("ids", lambda: ids_needed(self._division().opened.values()))

    def text_tokenizer(self) -> Tokenizer | None:
        given = self.tokenizer_folder() if self.tokenizer is None else self.tokenizer
        return self.remember("tokenizer", lambda: None if given is None else find_tokenizer(given))

    def reading_notes(self) -> list[str]:
        opened = self._division().opened.values()
        notes = [
            f"{count:,} of the files: {form}."
            for form, count in sum((each.forms for each in opened), Counter[str]()).items()
        ]
        if size := self.recorded_vocab_size():
            notes.append(f"The recorded vocabulary has {size:,} ids.")
        if self.batch_format == "modelzoo":
            notes.append("Loss weights are kept, as attention_mask.")
        return notes + super().reading_notes()

    def map_function(self) -> Callable[..., Any] | None:
        return self.dataset_map_fn
