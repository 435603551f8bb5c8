"""A plan: everything that a recipe decided for one view of some pictures, in a form that needs no more choices."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from datamodules.core.runtime.jit import brief

# Columns of `Plan.geometry`. Each of the first five names a (vertical, horizontal) pair.
ORIGIN, EXTENT, SCALED, OFFSET, FLIP, TRANSPOSE, CUBIC = 0, 2, 4, 6, 8, 10, 11
LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True, eq=False)
class Effect:
    """A change to the pixels, after the geometry. Arrays have a row for each picture of the plan."""

    active: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class ColorMatrix(Effect):
    """`matrix @ (r, g, b, 1)` for each pixel. The last column is a share of full brightness."""

    matrix: NDArray[np.float32]

    def scaled(self, channels: int, white: float) -> NDArray[np.float32]:
        """The matrices for pixel values up to `white`. Unless RGB, a 1x2 one that treats every band as grey."""
        matrix = self.matrix * np.array([1, 1, 1, white], np.float32)
        if channels == 3:
            return matrix
        grey = LUMA @ matrix
        return np.stack([grey[:, :3].sum(axis=1), grey[:, 3]], axis=1)[:, None].astype(np.float32)


@dataclass(frozen=True, eq=False)
class Blur(Effect):
    """A Gaussian with a (vertical, horizontal) `sigma` and odd `window`. The picture is mirrored about its edges."""

    sigma: NDArray[np.float32]
    window: NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Sharpen(Blur):
    """Moves each pixel away from its blurred value, by `amount` of the difference."""

    amount: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Erase(Effect):
    """Paints `(pictures, boxes, 2)` boxes, inside the picture. `fill` is each channel's share of full brightness."""

    corner: NDArray[np.int64]
    extent: NDArray[np.int64]
    fill: tuple[float, ...]

    def stored_fill(self, channels: int, white: float) -> NDArray[np.float32]:
        fill = np.resize(self.fill, channels) * white
        return (np.rint(fill) if white > 1 else fill).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Warp(Effect):
    """Takes each pixel from `matrix @ (x, y, 1)`, where the first pixel's centre is (0.5, 0.5). `fill` lies outside."""

    matrix: NDArray[np.float32]
    nearest: bool = False
    fill: float = 0.0


@dataclass(frozen=True, eq=False)
class Tone(Effect):
    """Maps values from black to white, where white is a `share` of the type's own, as with 12 bits stored in 16."""

    share: float = field(default=1.0, kw_only=True)


@dataclass(frozen=True, eq=False)
class Levels(Tone):
    """Keeps the `bits` of each value's 8-bit level, and inverts the values whose level then reaches `threshold`.

    A deeper picture loses no depth where all eight bits are kept.
    """

    bits: NDArray[np.uint8]
    threshold: NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Contrast(Tone):
    """Scales values about the picture's own mean grey."""

    factor: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class AutoContrast(Tone):
    """Stretches each channel over the whole range."""


@dataclass(frozen=True, eq=False)
class Equalize(Tone):
    """Flattens each channel's histogram of 256 bins, by OpenCV's formula, which is the one that DALI has."""


def grey_weights(channels: int) -> NDArray[np.float64]:
    return LUMA if channels == 3 else np.full(channels, 1 / channels)


@brief
def _shrink_boxes(geometry: NDArray[np.int64], shapes: NDArray[np.int64]) -> None:
    """Along an axis that is not resized, cut each box to its window, so that no more than needed is decoded."""
    for row in range(len(geometry)):
        plan = geometry[row]
        for axis in range(2):
            offset, scaled = plan[OFFSET + axis], plan[SCALED + axis]
            if scaled == plan[EXTENT + axis]:
                start = min(max(offset, 0), scaled - 1)
                plan[ORIGIN + axis] += start
                plan[OFFSET + axis] -= start
                plan[EXTENT + axis] = plan[SCALED + axis] = max(min(offset + shapes[row, axis], scaled) - start, 1)


@brief
def _is_whole(geometry: NDArray[np.int64], shapes: NDArray[np.int64]) -> bool:
    """Whether each window is all of its resized box."""
    return bool(not geometry[:, OFFSET : OFFSET + 2].any() and (shapes == geometry[:, SCALED : SCALED + 2]).all())


class Plan:
    """Rendered in this order: cut a box, resize it, take a window of that, flip, transpose, apply the effects.

    Attributes are `(pictures, 2)` arrays, vertical first:

    - `origin`, `extent`: the box, inside the stored picture.
    - `scaled`: the box's size once resized.
    - `offset`, `shape`: the window, in resized pixels. What lies outside the resized box is padding.
    """

    def __init__(self, sizes: NDArray[np.int64]) -> None:
        self.geometry = np.zeros((len(sizes), CUBIC + 1), np.int64)
        self.origin, self.extent, self.scaled, self.offset, self.flip = (
            self.geometry[:, column : column + 2] for column in (ORIGIN, EXTENT, SCALED, OFFSET, FLIP)
        )
        self.transpose, self.cubic = self.geometry[:, TRANSPOSE], self.geometry[:, CUBIC]
        self.extent[:] = self.scaled[:] = sizes
        self.shape = np.array(sizes, np.int64, order="C")
        self.effects: list[Effect] = []
        self.mask_effects: list[Effect] = []
        """What is done to the pictures' masks, after the same geometry."""
        self.samples = np.zeros(len(sizes), np.int64)
        """Each picture's index in its split, for an operation that depends on what it shows."""

    def __len__(self) -> int:
        return len(self.geometry)

    def crop(self, corner: ArrayLike, shape: ArrayLike) -> None:
        """Keep `shape` pixels from `corner` of the picture so far; either may reach outside it."""
        self.offset += np.asarray(corner, np.int64)
        self.shape[:] = shape
        _shrink_boxes(self.geometry, self.shape)

    def resize(self, shape: ArrayLike) -> None:
        """Resize the picture so far. Earlier resizes merge with this one, so pixels are filtered once."""
        if _is_whole(self.geometry, self.shape):
            self.scaled[:] = self.shape[:] = shape
            return
        ratio, back = np.asarray(shape) / self.shape, self.extent / self.scaled
        start = np.clip(self.offset, 0, self.scaled - 1)
        stop = np.clip(self.offset + self.shape, start + 1, self.scaled)
        first = np.minimum(np.rint(start * back).astype(np.int64), self.extent - 1)
        before, end = np.rint((start - self.offset) * ratio), np.rint((stop - self.offset) * ratio)
        self.origin += first
        self.extent[:] = np.maximum(np.rint(stop * back) - first, 1)
        self.scaled[:] = np.maximum(end - before, 1)
        self.offset[:] = -before
        self.shape[:] = shape

    def recolor(self, active: NDArray[np.bool_], matrix: NDArray[np.floating]) -> None:
        """Apply a `(pictures, 3, 4)` colour matrix where `active`, merged with one that directly precedes it."""
        matrix = np.where(active[:, None, None], matrix, np.eye(3, 4))
        if self.effects and isinstance(last := self.effects[-1], ColorMatrix):
            self.effects.pop()
            merged = matrix[:, :, :3] @ last.matrix
            merged[:, :, 3] += matrix[:, :, 3]
            matrix, active = merged, active | last.active
        self.effects.append(ColorMatrix(active, matrix.astype(np.float32)))
