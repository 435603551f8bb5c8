"""The fields and batches of 2-D segmentation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch.nn import functional as F

from datamodules.core.manifest.kinds import stem_of
from datamodules.core.schema import Count, Positive, Share, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError
from datamodules.imaging.augment.color import ColorJitter
from datamodules.imaging.augment.depth import InRange
from datamodules.imaging.augment.geometric import RandomCrop, RandomFlip, RandomTurn
from datamodules.imaging.augment.recipe import Recipe
from datamodules.imaging.batch import Batch, IndexedBatch, make_batch
from datamodules.imaging.render.job import Rendered, Rendering
from datamodules.imaging.source import ImageSource, Pixels, white
from datamodules.segmentation.base import EmptyIsNull
from datamodules.segmentation.checkpointing import NEEDED_BY
from datamodules.segmentation.normalization import NormalizedDataModule, standardise
from datamodules.segmentation.results.export import export_hdf5
from datamodules.segmentation.results.stitcher import Stitcher
from datamodules.segmentation.results.untransform import Untransform
from datamodules.segmentation.results.writer import new_file, output_names
from datamodules.segmentation.samples.labels import Labeling
from datamodules.segmentation.samples.operations import ForegroundCrop, PadToMultiple, RotateWithMask
from datamodules.segmentation.samples.pairs import ImageFormat, Pairs, rows_of
from datamodules.segmentation.samples.patches import Patches, pictures_of

Size = tuple[Count, Count]
Limit = Annotated[Size | None, EmptyIsNull]
ANY_SIDE_UP: Recipe = (RandomFlip(), RandomTurn())
MILD_JITTER = ColorJitter(0.5, (0.8, 1.2), (0.8, 1.2), (0.8, 1.2))
_MODELZOO_BRIGHTNESS = 0.2


@datamodule
class SegmentationDataModule(NormalizedDataModule):
    """Batches of a float (B, C, H, W) image and a target. A dataset writes `find_records` and `build_pairs`."""

    augmentations: ClassVar[Recipe] = (RandomFlip(),)
    """What `augment_data` turns on."""

    image_shape: Annotated[tuple[Count, Count, Count] | Size | None, EmptyIsNull] = Field(
        default=None, description="Resize whole pictures to [H, W] or [H, W, C]; C is 1 for grey. Null: as stored."
    )
    max_image_shape: Limit = Field(
        default=None, description="Resize to at most this [H, W], and repeat the picture to fill `image_shape`."
    )
    crop_shape: Size | None = Field(default=None, description="Train on random patches of [H, W].")
    scale_range: tuple[Positive, Positive] | None = Field(
        default=None, description="Enlarge each training picture by a random factor in this range before the crop."
    )
    patch_grid: bool = Field(
        default=False, description="Evaluate on a grid of `crop_shape` patches, and not on whole pictures."
    )
    patches_per_image: Count | None = Field(
        default=None,
        description="Training patches from a picture each epoch. Null: 1, or with `patch_grid` its area's.",
    )
    pad_to_multiple: Count | None = Field(
        default=None, description="Pad each sample until its sides are multiples of this. The padding is not scored."
    )
    rotation: float = Field(
        default=0.0, ge=0, le=180, description="In training, turn each sample by up to so many degrees either way."
    )
    augment_data: bool | Literal["overhead", "modelzoo"] = Field(
        default=True,
        description="True: what suits the dataset. `overhead`: mirrors and quarter turns. `modelzoo`: those, and half "
        "the time 0.2 added to or taken from the normalised picture.",
    )
    color_jitter: Share | tuple[Share, Share, Share, Annotated[Share, Field(le=0.5)]] | None = Field(
        default=None,
        description="How far brightness, contrast, saturation and hue vary in training, as in torchvision; one number "
        "sets the first three. Null: as `augment_data` has it.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale_range and self.scale_range[0] > self.scale_range[1]:
            raise ConfigError(f"scale_range must be [smallest, largest], not {list(self.scale_range)}.")
        extras = {
            "rotation": self.rotation,
            "color_jitter": self.color_jitter,
            "augment_data": self.augment_data == "overhead",
        }
        if self.transform is not None and (name := next(filter(extras.get, extras), None)):
            raise ConfigError(f"transform replaces the module's augmentation. Do that step in it, and remove {name}.")
        for name, needed in NEEDED_BY.items():
            value, default = getattr(self, name), self.__pydantic_fields__[name].default  # type: ignore[attr-defined]
            if value and value != default and getattr(self, needed) is None:
                raise ConfigError(f"{name} has no effect without {needed}. Set {needed} too, or remove {name}.")
        self.require_patches(cropped=self.crop_shape is not None, grid=self.crop_shape is not None and self.patch_grid)

    def setup(self, stage: str | None = None) -> None:
        """A `val_transform` that predictions cannot be mapped back through is refused here, before any training."""
        super().setup(stage)
        if self.val_transform is not None and stage in ("fit", "predict"):
            source = self.source("predict" if stage == "predict" else "val" if len(self.source("val")) else "train")
            shapes = self.survey(pictures_of(source).shape, range(source.record_count))
            untransform = Untransform(self.val_transform, source)
            for shape in {self._crop} if self._crop and self.patch_grid else _extremes(set(filter(None, shapes))):
                untransform.place(shape)

    # What a dataset provides, and what helps it to.

    def build_pairs(self, split: Split) -> Pairs:
        """A split's whole pictures and masks."""
        raise NotImplementedError

    def pairs(self, split: Split, channels: int, labeling: Labeling) -> Pairs:
        """A split's image files and mask files, as the manifest has them."""
        rows = rows_of(self.records(split))
        return Pairs(rows, self.decoder, self.image_format(channels), None if split == "predict" else labeling)

    def image_format(self, channels: int, dtype: str = "uint8", bands: tuple[int, ...] | None = None) -> ImageFormat:
        """What the fields make of pictures that are stored so."""
        marks_gaps = self.standardises and dtype == "float32"
        if self.image_shape is None:
            return ImageFormat(channels, dtype=dtype, bands=bands, marks_gaps=marks_gaps)
        wanted = (*self.image_shape, channels)[2]
        if wanted != channels and {wanted, channels} != {1, 3}:
            raise ConfigError(f"image_shape is [H, W, C] and asks for {wanted} channels; the pictures have {channels}.")
        return ImageFormat(wanted, self.image_shape[:2], self.max_image_shape, dtype, bands, marks_gaps)

    # Samples.

    @property
    def _crop(self) -> tuple[int, int] | None:
        """`crop_shape`; but a dataset's own default shrinks to fit an `image_shape`, in place of padding it."""
        defaults = self.__pydantic_fields__["crop_shape"].default, self.demo_defaults.get("crop_shape")  # type: ignore[attr-defined]
        if self.crop_shape is None or self.image_shape is None or self.crop_shape not in defaults:
            return self.crop_shape
        return min(self.crop_shape[0], self.image_shape[0]), min(self.crop_shape[1], self.image_shape[1])

    def transform_input(self, picture: Pixels) -> Pixels:
        if (crop := self._crop) is None:
            return picture
        part = picture[: crop[0], : crop[1]]
        return np.pad(part, ((0, crop[0] - part.shape[0]), (0, crop[1] - part.shape[1]), (0, 0)))

    def build_source(self, split: Split) -> ImageSource:
        is_new, training = split == "predict" and self.predicts_new_files, split == "train"
        pairs = self.new_pairs(rows_of(self.records(split))) if is_new else self.build_pairs(split)
        if (crop := self._crop) is None or not (self.patch_grid or (training and self.patches_per_image)):
            if split in ("val", "test") and self.val_transform is None:
                self._require_no_padding(pairs, self.survey(pairs.shape, range(len(pairs))))
            return pairs
        shapes = list(self.survey(pairs.shape, range(len(pairs))))
        patches = Patches(
            pairs, shapes, crop, grid=not training, each=self.patches_per_image, overlap=self.overlap(split, crop)
        )
        if self.float_targets and not training and pairs.mask_dtype is not None:
            patches.require_no_padding(self.loss)
            self._require_no_padding(pairs, [crop][: len(pairs)])
        return patches

    def _require_no_padding(self, pairs: Pairs, shapes: Iterable[tuple[int, ...] | None]) -> None:
        if not (self.float_targets and (multiple := self.pad_to_multiple)):
            return
        for record, shape in enumerate(shapes):
            if shape and any(side % multiple for side in shape):
                raise ConfigError(
                    f"pad_to_multiple={multiple} would pad {pairs.name(record)} from {list(shape)}, and the targets of "
                    f"loss={self.loss} cannot mark padding. Set loss=ssce, or an image_shape that needs none."
                )

    @property
    def scores_overlaps(self) -> bool:
        return super().scores_overlaps and self.val_transform is None

    # Batches.

    def has_one_size(self, split: Split) -> bool:
        sized = self.image_shape is not None or (self.patch_grid and self.crop_shape is not None)
        return sized and self.own_transform(split) is None

    def build_rendering(self, source: ImageSource, split: Split) -> Rendering:
        narrow = torch.uint8 if source.mask_dtype == np.uint8 else torch.int32
        return Rendering(
            recipes=partial(_every_epoch, self._recipe(source, split)),
            collate=partial(self._collate, source, split),
            normalization=self.normalization(source),
            image_dtype=torch.float32 if self.standardises else None,  # Stored values can overflow 16-bit floats.
            mask_fill=self._mask_fill,
            mask_dtype={"bce": self.float_dtype, "multilabel_bce": narrow}.get(self.loss, torch.int64),
        )

    @property
    def _mask_fill(self) -> int:
        return 0 if self.loss == "bce" else self.void

    def _recipe(self, source: ImageSource, split: Split) -> Recipe:
        padding = (PadToMultiple(self.pad_to_multiple),) if self.pad_to_multiple else ()
        if split != "train":
            return padding
        extras = self.augmentations if self.augment_data is True else ANY_SIDE_UP if self.augment_data else ()
        if (jitter := self.color_jitter) is not None:
            *spreads, hue = jitter if isinstance(jitter, tuple) else (jitter, jitter, jitter, 0.0)
            ranges = [*((1 - spread, 1 + spread) for spread in spreads), (-360 * hue, 360 * hue)]
            extras = tuple(step for step in extras if not isinstance(step, ColorJitter))
            extras += (ColorJitter(1.0, *ranges),) if any(spreads) or hue else ()
        if source.dtype != np.uint8 and any(isinstance(step, ColorJitter) for step in extras):
            in_range: Recipe = (InRange(self._used_share(source)),)
        else:
            in_range = ()
        crop = RandomCrop(self._crop, self.scale_range or (1.0, 1.0))
        if (foreground := self.foreground()) is not None:
            crop = ForegroundCrop(crop.shape, crop.scale, source=source, foreground=foreground)
        fill = float(np.median(self.normalization(source).fill.astype(np.float64)))
        turn = (RotateWithMask(self.rotation, fill, self._mask_fill),) if self.rotation else ()
        return (crop, *extras, *padding, *turn, *in_range)

    def _used_share(self, source: ImageSource) -> float:
        """Contrast varies about the middle of the range that pictures use. The type's own could make them all black."""
        if source.dtype == np.float32 and self.standardises:
            return 0.0  # An offset would hide the gaps' marks, and standardising takes it away again.
        return 1.0 if self.depth is None else (self.given_white or self.depth.peak) / white(source.dtype)

    def _collate(self, source: ImageSource, split: Split, parts: Rendered) -> Batch | IndexedBatch:
        image = parts.views[0]
        if self.standardises:
            standardise(image, self._unpadded_sizes(source, split, parts), self.gaps(source, image, parts.mask))
        if split == "train" and self.augment_data == "modelzoo":
            for picture, draw in zip(image, parts.step.draws("brightness").uniform().tolist(), strict=True):
                if draw < 0.5:
                    picture.add_(_MODELZOO_BRIGHTNESS if draw < 0.25 else -_MODELZOO_BRIGHTNESS)
        self.void_overlaps(mask := parts.mask, source, parts.indices)
        if self.pad_to_multiple and any(lacking := [-side % self.pad_to_multiple for side in image.shape[2:]]):
            sides = (0, lacking[1], 0, lacking[0])  # A user's transform has taken the place of the recipe.
            image, mask = F.pad(image, sides), None if mask is None else F.pad(mask, sides, value=self._mask_fill)
        target = self.format_target(mask, image)
        return make_batch(image.to(self.float_dtype), target, parts.indices if self.with_index else None)

    def _unpadded_sizes(self, source: ImageSource, split: Split, parts: Rendered) -> Sequence[Sequence[int]]:
        """Each sample's size without the padding that evaluation adds."""
        image, on_grid = parts.views[0], isinstance(source, Patches) and source.grid
        if split == "train" or self.val_transform is not None or not (on_grid or self.pad_to_multiple):
            return [image.shape[2:]] * len(image)
        indices = parts.step.indices if len(image) == len(parts.step.indices) else parts.indices.cpu().numpy()
        if isinstance(source, Patches):
            return list(source.covered(indices).tolist())
        return list(map(pictures_of(source).shape, indices.tolist()))

    # Results.

    def stitcher(self, split: Split = "val") -> Stitcher:
        source = self.snapshot().source(split)
        return Stitcher(source, restore=None if self.val_transform is None else Untransform(self.val_transform, source))

    def displayed(self, image: Pixels, split: Split) -> Pixels | None:
        source = self.source(split)
        if self.standardises or white(source.dtype) != 0xFF:
            return None
        return self.normalization(source).undo(image)

    def save_predictions(self, folder: Path, maps: Iterable[tuple[str, Pixels]]) -> None:
        """PNGs of class indices, with the classes' colours as their palette.

        Where `a.jpg` and `a.tif` would both give `a.png`, they keep their own endings too, as in `a.jpg.png`.
        """
        pictures = pictures_of(self.source("predict"))
        stems = Counter(stem_of(name).casefold() for name in output_names(pictures))
        for name, labels in maps:
            picture = Image.fromarray(labels)
            if labels.dtype == np.uint8:
                picture.putpalette([value for color in self.class_colors for value in color])
            stem = name if stems[stem_of(name).casefold()] > 1 else stem_of(name)
            picture.save(new_file(folder, f"{stem}.png"))

    def export(self, folder: Path) -> None:
        """Write the labelled splits in ModelZoo's HDF5 format."""
        export_hdf5(self, folder)


def _every_epoch(recipe: Recipe, epoch: int) -> list[Recipe]:
    return [recipe]


def _extremes(shapes: set[tuple[int, ...]]) -> set[tuple[int, ...]]:
    """The tallest and the widest of some sizes, in pixels and in proportion. A crop would cut one of those."""
    measures = (lambda s: s[0], lambda s: s[1], lambda s: s[0] / s[1], lambda s: s[1] / s[0])
    return {max(shapes, key=measure) for measure in measures if shapes}
