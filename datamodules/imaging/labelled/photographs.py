"""Image files with one label each: 8-bit photographs, or images with more bands or more depth."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from datamodules.core.manifest import Manifest
from datamodules.errors import DataError
from datamodules.imaging.decode import Decoder
from datamodules.imaging.decode.bands import PixelFormat
from datamodules.imaging.decode.decoder import ManyPhotographs, Outline
from datamodules.imaging.depth import Depth, format_for, spread
from datamodules.imaging.render.resize import whole, within
from datamodules.imaging.source import FileSource, Pixels, Record


def _bands(decoder: Decoder, path: str, pixel_format: PixelFormat) -> Pixels:
    picture = decoder.bands(path)
    pixels = whole(picture)
    if pixel_format.bands is None and pixels.shape[2] in (2, 4) and decoder.outline(path).alpha:
        pixels = pixels[:, :, :-1]
    return pixel_format.convert(pixels, path, getattr(picture, "no_data", None))[0]


def find_depth(decoder: Decoder, locations: Sequence[str], bands: Sequence[int] | None) -> Depth | None:
    """From evenly spaced files; None for photographs. Any other file that does not fit is refused when it is read."""
    outlines: dict[str, Outline] = {}
    for path in locations:
        if bands is None and path.lower().endswith((".jpg", ".jpeg")):
            return None
        with suppress(DataError):  # It is reported when its batch is read.
            outline = decoder.outline(path)
            if bands is None and outline.is_photograph:
                return None
            outlines[path] = outline._replace(channels=outline.channels - outline.alpha)
    if not outlines:
        return None
    pixel_format, highest = format_for(outlines, bands), 0.0
    for path in outlines if pixel_format.dtype != "uint8" else ():
        with suppress(DataError):
            highest = max(highest, float(_bands(decoder, path, pixel_format).max()))
    return Depth.up_to(pixel_format, highest)


def spread_over(manifest: Manifest) -> list[str]:
    """A few of the training files, or of any if there are none."""
    rows = manifest.rows_of("train", None)
    rows = rows if len(rows) else np.arange(len(manifest))
    return [manifest.locations[rows.item(at)] for at in spread(len(rows))]


class Photographs(FileSource):
    """8-bit RGB, unless there is a `pixel_format`."""

    def __init__(
        self, records: Manifest, decoder: Decoder, max_side: int | None, pixel_format: PixelFormat | None = None
    ) -> None:
        super().__init__(records.names, records.locations, settings=(decoder, max_side, pixel_format))
        self.labels, self.photographs = records.optional["target"], max_side is None and pixel_format is None
        self._decoder, self._max_side, self._format = decoder, max_side, pixel_format
        if pixel_format is not None:
            self.channels, self.dtype = pixel_format.channels, np.dtype(pixel_format.dtype)

    def read(self, record: int) -> Record:
        path = self.files(record)[0]
        picture = self._decoder.photograph(path) if self._format is None else _bands(self._decoder, path, self._format)
        return Record(picture if self._max_side is None else within(picture, self._max_side))

    def read_many(self, records: NDArray[np.int64], most: int) -> ManyPhotographs | None:
        if not self.photographs or type(self).read is not Photographs.read:
            return None
        return self._decoder.photographs(self._columns[0].take(records), most)
