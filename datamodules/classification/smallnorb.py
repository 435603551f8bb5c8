"""smallNORB (LeCun, Huang and Bottou, 2004): stereo photographs of fifty toys."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pydantic import Field

from datamodules.classification.module import ClassificationDataModule
from datamodules.classification.norb_format import matrix_header, read_matrix, write_matrix
from datamodules.core.manifest import Listing, Manifest, ManifestBuilder
from datamodules.core.schema import Count, Share, datamodule
from datamodules.core.source import Split
from datamodules.core.storage import storage
from datamodules.errors import ConfigError, DataError, MissingDataError
from datamodules.imaging.augment.fields import Ratios, Size, changed
from datamodules.imaging.demo import grainy
from datamodules.imaging.labelled.module import Mean, Std
from datamodules.imaging.source import ImageSource, Record

Task = Literal["label_category", "instance", "label_elevation", "label_azimuth", "label_lighting"]
CLASSES: dict[Task, list[str]] = {
    "label_category": ["animal", "human", "plane", "truck", "car"],
    "instance": [f"instance {number}" for number in range(10)],
    "label_elevation": [f"elevation {30 + 5 * step}°" for step in range(9)],
    "label_azimuth": [f"azimuth {20 * step}°" for step in range(18)],
    "label_lighting": [f"lighting {number}" for number in range(6)],
}
_STEMS = {
    "training": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "testing": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
_CAMERAS = {"left": [0, 0, 0], "right": [1, 1, 1], "both": [0, 1]}
_STORED_STEP = (1, 1, 1, 2, 1)


def _find(files: Listing, found: ManifestBuilder, name: str) -> str:
    if not (paths := files.below("", [name, f"{name}.gz"])):
        raise MissingDataError(
            f"{files.root} has no {name} or {name}.gz. Download smallNORB from cs.nyu.edu/~ylclab/data/norb-v1.0-small."
        )
    found.leave_out(paths, "other copies of smallNORB's files")
    found.use(path := min(paths, key=len))
    return path


class Half:
    """The training or the testing files. `labels` has a column for each task."""

    def __init__(self, part: str, path: Path, cat: Path, info: Path, limit: int) -> None:
        self.part, self.path, self._limit = part, path, limit
        self.version = str(path), storage.version([path])
        dtype, shape = matrix_header(path, limit)
        if dtype != np.uint8 or len(shape) != 4 or shape[1] != 2:
            raise DataError(f"{path} holds {dtype} {shape}, not uint8 stereo pairs.")
        columns = self._integers(cat, shape[:1]), self._integers(info, (shape[0], 4))
        stored = np.column_stack(columns).astype(np.int64)
        self.labels, odd = np.divmod(stored, _STORED_STEP)
        wrong = (odd > 0) | (stored < 0) | (self.labels >= [len(names) for names in CLASSES.values()])
        for row, column in np.argwhere(wrong)[:1].tolist():
            task = list(CLASSES)[column]
            raise DataError(f"{info if column else cat}, row {row}: {stored[row, column]} is not a value of {task}.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "pairs"}

    @cached_property
    def pairs(self) -> NDArray[np.uint8]:
        return read_matrix(self.path, self._limit)

    def _integers(self, path: Path, shape: tuple[int, ...]) -> NDArray[np.integer]:
        values = read_matrix(path, self._limit)
        if values.shape != shape or values.dtype.kind == "f":
            raise DataError(f"{path} holds {values.dtype} {values.shape}, but {self.path.name} needs integers {shape}.")
        return values


class SmallNORB(ImageSource):
    def __init__(self, half: Half, records: Manifest, task: Task | None, camera: str) -> None:
        self._half, self._rows, self._cameras = half, records.column("part").astype(np.int64), _CAMERAS[camera]
        self.channels = len(self._cameras)
        self.labels = half.labels[self._rows] if task is None else records.optional["target"]
        _ = half.pairs  # A damaged file is an error at setup.

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        return f"{self._half.part} row {self._rows[index]}"

    @cached_property
    def identity(self) -> str:
        return repr((self._half.version, self._cameras, xxhash.xxh3_128_hexdigest(self._rows.tobytes())))

    def read(self, record: int) -> Record:
        pair = self._half.pairs[self._rows[record]]
        return Record(np.stack([pair[camera] for camera in self._cameras], axis=2))


def _toy(labels: NDArray[np.int32], random: np.random.Generator) -> list[NDArray[np.uint8]]:
    """A bright star with more points for each category, turned, tilted and lit as its labels say."""
    category, instance, elevation, azimuth, lighting = labels.tolist()
    corners = np.arange(2 * (3 + 2 * category))
    angles = np.radians(10 * azimuth) + 2 * np.pi * corners / len(corners)
    reach = (13 + instance / 5) * np.where(corners % 2, 0.2 + 0.18 * category, 1)
    pair = []
    for shift in (-1, 1):
        points = np.c_[16 + shift + reach * np.cos(angles), 16 + reach * np.sin(angles) * (0.84 + elevation / 50)]
        picture = Image.new("L", (32, 32), 20 + 15 * lighting)
        ImageDraw.Draw(picture).polygon(points.ravel().tolist(), 220)
        pair.append(grainy(np.asarray(picture), random, 4))
    return pair


_BASE = ClassificationDataModule


@datamodule
class SmallNORBDataModule(ClassificationDataModule):
    """Whole pictures, not augmented unless asked. Validation holds out whole toys, since views of one look alike.

    smallnorb-5x46789x9x18x6x2x96x96-training-{dat,cat,info}.mat[.gz]
    smallnorb-5x01235x9x18x6x2x96x96-testing-{dat,cat,info}.mat[.gz]

    They are at cs.nyu.edu/~ylclab/data/norb-v1.0-small, and may lie in `data_dir` or in a folder there.
    """

    demo_defaults: ClassVar[dict[str, Any]] = {"image_size": 32, "batch_size": 32}
    demo_epochs: ClassVar[int] = 6
    default_val_fraction: ClassVar[float] = 0.2

    task: Task | None = Field(default="label_category", description="The label. Null: all five, in this order.")
    camera: Literal["left", "right", "both"] = Field(
        default="left", description="One camera, repeated as RGB, or the pair as two channels."
    )
    batch_size: Count = changed(_BASE, "batch_size", 128)
    image_size: Size = changed(_BASE, "image_size", 96)
    full_crop: bool = changed(_BASE, "full_crop", True)
    min_area: Share = changed(_BASE, "min_area", 1.0)
    aspect_ratio: Ratios = changed(_BASE, "aspect_ratio", (1.0, 1.0))
    hflip_prob: Share = changed(_BASE, "hflip_prob", 0.0)
    mean: Mean = changed(_BASE, "mean", 0.5)
    std: Std = changed(_BASE, "std", 0.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task is None and (self.one_hot or self.mixes or self.classes):
            raise ConfigError("classes, one_hot, mixing and label_smoothing need one label. Set task.")
        if self.camera == "both" and any(chain.torchvision_only for chain in self._chains.values()):
            raise ConfigError("These transforms need Pillow's pictures, which cannot hold a pair. Set one camera.")

    @property
    def class_names(self) -> list[str]:
        return list(self.classes or CLASSES[self.task or "label_category"])

    def model_arguments(self) -> dict[str, Any]:
        return super().model_arguments() | {"channels": len(_CAMERAS[self.camera])}

    def find_records(self, files: Listing, found: ManifestBuilder) -> None:
        if found.roots > 1:
            raise ConfigError("smallNORB is one set of files. Give one folder.")
        task = self.task or "label_category"
        found.classes += CLASSES[task]
        halves: dict[str, Split] = (
            {"testing": "val"} if found.role == "val" else {"training": "train", "testing": "test"}
        )
        for part, split in halves.items():
            if split == "test" and not files.below("", [f"-testing-dat.mat{gz}" for gz in ("", ".gz")]):
                continue
            with found.reading(split):
                paths = [_find(files, found, f"{_STEMS[part]}-{kind}.mat") for kind in ("dat", "cat", "info")]
                dat, cat, info = map(files.location, paths)
                half, column = Half(part, dat, cat, info, self.max_pixels), list(CLASSES).index(task)
                for row, labels in enumerate(half.labels.tolist()):
                    own = {"part": row, "half": half, "target": labels[column], "group": str(labels[1]), "stratum": 0}
                    found.add(paths[0], key=f"{part} row {row}", split=split, **own)
        found.leave_out(files.files)  # The publisher's six files are all the data that there is.

    def could_be_data(self, path: Path) -> bool:
        """This decides which archives are opened."""
        return path.name.lower().endswith((".mat", ".gz"))

    def labelled(self, manifest: Manifest) -> Manifest:
        if self.val_roots and not self.allow_overlap:  # The testing files then validate, and so cannot test.
            same = np.isin(manifest.identities, manifest.identities[manifest.rows_of("val")])
            manifest = manifest.without(np.flatnonzero(same & (manifest.splits == "test")), "validated on")
        return super().labelled(manifest.with_columns(target=manifest.column("target").astype(np.int64)))

    def build_source(self, split: Split) -> SmallNORB:
        records = self.records(split)
        half = (records if len(records) else self.records("train")).optional["half"][0]
        return SmallNORB(half, records, self.task, self.camera)

    def write_demo(self, folder: Path) -> None:
        random = np.random.default_rng(0)
        for part, instances, count in (("training", (4, 6, 7, 8, 9), 640), ("testing", (0, 1, 2, 3, 5), 64)):
            labels = (random.integers(0, (5, 5, 9, 18, 6), (count, 5)) * _STORED_STEP).astype(np.int32)
            labels[:, 1] = np.take(instances, labels[:, 1])
            pairs = np.array([_toy(row, random) for row in labels])
            for kind, values in (("dat", pairs), ("cat", labels[:, 0]), ("info", labels[:, 1:])):
                write_matrix(folder / f"{_STEMS[part]}-{kind}.mat.gz", values)
