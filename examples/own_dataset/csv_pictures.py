"""Pictures whose classes are listed in CSV files.

train.csv, val.csv and perhaps test.csv have the columns `file` and `label`. Files are relative to data_dir.
"""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from pydantic import Field

from datamodules.classification import ClassificationDataModule
from datamodules.core.schema import datamodule
from datamodules.core.source import Split
from datamodules.core.table import read_table
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.decode import Decoder
from datamodules.imaging.source import FileSource, Record


class Pictures(FileSource):
    photographs = True  # Lets DALI decode the JPEGs.

    def __init__(self, root: Path, names: list[str], labels: list[int], decoder: Decoder) -> None:
        super().__init__(names, [root / name for name in names], settings=decoder)
        self.labels, self._decoder = np.array(labels, np.int64), decoder

    def read(self, record: int) -> Record:
        return Record(self._decoder.photograph(self.files(record)[0]))


@datamodule
class CsvPicturesDataModule(ClassificationDataModule):
    demo_defaults: ClassVar[dict[str, Any]] = {"image_size": 32, "batch_size": 16}

    label_column: str = Field(default="label", description="The column that holds the class.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.data_dir, list) or self.val_data_dir or self.val_fraction is not None:
            raise ConfigError("This dataset has one folder, and validates on its val.csv.")

    def _rows(self, split: Split) -> list[tuple[str, str]]:
        rows = read_table(self.roots[0] / f"{split}.csv", ("file", self.label_column))
        return [(row["file"], row[self.label_column]) for _, row in rows]

    @property
    def class_names(self) -> list[str]:
        return self.remember("classes", lambda: sorted({label for _, label in self._rows("train") if label}))

    def build_source(self, split: Split) -> Pictures:
        rows = self._rows("val" if split == "predict" else split)
        numbers = {name: number for number, name in enumerate(self.class_names)}
        for name, label in rows:
            if label not in numbers:
                raise DataError(f"{name} has the label '{label}', which is no class of train.csv.")
        return Pictures(self.roots[0], [name for name, _ in rows], [numbers[label] for _, label in rows], self.decoder)

    def write_demo(self, folder: Path) -> None:
        random = np.random.default_rng(0)
        for split, count in (("train", 96), ("val", 24)):
            lines = ["file,label"]
            for number in range(count):
                pixels = random.integers(0, 100, (48, 48, 3), np.uint8)
                pixels[..., number % 3] += 150
                Image.fromarray(pixels).save(folder / f"{split}{number}.jpg")
                lines.append(f"{split}{number}.jpg,{('red', 'green', 'blue')[number % 3]}")
            (folder / f"{split}.csv").write_text("\n".join(lines))
