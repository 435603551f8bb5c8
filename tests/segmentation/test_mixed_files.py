"""Folders whose files were saved in different ways, or whose values only make sense together."""

import numpy as np
import torch

from tests.segmentation.helpers import everything, folder_of
from tests.segmentation.test_white_level import MASK, PHOTO, planar


def test_black_and_white_masks_of_mixed_depths(tmp_path):
    dm = folder_of(tmp_path, [MASK * 255, MASK.astype(np.uint16) * 65535])
    assert (everything(dm)[1].numpy() == MASK).all()


def test_photographs_of_which_some_have_alpha(tmp_path):
    images = [PHOTO, np.dstack([PHOTO, np.full_like(MASK, 255)]), PHOTO[:, :, 0]]
    found = everything(folder_of(tmp_path, [MASK] * 3, images))[0]
    assert torch.equal(found, torch.stack([planar(PHOTO), planar(PHOTO), planar(PHOTO[:, :, [0, 0, 0]])]))


def test_hundreds_of_classes_need_no_setting(tmp_path):
    mask = np.arange(300, dtype=np.uint16).reshape(15, 20)
    dm = folder_of(tmp_path, [mask])
    assert dm.num_classes == 300 and (everything(dm)[1].numpy() == mask).all()
