"""Saving a self-supervised model's embeddings."""

import numpy as np
from numpy.typing import NDArray

from datamodules.imaging.labelled.predictions import RowWriter


class EmbeddingWriter(RowWriter):
    """Writes `embeddings.npy`, and `names.csv` with the file of each of its rows."""

    def save(self, names: list[str], rows: NDArray[np.float32]) -> None:
        np.save(self.folder / "embeddings.npy", rows)
        self.save_table("names.csv", ("row", "name"), enumerate(names))
