"""Generated textures, whose classes survive every crop, turn and change of colour that a view can draw."""

from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.imaging.demo import grainy

_PERIODS = {"fine": (7, 9), "coarse": (20, 28)}
# Colours are the same throughout, or they would be the easiest way to tell two pictures apart.
_LIGHT, _DARK = (225, 205, 130), (30, 50, 70)


def write_textures(folder: Path) -> None:
    """JPEGs of several sizes in `{train,val,test}/<class>/`."""
    random = np.random.default_rng(0)
    for split, count in (("train", 128), ("val", 24), ("test", 8)):
        for scale, pattern in ((scale, pattern) for scale in _PERIODS for pattern in ("stripes", "dots")):
            (inside := folder / split / f"{scale}_{pattern}").mkdir(parents=True)
            for number in range(count):
                place = np.indices(random.integers(48, 65, 2)) + random.uniform(0, 24, (2, 1, 1))
                down, across = np.sin(2 * np.pi * place / random.uniform(*_PERIODS[scale]))
                lit = down > 0 if pattern == "stripes" else down + across > 0.7
                pixels = np.where(lit[..., None], _LIGHT, _DARK)
                Image.fromarray(grainy(pixels, random)).save(inside / f"{split}_{number:03}.jpg", quality=90)
