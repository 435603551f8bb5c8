"""Finding the data sections of a params file, in either layout, and joining them into one DataModule's settings."""

from collections.abc import Mapping
from typing import Any, Literal

from omegaconf import OmegaConf

from datamodules.errors import ConfigError
from datamodules.modelzoo.section import DATA_KEYS, Section

Role = Literal["train", "eval", "inference"]

_PLACES: dict[Role, tuple[str, ...]] = {
    "train": ("train_input", "trainer.fit.train_dataloader"),
    "eval": (
        "eval_input",
        "trainer.fit.val_dataloader",
        "trainer.validate.val_dataloader",
        "trainer.validate_all.val_dataloaders",
    ),
    "inference": ("inference_input",),
}
# Evaluation has no use for these, or is the same whatever they say.
_TRAINING_ONLY = {
    *("augment_data", "cutmix_alpha", "drop_last", "duplicate_act_worker_data", "mixup_alpha", "num_workers"),
    *("persistent_workers", "prefetch_factor", "ra_sampler_num_repeat", "sampler", "short_sequence_prob", "shuffle"),
    *("shuffle_buffer", "shuffle_seed", "sort_files", "use_fast_dataloader", "use_worker_cache"),
}
# If only the evaluation section has one of these, it serves both.
_SHARED = {"max_sequence_length", "pad_last", "vocab_size"}


def _at(params: Any, place: str) -> Any:
    """The value at a dotted path, or None. The `trainer:` layout may wrap any level in a list of one."""
    walked = []
    for name in place.split("."):
        walked.append(name)
        params = params.get(name) if isinstance(params, Mapping) else None
        if isinstance(params, list):
            if len(params) > 1:
                raise ConfigError(f"{'.'.join(walked)} lists {len(params)} entries, and one is supported. Keep one.")
            params = params[0] if params else None
        if name == "trainer" and isinstance(params, Mapping):
            params = params.get("trainer", params)
    if params is not None and not isinstance(params, Mapping):
        raise ConfigError(f"{place} must hold keys and values, not {params!r}.")
    return params


def find_section(params: Any, role: Role) -> Section | None:
    if OmegaConf.is_config(params):
        params = OmegaConf.to_container(params, resolve=True)
    if not isinstance(params, Mapping):
        raise ConfigError(f"params must be a params file's contents, as a dict, not a {type(params).__name__}.")
    model = dict(_at(params, "model") or _at(params, "trainer.init.model") or {})
    if (precision := _at(params, "trainer.init.precision")) is not None:
        model |= {"mixed_precision": precision.get("enabled", True), "fp16_type": precision.get("fp16_type")}
    for place in _PLACES[role]:
        if given := _at(params, place):
            return Section.read(place, given, model)
    return None


def require_section(params: Any, role: Role) -> Section:
    if (section := find_section(params, role)) is None:
        raise ConfigError(f"The params have no {' or '.join(_PLACES[role])}.")
    return section


def data_config(params: Mapping[str, Any]) -> dict[str, Any]:
    """The `data:` section, `_target_` and fields, that trains and validates on what the params name."""
    evaluation = find_section(params, "eval")
    if evaluation is not None and find_section(params, "train") is None:
        return evaluation.for_evaluation()
    training = require_section(params, "train")
    if training.split not in {None, "train"}:
        raise ConfigError(f"{training.place}.split is '{training.split}', but a run trains on the train split.")
    return training.settings | (_validation(training, evaluation) if evaluation else {})


def _validation(training: Section, evaluation: Section) -> dict[str, Any]:
    """The fields that make `training`'s module validate as `evaluation` says."""
    if evaluation.preset != training.preset:
        raise ConfigError(f"{training.place} and {evaluation.place} name processors of different kinds of data.")
    if evaluation.split == "train":
        raise ConfigError(f"{evaluation.place}.split is 'train', which would validate on the training data.")
    added = {}
    for name, value in evaluation.settings.items():
        same = value == training.settings.get(name)
        if name in DATA_KEYS and f"val_{name}" in training.fields:
            if not same or name != "data_dir" or evaluation.names_validation:
                added[f"val_{name}"] = value
        elif name == "global_batch_size" and not same:
            added["val_global_batch_size"] = value
        elif name.startswith("val_") or (name in _SHARED and not training.settings.get(name)):
            added[name] = value
        elif not same and name not in _TRAINING_ONLY:
            raise ConfigError(
                f"{name} is {value!r} in {evaluation.place} and {training.settings.get(name)!r} in {training.place}, "
                "but one run has one value. Make them agree."
            )
    return added
