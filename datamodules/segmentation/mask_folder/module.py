"""Your own pictures and masks, matched by file stem.

Any of these layouts will do:

{images,masks}/<name>.<ending>
{train,val,test}/{images,masks}/<name>.<ending>
{images,masks}/{train,val,test}/<name>.<ending>

With `annotations`, masks are rasterised from COCO's or labelme's JSON files.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field

from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.shards import SampleParts
from datamodules.core.schema import Count, Whole, datamodule
from datamodules.core.source import Split
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.array_pixels import ends_in_alpha
from datamodules.imaging.decode.bands import RGB
from datamodules.imaging.decode.decoder import Decoder, MaskHeader, Outline, common_format
from datamodules.imaging.decode.orientation import upright
from datamodules.imaging.depth import spread
from datamodules.imaging.files import IMAGE_ENDINGS, UNREAD, images_below
from datamodules.imaging.render.resize import whole
from datamodules.imaging.source import Lazy, Pixels, white
from datamodules.segmentation.demo import scene
from datamodules.segmentation.mask_folder.annotations import Annotations
from datamodules.segmentation.mask_folder.arrays import NPY, ArrayMaskDecoder
from datamodules.segmentation.mask_folder.conventions import values_in
from datamodules.segmentation.mask_folder.drawn import Drawn, class_names_of, number_labels
from datamodules.segmentation.mask_folder.folder import Classes, PairedFolders
from datamodules.segmentation.mask_folder.palettes import describe, settle_appearance
from datamodules.segmentation.mask_folder.turned import TURNED, Labelled, drawn_upright
from datamodules.segmentation.module import SegmentationDataModule
from datamodules.segmentation.samples.appearance import Appearance
from datamodules.segmentation.samples.labels import Color, Labeling, void_for
from datamodules.segmentation.samples.pairs import ImageFormat, Pairs, Row, rows_of

Byte = Annotated[Whole, Field(le=0xFF)]
_FOR_MASK_FILES = ("color_table", "mask_threshold", "masks_dir", "mask_suffix", "image_suffix")


def _as_text(paths: Any) -> Any:
    """A `Path` would be saved as an absolute one, which a path inside `data_dir` must not be."""
    if isinstance(paths, list | tuple):
        return list(map(_as_text, paths))
    return str(paths) if isinstance(paths, Path) else paths


class MaskFiles(Pairs):
    def __init__(
        self,
        rows: Sequence[Row],
        decoder: Decoder,
        image_format: ImageFormat,
        labeling: Labeling | None,
        masks_upright: bool,
    ) -> None:
        super().__init__(rows, decoder, image_format, labeling, masks_upright)
        self._masks_upright = masks_upright

    def stored_mask(self, record: int) -> tuple[Pixels | Lazy, MaskHeader]:
        picture, path = self.files(record)
        mask, header = self.decoder.mask(path)
        if self._masks_upright or self.decoder.outline(path).orientation in TURNED:
            return mask, header
        return upright(whole(mask), self.decoder.outline(picture).orientation), header


@datamodule
class MaskFolderDataModule(SegmentationDataModule, PairedFolders):
    """Without a `val` folder, a tenth is held out. With `crop_shape`, pictures of any sizes are cut into patches."""

    demo_epochs: ClassVar[int] = 8

    annotations: Annotated[str | list[str] | None, BeforeValidator(_as_text)] = Field(
        default=None,
        description="In place of masks: a COCO JSON file, a folder of COCO or labelme files, a glob pattern, or a list "
        "of those. They are looked for in `data_dir` first.",
    )
    color_table: list[tuple[Byte, Byte, Byte]] | None = Field(
        default=None, min_length=2, description="For masks in colour: the RGB that stands for 0, for 1, and so on."
    )
    mask_threshold: Count | None = Field(
        default=None, description="For blurred or JPEG masks of two classes: foreground is at least this bright."
    )
    masks_upright: bool | None = Field(
        default=None,
        description="Whether masks were drawn after their pictures' EXIF rotation. Null: as their sizes show.",
    )
    bands: list[Whole] | None = Field(
        default=None, min_length=1, description="The pictures' channels to keep, counted from 0. Null: all."
    )
    patch_grid: bool = Field(
        default=True, description="Evaluate on a grid of `crop_shape` patches, and not on whole pictures."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.color_table and len(set(self.color_table)) < len(self.color_table):
            raise ConfigError("color_table has a colour twice.")
        if self.mask_threshold is not None and (self.color_table or self.label_map):
            raise ConfigError("Set mask_threshold without color_table and label_map.")
        for name in _FOR_MASK_FILES if self.annotations is not None else ():
            if getattr(self, name) != self.__pydantic_fields__[name].default:  # type: ignore[attr-defined]
                raise ConfigError(f"annotations take the place of mask files. Remove {name}.")

    # Files.

    @property
    def sample_parts(self) -> SampleParts:
        return SampleParts(IMAGE_ENDINGS, mask=self.masks_dir, image=self.images_dir)

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        if files.is_file:
            raise DataError(f"{files.root} is a file. Unpack it, and give the folder.")
        if self.annotations is None or found.role == "predict":
            arrays = [] if found.role == "predict" else self._array_masks(files)
            self.add_files(files, found, sorted({*images_below(files), *arrays}), UNREAD, ".png")
        else:
            entries = [self.annotations] if isinstance(self.annotations, str) else self.annotations
            shared = len(self.roots) + len(self.val_roots) > 1
            self.use_class_lists(files, found)
            Annotations(entries, self.images_dir, shared).add_records(files, found)

    def _array_masks(self, files: Listing) -> list[str]:
        """The `.npy` files that lie where masks do. Images are not read from such files."""
        namings = list(self.naming.within(files.base).for_each_split())
        return [path for path in files.below("", [NPY]) if any(naming.mask_id(path) for naming in namings)]

    @property
    def decoder(self) -> Decoder:
        return ArrayMaskDecoder(self.max_pixels)

    @property
    def reads_class_lists(self) -> bool:
        return super().reads_class_lists and not self.color_table and self.mask_threshold is None

    def _read_outlines(self, paths: Sequence[str]) -> dict[str, Outline]:
        found = zip(paths, self.survey(self.decoder.outline, paths), strict=True)
        return {path: outline for path, outline in found if outline}

    def _outlines(self) -> dict[str, Outline]:
        def find() -> dict[str, Outline]:
            if not (outlines := self._read_outlines([row[1] for row in self.labelled_rows])):
                raise DataError(f"No picture in {self.data_dir} is readable.")
            return outlines

        return self.remember("outlines", find)

    def _turned(self, records: Manifest, outlines: Mapping[str, Outline]) -> Iterator[Labelled]:
        """The labelled images among `records` that an EXIF tag turns."""

        def describe(row: tuple[str, str | None, Any, bool | None]) -> Labelled:
            path, mask, size, is_labelme = row
            if mask is None:
                return Labelled(path, outlines[path], size, bool(is_labelme))
            own = self.decoder.outline(mask)
            return Labelled(path, outlines[path], own[:2], own.orientation in TURNED)

        turned = {path for path, outline in outlines.items() if outline.orientation in TURNED}
        rows = zip(records.locations, *map(records.column, ("mask", "size", "is_labelme")), strict=True)
        return filter(None, self.survey(describe, [row for row in rows if row[0] in turned] if turned else []))

    def _upright(self, split: Split) -> bool:
        """`masks_upright`, or what the data shows of it. The test split may have the only images that are turned."""
        if (given := self.__dict__["masks_upright"]) is not None or split == "predict":
            return given is not False
        found = self.remember("upright", lambda: drawn_upright(self._turned(self.splits.manifest, self._outlines())))
        if found is None and split == "test":
            records = self.records(split)
            found = drawn_upright(self._turned(records, self._read_outlines(list(records.locations))))
        return found is not False

    def infer_masks_upright(self) -> bool:
        return self._upright("train")

    # Classes.

    def _headers(self) -> dict[str, MaskHeader]:
        def find() -> dict[str, MaskHeader]:
            paths = [row[2] for row in self.labelled_rows if row[2:]]
            found = zip(paths, self.survey(self.decoder.mask_header, paths), strict=True)
            return {path: header for path, header in found if header is not None}

        return self.remember("headers", find)

    def _appearance(self) -> Appearance:
        def find() -> Appearance:
            by_color, survey = bool(self.color_table or self.mask_threshold), partial(self.survey, ahead=4)
            return settle_appearance(self.decoder, self._headers(), survey, self.label_map or (), by_color=by_color)

        return self.remember("appearance", find)

    def mask_values(self) -> Iterator[tuple[str, set[int]]]:
        labeling = Labeling((), "", threshold=self.mask_threshold, appearance=self._appearance())
        return filter(None, self.survey(partial(values_in, self.decoder, labeling), list(self._headers()), ahead=4))

    def find_classes(self) -> Classes:
        if self.annotations is not None:
            return self._drawn_classes()
        count, rows = self.given_count, self.labelled_rows
        if self.mask_threshold is not None:
            if not any(1 in values for _, values in self.mask_values()):
                raise DataError(
                    f"No mask, such as {rows[0][2]}, has a pixel as bright as "
                    f"mask_threshold={self.mask_threshold}. Remove it if the masks hold class indices, or lower it."
                )
            return count or 2, {0: 0, 1: 1}
        if lossy := next((path for path, header in self._headers().items() if header.lossy), None):
            raise DataError(
                f"{lossy} is a JPEG, or is compressed like one, which blurs labels. For black and white, set "
                "mask_threshold=128."
            )
        if self.color_table or self.label_map:
            return self.mapped_classes(self.label_map or {at: at for at in range(len(self.color_table or ()))})
        count, classes = super().find_classes()
        tagged = (path for path, header in self._headers().items() if header.no_data == 0)
        if count > 2 and 0 not in self.ignored and (path := next(tagged, None)):
            raise DataError(
                f"{path} tags 0 as no data, so 0 could be void or the background. Set label_map, with 0: 255 for "
                "void or 0: 0 for a class."
            )
        return count, classes

    def _drawn_names(self) -> list[str]:
        """The annotations' classes. `class_names` gives their order, unless it names what `label_map` makes of them."""
        if self.__dict__["class_names"] and not self.label_map:
            return list(self.__dict__["class_names"])
        _ = self.labelled_rows  # Raises the cause if there are none.
        listed = [] if self.splits.manifest.classes else self.listed_names(drawn=True)  # COCO's files list their own.
        return listed or self.remember("drawn names", lambda: class_names_of(self.splits.manifest))

    def _drawn_classes(self) -> Classes:
        names = self._drawn_names()
        if self.label_map:
            count, classes = self.mapped_classes(self.label_map)
            return count, classes | {void_for(len(names)): void_for(count)}
        if self.given_count not in (None, len(names)):
            raise ConfigError(
                f"num_classes is {self.given_count}, but the annotations have {len(names)} classes with the "
                "background. Remove it, or set class_names or label_map."
            )
        return len(names), self.indices_as_classes(len(names))

    def infer_class_names(self) -> list[str]:
        return super().infer_class_names() if self.annotations is None or self.label_map else self._drawn_names()

    def reading_notes(self) -> list[str]:
        outlines = self._outlines()
        channels, dtype = common_format(outlines, any_channels=True)
        notes = [f"Images have {channels} bands of {dtype}."] * (dtype == "uint8" and channels not in (1, 3))
        if dtype != "uint8":
            source = self.source("train")
            used = f", with values up to {self.depth.peak:g}" if self.depth else ""
            level = self.white_level(source) or white(dtype)
            notes.append(f"Images have {channels} bands of {dtype}{used}. White is {level:g} (max_value).")
        if tagged := sum(outline.no_data is not None for outline in outlines.values()):
            notes.append(f"{tagged:,} images have a no-data tag. Such pixels are 0 in the image and void in the mask.")
        return notes + describe(self._appearance(), self._headers().values())

    @property
    def class_colors(self) -> list[Color]:
        colors = super().class_colors
        for position, label in self.classes[1].items() if self.color_table else ():
            if self.color_table and label < len(colors) and position < len(self.color_table):
                colors[label] = self.color_table[position]
        return colors

    @property
    def _has_no_data_tags(self) -> bool:
        return self.remember("tagged", lambda: any(each.no_data is not None for each in self._outlines().values()))

    @property
    def zeros_are_gaps(self) -> bool:
        return super().zeros_are_gaps if self.predicts_new_files else self._has_no_data_tags

    def _has_stray_alpha(self) -> bool:
        """Whether some photographs, but not all, have a fourth channel, and that is opacity and not a band."""
        outlines = self._outlines()
        paths = [path for path, outline in outlines.items() if outline.alpha]
        if len(paths) in (0, len(outlines)) or not all(outline.is_photograph for outline in outlines.values()):
            return False
        images = self.survey(lambda at: whole(self.decoder.bands(paths[at])), spread(len(paths)), ahead=1)
        return all(ends_in_alpha([image]) for image in images if image is not None and image.shape[2] == 4)

    def _kept_bands(self) -> tuple[int, ...] | None:
        if self.bands is not None:
            return tuple(self.bands)
        return RGB if self.remember("stray alpha", self._has_stray_alpha) else None

    def build_pairs(self, split: Split) -> Pairs:
        records, bands = self.records(split), self._kept_bands()
        channels, dtype = common_format(self._outlines(), any_channels=bands is not None)
        if self.standardises and self._has_no_data_tags and self.transform is None and self.val_transform is None:
            dtype = "float32"  # These can mark missing values through a resize. A transform expects the stored type.
        image_format = self.image_format(channels if bands is None else len(bands), dtype, bands)
        expected = "It has no class in color_table." if self.color_table else self.expected_labels()
        labeling, upright = self.labeling(self.classes[1], expected), self._upright(split)
        if split == "predict":
            return MaskFiles(rows_of(records), self.decoder, image_format, None, upright)
        if self.annotations is not None:
            listed_in = "class_names" if self.__dict__["class_names"] else "the list of classes, such as labels.txt"
            numbers = number_labels(self.splits.manifest, self._drawn_names(), listed_in)
            return Drawn(records, self.decoder, image_format, labeling, numbers, upright)
        labeling = dataclasses.replace(
            labeling,
            colors=tuple(self.color_table or ()),
            threshold=self.mask_threshold,
            appearance=self._appearance(),
            explicit=self.label_map is not None,
        )
        return MaskFiles(rows_of(records), self.decoder, image_format, labeling, upright)

    def write_demo(self, folder: Path) -> None:
        """Shapes of three colours, as JPEGs with palette masks."""
        random, colors = np.random.default_rng(0), [(70, 70, 80), (205, 60, 50), (60, 175, 75), (60, 95, 220)]
        for part in ("images", "masks"):
            (folder / part).mkdir()
        for number in range(160):
            image, labels = scene(random, (64, 64), colors, [1, 2, 3] * 2)
            Image.fromarray(image).save(folder / "images" / f"scene{number // 4:02}_{number % 4}.jpg", quality=90)
            (mask := Image.fromarray(labels)).putpalette([value for color in colors for value in color])
            mask.save(folder / "masks" / f"scene{number // 4:02}_{number % 4}.png")
