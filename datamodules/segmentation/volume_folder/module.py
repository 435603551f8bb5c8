"""Your own volumes and masks, as NIfTI or `.npy` files that are matched by stem.

The layouts are those of `mask_folder`, such as:

{images,masks}/<name>.nii.gz
{imagesTr,labelsTr,imagesTs}/<name>.nii.gz, with images_dir=imagesTr and masks_dir=labelsTr
"""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from datamodules.core.manifest import Listing, ManifestBuilder
from datamodules.core.schema import Positive, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.decode.bands import missing_values, storage_type
from datamodules.imaging.files import could_be_image
from datamodules.imaging.source import Pixels
from datamodules.segmentation.base import Finite
from datamodules.segmentation.mask_folder.folder import PairedFolders
from datamodules.segmentation.results.writer import new_file, output_names
from datamodules.segmentation.samples.labels import NO_DATA, SIGNED_VOID, VOID, distinct, plain_values
from datamodules.segmentation.samples.pairs import rows_of
from datamodules.segmentation.samples.volumes import Intensity
from datamodules.segmentation.volume_folder.formats import ENDINGS, VolumeFile, open_volume
from datamodules.segmentation.volume_folder.source import Preparation, VolumeFiles, label_values, resampled_shape
from datamodules.segmentation.volume_module import VolumeDataModule

_UNREAD = "It is not where the layout has its volumes, or not in a format that is read: .nii, .nii.gz or .npy."


@datamodule
class VolumeFolderDataModule(VolumeDataModule, PairedFolders):
    """Without a `val` folder, a tenth is held out. With `crop_shape`, volumes of any sizes are cut into patches."""

    demo_defaults: ClassVar[dict[str, Any]] = {"batch_size": 4, "crop_shape": (16, 24, 24)}
    demo_epochs: ClassVar[int] = 6

    spacing: Positive | tuple[Positive, Positive, Positive] | None = Field(
        default=None,
        description="Resample NIfTI files to voxels of so many millimetres, or [D, H, W]. Null: as stored.",
    )
    intensity_window: tuple[Finite, Finite] | None = Field(
        default=None,
        description="Clip values to [low, high], as in Hounsfield units, and scale that range to 0 to 1. It replaces "
        "`normalize_data_method`.",
    )
    mask_headers: bool = Field(
        default=True, description="Orient each mask by its own header. False: its array matches its image's as stored."
    )
    augment_data: bool | Literal["mirror"] = Field(
        default=True,
        description="Vary the gain by a tenth. `mirror` also swaps left and right, so no class may have a side.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.intensity_window and self.intensity_window[0] >= self.intensity_window[1]:
            raise ConfigError(f"intensity_window must be [low, high], not {list(self.intensity_window)}.")

    # Files.

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        if files.is_file and found.role != "predict":
            raise DataError(f"{files.root} is a file. Give the folder that holds the images and the masks.")
        self.add_files(files, found, files.below("", ENDINGS), _UNREAD, ".nii.gz")

    def could_be_data(self, path: Path) -> bool:
        return could_be_image(path) or path.name.lower().endswith((".mgz", ".img", ".img.gz", ".mnc"))

    def _open(self, path: str) -> VolumeFile:
        return open_volume(path, self.max_pixels)

    def _images(self, split: Split) -> list[VolumeFile | None]:
        return self.remember(
            ("headers", split), lambda: list(self.survey(self._open, list(self.records(split).locations)))
        )

    # Samples.

    def mask_values(self) -> Iterator[tuple[str, set[int]]]:
        def values_in(path: str) -> tuple[str, set[int]]:
            values = label_values(mask := self._open(path), mask.voxels()).ravel(order="K")
            return path, distinct(plain_values(values.reshape(-1, 1, 1), path)) - {SIGNED_VOID, NO_DATA}

        return filter(None, self.survey(values_in, [row[2] for row in self.labelled_rows], ahead=1))

    @property
    def _spacing(self) -> tuple[float, ...] | None:
        return self.spacing if self.spacing is None or isinstance(self.spacing, tuple) else (self.spacing,) * 3

    def volume_shapes(self, split: Split) -> list[tuple[int, ...] | None]:
        shape = partial(resampled_shape, spacing=self._spacing, max_pixels=self.max_pixels)
        return [None if image is None else shape(image) for image in self._images(split)]

    def _storage_type(self, images: list[VolumeFile]) -> str:
        """The files' own type, which may be half as large as floats, if it holds all that is made of them."""
        types = {storage_type(image.dtype) if image.scale == (1.0, 0.0) else "float32" for image in images}
        if len(types) != 1 or self.spacing is not None or (dtype := types.pop()) == "float32":
            return "float32"
        limits = np.iinfo(dtype)
        fits = all(bound % 1 == 0 and limits.min <= bound <= limits.max for bound in self.intensity_window or ())
        return dtype if fits else "float32"

    def build_volumes(self, split: Split) -> VolumeFiles:
        images = list(filter(None, self._images(split)))
        known = (
            images if split == "train" or not self.knows("train") else [*filter(None, self._images("train")), *images]
        )
        if len(channels := {image.channels: image.path for image in known}) > 1:
            (one, first), (other, second), *_ = channels.items()
            raise DataError(f"{first} has {one} channels but {second} has {other}. All volumes need the same.")
        preparation = Preparation(
            channels=next(iter(channels), 1),
            dtype=self._storage_type(images),
            spacing=self._spacing,
            window=self.intensity_window,
            mask_headers=self.mask_headers,
            max_pixels=self.max_pixels,
            marks_gaps=self.intensity == "standardise",
        )
        rows = rows_of(self.records(split))
        if split == "predict":
            return VolumeFiles(rows, preparation, None)
        if self.class_count > VOID:
            raise ConfigError(f"There are {self.class_count} classes, and volumes can have {VOID}. Set label_map.")
        return VolumeFiles(rows, preparation, self.labeling(self.classes[1], self.expected_labels()))

    @property
    def intensity(self) -> Intensity:
        if (window := self.intensity_window) is None:
            return super().intensity
        return window[0], window[1] - window[0]

    def augmentation(self) -> tuple[int | None, bool]:
        return 2 if self.augment_data == "mirror" else None, bool(self.augment_data)

    # Results.

    def reading_notes(self) -> list[str]:
        """For `check`: the training volumes' sizes, spacings and missing values."""
        images = list(filter(None, self._images("train")))
        notes = [f"Volumes are {_span([image.shape for image in images])} voxels along D, H and W."]
        if spacings := [image.spacing for image in images if image.spacing is not None]:
            result = "They are resampled" if self.spacing else "Set spacing to resample them to one size"
            notes.append(f"Voxels measure {_span(spacings)} mm. {result}.")
        floats = [image for image in images if image.dtype.kind == "f"]
        gaps = self.survey(lambda image: missing_values(image.voxels(), None) is not None, floats, ahead=1)
        if count := sum(map(bool, gaps)):
            notes.append(
                f"{count:,} volumes have NaN or infinite values, which are 0 in the image and void in the mask."
            )
        return notes

    def save_predictions(self, folder: Path, maps: Iterable[tuple[str, Pixels]]) -> None:
        """For each volume, a file of class indices with its name, format, shape and affine."""
        volumes = self.build_volumes("predict")
        records = {name: record for record, name in enumerate(output_names(volumes))}
        for name, labels in maps:
            volumes.image_file(records[name]).write_like(new_file(folder, name), labels)

    def write_demo(self, folder: Path) -> None:
        """A large and a small ellipsoid, each with its own brightness, as `.npy` files, which need no extra."""
        random = np.random.default_rng(0)
        for part in ("images", "masks"):
            (folder / part).mkdir()
        for number in range(30):
            shape = (20 + number % 3 * 4, 36, 40)
            places, mask = np.moveaxis(np.indices(shape), 0, -1) / shape, np.zeros(shape, np.uint8)
            for label, radius in ((1, 0.36), (2, 0.2)):
                mask[np.linalg.norm(places - random.uniform(0.3, 0.7, 3), axis=-1) < radius] = label
            image = np.array([-100, 60, 220])[mask] + random.normal(0, 30, shape)
            np.save(folder / "images" / f"case{number:02}.npy", image.astype(np.int16))
            np.save(folder / "masks" / f"case{number:02}.npy", mask)


def _span(rows: Any) -> str:
    """The least and the greatest of each column, as in `20 to 28 x 36 x 40`."""
    bounds = zip(np.min(rows, axis=0), np.max(rows, axis=0), strict=True)
    return " x ".join(" to ".join(dict.fromkeys(f"{value:.4g}" for value in pair)) for pair in bounds)
