import numpy as np
import pytest
import tifffile

from datamodules.imaging.decode.tiff import Tiff
from tests.storage.helpers import files_of, images, write

KINDS = {
    "raw": {},
    "planes": {"planarconfig": "separate", "byteorder": ">"},
    "tiles": {"tile": (16, 16), "compression": "zlib"},
}


@pytest.mark.parametrize("place", ["d", "a.tar", "a.zip"])
def test_tiffs_are_read_where_they_lie_and_need_no_room(tmp_path, server, place):
    pixels = np.random.default_rng(0).integers(0, 60_000, (40, 50, 3), np.uint16)
    (folder := tmp_path / "plain").mkdir()
    for name, options in KINDS.items():
        stored = np.moveaxis(pixels, -1, 0) if name == "planes" else pixels
        tifffile.imwrite(folder / f"{name}.tif", stored, photometric="rgb", **options)
    for top in (write(tmp_path / place, files_of(folder)), f"{server.url}/{place}"):
        images(top, cache_size=1000).grant_access()
        for name in KINDS:
            patch = Tiff(f"{top}/{name}.tif", lambda *_: None).decode((5, 7, 33, 41))[0]
            assert np.array_equal(patch, pixels[5:33, 7:41])
