"""One data section of a params file, translated to a DataModule's fields."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean
from datamodules.registry import PROCESSORS, preset, resolve_target

TOKENS = {"gpt_hdf5", "gpt_text", "eli5", "dummy"}
DATA_KEYS = {"data_dir", "data_subset", "metadata_files", "mixture", "num_samples", "transforms"}
"""Fields that have a twin for validation, with `val_` before the name."""
_SEGMENTATION = {"cityscapes", "inria", "severstal", "mask_folder", "hdf5_segmentation", "skm_tea"}
_ONE_SPLIT = {"gpt_hdf5", "gpt_text", "hdf5_segmentation"}

# Keys that concern Cerebras hardware or the model, and never change the data.
_INERT = {"data_processor", "micro_batch_size", "num_examples", "repeat", "split", "use_multiple_workers"}
_INERT_FOR = {
    "GptHDF5DataProcessor": {"max_sequence_length"},
    "InriaAerialDataProcessor": {"train_test_split"},
    "ImageNet1KProcessor": {"image_channels", "max_sequence_length", "patch_size"},
    "SmallNORBProcessor": {"image_channels", "max_sequence_length", "patch_size", "num_classes"},
    "SkmDataProcessor": {"augment_data"},
}
_RENAMED = {
    "batch_size": "global_batch_size",
    "eos_token": "eos_tokens",
    "pad_token": "pad_tokens",
    "short_seq_prob": "short_sequence_prob",
}
# What a processor does when its section is silent, where that is not our default.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "GptHDF5MapDataProcessor": {"shuffle": False, "shuffle_seed": 0, "val_fraction": 0},
    "GptHDF5DataProcessor": {"val_fraction": 0},
    "GptTextDataProcessor": {"val_fraction": 0},
    "CityscapesDataProcessor": {"crop_shape": None, "scale_range": None, "num_classes": 20},
    "InriaAerialDataProcessor": {"crop_shape": None},
    "SmallNORBProcessor": {"val_fraction": 0},
}


class Section(NamedTuple):
    place: str
    """Where in the file it is, for messages."""
    preset: str
    split: str | None
    settings: dict[str, Any]
    """`_target_` and fields."""
    fields: frozenset[str]
    """Every field that the target has."""

    @classmethod
    def read(cls, place: str, given: Mapping[str, Any], model: Mapping[str, Any]) -> "Section":
        """Only the table of processors chooses the class, so a file cannot name code to run."""
        processor = str(given.get("data_processor"))
        if processor not in PROCESSORS:
            raise ConfigError(
                f"{place}.data_processor is {given.get('data_processor')!r}.{did_you_mean(processor, PROCESSORS)} "
                f"Choose from: {', '.join(PROCESSORS)}."
            )
        name, inert = PROCESSORS[processor], _INERT | _INERT_FOR.get(processor, set())
        settings = preset(name) | _DEFAULTS.get(processor, {})
        fields = frozenset(field.name for field in dataclasses.fields(resolve_target(settings["_target_"])))
        for key, value in given.items():
            if key in inert or (value in (None, []) and key != "normalize_data_method"):
                continue
            if (field := _RENAMED.get(key, key)) not in fields:
                raise ConfigError(
                    f"{place}.{key} is not implemented for {processor}, and ignoring it could change the data."
                    f"{did_you_mean(str(key), fields)} Remove the key to run without it."
                )
            settings[field] = value
        if given.get("split") not in (None, "train", "val", "test"):
            raise ConfigError(f"{place}.split must be train, val or test, not {given['split']!r}.")
        if name in TOKENS:
            _adapt_tokens(name, settings, model)
        else:
            _adapt_pictures(name, settings, model)
        if settings.get("data_dir") == "demo" and "val_fraction" not in given:
            settings.pop("val_fraction", None)
        return cls(place, name, None if name in _ONE_SPLIT else given.get("split"), settings, fields)

    @property
    def names_validation(self) -> bool:
        """Whether, as an evaluation section, its `data_dir` is `val_data_dir` even where training has the same."""
        # smallNORB then evaluates on its test files.
        return self.preset in {*_ONE_SPLIT, "smallnorb"} and self.settings.get("data_dir") != "demo"

    def for_evaluation(self) -> dict[str, Any]:
        """Settings whose validation split is this section's data."""
        names = DATA_KEYS if self.names_validation else {"transforms"}
        twins = {f"val_{name}": self.settings[name] for name in names if name in self.settings}
        if self.names_validation:  # The same files stand in for the training data, which is never read.
            twins["allow_overlap"] = True
        return self.settings | (twins if self.split != "train" else {})


def _adapt_tokens(name: str, settings: dict[str, Any], model: Mapping[str, Any]) -> None:
    settings.pop("mixed_precision", None)
    if name == "dummy" and settings.get("data_dir") != "demo":  # ModelZoo's dummy processors ignore it.
        settings.pop("data_dir", None)
    if "mixture" in settings:
        settings.pop("data_subset", None)
    if name == "gpt_hdf5" and model.get("vocab_size"):
        settings["vocab_size"] = model["vocab_size"]
    if name == "gpt_hdf5" and (start := model.get("start_token")) not in (None, []):
        settings.setdefault("pad_id", start[0] if isinstance(start, list) else start)


def _flag(value: Any) -> Any:
    """True or false for whatever a field would take as such, as in "True" or 1; anything else as it is."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return value


def _adapt_pictures(name: str, settings: dict[str, Any], model: Mapping[str, Any]) -> None:
    """`loss` and the precision live under `model:`, and override the data section."""
    if (mixed := _flag(model.get("mixed_precision", settings.get("mixed_precision")))) is True:
        is_bfloat16 = _flag(model.get("use_bfloat16")) or model.get("fp16_type") in ("bfloat16", "cbfloat16")
        mixed = "bfloat16" if is_bfloat16 else "float16"
    settings["mixed_precision"] = mixed or None
    if name not in _SEGMENTATION:
        return
    if "loss" in model:
        settings["loss"] = model["loss"]
    settings.setdefault("normalize_data_method", None)
    if name == "skm_tea":
        settings["augment_data"] = False
    elif _flag(settings.get("augment_data", True)) is True:
        settings["augment_data"] = "modelzoo"
