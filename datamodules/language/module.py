"""The base of the language family."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from lightning.pytorch import Callback
from pydantic import Field

from datamodules.core.cache import CacheSettings
from datamodules.core.fields import Backend
from datamodules.core.loader.loader import Loader, TrainingLoader
from datamodules.core.module import DataModule
from datamodules.core.runtime.transfer import Transfer
from datamodules.core.schema import Count, Paths, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError, NoLabelsError
from datamodules.language.batch.job import Format, TokenBatcher
from datamodules.language.results.export import export_splits
from datamodules.language.results.writer import TokenWriter
from datamodules.language.source import TokenSource
from datamodules.language.store.tokenise import StoreOptions
from datamodules.language.text.find_tokenizer import holds_tokenizer, wrapped_tokenizer
from datamodules.language.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@datamodule
class TokenDataModule(DataModule):
    """Batches are dicts: int64 `input_ids`, and `labels` that are already shifted and -100 where nothing is scored.

    `shift_labels` is the same tensor as `labels`, which tells a Hugging Face model not to shift them again.
    """

    demo_epochs: ClassVar[int] = 3
    default_val_fraction: ClassVar[float | None] = None
    splits_whole_records: ClassVar[bool] = False
    labels_are_inputs: ClassVar[bool] = False
    """Whether each scored token is also in its row of `input_ids`. A window's last label is not."""

    data_dir: Paths | None = Field(  # type: ignore[assignment]
        default=None, description="The dataset's files or folders. `demo` generates a small learnable set."
    )
    batch_size: Count = Field(default=8, description="Samples in a batch on each device.")
    vocab_size: Count | None = Field(
        default=None, description="The model's vocabulary; an id beyond it is an error. Null: what the data records."
    )
    pad_last: bool = Field(
        default=False, description="Fill a short batch with rows of padding, which score nothing and have `index` -1."
    )
    batch_format: Literal["lightning", "modelzoo"] = Field(
        default="lightning", description="`modelzoo`: int32, with `attention_mask` as a loss mask in place of -100."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mixed_precision and self.map_function() is None:
            raise ConfigError(
                "mixed_precision sets the type of floating-point outputs, and a batch of tokens has none. Unset it, "
                "and set the Trainer's precision."
            )

    # What a dataset provides, besides its sources.

    def infer_vocab_size(self) -> int | None:
        return self.recorded_vocab_size()

    def recorded_vocab_size(self) -> int | None:
        """What the data or its tokenizer says, as opposed to what its ids need."""
        return None if (tokenizer := self.text_tokenizer()) is None else tokenizer.vocab_size

    def text_tokenizer(self) -> Tokenizer | None:
        """What turns ids back into text, if that is known."""
        return None

    def tokenizer_folder(self) -> Path | None:
        """The first root that holds a tokenizer, or else the folder in one that does, such as an archive's top one."""
        if (root := next(filter(holds_tokenizer, self.roots), None)) or self.split_policy.rules == 1:
            return root  # A run that began in release 0.1.0 goes on with the tokenizer that it found.
        return self.remember("wrapped tokenizer", lambda: next(filter(None, map(wrapped_tokenizer, self.roots)), None))

    def special_ids(self) -> tuple[int | None, int]:
        """The ids of the end of a document, if known, and of padding."""
        return None, 0

    def shortening(self) -> float:
        """The chance that a training sample is cut short."""
        return 0.0

    def map_function(self) -> Callable[..., Any] | None:
        return None

    # The family's part.

    def reading_notes(self) -> list[str]:
        """For `check`: what the stored tokens or text were taken to mean."""
        if not self.source("train").packed:
            return []
        return [
            "Rows are packed. `position_ids` and `attention_span` keep their documents apart, unless you add an "
            "`attention_mask`. Some models, such as BLOOM, MPT and Mamba, ignore them: see docs/language.md."
        ]

    def store_options(self, max_read_bytes: int) -> StoreOptions:
        cache = CacheSettings.outside([*self.roots, *self.val_roots], self.cache_dir, self.cache_bytes)
        cache = cache or CacheSettings(Path("~/.cache").expanduser(), self.cache_bytes)
        return StoreOptions(cache, self.on_error == "skip", max_read_bytes)

    @property
    def needs_processes(self) -> bool:
        return self.map_function() is not None

    def build_batcher(
        self, source: TokenSource, split: Split, backend: Backend, device: torch.device, workers: int
    ) -> TokenBatcher:
        if not source.labelled and split != "predict" and self.map_function() is None:
            raise ConfigError(f"The {split} data holds prompts without labels, so it can only serve predict.")
        form = Format(
            modelzoo=self.batch_format == "modelzoo",
            with_index=self.with_index,
            pad_id=self.special_ids()[1],
            vocab_size=self.settings()["vocab_size"] or self.recorded_vocab_size(),
            pad_last=self.pad_last,
            short_sequence_prob=self.shortening() if split == "train" else 0.0,
            map_fn=self.map_function(),
            float_dtype=self.float_dtype if self.mixed_precision else None,
        )
        policy = {"training": split == "train", "skip_errors": self.on_error == "skip"}
        return TokenBatcher(source, form, Transfer(device), dali=backend == "dali", **policy)

    @property
    def reference_model(self) -> str:
        return "gpt"

    def model_arguments(self) -> dict[str, Any]:
        return {} if (size := self.vocab_size) is None else {"vocab_size": size}

    def prediction_writer(self, folder: Path) -> Callback:
        return TokenWriter(self.snapshot().loader_spec("predict"), self.output_folder(folder), self.text_tokenizer())

    def plot(self, batch: Any, split: Split) -> "Figure":
        from datamodules.language.results.plot import plot_tokens  # noqa: PLC0415

        return plot_tokens(batch, self.text_tokenizer(), by_target=self.labels_are_inputs)

    def export(self, folder: Path) -> None:
        """Write each split as ModelZoo HDF5, in `folder/train` and so on. `folder` must be new or empty."""
        folder = self.output_folder(folder)
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ConfigError(f"{folder} is not an empty folder. Export to a new one.")
        if self.map_function() is not None:
            raise ConfigError("The results of dataset_map_fn cannot be exported. Unset it.")
        plain: dict[str, Any] = {"backend": "torch", "use_fast_dataloader": True, "duplicate_act_worker_data": False}
        whole: dict[str, Any] = {
            "batch_size": 64,
            "global_batch_size": None,
            "val_batch_size": 64,
            "drop_last": False,
            "partitions": None,
        }
        copy = self.snapshot(shuffle=False, **plain, **whole)
        copy.batch_format, copy.pad_last = "modelzoo", False
        loaders: dict[Split, Loader] = {"train": TrainingLoader(copy.loader_spec("train"))}
        if len(copy.source("val")):
            loaders["val"] = Loader(copy.loader_spec("val"))
        with suppress(NoLabelsError):
            loaders["test"] = Loader(copy.loader_spec("test"))
        eos_id, pad_id = copy.special_ids()
        export_splits(loaders, folder, copy.text_tokenizer(), vocab_size=copy.vocab_size, eos_id=eos_id, pad_id=pad_id)
