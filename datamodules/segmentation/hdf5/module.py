"""ModelZoo's HDF5 files for segmentation. `datamodules export` writes them too.

Each has the attribute `n_examples` and, for each example:

example_<i>/image: (C, H, W), not normalised
example_<i>/label: (H, W) class indices, (1, H, W) of 0 and 1, or (K, H, W) one-hot; any of them serves any `loss`
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from datamodules.core.hdf5.files import OpenFile, kept_open, open_hdf5
from datamodules.core.hdf5.stamps import Stamp
from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.manifest.named_files import key_of, published_splits
from datamodules.core.schema import datamodule
from datamodules.core.source import Split
from datamodules.core.splits.splits import raise_first
from datamodules.core.workers.parallel import parallel_map
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.imaging.decode.bands import storage_type
from datamodules.imaging.decode.decoder import Decoder, MaskHeader
from datamodules.imaging.source import Pixels
from datamodules.segmentation.demo import scene
from datamodules.segmentation.module import SegmentationDataModule
from datamodules.segmentation.results.export import write_examples
from datamodules.segmentation.samples.labels import PLAIN, VOID, distinct, plain_values, void_for
from datamodules.segmentation.samples.pairs import ImageFormat, Pairs, rows_of

_ENDINGS = (".h5", ".hdf5")


class Examples(Pairs):
    """The examples in HDF5 files. A record is named after its file and its group, as in `a.h5/example_7`."""

    def __init__(self, records: Manifest, decoder: Decoder, image_format: ImageFormat, labeling: Any) -> None:
        super().__init__(rows_of(records), decoder, image_format, labeling)
        self._stamps: dict[str, Stamp] = dict(zip(records.locations, records.column("stamp"), strict=True))
        self._settings = self._settings, self.fingerprint  # Paths alone do not say which examples these are.

    def origin(self, record: int) -> Sequence[str]:
        return [f"{self.files(record)[0]}/{self._group(record)}/{part}" for part in ("image", "label")]

    def _group(self, record: int) -> str:
        return self.name(record).rpartition("/")[2]

    def _open(self, record: int) -> AbstractContextManager[OpenFile]:
        return kept_open(path := self.files(record)[0], self, self._stamps[path])

    def _array(self, file: OpenFile, record: int, part: str) -> tuple[Any, Callable[[], Pixels]]:
        path, name = self.files(record)[0], f"{self._group(record)}/{part}"
        array, read = file.array(name, 4 * self.decoder.max_pixels)
        if len(array.shape) != 3 and (part, len(array.shape)) != ("label", 2):
            raise DataError(f"{path}/{name} has the shape {array.shape}, not (channels, height, width).")
        self.decoder.check_size(array.shape[-2], array.shape[-1], f"{path}/{name}")
        return array, read

    def header(self, record: int, part: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with self._open(record) as file:
            array, _ = self._array(file, record, part)
            return array.shape, array.dtype

    def _values(self, record: int, part: str) -> Pixels:
        with self._open(record) as file:
            _, read = self._array(file, record, part)
            return read()

    def stored_shape(self, record: int) -> tuple[int, int]:
        _, height, width = self.header(record, "image")[0]
        return height, width

    def stored_picture(self, record: int) -> Pixels:
        return np.moveaxis(self._values(record, "image"), 0, -1)

    def stored_mask(self, record: int) -> tuple[Pixels, MaskHeader]:
        return self.indices(record), PLAIN

    def indices(self, record: int) -> Pixels:
        label = self._values(record, "label")
        if label.ndim == 2 or len(label) == 1:
            return label.reshape(*label.shape[-2:], 1)
        hot = label != 0
        if (label != hot).any() or (hot.sum(axis=0) > 1).any():
            raise DataError(f"{self.origin(record)[1]} has {len(label)} channels, but is not one-hot.")
        return np.where(hot.any(axis=0), hot.argmax(axis=0), void_for(len(label))).astype(np.uint16)[:, :, None]


class Contents(NamedTuple):
    examples: int
    class_names: list[str]
    """Empty unless the file was exported by this package."""
    stamp: Stamp


def _contents(path: Path) -> Contents | DataError:
    try:
        with open_hdf5(str(path)) as file:
            if "n_examples" not in file.attrs:
                raise DataError(f"{path} has no attribute 'n_examples', so it is not in ModelZoo's format.")
            if not 0 <= (count := int(np.asarray(file.attrs["n_examples"]).item())) <= len(file):
                raise DataError(f"{path} claims n_examples={count}, but holds {len(file)}.")
            if f"example_{count}" in file:
                raise DataError(f"{path} claims n_examples={count}, but holds more, which would be left out.")
            return Contents(count, [str(name) for name in file.attrs.get("class_names", ())], Stamp.at(path))
    except DataError as error:
        return error


@datamodule
class Hdf5DataModule(SegmentationDataModule):
    """`data_dir` holds one split's files, or the folders `train_input` and `eval_input`."""

    demo_epochs: ClassVar[int] = 5
    default_val_fraction: ClassVar[float] = 0.0

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        if not (paths := list(files.files) if files.is_file else files.below("", _ENDINGS)):
            raise MissingDataError(f"{files.root} has no .h5 files.")
        splits, listed = published_splits(files, found, paths), list(map(files.location, paths))
        for path, contents in zip(paths, parallel_map(_contents, listed, self.num_workers), strict=True):
            found.use(path)
            if isinstance(contents, DataError):
                found.add(path, key=key_of(path), split=splits[path], fault=contents)
                continue
            for number in range(contents.examples):
                found.add(
                    path,
                    key=f"{key_of(path)}/example_{number}",
                    split=splits[path],
                    part=number,
                    class_names=contents.class_names or None,
                    stamp=contents.stamp,
                )

    def could_be_data(self, path: Path) -> bool:
        return path.name.lower().endswith((*_ENDINGS, ".hdf", ".he5", *(f"{ending}.gz" for ending in _ENDINGS)))

    def _readable(self, records: Manifest) -> Manifest:
        """Without the files that cannot be opened, which have no examples even to predict on."""
        if self.on_error == "raise":
            raise_first(list(filter(None, records.column("fault"))))
        return records.take(np.flatnonzero(~records.column("fault").astype(np.bool_)))

    def _unconverted(self) -> Examples:
        def find() -> Examples:
            manifest = self.splits.manifest
            records = self._readable(manifest.take(manifest.rows_of("train", "val", None))) or self._readable(manifest)
            if not records:
                raise DataError(f"The HDF5 files in {self.data_dir} hold no examples.")
            return Examples(records, self.decoder, ImageFormat(1), None)

        return self.remember("unconverted", find)

    def _first_header(self, part: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        examples = self._unconverted()
        for header in filter(None, self.survey(lambda i: examples.header(i, part), range(len(examples)), ahead=1)):
            return header
        raise DataError(f"No example in {self.data_dir} has a readable {part}.")

    @property
    def _stored_names(self) -> list[str]:
        return next(filter(None, self.splits.manifest.column("class_names")), [])

    def infer_num_classes(self) -> int:
        """From an export's own record or the labels' format, or else by reading every label."""

        def find() -> int:
            if self._stored_names:
                return len(self._stored_names)
            *channels, _, _ = self._first_header("label")[0]
            if channels and channels[0] > 1:
                return channels[0]
            highest, with_white = 0, None
            for name, values in filter(None, self.survey(self._label_values, range(len(self._unconverted())))):
                highest, with_white = max({highest} | values - {VOID}), name if VOID in values else with_white
                if highest and channels:  # A label of one channel is binary, so the others need not be read.
                    return 2
                if highest > VOID:
                    raise ConfigError(f"{name} has the label {highest}. Set num_classes if it is one.")
            if with_white and not highest:
                raise DataError(
                    f"The labels, such as {with_white}, hold only 0 and 255, and 255 is void in this format, so there "
                    "would be no foreground. Write them as 0 and 1, or set num_classes if 255 is void."
                )
            return max(highest, 1) + 1

        return self.remember("classes", find)

    def _label_values(self, record: int) -> tuple[str, set[int]]:
        """A label's name for messages, and the values in it apart from `ignore_index`."""
        examples = self._unconverted()
        name = examples.origin(record)[1]
        return name, distinct(plain_values(examples.indices(record), name)) - self.ignored

    @property
    def class_names(self) -> list[str]:
        return list(self._stored_names) if len(self._stored_names) == self.class_count else super().class_names

    def build_pairs(self, split: Split) -> Examples:
        (channels, *_), dtype = self._first_header("image")
        count, void = self.class_count, self.void
        classes = self.indices_as_classes(count)
        labeling = self.labeling(
            classes, f"With num_classes={count}, labels run from 0 to {count - 1}; {void} is void."
        )
        image_format = self.image_format(channels, storage_type(dtype))
        return Examples(
            self._readable(self.records(split)), self.decoder, image_format, None if split == "predict" else labeling
        )

    def write_demo(self, folder: Path) -> None:
        """Bright shapes on grey, with labels as ModelZoo writes them for `bce`."""
        random, shades = np.random.default_rng(0), [(90, 90, 90), (170, 170, 170)]
        for split, files in (("train_input", 4), ("eval_input", 1)):
            (folder / split).mkdir()
            for number in range(files):
                scenes = [scene(random, (64, 64), shades, [1] * 4) for _ in range(32)]
                examples = [(image[None, :, :, 0], mask[None].astype(np.float32)) for image, mask in scenes]
                write_examples(folder / split / f"preprocessed_data-{number}_p0.h5", examples)
