"""Starting a model from another run's weights."""

from os import PathLike
from typing import Any

from lightning.pytorch import LightningModule

from datamodules.core.model_inputs import MODEL_INPUTS, ModelInputs, checkpoint_file, listed, read_checkpoint
from datamodules.errors import ConfigError

_PIXEL_SCALE = ("mean", "std", "max_value", "bands", "normalize_data_method", "interpolation")


class ImageModel(LightningModule):
    """Keeps its checkpoint's record of inputs, so that a DataModule follows it after `load_from_checkpoint` too."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        setattr(self, MODEL_INPUTS, ModelInputs.from_checkpoint(checkpoint))

    def on_fit_start(self) -> None:
        setattr(self, MODEL_INPUTS, None)  # It may now learn other classes.


def init_from(model: LightningModule, checkpoint: str | PathLike[str]) -> list[str]:
    """Copy a checkpoint's weights into `model`, and return the names of those that stay as they were.

    Weights that the checkpoint lacks, or has in another shape, are taken for a new head. A model with a `backbone`
    must get all of that, and any other model most of its weights.
    """
    path = checkpoint_file(checkpoint, "init_from")
    content = read_checkpoint(path)
    saved, own = content["state_dict"], model.state_dict()
    shapes = {name: getattr(value, "shape", None) for name, value in own.items()}
    fitting = {name for name in own if name in saved and getattr(saved[name], "shape", None) == shapes[name]}
    fitting -= {"target_mean", "target_std"}  # These describe the new data.
    new, backbone = (
        [name for name in own if name not in fitting],
        [name for name in own if name.startswith("backbone.")],
    )
    unmatched = [name for name in [*backbone, *saved] if name.startswith("backbone.") and name not in fitting]
    if (backbone and unmatched) or (not backbone and 2 * len(fitting) <= len(own)):
        raise ConfigError(
            f"{path} does not fit this {type(model).__name__}: the weights {listed(unmatched or new, 3)} are missing "
            "on one side, or differ in shape. Use the same architecture and channels as that run."
        )
    model.load_state_dict({name: saved[name] for name in fitting}, strict=False)
    if (record := ModelInputs.from_checkpoint(content)) is not None:
        vars(model)["data_defaults"] = getattr(model, "data_defaults", {}) | _inputs_of(record)
    return new


def _shortest(values: list[float]) -> float | list[float]:
    """One number if all channels have the same."""
    return values[0] if len(set(values)) == 1 else values


def _inputs_of(record: ModelInputs) -> dict[str, Any]:
    """The fields that give new data the scale and the size that the weights were trained with."""
    settings = {name: value for name, value in record.settings.items() if name in _PIXEL_SCALE}
    config, size = record.config or {}, record.settings.get("input_height") or record.settings.get("image_size")
    has_own_steps = "transform" in record.objects or any(map(record.settings.get, ("transforms", "noaugment")))
    if has_own_steps:  # They took the place of the fields, and the config says what they did.
        settings |= {name: _shortest(config[name]) for name in ("mean", "std") if name in config}
    if "max_value" in settings and record.found.get("depth") is None:  # Deeper images then fill the 8-bit range.
        settings["max_value"] = settings["max_value"] or "auto"
    elif has_own_steps and "max_value" in config:
        settings["max_value"] = config["max_value"]
    if size is not None and (has_own_steps or record.settings.get("schedule")):
        size = config.get("crop") or (config["resize"] if config.get("resize_mode") == "stretch" else size)
    if isinstance(size, list) and size[0] == size[1]:
        size = size[0]
    if size is not None:
        settings |= {"image_size": size} | ({"input_height": size} if isinstance(size, int) else {})
    return settings
