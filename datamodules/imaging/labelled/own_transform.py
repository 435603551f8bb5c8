"""What a user's `transform` means for the other fields: some have no effect, and evaluation takes its output size."""

import logging
from contextlib import suppress
from itertools import islice
from typing import Any, ClassVar

from pydantic import model_validator
from pydantic_core import ArgsKwargs

from datamodules import registry
from datamodules.core.loader.spec import LoaderSpec
from datamodules.core.model_inputs import ModelInputs
from datamodules.core.schema import datamodule, primitive
from datamodules.core.source import Split
from datamodules.core.workers.global_rng import borrowed_generators
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.augment.fields import Augmentation
from datamodules.imaging.render.job import Rendering
from datamodules.imaging.render.user.adapters import Caller
from datamodules.imaging.source import ImageSource
from datamodules.imaging.white_level import WhiteLevelDataModule

log = logging.getLogger("datamodules")
TRANSFORM_SIZE = "transform_size"
"""In a checkpoint's `found`: the size that evaluation took from `transform`."""
_MEASURED_IMAGES = 3


@datamodule
class OwnTransformDataModule(WhiteLevelDataModule):
    """The part of a labelled module that keeps its fields in step with a user's `transform`."""

    size_field: ClassVar[str] = "image_size"
    """The field that sets the size of an evaluation image."""

    # Fields that have no effect.

    @model_validator(mode="wrap")
    @classmethod
    def _report_replaced(cls, arguments: Any, construct: Any) -> Any:
        """Only a warning, since the values may be those of a preset or a params file. See also `loader_spec`."""
        module, fields = construct(arguments), cls.__pydantic_fields__  # type: ignore[attr-defined]
        given = arguments.kwargs or {} if isinstance(arguments, ArgsKwargs) else {}
        if 2 * len(given) < len(fields):  # Otherwise it is a snapshot or a saved config, which was reported before.
            for setting, names in module.replaced_fields().items():
                if idle := [name for name in names if name in given and vars(module)[name] != fields[name].default]:
                    log.warning("%s is set, so these fields have no effect: %s.", setting, ", ".join(idle))
        return module

    def replaced_fields(self) -> dict[str, list[str]]:
        """Each setting that now takes the place of other fields, and those fields."""
        training = [name for name in Augmentation.__dataclass_fields__ if name != "interpolation"]
        replaced = {"transform": [*training, "views", "crop_padding"], "val_transform": ["val_crop", "full_crop"]}
        if self.transform is not None:
            replaced["val_transform"] += [self.size_field]
        return {setting: names for setting, names in replaced.items() if getattr(self, setting) is not None}

    def loader_spec(self, split: Split) -> LoaderSpec:
        """Refuses to train without an augmentation that the user has asked for."""
        replaced = self.replaced_fields().get("transform", ()) if split == "train" else ()
        asked = (name for name in replaced if name in self._chosen and vars(self)[name])  # 0 or None turns a step off.
        if idle := [name for name in asked if not self._has_stock_value(name)]:
            raise ConfigError(
                f"transform replaces the module's augmentation. Do those steps in it, and remove {', '.join(idle)}."
            )
        return super().loader_spec(split)

    def _has_stock_value(self, name: str) -> bool:
        """Whether a field has its default, or a value from the demo or a preset, which the user did not write."""
        default = {name: self.__pydantic_fields__[name].default}  # type: ignore[attr-defined]
        classes = tuple(f".{kind.__name__}" for kind in type(self).__mro__)
        own = [preset for preset in map(registry.preset, registry.names()) if preset["_target_"].endswith(classes)]
        values = [primitive(fields[name]) for fields in (default, self.demo_defaults, *own) if name in fields]
        return primitive(vars(self)[name]) in values

    # The size of evaluation.

    @property
    def evaluates_with_fields(self) -> bool:
        """Whether the fields decide an evaluation image, and not a transform or a list of them."""
        return self.val_transform is None

    def rendering(self, source: ImageSource, split: Split) -> Rendering:
        if split == "train" or not len(source) or (size := self._transform_size(source)) is None:
            return super().rendering(source, split)
        resized = self.snapshot(**{self.size_field: size})
        resized.mark_chosen({*self._chosen, self.size_field})
        return resized.rendering(source, split)

    def _transform_size(self, evaluated: ImageSource | None = None) -> Any:
        """The size that `transform` trains at. None if `size_field` holds, as the user or a checkpoint has set it."""
        if self.transform is None or not self.evaluates_with_fields or self.size_field in self._chosen:
            return None
        recorded = None
        if (record := self.trained_on) is not None:
            recorded = record.found.get(TRANSFORM_SIZE)
            starts_to_train_with_it = "transform" not in record.objects and self.knows("train")
            if self.predicts_new_files or (recorded is None and not starts_to_train_with_it):
                return recorded
        try:
            source = self.source("train")
        except DataError:  # Evaluation needs no training data.
            if recorded is not None or evaluated is None:
                return recorded
            source = evaluated
        return self.remember(TRANSFORM_SIZE, lambda: self._measured_size(source))

    def _measured_size(self, source: ImageSource) -> int | list[int]:
        """The side or the [H, W] of what `transform` returns. Of several views, the largest counts."""
        assert self.transform is not None
        caller, shapes = Caller(self.transform), set()
        with borrowed_generators():
            for seed, image in enumerate(islice(self.transform_samples(source), _MEASURED_IMAGES)):
                views, _ = caller(image.copy(), None, seed)
                shapes.add(max((view.shape[1:] for view in views), key=lambda shape: shape.numel()))
        height, width = min(shapes)
        if len(shapes) > 1 or (height != width and self.size_field != "image_size"):
            sizes = " and ".join(f"{shape[0]}x{shape[1]}" for shape in sorted(shapes))
            raise ConfigError(
                f"transform returns images of {sizes}, which leaves open at what size to evaluate. Set "
                f"{self.size_field} or val_transform."
            )
        return height if height == width else [height, width]

    def transform_size_as(self, key: str) -> dict[str, Any]:
        """That size under `key`, to be recorded. Empty if there is none."""
        with suppress(ConfigError):  # Evaluation reports it, and a run may have none.
            if (size := self._transform_size()) is not None:
                return {key: size}
        return {}

    def found_settings(self) -> dict[str, Any]:
        return super().found_settings() | self.transform_size_as(self.size_field)

    def _settings_from(self, record: ModelInputs) -> dict[str, Any]:
        settings = super()._settings_from(record)
        if self.transform is None and TRANSFORM_SIZE in record.found:
            settings[self.size_field] = record.found[TRANSFORM_SIZE]
        return settings
