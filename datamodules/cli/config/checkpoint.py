"""The settings that a checkpoint carries. A checkpoint is data: it may come from anyone, so it cannot choose code."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, ValidationError

from datamodules.cli.config.layers import TARGET, Layer, Tree, literal, targets
from datamodules.errors import ConfigError, DataError
from datamodules.registry import names, preset

if TYPE_CHECKING:
    from datamodules.core.model_inputs import ModelInputs

RECORD = "datamodules_run"
"""The checkpoint's key for the run's settings."""
LENGTH = ("max_epochs", "max_steps", "max_time")

# What shapes the training, as opposed to where it runs and what it logs.
_TRAINING = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "precision",
    "val_check_interval",
)
_ARCHITECTURE = ("arch", "name", "options", "width", "depth")
_VALIDATED = ("val_data_dir", "val_mixture", "val_metadata_files")
_EVALUATED = {"validate": _VALIDATED, "test": _VALIDATED, "predict": ("predict_dir", *_VALIDATED)}


def _require_one_dataset(saved: Tree, given: set[str], stage: str) -> None:
    """Someone who names other data to evaluate on must not get a score for the run's own."""
    if "data_dir" not in given or (stage == "predict" and "predict_dir" in given):
        return
    for key in _EVALUATED.get(stage, ()):
        if saved.get(key) and key not in given:
            raise ConfigError(
                f"That run has data.{key}={saved[key]}, which would be used in place of your data.data_dir. "
                f"Set data.{key} too, to other data or to null."
            )


class Record(BaseModel):
    """What a checkpoint keeps of its run's config."""

    seed: int
    data: Tree
    model: Tree
    trainer: Tree
    choices: dict[str, str | None]
    facts: list[str]
    """The model's arguments that came from the data."""
    class_names: list[str] = []

    @classmethod
    def of(cls, settings: Tree, choices: dict[str, str | None], facts: list[str], class_names: list[str]) -> "Record":
        """Loggers and callbacks stay behind, since their settings may hold secrets and checkpoints get passed on."""
        trainer = {key: value for key, value in settings["trainer"].items() if key in _TRAINING + LENGTH}
        return cls.model_validate(
            settings | {"trainer": trainer, "choices": choices, "facts": facts, "class_names": class_names}
        )


class Checkpoint(NamedTuple):
    path: Path
    record: Record | None
    """None unless `train.py` saved it."""
    shapes: dict[str, tuple[int, ...]]
    step: int
    resumable: bool
    inputs: "ModelInputs | None"

    @classmethod
    def open(cls, given: Any, setting: str = "ckpt_path") -> "Checkpoint":
        """`given` is the file or its run folder."""
        from datamodules.core.model_inputs import ModelInputs, checkpoint_file, read_checkpoint  # noqa: PLC0415

        content = read_checkpoint(path := checkpoint_file(given, setting))
        shapes = {name: tuple(value.shape) for name, value in content["state_dict"].items() if hasattr(value, "shape")}
        try:
            record = Record.model_validate(content[RECORD]) if RECORD in content else None
        except ValidationError:
            raise DataError(f"{path} has settings that this release cannot read. Upgrade datamodules.") from None
        inputs = ModelInputs.from_checkpoint(content)
        return cls(path, record, shapes, content.get("global_step", 0), "optimizer_states" in content, inputs)

    def layer(self, stage: str, above: Sequence[Layer]) -> Layer:
        """The run's seed, data and model and, for `fit`, how it trained. `above` is what the user has set."""
        if (record := self.record) is None:
            return Layer()
        _require_one_dataset(record.data, {key for layer in above for key in layer.values.get("data", ())}, stage)
        # The data says these anew, unless it is only to be predicted on.
        facts = () if stage == "predict" else record.facts
        model = {key: value for key, value in record.model.items() if key not in facts}
        new_length = any(key in layer.values.get("trainer", ()) for layer in above for key in LENGTH)
        kept = () if stage != "fit" else _TRAINING if new_length else _TRAINING + LENGTH
        trainer = {key: value for key, value in record.trainer.items() if key in kept}
        choices: Tree = {
            group: name for group in ("data", "model") if (name := record.choices.get(group)) in names(group)
        }
        values = {"seed": record.seed, "data": record.data, "model": model, "trainer": trainer}
        return Layer(choices, literal(values))

    def require_chosen_code(self, tree: Tree, trusted: Sequence[Tree]) -> None:
        """Refuse a `_target_` in `tree` that neither a named preset nor the user put in that place."""
        presets = ({group: preset(name, group)} for group in ("data", "model") for name in names(group))
        allowed = [found for other in (*trusted, *presets) for found in targets(other, "")]
        for key, target in targets(tree, ""):
            if (key, target) not in allowed:
                raise ConfigError(
                    f"{self.path} asks for the class {target!r}, and a checkpoint may not choose code to run. If you "
                    f"trust it, add {key[1:]}.{TARGET}={target}, or config= with that run's config.yaml."
                )

    def architecture(self) -> Tree:
        """The model's settings that shape its weights, for a new run that starts from them."""
        model = self.record.model if self.record else {}
        return {key: value for key, value in model.items() if key in _ARCHITECTURE}

    def require_classes(self, class_names: list[str]) -> None:
        """Refuse data with other classes than the model has learnt, for a checkpoint without `inputs`."""
        learnt = self.record.class_names if self.record else []
        for label, (old, new) in enumerate(zip(learnt, class_names, strict=False)):
            if old.casefold() != new.casefold():
                raise ConfigError(
                    f"Class {label} is '{old}' in {self.path} and '{new}' in this data. Use data with the same "
                    "classes; an empty class folder keeps a missing class's place."
                )

    def require_fit(self, model: Any) -> None:
        """Say in one line what `load_state_dict` would say in hundreds."""
        from torch.nn.parameter import is_lazy  # noqa: PLC0415

        for name, value in model.state_dict().items():
            if not hasattr(value, "shape") or is_lazy(value) or (name not in self.shapes and not model.strict_loading):
                continue
            if (saved := self.shapes.get(name, "missing")) != tuple(value.shape):
                raise ConfigError(
                    f"{self.path} does not fit this {type(model).__name__}: '{name}' is {saved} there and "
                    f"{tuple(value.shape)} here. Use the model that it was trained with, on data with the same classes."
                )
