"""What a segmentation checkpoint records, and predicting from it without the training data."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from datamodules.core.model_inputs import ModelInputs, listed
from datamodules.core.module import DataModule
from datamodules.core.schema import primitive
from datamodules.core.source import Source, Split
from datamodules.core.splits.names import folded
from datamodules.errors import ConfigError
from datamodules.imaging.eval_config import eval_config
from datamodules.imaging.source import ImageSource
from datamodules.segmentation.samples.pairs import Pairs
from datamodules.segmentation.samples.patches import pictures_of

NEEDED_BY = {"patch_grid": "crop_shape", "patches_per_image": "crop_shape", "max_image_shape": "image_shape"}
"""For some fields of 2-D modules, the field without which they would do nothing."""


def _are_placeholders(names: Sequence[str]) -> bool:
    return list(names) == ["background", "foreground"] or all(re.fullmatch(r"class \d+", name) for name in names)


def segmentation_config(module: Any, source: ImageSource) -> dict[str, Any] | None:
    """The evaluation preprocessing as plain values, for `load_preprocessing`. None for volumes."""
    if not isinstance(pairs := pictures_of(source), Pairs):
        return None
    config, stored = eval_config(module, source, module.white_level(source)), pairs.format
    config["bands"] = stored.bands and list(stored.bands)
    if multiple := module.pad_to_multiple:
        config.pop("other_steps", None)
        config["pad_to_multiple"] = multiple
    if stored.size is not None:
        config |= {"resize": list(stored.tile(stored.size)), "resize_mode": "stretch", "interpolation": "bicubic"}
        config |= {"repeat_to": list(stored.size)} if stored.tile(stored.size) != stored.size else {}
    if module.standardises:
        config = {name: value for name, value in config.items() if name not in ("mean", "std")} | {"standardize": True}
    return config


class MaskCheckpointing(DataModule):
    family: ClassVar[str] = "segmentation"
    preprocessing_fields: ClassVar[tuple[str, ...]] = (
        *("image_shape", "max_image_shape", "bands", "normalize_data_method", "mean", "std", "max_value"),
        *("crop_shape", "patch_grid", "patch_overlap", "pad_to_multiple", "loss", "ignore_index"),
        *("echo_type", "slices", "align_slices", "spacing", "intensity_window"),
    )

    def describe_inputs(self: Any) -> dict[str, Any]:
        config = segmentation_config(self, self.source("train"))
        found = {"depth": primitive(self.depth), "zeros_are_gaps": self.zeros_are_gaps} if config else {}
        names = list(self.class_names)
        return {"class_names": names, "num_classes": self.class_count, "found": found, "config": config}

    def follow_checkpoint(self, record: ModelInputs | None, stage: str | None = None) -> None:
        super().follow_checkpoint(record, stage)
        if record is not None and record == self.trained_on and self.predicts_new_files and stage in ("predict", None):
            self.use_defaults({"num_classes": record.num_classes, "class_names": record.class_names})

    def _settings_from(self, record: ModelInputs) -> dict[str, Any]:
        """The checkpoint's settings, less those that had no effect in its run and that this module would refuse."""
        settings = super()._settings_from(record)
        if record.config and record.config.get("standardize"):
            settings.pop("max_value", None)
        final = settings | {name: vars(self)[name] for name in self._chosen & settings.keys()}
        return {name: value for name, value in settings.items() if final.get(NEEDED_BY.get(name, ""), True)}

    def new_pairs(self: Any, rows: Sequence[tuple[str, ...]]) -> Pairs:
        """Image files without masks, read as the checkpoint's training images were."""
        config = self.trained_on.config
        bands = getattr(self, "bands", None) or config["bands"]
        image_format = self.image_format(
            len(bands or ()) or config["channels"], config["dtype"], bands and tuple(bands)
        )
        return Pairs(rows, self.decoder, image_format, None)

    def _checked_source(self: Any, split: Split) -> Source:
        source: Source = super()._checked_source(split)
        if split == "predict" or (record := self.trained_on) is None:
            return source
        learnt, names = record.class_names, self.class_names
        unnamed = _are_placeholders(learnt) or _are_placeholders(names)
        if len(learnt) != len(names) or not (unnamed or list(map(folded, learnt)) == list(map(folded, names))):
            raise ConfigError(
                f"The checkpoint has {len(learnt)} classes ({listed(learnt)}), and this data has {len(names)} "
                f"({listed(names)}). Use data with the same classes or, if the masks use the checkpoint's numbers, "
                "set num_classes and class_names as it had them. To train on others, start a new run with init_from."
            )
        return source
