import numpy as np
import pytest
import torch

from datamodules.errors import DataError, MissingDataError
from tests.segmentation.helpers import everything, module, names, noise, save

IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
EVERY_ID = np.arange(34, dtype=np.uint8)[None]
WHOLE = {"crop_shape": None, "scale_range": None}


def write(root, split, city, mask=EVERY_ID, kind="gtFine"):
    save(root / f"leftImg8bit/{split}/{city}/{city}_000000_000019_leftImg8bit.png", noise(*mask.shape, 3))
    save(root / f"{kind}/{split}/{city}/{city}_000000_000019_{kind}_labelIds.png", mask)


@pytest.mark.parametrize(("num_classes", "void"), [(19, 255), (20, 0)])
def test_stock_masks_become_train_ids(tmp_path, num_classes, void):
    write(tmp_path, "train", "ulm")
    dm = module("cityscapes", tmp_path, num_classes=num_classes, **WHOLE)
    expected = [IDS.index(i) + num_classes - 19 if i in IDS else void for i in range(34)]
    assert everything(dm)[1].flatten().tolist() == expected
    assert dm.class_names[expected[26]] == "car" and dm.class_colors[expected[26]] == (0, 0, 142)


def test_void_is_all_zero_in_one_hot_targets(tmp_path):
    write(tmp_path, "train", "ulm")
    target = everything(module("cityscapes", tmp_path, loss="multilabel_bce", **WHOLE))[1]
    assert torch.equal(target[0, :, 0], torch.tensor([[float(i == own) for i in range(34)] for own in IDS]))


def test_coarse_labels_and_extra_pictures(tmp_path):
    write(tmp_path, "train", "ulm", np.full((2, 2), 7, np.uint8))
    write(tmp_path, "train", "ulm", np.full((2, 2), 8, np.uint8), "gtCoarse")
    with pytest.raises(MissingDataError, match=r"leftImg8bit_trainextra\.zip"):
        module("cityscapes", tmp_path, train_extra=True).train_dataloader()
    write(tmp_path, "train_extra", "bamberg", np.full((2, 2), 11, np.uint8), "gtCoarse")
    for annotations, expected in (("gtFine", [0, 2]), ("gtCoarse", [1, 2])):
        dm = module("cityscapes", tmp_path, train_extra=True, annotations=annotations, **WHOLE)
        assert everything(dm)[1][:, 0, 0].tolist() == expected


def test_several_folders_are_joined(tmp_path):
    for city in ("ulm", "bonn"):
        write(tmp_path / city, "train", city)
    dm = module("cityscapes", [tmp_path / "ulm", tmp_path / "bonn"])
    assert [name.partition("/")[0] for name in names(dm, "train")] == ["ulm", "bonn"]


def test_a_label_that_is_no_id_names_its_file_and_place(tmp_path):
    write(tmp_path, "train", "ulm", np.array([[7, 7], [7, 255]], np.uint8))
    with pytest.raises(DataError, match=r"ulm_000000_000019_gtFine_labelIds.png has the label 255 at row 1, column 1"):
        everything(module("cityscapes", tmp_path))
