"""Generated textures, whose classes survive every crop, turn and change of colour that a view can draw."""

from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.imaging.demo import grainy

# Each class's range of periods, and its colour. Pictures vary about both, which tells them apart within a class.
_CLASSES = {
    "fine_stripes": ((7, 10), (215, 90, 80)),
    "fine_dots": ((7, 10), (90, 215, 100)),
    "coarse_stripes": ((18, 28), (90, 130, 215)),
    "coarse_dots": ((18, 28), (215, 205, 170)),
}


def write_textures(folder: Path) -> None:
    """JPEGs of several sizes in `{train,val,test}/<class>/`."""
    random = np.random.default_rng(0)
    for split, count in (("train", 128), ("val", 24), ("test", 8)):
        for name, (periods, color) in _CLASSES.items():
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                place = np.indices(random.integers(48, 65, 2).tolist()) + random.uniform(0, 28, (2, 1, 1))
                down, across = np.sin(2 * np.pi * place / random.uniform(*periods))
                lit = down > 0 if name.endswith("stripes") else down + across > 0.4
                pixels = np.where(lit[..., None], color + random.integers(-40, 41, 3), random.integers(0, 60, 3))
                Image.fromarray(grainy(pixels, random)).save(folder / split / name / f"{number:03}.jpg", quality=90)
