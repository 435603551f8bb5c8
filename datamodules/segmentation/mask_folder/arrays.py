"""Masks that were saved with `numpy.save`, and not as images."""

from typing import Any

import numpy as np

from datamodules.core.npy import read_npy_header
from datamodules.core.storage import storage
from datamodules.errors import reading
from datamodules.imaging.decode.decoder import Decoder, MaskHeader, Outline
from datamodules.imaging.source import Lazy, Pixels
from datamodules.segmentation.samples.labels import PLAIN

NPY = ".npy"


class ArrayMaskDecoder(Decoder):
    """A `Decoder` that also reads `.npy` masks. They have no palette, alpha or orientation."""

    def mask(self, path: str) -> tuple[Pixels | Lazy, MaskHeader]:
        if not path.lower().endswith(NPY):
            return super().mask(path)
        height, width, dtype = self._array_header(path)
        with reading(path), storage.open(path) as file:
            values = np.load(file, allow_pickle=False)
            return np.ascontiguousarray(values, dtype).reshape(height, width, 1), PLAIN

    def mask_header(self, path: str) -> MaskHeader:
        if not path.lower().endswith(NPY):
            return super().mask_header(path)
        self._array_header(path)
        return PLAIN

    def outline(self, path: str) -> Outline:
        if not path.lower().endswith(NPY):
            return super().outline(path)
        height, width, dtype = self._array_header(path)
        return Outline(height, width, 1, dtype, orientation=1)

    def _array_header(self, path: str) -> tuple[int, int, np.dtype[Any]]:
        """The mask's height and width, and the type to read it as."""
        with reading(path), storage.open(path) as file:
            shape, _, dtype = read_npy_header(file)
            size = shape[:2] if shape[2:] == (1,) else shape[1:] if len(shape) == 3 and shape[0] == 1 else shape
            if len(size) != 2 or 0 in size or dtype.kind not in "biuf":
                raise ValueError(
                    f"it holds {dtype} of the shape {shape}. Save a mask as (H, W) class indices; for 3-D data use "
                    "data=volume_folder."
                )
        self.check_size(size[0], size[1], path)
        return size[0], size[1], np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")
