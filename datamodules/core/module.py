"""The base of every DataModule."""

import dataclasses
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self
from weakref import WeakSet, WeakValueDictionary

import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule
from pydantic import model_validator
from pydantic_core import ArgsKwargs

from datamodules.core.cache import CacheSettings
from datamodules.core.checkpointing import Checkpointing, only_chosen
from datamodules.core.demo import DEMO
from datamodules.core.field_limits import require_sane
from datamodules.core.fields import Backend
from datamodules.core.hparams import Hyperparameters
from datamodules.core.loader.dataset import Samples
from datamodules.core.loader.job import Batcher
from datamodules.core.loader.lightning import calling_trainer, tuned_batch_field
from datamodules.core.loader.loader import Loader, TrainingLoader
from datamodules.core.loader.passes import Passes
from datamodules.core.loader.spec import LoaderSpec
from datamodules.core.loader.state import Cursor
from datamodules.core.model_inputs import MODEL_INPUTS, ModelInputs
from datamodules.core.order.builder import Ordering
from datamodules.core.runtime.dali import require_dali
from datamodules.core.schema import PlainErrors, checked_arguments, checked_value, datamodule, primitive, rebuilt
from datamodules.core.source import Split
from datamodules.core.training_hooks import TrainingHooks
from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SPLITS_OF_STAGE: dict[str | None, tuple[Split, ...]] = {
    None: ("train", "val"),
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


@datamodule
class DataModule(Checkpointing, Ordering, TrainingHooks, LightningDataModule, metaclass=PlainErrors):
    """Lightning's hooks and the loaders. A dataset fills in `Sources`, and its family writes `build_batcher`."""

    demo_defaults: ClassVar[dict[str, Any]] = {}
    """Defaults that suit the demo data's sizes, in place of the fields' own."""

    @model_validator(mode="before")
    @classmethod
    def _prepare_arguments(cls, arguments: Any) -> Any:
        if not isinstance(arguments, ArgsKwargs):
            return arguments
        given = checked_arguments(cls, arguments.kwargs or {})
        return ArgsKwargs(arguments.args, cls.demo_defaults | given if given.get("data_dir") == DEMO else given)

    def __post_init__(self) -> None:
        """Subclasses extend this with the checks that span several fields."""
        for name, value in self.settings().items():
            require_sane(name, value)
        self._check_split_fields()
        LightningDataModule.__init__(self)
        self._forget(checkpoint=True)
        self._datasets: dict[Split, tuple[str, Samples]] = {}
        self._loaders: WeakSet[Loader] = WeakSet()
        self._passes = Passes()
        self._views: WeakValueDictionary[int, Hyperparameters] = WeakValueDictionary()
        # Not for the logger, where a key that the model shares, such as `num_classes`, would clash.
        self._log_hyperparams = False
        self._hparams = self._hparams_initial = AttributeDict(primitive(self.settings()))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__:
            require_sane(name, value := checked_value(type(self), name, value))
        elif "_loaders" in vars(self) and not (name.startswith("_") or name in vars(self) or hasattr(type(self), name)):
            # A user's subclass may keep attributes of its own, so there only a near miss is taken for a slip.
            built_in = type(self).__module__.startswith("datamodules.")
            if built_in or did_you_mean(name, self.settings(), closeness=0.92):
                raise ConfigError(f"{type(self).__name__} has no field '{name}'.{did_you_mean(name, self.settings())}")
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__:
            for view in vars(self).get("_views", {}).values():
                view.follow(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaders": None, "_passes": None, "_views": None, "trainer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _loaders=WeakSet(), _passes=Passes(), _views=WeakValueDictionary())

    def __repr__(self) -> str:
        defaults = {name: field.default for name, field in self.__pydantic_fields__.items()}  # type: ignore[attr-defined]
        changed = (
            f"{name}={value!r}"
            for name, value in self.settings().items()
            if value is not defaults[name] and defaults[name] != value
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from datamodules.core.display.notebook import summary_html  # noqa: PLC0415

        return summary_html(self, downloads=type(self).prepare_data is not DataModule.prepare_data)

    # What a family provides.

    def build_batcher(self, source: Any, split: Split, backend: Backend, device: torch.device, workers: int) -> Batcher:
        """What turns this split's steps into batches on `device`."""
        raise NotImplementedError

    @property
    def needs_processes(self) -> bool:
        """Whether batches draw from global generators, which threads would share."""
        return False

    @property
    def training_loader_class(self) -> type[TrainingLoader]:
        """The loader that can save and resume this module's order."""
        return TrainingLoader

    def plot(self, batch: Any, split: Split) -> "Figure":
        """Draw a batch, on a figure that pyplot does not manage."""
        raise NotImplementedError

    # Lightning's hooks.

    def prepare_data(self) -> None:
        """Generate the demo data, or see that the user's is there."""
        self._follow_trainer()
        if not self.predicts_new_files:
            _ = self.snapshot().roots

    def setup(self, stage: str | None = None) -> None:
        """Find the stage's samples. Every call looks at the files again."""
        if stage not in SPLITS_OF_STAGE:
            raise ConfigError(f"stage must be fit, validate, test or predict, not '{stage}'.")
        self._follow_trainer()
        self._forget()
        for split in SPLITS_OF_STAGE[stage]:
            self.snapshot(for_loading=True).source(split)

    def teardown(self, stage: str | None = None) -> None:
        for loader in list(self._loaders):
            loader.close()

    def state_dict(self) -> dict[str, Any]:
        """The splits, so that a run that continues or validates the checkpoint holds out the same samples, and
        the classes and preprocessing that its model has learnt.

        Without a Trainer, also how far the training loaders have come.
        """
        continued = self._current_memo().continued.splits
        saved = self.saved_splits() if self.knows("train") else continued and continued.to_state()
        cursor = self._passes.place if calling_trainer() is None else None
        state = {
            "splits": saved,
            MODEL_INPUTS: self.snapshot().recorded_inputs(),
            "objects": [] if self.family else self.given_objects(),  # A family's record has its own.
            "loader": cursor and cursor.to_state(),
        }
        return {name: part for name, part in state.items() if part}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Follow a state of this module's, or of its training loader's."""
        if "layout" in state_dict:
            state_dict = state_dict | {"loader": state_dict}
        if (record := ModelInputs.from_state(state_dict)) is not None and record != self.trained_on:
            stage = getattr(calling_trainer(), "state", None)
            self.follow_checkpoint(record, (stage and stage.fn) or ("fit" if "loader" in state_dict else None))
        vars(self)["_objects_of_run"] = state_dict.get("objects", ())
        if saved := state_dict.get("splits"):
            self.snapshot().continue_splits(saved, "loader" in state_dict)
        if "loader" in state_dict:
            self._passes.loaded = Cursor.from_state(state_dict["loader"])

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **fields: Any) -> Self:
        """The module of that run. Python objects that it was given, such as transforms, must be given again."""
        with only_chosen(fields):
            module = super().load_from_checkpoint(checkpoint_path, *args, **fields)
        module.require_objects(module.trained_on.objects if module.trained_on else module._objects_of_run)
        return module

    def train_dataloader(self) -> TrainingLoader:
        if (tuned := tuned_batch_field()) == "batch_size" and self.global_batch_size is not None:
            raise ConfigError(
                "global_batch_size overrides batch_size, so the Tuner would measure nothing. Unset it, or pass "
                "batch_arg_name='global_batch_size'."
            )
        if tuned in ("batch_size", "global_batch_size"):  # The Tuner doubles once past the split's size.
            setattr(self, tuned, min(getattr(self, tuned), len(self.source("train"))))
        spec = self.snapshot(for_loading=True).loader_spec("train")
        self._loaders.add(loader := self.training_loader_class(dataclasses.replace(spec, passes=self._passes)))
        return loader

    def val_dataloader(self) -> Loader | list[Loader]:
        """An empty list, which Lightning takes for none, if there is no validation data."""
        return self._loader("val") if len(self.snapshot().source("val")) else []

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")

    def _loader(self, split: Split) -> Loader:
        self._loaders.add(loader := Loader(self.snapshot(for_loading=True).loader_spec(split)))
        return loader

    def loader_spec(self, split: Split) -> LoaderSpec:
        """What a loader of `split` needs. Call it on a snapshot, whose fields do not change."""
        memo = self._current_memo()
        return LoaderSpec(
            split=split,
            source=partial(memo.get, split, partial(self.source, split)),
            order=self.build_order,
            batcher=self._checked_batcher,
            run_seed=self.run_seed,
            saved_splits=partial(memo.get, "saved", self.saved_splits),
            continue_splits=self.continue_splits,
            recorded_inputs=self.recorded_inputs,
            passes=Passes(),
            backend=self.backend,
            shuffle_seed=self.shuffle_seed,
            duplicate_act_worker_data=self.duplicate_act_worker_data,
            num_workers=self.num_workers,
            use_processes=self.backend == "torch" and (self.needs_processes or not self.use_fast_dataloader),
            persistent_workers=self.persistent_workers,
            prefetch_factor=self.prefetch_factor,
        )

    def _checked_batcher(self, *arguments: Any) -> Batcher:
        self._require_followed()
        return self.build_batcher(*arguments)

    def show(self, split: Split = "train", count: int = 8, epoch: int = 0) -> "Figure":
        """Draw the first `count` samples of an epoch, as the model gets them."""
        sizes = {"batch_size": count, "global_batch_size": None, "val_batch_size": count, "drop_last": False}
        snapshot = self.snapshot(for_loading=True, use_worker_cache=False, num_workers=0, partitions=None, **sizes)
        if split == "train":
            (training := TrainingLoader(snapshot.loader_spec(split))).set_epoch(epoch)
        loader = training if split == "train" else Loader(snapshot.loader_spec(split))
        with closing(loader.shard(0, 1).to("cpu")):
            return snapshot.plot(next(iter(loader)), split)

    # Splits.

    @property
    def train_dataset(self) -> Samples:
        return self.dataset("train")

    @property
    def val_dataset(self) -> Samples:
        return self.dataset("val")

    @property
    def test_dataset(self) -> Samples:
        return self.dataset("test")

    @property
    def predict_dataset(self) -> Samples:
        return self.dataset("predict")

    def dataset(self, split: Split) -> Samples:
        known, settings = self._datasets.get(split), repr(self.settings())
        if known is None or known[0] != settings or known[1].source is not self.source(split):
            known = self._datasets[split] = settings, Samples(self.snapshot().loader_spec(split))
        return known[1]

    # Settings.

    def settings(self) -> dict[str, Any]:
        """Every field's value, as it was set."""
        return {field.name: self.__dict__[field.name] for field in dataclasses.fields(self)}

    @property
    def hparams(self) -> Hyperparameters:
        return Hyperparameters(self)

    @property
    def float_dtype(self) -> torch.dtype:
        if not self.mixed_precision:
            return torch.float32
        return torch.bfloat16 if self.mixed_precision == "bfloat16" else torch.float16

    def cache_settings(self) -> CacheSettings | None:
        if not self.use_worker_cache:
            return None
        return CacheSettings.outside(self.data_folders, self.cache_dir, self.cache_bytes)

    def snapshot(self, *, for_loading: bool = False, **loading: Any) -> Self:
        """A validated copy, so that a loader is not affected by fields that change later."""
        snapshot = rebuilt(self, self.settings() | loading)
        snapshot._share_memo(self)
        if for_loading and snapshot.backend == "dali":
            require_dali()
        return snapshot
