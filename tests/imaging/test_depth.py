"""Effects on images of more than 8 bits."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from datamodules.imaging.augment.auto_augment import RAND, Change, Policy
from datamodules.imaging.augment.depth import InRange
from datamodules.imaging.source import white
from datamodules.segmentation import MaskFolderDataModule
from tests.segmentation.helpers import everything, folder_of, noise
from tests.support import smooth_picture

PILLOW = {
    Change.POSTERIZE: lambda picture: ImageOps.posterize(picture, 6),
    Change.SOLARIZE: lambda picture: ImageOps.solarize(picture, 128),
    Change.CONTRAST: lambda picture: ImageEnhance.Contrast(picture).enhance(0.55),
    Change.SHARPNESS: lambda picture: ImageEnhance.Sharpness(picture).enhance(0.55),
    Change.AUTO_CONTRAST: ImageOps.autocontrast,
    Change.EQUALIZE: ImageOps.equalize,
}


def changed(root, monkeypatch, backend, picture, top, changes):
    """One copy of the picture for each change, at half strength."""

    def each_change(plan, draws):
        Policy().apply(plan, np.array(changes)[plan.samples], np.full(len(plan), -0.5), RAND)

    recipe = each_change, InRange(top / white(picture.dtype))
    monkeypatch.setattr(MaskFolderDataModule, "_recipe", lambda *_: recipe)
    masks = [noise(*picture.shape[:2], top=2)] * len(changes)
    return everything(folder_of(root, masks, [picture] * len(changes), "tif", backend=backend))[0].numpy()


@pytest.mark.parametrize(("dtype", "top"), [(np.uint16, 4095), (np.int16, 16383), (np.float32, 1.0)])
def test_deep_images_change_as_pillow_changes_8_bit_ones(tmp_path, monkeypatch, backend, dtype, top):
    picture = np.asarray(smooth_picture(2, 96, 128)) // 4 * 3 + np.uint8(20)
    batch = changed(tmp_path, monkeypatch, backend, (picture * (top / 255)).astype(dtype), top, list(PILLOW))
    for ours, (change, theirs) in zip(np.moveaxis(batch, 1, 3) * 255 / top, PILLOW.items(), strict=True):
        error = np.abs(ours - np.asarray(theirs(Image.fromarray(picture))))[1:-1, 1:-1].mean()
        assert error < (4 if change == Change.EQUALIZE else 0.7), change.name
        assert np.abs(ours - picture).max() > 1, change.name


def test_solarising_keeps_every_level_of_every_band(tmp_path, monkeypatch, backend):
    picture = noise(32, 32, 13, top=4096, dtype=np.uint16)
    picture[:, :, 0] = 700
    batch = changed(tmp_path, monkeypatch, backend, picture, 4095, [Change.SOLARIZE, Change.EQUALIZE])
    assert np.array_equal(np.moveaxis(batch[0], 0, 2), np.minimum(picture, 4095 - picture))
    assert (batch[1, 0] == 700).all() and (batch[1, 1:].max(axis=(1, 2)) == 4095).all()
