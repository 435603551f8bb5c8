"""A checkpoint's evaluation preprocessing, for use outside a Trainer."""

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from datamodules.classification import ImageFolderDataModule
from datamodules.core.loader.placement import CPU
from datamodules.core.manifest import Manifest
from datamodules.core.model_inputs import ModelInputs, checkpoint_file, read_checkpoint
from datamodules.core.order.steps import AFTER_TRAINING, Step
from datamodules.core.tensors import tensors_in
from datamodules.errors import ConfigError
from datamodules.imaging.indexable import Indexable
from datamodules.imaging.labelled.arrays import ArrayImages
from datamodules.imaging.labelled.classes import UNLABELLED
from datamodules.imaging.source import ImageSource
from datamodules.segmentation import MaskFolderDataModule, VolumeFolderDataModule
from datamodules.segmentation.checkpointing import segmentation_config
from datamodules.ssl import SimCLRDataModule

_FAMILIES: dict[str, Any] = {
    kind.family: kind for kind in (ImageFolderDataModule, SimCLRDataModule, MaskFolderDataModule)
}
_FIRST = Step(0, AFTER_TRAINING, np.zeros(1, np.int64), np.zeros(1, np.int64))
_VOLUME_STEPS = ("spacing", "intensity_window", "crop_shape", "slices", "patch_overlap")


class Preprocessing:
    """Turns one input into the float32 tensor that validation gave for it, without the batch's axis."""

    def __init__(self, record: ModelInputs, config: dict[str, Any]) -> None:
        self.class_names: list[str] = list(record.class_names)
        """The name of each of the model's outputs."""
        self.config: dict[str, Any] = deepcopy(config)
        """The same steps as plain values, from which other libraries can rebuild them."""

    def __call__(self, image: Any) -> torch.Tensor:
        raise NotImplementedError


class ImagePreprocessing(Preprocessing):
    """From a path or a Pillow image to (C, H, W). Classification and self-supervised models also take an array."""

    def __init__(self, record: ModelInputs, config: dict[str, Any], val_transform: Callable[..., Any] | None) -> None:
        super().__init__(record, config)
        if config.get("custom") == "val_transform" and val_transform is None:
            raise ConfigError(
                "The checkpoint was evaluated with a transform of your own, and a checkpoint cannot keep Python code. "
                "Pass it again, as in load_preprocessing(path, val_transform=...)."
            )
        module = _FAMILIES[record.family](predict_dir=".", use_worker_cache=False, val_transform=val_transform)
        module.follow_checkpoint(record, "predict")
        self._module, self._has_masks = module.snapshot(), record.family == "segmentation"
        if val_transform is None:
            self._require_as_recorded()

    def _file(self, path: str) -> ImageSource:
        source: ImageSource
        if self._has_masks:
            source = self._module.new_pairs([(path, path)])
        else:
            source = self._module.photographs(Manifest.of([path], [None], target=np.array([UNLABELLED])))
        return source

    def _array(self, image: Any) -> ImageSource:
        records = Manifest.of(["0"], [None], part=np.array([0]), target=np.array([UNLABELLED]))
        return ArrayImages(Indexable([image]), records, self._module.pixel_format)

    def _require_as_recorded(self) -> None:
        """A dataset of another package may have changed its family's recipe."""
        module, source = self._module, self._file("")
        built = segmentation_config(module, source) if self._has_masks else module.config_of(source)
        if changed := [name for name, value in self.config.items() if (built or {}).get(name) != value]:
            raise ConfigError(
                f"The checkpoint's DataModule had a {changed[0]} of its own, which its settings do not give. "
                f"Use that module's predict_dataloader, or rebuild the steps from these values: {self.config}"
            )

    def __call__(self, image: Any) -> torch.Tensor:
        if isinstance(image, Image.Image):
            return self._of_image(image)
        if isinstance(image, str | os.PathLike):
            source = self._file(os.path.expanduser(image))
        elif getattr(image, "ndim", 0) >= 2 and not self._has_masks and self.config["max_side"] is None:
            source = self._array(image)
        else:
            raise ConfigError(f"Give a path or a Pillow image, not a {type(image).__name__}. See Image.fromarray.")
        with closing(self._module.build_batcher(source, "predict", "torch", CPU, 0)) as batcher:
            return tensors_in(batcher.run(_FIRST).batch())[0][0]

    def _of_image(self, image: Image.Image) -> torch.Tensor:
        """Through a file, so that palettes, alpha and depth mean what they mean in a dataset."""
        path = getattr(image, "filename", "")
        if path and getattr(image, "tile", None) and not image.tell():  # Opened, and not yet loaded or changed.
            return self(path)
        image = ImageOps.exif_transpose(image)
        image = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV", "LAB") else image
        with tempfile.TemporaryDirectory() as folder:
            image.save(path := Path(folder, "image.tif" if image.mode in ("F", "I") else "image.png"), compress_level=0)
            return self(path)


class VolumePreprocessing(Preprocessing):
    """From the path of a NIfTI or `.npy` file to the whole (C, D, H, W) volume, of which validation cut its patches."""

    def __init__(self, record: ModelInputs) -> None:
        config = {name: record.settings[name] for name in _VOLUME_STEPS}
        standardize = config["intensity_window"] is None and record.settings["normalize_data_method"] is not None
        super().__init__(record, config | {"standardize": standardize})
        self._record = record

    def __call__(self, image: Any) -> torch.Tensor:
        if not isinstance(image, str | os.PathLike):
            raise ConfigError(f"Give the path of a NIfTI or .npy file, not a {type(image).__name__}.")
        whole: dict[str, Any] = {"crop_shape": None, "slices": False, "patch_overlap": 0.0}
        module = VolumeFolderDataModule(predict_dir=os.fspath(image), use_worker_cache=False)  # type: ignore[call-arg]
        module.follow_checkpoint(self._record.model_copy(update={"settings": self._record.settings | whole}), "predict")
        if len(volumes := module.predict_dataset) != 1:
            raise ConfigError(f"{image} holds {len(volumes)} volumes. Give one file.")
        return tensors_in(volumes[0])[0]


def from_checkpoint(checkpoint: str | os.PathLike[str], val_transform: Callable[..., Any] | None) -> Preprocessing:
    path = checkpoint_file(checkpoint, "load_preprocessing")
    if (record := ModelInputs.from_checkpoint(read_checkpoint(path))) is None:
        raise ConfigError(
            f"{path} does not record its preprocessing: it was saved by release 0.1.0, or without one of the image "
            "DataModules. Resume it with its DataModule, and use the checkpoint that this saves."
        )
    if record.settings.keys() >= set(_VOLUME_STEPS):
        if val_transform is not None:
            raise ConfigError("The checkpoint's samples are volumes, which take no val_transform.")
        return VolumePreprocessing(record)
    if record.config is None or record.family not in _FAMILIES:
        raise ConfigError("The checkpoint's samples are not image or volume files. Predict with stage=predict.")
    return ImagePreprocessing(record, record.config, val_transform)
