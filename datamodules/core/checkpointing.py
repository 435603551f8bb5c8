"""Recording a model's inputs in its checkpoints, and giving it the same inputs when one is used."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar

from pydantic import model_validator
from pydantic_core import ArgsKwargs

from datamodules.core.loader.lightning import calling_trainer
from datamodules.core.model_inputs import ModelInputs, checkpoint_path_in_use, inputs_in_use
from datamodules.core.schema import datamodule, primitive
from datamodules.core.sources import Sources
from datamodules.errors import ConfigError, MissingDataError

log = logging.getLogger("datamodules")
_EVALUATION = ("val_transform", "target_transform")
_CALLABLES_USED = {"fit": ("transform", *_EVALUATION), "validate": _EVALUATION, "test": _EVALUATION}
_OTHER_DATA = ("data_dir", "classes", "table", "target_columns", "task", "train")
"""Assigning one of these makes a module forget the checkpoint that it last followed."""
_OVERRIDES: ContextVar[Mapping[str, Any] | None] = ContextVar("overrides", default=None)


@contextmanager
def only_chosen(overrides: Mapping[str, Any]) -> Iterator[None]:
    """While Lightning builds a module from saved fields: the user has set these alone."""
    token = _OVERRIDES.set(overrides)
    try:
        yield
    finally:
        _OVERRIDES.reset(token)


@datamodule
class Checkpointing(Sources):
    """The part of a DataModule that follows a checkpoint. A field that the user has set wins over the checkpoint's."""

    family: ClassVar[str] = ""
    """Modules of one family mean the same by their `preprocessing_fields`. Without one, nothing is recorded."""

    preprocessing_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that decide an evaluation sample. A name that a module lacks is passed over."""

    _trained_on: ClassVar[Any] = None
    _objects_of_run: ClassVar[Any] = ()
    _chosen: ClassVar[Any] = frozenset()

    @model_validator(mode="wrap")
    @classmethod
    def _note_chosen(cls, arguments: Any, construct: Any) -> Any:
        if not isinstance(arguments, ArgsKwargs):
            return construct(arguments)
        given, fields = arguments.kwargs or {}, cls.__pydantic_fields__  # type: ignore[attr-defined]
        if given.get("predict_dir") is not None and not given.keys() & {"data_dir", "table", "train", "mixture"}:
            arguments = ArgsKwargs(arguments.args, given | {"data_dir": given["predict_dir"]})
        module = construct(arguments)
        if (overrides := _OVERRIDES.get()) is not None:
            given = dict(overrides)
        elif len(given) == len(fields):  # `LightningCLI` passes every default too.
            given = {name: value for name, value in given.items() if not _same(value, fields[name].default)}
        module.mark_chosen(given)
        return module

    def mark_chosen(self, names: Collection[str]) -> None:
        """Say that the user has set these fields, and no others."""
        vars(self)["_chosen"] = frozenset(names)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__:
            self.mark_chosen({*self._chosen, name})
        if name in _OTHER_DATA:
            vars(self)["_trained_on"] = None

    def _share_memo(self, original: Sources) -> None:
        super()._share_memo(original)
        vars(self).update({name: getattr(original, name) for name in ("_trained_on", "_chosen")})

    # Recording.

    def describe_inputs(self) -> dict[str, Any]:
        """A family's part of `ModelInputs`."""
        return {}

    def recorded_inputs(self) -> dict[str, Any] | None:
        """What a checkpoint keeps. Call it on a snapshot."""
        if not self.family or not self.knows("train"):
            return None if self.trained_on is None else self.trained_on.model_dump()
        fields = {name: vars(self)[name] for name in self.__pydantic_fields__}  # type: ignore[attr-defined]
        return ModelInputs(
            family=self.family,
            settings={name: primitive(fields[name]) for name in self.preprocessing_fields if name in fields},
            objects=self.given_objects(),
            **self.describe_inputs(),
        ).model_dump()

    # Following.

    @property
    def trained_on(self) -> ModelInputs | None:
        """The record of the checkpoint that this module follows."""
        record: ModelInputs | None = self._trained_on
        return record

    def use_defaults(self, values: Mapping[str, Any]) -> None:
        """Take these values for the fields that the module has and the user has not set."""
        chosen = self._chosen
        for name, value in values.items():
            if name in self.__dataclass_fields__ and name not in chosen and not _same(vars(self)[name], value):
                setattr(self, name, value)
        self.mark_chosen(chosen)

    def follow_checkpoint(self, record: ModelInputs | None, stage: str | None = None) -> None:
        """Give the checkpoint's model the inputs and the class numbers that it was trained with."""
        if record is not None and record.family != self.family:
            return
        if record is not None:
            self.require_objects(_callables_needed(record, stage))
            self.use_defaults(wanted := self._settings_from(record))
            if record != self.trained_on and (changed := self._differences(wanted)):
                log.warning("As you have set, the preprocessing differs from the checkpoint's: %s.", changed)
        if record != self.trained_on:
            vars(self)["_trained_on"] = record
            self._forget()

    def _settings_from(self, record: ModelInputs) -> dict[str, Any]:
        settings = {name: value for name, value in record.settings.items() if name in self.preprocessing_fields}
        if "transform" in record.objects and getattr(self, "transform", None) is None and record.config:
            # Evaluation took its scale from that transform.
            settings |= {name: record.config[name] for name in ("mean", "std", "max_value") if name in record.config}
        return {name: value for name, value in settings.items() if name in self.__dataclass_fields__}

    def _differences(self, settings: Mapping[str, Any]) -> str:
        changed = (name for name, value in settings.items() if not _same(vars(self)[name], value))
        return ", ".join(f"{name} is {primitive(vars(self)[name])} and was {settings[name]}" for name in changed)

    def given_objects(self) -> list[str]:
        """The fields whose values a checkpoint cannot keep."""
        fields = ((name, vars(self)[name]) for name in self.__pydantic_fields__)  # type: ignore[attr-defined]
        return [name for name, value in fields if value is not None and primitive(value) is None]

    def require_objects(self, names: Collection[str]) -> None:
        """Refuse to go on without Python objects that the checkpoint's run had, unless the user has said so."""
        if missing := sorted(name for name in names if vars(self).get(name) is None and name not in self._chosen):
            raise ConfigError(
                f"The checkpoint was trained with your own {' and '.join(missing)}, and a checkpoint cannot keep "
                f"Python objects. Pass {', '.join(f'{name}=...' for name in missing)} again, or None to go without."
            )

    def _follow_trainer(self) -> None:
        """Follow the running Trainer's checkpoint. A new `fit` takes its defaults from a pretrained model."""
        if not self.family or (trainer := calling_trainer()) is None or trainer.state.fn is None:
            return
        record, stage = inputs_in_use(trainer), trainer.state.fn.value
        if stage == "fit" and checkpoint_path_in_use() is None:
            self.follow_checkpoint(None)
        if (record := record or self.trained_on) is not None:
            self.follow_checkpoint(record, stage)
        else:
            self.use_defaults(getattr(trainer.lightning_module, "data_defaults", {}))

    def _require_followed(self) -> None:
        """A loader that is passed to a Trainer was made before its checkpoint was known, and can only be checked."""
        if not self.family or (trainer := calling_trainer()) is None or getattr(trainer, "datamodule", None):
            return
        if (record := inputs_in_use(trainer)) is None or record == self.trained_on or record.family != self.family:
            return
        stage = getattr(trainer.state.fn, "value", "")
        self.require_objects(_callables_needed(record, stage))
        wanted = {name: value for name, value in self._settings_from(record).items() if name not in self._chosen}
        changed = self._differences(wanted)
        if not changed and stage != "predict" and getattr(self, "class_names", []) != record.class_names:
            changed = "the classes differ"
        if changed:
            raise ConfigError(
                f"This loader does not give what the checkpoint was trained on: {changed}. Pass the DataModule to the "
                "Trainer in place of its loader, so that it can follow the checkpoint."
            )

    @property
    def predicts_new_files(self) -> bool:
        """Whether `predict` needs nothing but the checkpoint and `predict_dir`."""
        return self.trained_on is not None and getattr(self, "predict_dir", None) is not None

    @property
    def data_folders(self) -> list[Path]:
        """The roots of training and validation data, which must exist unless new files are predicted on."""
        try:
            return [*self.roots, *self.val_roots]
        except MissingDataError:
            if self.predicts_new_files:
                return []
            raise


def _callables_needed(record: ModelInputs, stage: str | None) -> set[str]:
    return set(record.objects) & {"val_transform", *_CALLABLES_USED.get(stage or "", ())}


def _same(one: Any, other: Any) -> bool:
    return bool(primitive(one) == primitive(other)) and (one is None) == (other is None)
