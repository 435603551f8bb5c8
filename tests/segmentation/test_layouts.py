"""Public datasets' layouts, read by `mask_folder`."""

import shutil

import numpy as np
import pytest

from datamodules.errors import DataError
from tests.segmentation.helpers import everything, module, names, noise, save


def write(root, pairs):
    """Each image holds its mask's labels, so a wrong pairing shows."""
    for seed, paths in enumerate(pairs):
        for path in paths:
            save(root / path, noise(6, 8, top=3, seed=seed))
    return root


def splits_of(dm, *splits):
    for split in splits:
        image, target = everything(dm, split)
        assert np.array_equal(image[:, 0], target)
    return [names(dm, split) for split in splits]


def test_roboflow_has_masks_beside_images(tmp_path):
    write(tmp_path, [(f"{s}/{s}.rf.1.png", f"{s}/{s}.rf.1_mask.png") for s in ("train", "valid", "test")])
    (tmp_path / "train/_classes.csv").write_text("Pixel Value, Class\n0, background\n1, a\n2, b\n")
    dm = module("mask_folder", tmp_path, images_dir=".", masks_dir=".", mask_suffix="_mask")
    assert splits_of(dm, "train", "val", "test") == [["train.rf.1.png"], ["valid.rf.1.png"], ["test.rf.1.png"]]


@pytest.mark.parametrize("image_suffix", ["", "_training", ["_training", "_test"]])
def test_drive_has_a_suffix_on_both(tmp_path, image_suffix):
    parts = [("training", 21), ("training", 22), ("test", 1)]
    write(
        tmp_path,
        [
            (f"{s}/images/{n}_{s}.tif", f"{s}/1st_manual/{n}_manual1.png", f"{s}/mask/{n}_{s}_mask.png")
            for s, n in parts
        ],
    )
    dm = module(
        "mask_folder",
        tmp_path,
        masks_dir="1st_manual",
        mask_suffix="_manual1",
        image_suffix=image_suffix,
        val_fraction=0,
    )
    assert splits_of(dm, "train", "test") == [["21_training.tif", "22_training.tif"], ["1_test.tif"]]


def test_image_suffix_is_stripped(tmp_path):
    write(tmp_path, [(f"images/{n}_sat.png", f"masks/{n}_mask.png") for n in "ab"])
    dm = module("mask_folder", tmp_path, image_suffix="_sat", mask_suffix="_mask", val_fraction=0)
    assert splits_of(dm, "train") == [["a_sat.png", "b_sat.png"]]


@pytest.mark.parametrize(("images", "masks"), [("{}", "{}annot"), ("{}_images", "{}_masks"), ("x_{}", "y_{}")])
@pytest.mark.parametrize("apart", [False, True])
def test_camvid_has_two_folders_for_each_split(tmp_path, images, masks, apart):
    write(
        tmp_path,
        [
            (f"{images.format(s)}/{n}.png", f"{masks.format(s)}/{n}.png")
            for s, n in (("train", "a"), ("val", "b"), ("test", "a"))
        ],
    )
    (tmp_path / "val.txt").write_text("/SegNet/CamVid/val/b.png /SegNet/CamVid/valannot/b.png\n")
    validation = tmp_path / images.format("val") if apart else None
    dm = module(
        "mask_folder",
        tmp_path,
        images_dir=images.format("train"),
        masks_dir=masks.format("train"),
        val_data_dir=validation,
    )
    assert splits_of(dm, "train", "val", "test") == [["a.png"], ["b.png"], ["a.png"]]


def voc(root, **lists):
    write(root, [(f"JPEGImages/{n}.png", f"SegmentationClass/{n}.png", f"SegmentationObject/{n}.png") for n in "abc"])
    write(root, [["JPEGImages/detection.png"], ["JPEGImages/t.png"]])
    for task, own in (("Segmentation", lists), ("Main", {"val": "a\ndetection\n", "cat_train": "c 1\n"})):
        (root / "ImageSets" / task).mkdir(parents=True)
        for name, text in own.items():
            (root / "ImageSets" / task / f"{name}.txt").write_bytes(text.encode())
    return module("mask_folder", root, images_dir="JPEGImages", masks_dir="SegmentationClass")


@pytest.mark.parametrize(
    "lists",
    [
        {"train": "a\nb\n", "val": "c\n", "trainval": "a\nb\nc\n"},
        {"train": "\ufeffa \r\n\r\nb", "val": "/JPEGImages/c.jpg /SegmentationClass/c.png\r\n"},
        {"train": "a\n", "train_aug": "a\nb\nc\n", "val": "c\n"},
        {"val": "c\n"},
    ],
)
def test_voc_follows_its_lists(tmp_path, lists):
    dm = voc(tmp_path, test="t\n", **lists)
    assert splits_of(dm, "train", "val") == [["a.png", "b.png"], ["c.png"]] and names(dm, "predict") == ["t.png"]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"train": "a\nb\nc\n", "val": "c\n"}, "is also in train"),
        ({"val": ""}, "val.txt is empty"),
        ({"train": "a\n", "val": "c\n"}, "b.png has labels, but is not in"),
        ({"train": "a\nb\nx\n", "val": "c\n"}, "line 3: there is no image 'x'"),
        ({"train": "a\nb\n", "val": "c\ndetection\n"}, "detection.png has no mask"),
        ({"train": "a\nb\nc\n", "val": "x\n"}, "val.txt, line 1: there is no image 'x'"),
    ],
)
def test_lists_that_do_not_fit_the_files_are_refused(tmp_path, lists, message):
    with pytest.raises(DataError, match=message):
        voc(tmp_path, **lists).setup("fit")


@pytest.mark.parametrize(
    ("pair", "settings"),
    [
        (("images/{}.png", "masks/{}.png"), {}),
        (("{}.png", "{}_mask.png"), {"images_dir": ".", "masks_dir": ".", "mask_suffix": "_mask"}),
    ],
)
def test_a_zip_of_the_folder_has_the_folder_s_holdout(tmp_path, pair, settings):
    write(tmp_path / "roads", [[path.format(number) for path in pair] for number in range(12)])
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path, "roads")
    folder, packed = (
        module("mask_folder", root, val_fraction=0.3, **settings) for root in (tmp_path / "roads", archive)
    )
    assert splits_of(folder, "train", "val") == splits_of(packed, "train", "val")


def test_an_unknown_layout_is_refused_with_its_folders(tmp_path):
    with pytest.raises(DataError, match=r"in: gt, rgb\. Set images_dir"):
        module("mask_folder", write(tmp_path, [("rgb/a.png", "gt/a.png")])).setup()


def test_folders_may_be_given_by_their_full_paths(tmp_path):
    write(tmp_path, [("rgb/a.png", "gt/a.png")])
    dm = module("mask_folder", tmp_path, images_dir=f"{tmp_path}/rgb", masks_dir=f"{tmp_path}/gt", val_fraction=0)
    assert splits_of(dm, "train") == [["a.png"]]


def test_names_that_never_pair_are_shown_side_by_side(tmp_path):
    with pytest.raises(DataError, match=r"like images/a_sat\.png and masks/a_gt\.png\. Set image_suffix"):
        module("mask_folder", write(tmp_path, [("images/a_sat.png", "masks/a_gt.png")])).setup()
