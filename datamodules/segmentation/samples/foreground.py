"""Placing training patches on the foreground, so that small and rare classes are seen."""

import numpy as np

from datamodules.core.runtime.jit import kernel
from datamodules.imaging.source import Pixels
from datamodules.segmentation.samples.labels import histogram
from datamodules.segmentation.samples.patches import Ints

_FEWEST_POINTS, _PIXELS_FOR_A_POINT = 32, 1 << 14


@kernel
def _spread(labels: Pixels, counts: Ints, kept: Ints, starts: Ints, out: Ints) -> None:
    """For each class c, write where `kept[c]` evenly spaced ones of its pixels are, from `out[starts[c]]` on."""
    seen, taken = np.zeros_like(counts), np.zeros_like(counts)
    for at in range(len(labels)):
        label = labels[at]
        if taken[label] < kept[label]:
            if seen[label] == (2 * taken[label] + 1) * counts[label] // (2 * kept[label]):
                out[starts[label] + taken[label]] = at
                taken[label] += 1
            seen[label] += 1


class Foreground:
    """Keeps some pixels of each class in each mask, so that a mask is searched only once.

    Every class is foreground but those in `background`.
    """

    def __init__(self, chance: float, background: tuple[int, ...]) -> None:
        self.chance, self._background = chance, background
        self._points: dict[int, tuple[tuple[int, ...], list[Ints]]] = {}

    def __contains__(self, record: int) -> bool:
        return record in self._points

    def search(self, record: int, labels: Pixels) -> None:
        counts = histogram(labels)
        counts[[label for label in self._background if 0 <= label < len(counts)]] = 0
        kept = np.minimum(counts, max(_FEWEST_POINTS, labels.size // _PIXELS_FOR_A_POINT))
        starts, points = kept.cumsum() - kept, np.empty(kept.sum(), np.int64)
        _spread(labels.reshape(-1), counts, kept, starts, points)
        classes = [points[starts[label] :][: kept[label]] for label in np.flatnonzero(kept)]
        self._points[record] = labels.shape, classes

    def corner(self, record: int, size: Ints, units: Pixels) -> Ints | None:
        """Where a patch of `size` starts in a mask that has been searched, or None if it has no foreground.

        Each class in the mask is equally likely, whatever its area. One of its pixels lies in the patch's middle half,
        or as near to that as the picture's edges allow. `units` are random numbers: two, and one for each axis.
        """
        shape, classes = self._points[record]
        if not classes:
            return None
        points, shape = classes[int(units[0] * len(classes))], shape[: len(size)]
        point = np.array(np.unravel_index(points[int(units[1] * len(points))], shape))
        corner, spare = point - (size * (0.25 + 0.5 * units[2:])).astype(np.int64), np.array(shape) - size
        placed: Ints = corner.clip(np.minimum(spare, 0), np.maximum(spare, 0))
        return placed
