"""The base of every DataModule for pictures."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field

from datamodules.core.fields import Backend
from datamodules.core.loader.job import Batcher
from datamodules.core.module import DataModule
from datamodules.core.schema import Count, datamodule
from datamodules.core.source import Split
from datamodules.core.tensors import tensors_in
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.augment.recipe import Normalization
from datamodules.imaging.decode.decoder import Decoder
from datamodules.imaging.files import could_be_image
from datamodules.imaging.render.cpu.job import HostBatcher
from datamodules.imaging.render.job import BatchOptions, ImageBatcher, Rendered, Rendering
from datamodules.imaging.render.resize import whole
from datamodules.imaging.render.user.adapters import Transform
from datamodules.imaging.render.user.job import TransformBatcher, with_targets
from datamodules.imaging.render.user.scale import mixes_channels, training_scale
from datamodules.imaging.source import ImageSource, Pixels

PROBE_SIDE = 1024


def _finite(source: ImageSource, collate: Callable[[Rendered], Any], parts: Rendered) -> Any:
    """`collate`'s batch, unless an image in it has a value that is not finite."""
    batch = collate(parts)
    for image in tensors_in(batch)[: len(parts.views)]:
        if not isinstance(image, torch.Tensor) or not image.numel() or torch.stack(image.aminmax()).isfinite().all():
            continue
        row = int(image.isfinite().flatten(1).all(dim=1).int().argmin())
        raise DataError(
            f"{source.name(int(parts.indices[row]))} has values that are NaN or infinite once it is transformed and "
            f"normalised as {image.dtype}. Check any transform, or set mean and std to suit the data."
        )
    return batch


@datamodule
class ImageDataModule(DataModule):
    """A family writes `build_rendering`, and so has both backends and its users' own transforms."""

    max_pixels: Count = Field(
        default=500_000_000, description="A file that claims more pixels is refused before it is decoded."
    )
    transform: Callable[..., Any] | None = Field(
        default=None, description="Torch backend: a torchvision or Albumentations transform to train with instead."
    )
    val_transform: Callable[..., Any] | None = Field(default=None, description="The same, for evaluation.")
    target_transform: Callable[..., Any] | None = Field(
        default=None, description="Torch backend: a function of each label or mask, in every split that has them."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("transform", "val_transform", "target_transform"):
            if self.backend == "dali" and getattr(self, name) is not None:
                raise ConfigError(f"{name} is Python code, which DALI cannot run. Remove it, or set backend=torch.")

    def could_be_data(self, path: Path) -> bool:
        return could_be_image(path)

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.max_pixels)

    @property
    def needs_processes(self) -> bool:
        callables = self.own_transform("train"), self.own_transform("val"), self.target_transform
        return any(function is not None for function in callables)

    def own_transform(self, split: Split) -> Transform | None:
        """What takes the place of the split's recipe, if anything does."""
        return self.transform if split == "train" else self.val_transform

    def has_one_size(self, split: Split) -> bool:
        return self.own_transform(split) is None

    def reading_notes(self) -> list[str]:
        """For `check`: how stored numbers are read, where they are not plain 8-bit pixels and labels."""
        return []

    def build_rendering(self, source: ImageSource, split: Split) -> Rendering:
        raise NotImplementedError

    def rendering(self, source: ImageSource, split: Split) -> Rendering:
        """`build_rendering`'s result, as the user's callables change it."""
        rendering = self.build_rendering(source, split)
        if self.transform is not None and split != "train" and len(source):
            rendering = replace(rendering, normalization=self._training_scale(source, split, rendering.normalization))
        if self.target_transform is not None and split != "predict":
            rendering = replace(rendering, collate=partial(with_targets, self.target_transform, rendering.collate))
        can_overflow = source.dtype == np.float32 or (source.dtype != np.uint8 and self.float_dtype == torch.float16)
        if can_overflow or self.own_transform(split) is not None:
            rendering = replace(rendering, collate=partial(_finite, source, rendering.collate))
        return rendering

    def _training_scale(self, source: ImageSource, split: Split, own: Normalization) -> Normalization:
        """How `transform` and the module together scale pixels: a model must be evaluated on the same."""

        def find() -> Normalization | None:
            assert self.transform is not None
            sample, has_mask = next(self.transform_samples(source)), source.mask_dtype is not None
            scale = training_scale(self.transform, sample, has_mask, own)
            if scale is not None and self.val_transform is None and mixes_channels(self.transform, sample, has_mask):
                raise ConfigError(
                    "transform changes the channels of every image, as Grayscale or a swap to BGR does, and "
                    "evaluation must do the same. Set val_transform too, or choose channels with bands."
                )
            return scale

        if (found := self.remember(("training scale", split), find)) is None and self.val_transform is None:
            raise ConfigError(
                "transform scales pixels in a way of its own, which evaluation must share. Set val_transform too, or "
                "let transform return 8-bit pictures, which the module normalises."
            )
        return found or own

    def transform_samples(self, source: ImageSource) -> Iterator[Pixels]:
        """The first few readable pictures as `transform` gets them in training, or a flat one if there are none."""
        is_any_readable = False
        for record in range(min(source.record_count, 16)):
            with suppress(DataError):  # It is reported when its batch is read.
                picture, is_any_readable = whole(source.read(record).image), True
                yield self.transform_input(picture)
        if not is_any_readable:
            yield self.transform_input(np.ones((PROBE_SIDE, PROBE_SIDE, source.channels), source.dtype))

    def transform_input(self, picture: Pixels) -> Pixels:
        """A whole picture, at the size in which training hands it to `transform`."""
        return picture

    def jpeg_settings(self) -> tuple[bool, float | None]:
        """`full_resolution` and `hw_decoder_load`, which only modules that read photographs have as fields."""
        return False, None

    def build_batcher(
        self, source: ImageSource, split: Split, backend: Backend, device: torch.device, workers: int
    ) -> Batcher:
        batcher: Callable[..., ImageBatcher] = HostBatcher
        full_resolution, hw_decoder_load = self.jpeg_settings()
        if (transform := self.own_transform(split)) is not None:
            batcher = partial(TransformBatcher, transform)
        elif backend == "dali":
            from datamodules.imaging.render.dali.job import DaliBatcher  # noqa: PLC0415

            batcher = partial(DaliBatcher, hw_decoder_load=hw_decoder_load)
        options = BatchOptions(device, workers, self.cache_settings(), split == "train", self.on_error == "skip")
        options = options._replace(reduce_photographs=not full_resolution)
        return batcher(source, self.rendering(source, split), self.float_dtype, options)
