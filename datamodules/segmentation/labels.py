"""From the values in a mask file to class indices."""

import numpy as np
from numpy.typing import NDArray

from datamodules.core.jit import kernel
from datamodules.errors import DataError
from datamodules.imaging.source import Pixels

UNKNOWN = -1


@kernel
def _look_up(values: Pixels, table: NDArray[np.int32], out: Pixels) -> int:
    """Returns where the first value without a class is, or -1."""
    for i in range(len(values)):
        value = np.uint64(values[i])
        if value >= len(table) or table[value] == UNKNOWN:
            return i
        out[i] = table[value]
    return -1


def relabel(mask: Pixels, table: NDArray[np.int32], path: str, expected: str) -> Pixels:
    """`table[mask]`. A value beyond the table, or `UNKNOWN` in it, is an error that ends with `expected`."""
    if mask.ndim != 2 or mask.dtype.kind not in "iu":
        raise DataError(f"{path} is not a one-channel map of whole numbers. {expected}")
    out = np.empty(mask.shape, np.uint8 if table.max() <= 0xFF else np.uint16)
    values = np.ascontiguousarray(mask, mask.dtype.newbyteorder("=")).reshape(-1)
    if (where := _look_up(values, table, out.reshape(-1))) >= 0:
        row, column = divmod(where, mask.shape[1])
        raise DataError(f"{path} has the label {values[where]} at row {row}, column {column}. {expected}")
    return out
