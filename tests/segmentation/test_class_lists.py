"""Classes take their names, and their count, from the lists that tools export."""

import json

import numpy as np
import pytest

from datamodules.errors import DataError
from tests.segmentation.helpers import everything, folder_of, module, noise
from tests.segmentation.test_annotations import images, labelme

MASK = noise(6, 8, top=2)
NAMES = ["background", "zebra", "café"]


def with_lists(root, files, mask=MASK, **settings):
    dm = folder_of(root, [mask], **settings)
    for name, text in files.items():
        (root / "data" / name).write_bytes(text.encode())
    return dm


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("images/_classes.csv", "Pixel Value, Class\n0, background\n1, zebra\n2, café\n"),
        ("_classes.csv", "\ufeffCLASS;pixel value\r\ncafé;2\r\n;\r\nzebra;1.0\r\nvoid;255"),
        ("labels.txt", "__ignore__\r\n_background_\r\nzebra \r\n\r\ncafe\u0301\r\n"),
        ("class_names.txt", "_background_\nzebra\ncafé"),
        ("dataset.json", json.dumps({"labels": {"0": "background", "1": "zebra", "2": "café"}})),
        ("dataset.json", json.dumps({"labels": {"background": 0, "café": 2, "zebra": 1}})),
    ],
)
def test_a_list_names_even_the_classes_that_no_mask_has(tmp_path, name, text):
    dm = with_lists(tmp_path, {name: text})
    assert dm.class_names == NAMES and dm.num_classes == 3 and np.array_equal(everything(dm)[1][0], MASK)
    dm.num_classes = 2
    assert dm.class_names == NAMES[:2]
    dm.class_names = ["a", "b"]
    assert dm.class_names == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "zebra\nant\n"),
        ("_classes.csv", "filename, zebra\n0.png, 1\n"),
        ("dataset.json", json.dumps({"labels": {"background": 0, "tumour": [1, 2]}})),
    ],
)
def test_a_list_that_does_not_number_the_masks_is_passed_over(tmp_path, name, text):
    assert with_lists(tmp_path, {name: text}).class_names == ["background", "foreground"]


def test_white_and_an_ignored_last_class(tmp_path):
    dm = with_lists(tmp_path / "a", {"_classes.csv": "Pixel Value,Class\n0,dry\n255,wet\n"}, MASK * 255)
    assert dm.class_names == ["dry", "wet"] and np.array_equal(everything(dm)[1][0], MASK)
    dm = with_lists(tmp_path / "b", {"labels.txt": "background\nroad\nvoid\n"}, noise(6, 8, top=3), ignore_index=2)
    assert dm.class_names == ["background", "road"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels.txt": "background\na\nb", "class_names.txt": "background\nb\na"}, "Class 1 is '.' in .*txt but"),
        ({"labels.txt": "background\na"}, r"0\.png has the label 2 .*list of classes"),
        ({"_classes.csv": "Pixel Value,Class\n0,a\nx,b"}, r"_classes\.csv, line 3: 'x' is not a whole number"),
        ({"dataset.json": '{"labels": {"background": 0, "a": 1, "ignore": 2}}'}, "Set ignore_index=2"),
        ({"dataset.json": "{"}, r"dataset\.json.*or set class_names"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        everything(with_lists(tmp_path, files, noise(6, 8, top=3)))


@pytest.mark.parametrize("start", ["__ignore__\n_background_\n", ""])
def test_labels_txt_orders_labelme_labels(tmp_path, start):
    labelme(tmp_path / "a.json", [("café", "rectangle", [[0, 0], [1, 1]])])
    (tmp_path / "labels.txt").write_text(f"{start}zebra\ncafé\n", encoding="utf-8")
    dm = module("mask_folder", images(tmp_path, "a.png"), annotations=".", val_fraction=0)
    assert dm.class_names == NAMES and dm.pixel_counts().tolist() == [1996, 0, 4]
    (tmp_path / "labels.txt").write_text(f"{start}zebra\n")
    with pytest.raises(DataError, match=r"a\.json has the label 'café', which is not in .*labels\.txt"):
        dm.setup()
