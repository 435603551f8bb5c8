"""From the values in a mask file to class indices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from datamodules.core.model_inputs import listed
from datamodules.core.runtime.jit import kernel
from datamodules.errors import DataError
from datamodules.imaging.decode.bands import missing_values
from datamodules.imaging.decode.decoder import MaskHeader
from datamodules.imaging.source import Pixels
from datamodules.segmentation.samples.appearance import Appearance, hidden, shown

Color = tuple[int, int, int]
VOID, WIDE_VOID = 0xFF, 0xFFFF
LOWEST = -0x8000
NO_DATA = LOWEST - 1
"""The value of a pixel that is NaN, or that its file tags as having no data."""
SIGNED_VOID = -1
CANNOT_MARK_VOID = "The targets of loss=bce cannot mark void; those of loss=ssce can."
PLAIN = MaskHeader()
_UNKNOWN = -1


def void_for(num_classes: int) -> int:
    """The label of pixels that are not scored: 255, unless that is a class."""
    return VOID if num_classes <= VOID else WIDE_VOID


@kernel
def _look_up(values: Pixels, table: NDArray[np.int32], out: Pixels) -> int:
    """Returns where the first value without a class is, or -1."""
    bits = np.int32(0)
    for i in range(len(values)):
        out[i] = label = table[values[i]]
        bits |= label
    return int(np.argmax(table[values] == _UNKNOWN)) if bits < 0 else -1


@kernel
def _narrow(values: Pixels, out: Pixels) -> bool:
    """Copy to int32, and return whether every value is a whole number that a table can look up."""
    fits = True
    for i in range(len(values)):
        value = values[i]
        out[i] = narrow = np.int32(value if (value >= NO_DATA) & (value <= WIDE_VOID) else 0)
        fits &= narrow == value
    return fits


@kernel
def _find_colors(pixels: Pixels, colors: NDArray[np.int64], out: Pixels) -> int:
    """Each pixel's position in `colors`. Returns where the first pixel of another colour is, or -1."""
    found = 0
    for i in range(len(pixels)):
        tries = 0  # Neighbours are mostly alike, so the search starts at the last hit.
        while pixels[i, 0] != colors[found, 0] or pixels[i, 1] != colors[found, 1] or pixels[i, 2] != colors[found, 2]:
            found, tries = (found + 1) % len(colors), tries + 1
            if tries == len(colors):
                return i
        out[i] = found
    return -1


@kernel
def _tally(values: Pixels, counts: NDArray[np.int64]) -> None:
    for value in values:
        counts[value] += 1


def histogram(labels: Pixels) -> NDArray[np.int64]:
    """How often each value of an 8-bit or 16-bit map occurs."""
    counts = np.zeros(1 << 8 * labels.itemsize, np.int64)
    _tally(labels.reshape(-1), counts)
    return counts


def distinct(values: Pixels) -> set[int]:
    """The values that occur in a result of `plain_values`."""
    if values.dtype.kind == "u":
        return set(np.flatnonzero(histogram(values)).tolist())
    return set((np.flatnonzero(np.bincount(values.reshape(-1) - NO_DATA)) + NO_DATA).tolist())


def plain_values(mask: Pixels, path: str, no_data: float | None = None) -> Pixels:
    """A decoded (H, W, C) mask as (H, W) of uint8, uint16 or int32. Grey that was saved as RGB counts as grey."""
    if mask.shape[2] > 4 or (mask.shape[2] > 2 and (mask[:, :, 1:3] != mask[:, :, :1]).any()):
        sample = mask[:: len(mask) // 256 + 1, :: mask.shape[1] // 256 + 1, :3].reshape(-1, 3)
        colors = listed([str(color).replace(" ", "") for color in np.unique(sample, axis=0)[:9].tolist()], 8)
        raise DataError(
            f"{path} is in colour, not a map of labels: it has {colors}. In a mask_folder, set color_table to the "
            "colours of all classes, in their order."
        )
    values = mask[:, :, 0]
    if (missing := missing_values(values, no_data)) is not None:
        values = np.where(missing, np.float64(NO_DATA), values)
    if values.dtype in (np.uint8, np.uint16):
        return np.ascontiguousarray(values)
    wide = np.ascontiguousarray(values, values.dtype if values.dtype in (np.int32, np.float32) else np.float64)
    if not _narrow(wide.reshape(-1), (narrow := np.empty(values.shape, np.int32)).reshape(-1)):
        label = values[narrow != wide][0]
        raise DataError(f"{path} has the label {label}, which is not a whole number from {LOWEST} to {WIDE_VOID}.")
    return narrow


@dataclass(frozen=True)
class Labeling:
    """Pairs of a stored value and its class. Any other value is an error, whose message ends with `expected`."""

    classes: tuple[tuple[int, int], ...]
    expected: str
    colors: tuple[Color, ...] = ()
    """If given, a pixel's value is its colour's position here."""
    threshold: int | None = None
    """If given, a pixel's value is 1 where it is at least this bright, and else 0."""
    void: int | None = VOID
    """The class of -1 and of pixels without data. None if the target cannot mark them."""
    appearance: Appearance = Appearance()  # noqa: RUF009
    explicit: bool = False
    """Whether the user gave `classes`, which then overrule a file's no-data tag."""

    @property
    def meaning(self) -> str:
        """All that decides the classes, whatever order it was given in."""
        return repr((sorted(self.classes), self.colors, self.threshold))

    @cached_property
    def dtype(self) -> type[np.uint8 | np.uint16]:
        return np.uint8 if max(self.void or 0, *(label for _, label in self.classes)) <= VOID else np.uint16

    @cached_property
    def _table(self) -> NDArray[np.int32]:
        table = np.full(WIDE_VOID + 1 - NO_DATA, _UNKNOWN, np.int32)  # Negative values index from the end.
        if self.void is not None:
            table[[SIGNED_VOID, NO_DATA]] = self.void
        for value, label in self.classes:
            table[value] = label
        return table

    def values(self, mask: Pixels, path: str, header: MaskHeader) -> Pixels:
        """The (H, W) values that `classes` looks up, for a mask that is not read by `colors`."""
        known, no_data = dict(self.classes), header.no_data
        if not no_data or (self.explicit and no_data in known):  # Rasterising tools tag a background of 0 so.
            no_data = None
        if self.threshold is not None:
            values = (self.appearance.brightness(mask, header.palette) >= self.threshold).view(np.uint8)
            missing = missing_values(mask[:, :, 0], no_data)
            return values if missing is None else np.where(missing, np.int32(NO_DATA), values)
        if header.one_bit and self.explicit and VOID not in known:
            return (mask[:, :, 0] != 0).view(np.uint8)
        if no_data is not None and header.palette is not None:  # The tag names an index.
            indices = self.appearance.values(mask, header.palette, path)
            return plain_values(np.where(mask == no_data, np.int32(NO_DATA), indices), path)
        return plain_values(self.appearance.values(mask, header.palette, path), path, no_data)

    def _positions(self, mask: Pixels, header: MaskHeader) -> tuple[Pixels, int, Pixels]:
        """Each pixel's position in `colors`, where the first without one is, and the colours. Transparent is 0."""
        mask = mask if header.palette is None else shown(header.palette, mask)
        rgb = np.ascontiguousarray(mask[:, :, :3] if mask.shape[2] > 2 else mask[:, :, [0, 0, 0]])
        if (clear := hidden(mask)) is not None:
            rgb = np.where(clear[:, :, None], np.array(self.colors[0], rgb.dtype), rgb)
        rgb = rgb.reshape(-1, 3)
        positions = np.empty(len(rgb), np.uint16)
        return positions, _find_colors(rgb, np.array(self.colors), positions), rgb

    def of_volume(self, mask: Pixels, path: str) -> Pixels:
        """The classes of a (D, H, W, 1) array of plain values."""
        values, out = plain_values(mask.reshape(-1, 1, 1), path).reshape(-1), np.empty(mask.shape, self.dtype)
        if (where := _look_up(values, self._table, out.reshape(-1))) < 0:
            return out
        if self.void is None and values[where] in (SIGNED_VOID, NO_DATA):
            raise DataError(f"{path} has a void voxel. {CANNOT_MARK_VOID}")
        raise DataError(f"{path} has the label {values[where]}. {self.expected}")

    def __call__(self, mask: Pixels, path: str, top: int = 0, left: int = 0, header: MaskHeader = PLAIN) -> Pixels:
        """The (H, W, 1) classes of an (H, W, C) mask, or of the part of one that starts at `top` and `left`."""

        def fault(what: str, where: int, remedy: str = self.expected) -> DataError:
            row, column = divmod(where, mask.shape[1])
            return DataError(f"{path} has {what} at row {top + row}, column {left + column}. {remedy}")

        if self.colors:
            values, where, rgb = self._positions(mask, header)
            if where >= 0:
                raise fault(f"the colour {tuple(rgb[where].tolist())}", where)
        else:
            values = self.values(mask, path, header).reshape(-1)
        out = np.empty((*mask.shape[:2], 1), self.dtype)
        if (where := _look_up(values, self._table, out.reshape(-1))) < 0:
            return out
        if self.void is None and values[where] in (SIGNED_VOID, NO_DATA):
            raise fault("a void pixel", where, CANNOT_MARK_VOID)
        raise fault(f"the label {values[where]}", where)
