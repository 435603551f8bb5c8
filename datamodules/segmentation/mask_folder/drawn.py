"""Masks that are rasterised from an annotation tool's shapes."""

import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from datamodules.core.manifest import Manifest
from datamodules.core.manifest.strings import Strings
from datamodules.core.order.rng import key
from datamodules.errors import ConfigError, DataError, reading
from datamodules.hints import did_you_mean
from datamodules.imaging.decode.decoder import Decoder, MaskHeader
from datamodules.imaging.decode.orientation import upright
from datamodules.imaging.source import Pixels
from datamodules.segmentation.mask_folder.coco import paint_coco
from datamodules.segmentation.mask_folder.labelme import paint_labelme
from datamodules.segmentation.mask_folder.shapes import BACKGROUNDS, IGNORED, class_name
from datamodules.segmentation.samples.labels import PLAIN, VOID, Labeling, void_for
from datamodules.segmentation.samples.pairs import ImageFormat, Pairs, rows_of


def class_names_of(manifest: Manifest) -> list[str]:
    """The background, then COCO's categories in the order of their ids, then labelme's labels in alphabetical order."""
    used = sorted({label for labels in filter(None, manifest.column("labels")) for label in labels})
    names = [name for name in dict.fromkeys([*manifest.classes, *used]) if name.lower() not in (*BACKGROUNDS, IGNORED)]
    if not names:
        raise DataError("The annotations have no class but the background. Check the files that annotations names.")
    return ["background", *names]


def number_labels(manifest: Manifest, names: Sequence[str], listed_in: str) -> dict[str, int]:
    """The class of each label that is drawn anywhere. `listed_in` is where `names` come from."""
    known, numbers = {class_name(name): number for number, name in enumerate(names)}, {IGNORED: void_for(len(names))}
    for source, labels in zip(manifest.column("annotation"), manifest.column("labels"), strict=True):
        for label in (label for label in labels or () if label not in numbers):
            is_background = label.lower() in BACKGROUNDS
            if label not in known and not is_background:
                hint = did_you_mean(label, names)
                raise DataError(f"{source} has the label '{label}', which is not in {listed_in}.{hint}")
            if known.get(label) == 0 and not is_background:
                raise ConfigError(
                    f"class_names starts with '{label}', but class 0 is where nothing is drawn. Put 'background' first."
                )
            numbers[label] = known.get(label, 0)
    return numbers


class Drawn(Pairs):
    """Images whose masks are rasterised as they are read. `numbers` gives each shape's label its class."""

    def __init__(
        self,
        records: Manifest,
        decoder: Decoder,
        image_format: ImageFormat,
        labeling: Labeling,
        numbers: Mapping[str, int],
        masks_upright: bool,
    ) -> None:
        self._shapes, self._annotations = Strings(records.column("shapes")), Strings(records.column("annotation"))
        self._sizes = np.array([size or (0, 0) for size in records.column("size")], np.int64)
        self._numbers, self._masks_upright = numbers, masks_upright
        self._digest = key(repr(sorted(numbers.items())), masks_upright, *self._shapes)
        super().__init__(rows_of(records), decoder, image_format, labeling, (self._digest, key(*self._sizes.flat)))

    def label_digests(self) -> Iterable[int]:
        return [self._digest]

    def origin(self, record: int) -> Sequence[str]:
        return [self.files(record)[0], self._annotations[record]]

    def stored_mask(self, record: int) -> tuple[Pixels, MaskHeader]:
        image, annotation = self.origin(record)
        outline = self.decoder.outline(image)
        turn = 1 if self._masks_upright else outline.orientation
        size = upright(np.empty((*outline[:2], 0)), turn).shape[:2]
        if (stated := self._sizes[record]).any() and tuple(stated) != size:
            raise DataError(
                f"{image} is {size[0]}x{size[1]}, but {annotation} says {stated[0]}x{stated[1]}, so its shapes would "
                "not fit. Use the image that was annotated, or leave it out with exclude."
            )
        mask = np.zeros(size, np.uint8 if self._numbers[IGNORED] == VOID else np.uint16)
        for name, kind, geometry in json.loads(self._shapes[record]):
            with reading(f"a '{name}' of {self.name(record)} in {annotation}"):
                if kind == "coco":
                    paint_coco(mask, self._numbers[name], geometry)
                else:
                    paint_labelme(mask, self._numbers[name], kind, geometry)
        return upright(mask[:, :, None], turn), PLAIN
