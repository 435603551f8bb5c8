"""Masks from COCO's and labelme's JSON files."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as reference

from datamodules.errors import ConfigError, DataError
from tests.segmentation.helpers import everything, module, names, noise, save

SIZE = (40, 50)
SQUARE = [[10, 10, 20, 10, 20, 20, 10, 20]]
CATEGORIES = [{"id": 7, "name": "cat"}, {"id": 3, "name": "dog"}]


def coco(path, segmentations, **changes):
    """`segmentations` gives each image's name its pairs of a category and a segmentation."""
    images = [{"id": at, "file_name": name, "height": 40, "width": 50} for at, name in enumerate(segmentations)]
    annotations = [
        {"image_id": at, "category_id": category, "segmentation": shape, "iscrowd": int(isinstance(shape, dict))}
        for at, own in enumerate(segmentations.values())
        for category, shape in own
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": CATEGORIES} | changes))


def images(root, *paths):
    for seed, path in enumerate(paths):
        save(root / path, noise(*SIZE, 3, seed=seed))
    return root


def labelme(path, shapes, **changes):
    listed = [
        {"label": label, "shape_type": kind, "points": points, **dict(more)} for label, kind, points, *more in shapes
    ]
    content = {"shapes": listed, "imagePath": f"{path.stem}.png", "imageHeight": 40, "imageWidth": 50}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content | changes))


def test_coco_masks_equal_pycocotools(tmp_path, backend):
    random, shapes, expected = np.random.default_rng(0), {}, []
    for number in range(6):
        polygons = [random.uniform(-5, 55, 2 * points).round(2).tolist() for points in (3, 7)]
        code = reference.encode(
            np.asfortranarray(noise(8, 5, top=5, seed=number).repeat(5, 0).repeat(10, 1) == 0).view(np.uint8)
        )
        counts = {"size": list(SIZE), "counts": [number, 75, 300, 20, 1605 - number]}
        shapes[f"{number}.png"] = [(7, polygons), (3, code | {"counts": code["counts"].decode()}), (7, counts)]
        mask = np.zeros(SIZE, np.uint8)
        runs = reference.merge(reference.frPyObjects(polygons, *SIZE)), code, reference.frPyObjects(counts, *SIZE)
        for label, own in zip((2, 1, 2), runs, strict=True):
            mask[reference.decode(own) > 0] = label
        expected.append(mask)
    coco(tmp_path / "labels.json", shapes | {"empty.png": []})
    images(tmp_path, *(f"photos/{name}" for name in [*shapes, "empty.png"]))
    dm = module("mask_folder", tmp_path, annotations="labels.json", val_fraction=0, backend=backend)
    assert dm.class_names == ["background", "dog", "cat"]
    assert np.array_equal(everything(dm)[1], [*expected, np.zeros(SIZE)])


@pytest.mark.parametrize(
    ("image", "file", "annotations"),
    [
        ("{}2017/", "annotations/instances_{}2017.json", "annotations"),
        ("{}2017/", "annotations/instances_{}2017.json", "annotations/instances_*.json"),
        ("{}/", "{}/_annotations.coco.json", "_annotations.coco.json"),
        ("images/", "{}.json", ["train.json", "val.json"]),
    ],
)
def test_coco_splits_follow_folders_or_files(tmp_path, image, file, annotations):
    for split, name in (("train", "a.png"), ("val", "b.png" if image == "images/" else "a.png")):
        coco(tmp_path / file.format(split), {name: [(7 if split == "val" else 3, SQUARE)]})
        images(tmp_path, image.format(split) + name)
    images(tmp_path, "test/c.png")
    dm = module("mask_folder", tmp_path, annotations=annotations)
    assert [everything(dm, split)[1].sum() for split in ("train", "val")] == [100, 200]
    assert names(dm, "predict") == ["c.png"]


def test_annotations_may_lie_outside_the_data(tmp_path):
    for split, name in (("train", "a.png"), ("val", "b.png")):
        coco(tmp_path / f"{split}.json", {f"C:\\work\\{name}": [(3, SQUARE)]})
        images(tmp_path, f"{split}/{name}")
    files = [tmp_path / "train.json", tmp_path / "val.json"]
    dm = module("mask_folder", tmp_path / "train", val_data_dir=tmp_path / "val", annotations=files)
    assert (names(dm, "train"), names(dm, "val")) == (["a.png"], ["b.png"])


def test_an_edit_reaches_the_next_run_through_the_cache(tmp_path):
    for category, total in ((3, 100), (7, 200)):
        coco(tmp_path / "data/a.json", {"a.png": [(category, SQUARE)]})
        if category == 3:
            images(tmp_path / "data", "a.png")
        dm = module("mask_folder", tmp_path / "data", annotations="a.json", val_fraction=0)
        assert everything(dm)[1].sum() == everything(dm)[1].sum() == total
        dm.teardown()


@pytest.mark.parametrize(
    ("shapes", "changes", "message"),
    [
        ({"a.png": [(3, SQUARE)], "gone.png": []}, {}, "names the image 'gone.png'"),
        ({"a.png": [(3, [])]}, {}, "has no segmentation"),
        ({"a.png": [(5, SQUARE)]}, {}, "category_id 5"),
        ({"a.png": [(3, {"size": [40, 50], "counts": [5, 9999]})]}, {}, "do not add up"),
        ({"a.png": [(3, {"size": [40, 50], "counts": "o" * 40})]}, {}, "do not add up"),
        ({"a.png": [(3, {"size": [50, 40], "counts": [2000]})]}, {}, "for the size"),
        ({"a.png": [(3, [[0, 0, 1e12, 0, 5, 5]])]}, {}, "far outside"),
        (
            {"a.png": [(3, SQUARE)]},
            {"images": [{"id": 0, "file_name": "a.png", "height": 80, "width": 100}]},
            "says 80x100",
        ),
        ({"a.png": [(3, SQUARE)]}, {"images": [{"id": 0}]}, "has no 'file_name'"),
    ],
)
def test_faulty_coco_files_name_the_cause(tmp_path, shapes, changes, message):
    coco(tmp_path / "labels.json", shapes, **changes)
    with pytest.raises(DataError, match=message) as error:
        everything(module("mask_folder", images(tmp_path, "a.png"), annotations="labels.json", val_fraction=0))
    assert "labels.json" in str(error.value)


def test_labelme_shapes_are_drawn_in_order_with_their_outlines(tmp_path):
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(png := io.BytesIO(), "PNG")
    shapes = [
        ("zebra", "polygon", [[2.5, 2], [30, 5.2], [9, 33.7]]),
        ("ant", "rectangle", [[20, 15], [10, 5]]),
        (" ant ", "circle", [[40, 30], [43, 34]]),
        ("zebra", "linestrip", [[35, 2], [45, 12], [49, 2]]),
        ("__ignore__", "point", [[6, 36]]),
        ("_background_", "rectangle", [[12, 7], [13, 8]]),
        ("ant", "mask", [[-1, 0], [2, 3]], ("mask", base64.b64encode(png.getvalue()).decode())),
    ]
    labelme(tmp_path / "a.json", shapes, imagePath="..\\renamed.png")
    pen = ImageDraw.Draw(expected := Image.new("L", SIZE[::-1]))
    pen.polygon([(2.5, 2), (30, 5.2), (9, 33.7)], 2, 2)
    pen.rectangle((10, 5, 20, 15), 1)
    pen.ellipse((35, 25, 45, 35), 1, 1)
    pen.line([(35, 2), (45, 12), (49, 2)], 2, 10, "curve")
    pen.ellipse((1, 31, 11, 41), 255, 255)
    pen.rectangle((12, 7, 13, 8), 0)
    pen.point([(0, 1), (1, 2), (2, 3)], 1)
    dm = module("mask_folder", images(tmp_path, "a.png"), annotations=".", val_fraction=0)
    assert dm.class_names == ["background", "ant", "zebra"] and np.array_equal(everything(dm)[1][0], expected)


def test_class_names_order_labelme_labels_and_catch_typing_errors(tmp_path):
    labelme(tmp_path / "json/a.json", [("cat", "rectangle", [[0, 0], [1, 1]])])
    dm = module("mask_folder", images(tmp_path, "images/a.png"), annotations="json", val_fraction=0)
    dm.class_names = ["ground", "dog", "cat"]
    assert dm.pixel_counts().tolist() == [1996, 0, 4]
    dm.class_names = ["background", "cats"]
    with pytest.raises(DataError, match=r"a\.json has the label 'cat'"):
        dm.setup()
    dm.class_names = ["cat", "dog"]
    with pytest.raises(ConfigError, match="Put 'background' first"):
        dm.setup()


def test_an_image_without_annotations_is_an_error_or_skipped(tmp_path):
    labelme(tmp_path / "a.json", [("cat", "point", [[9, 9]])])
    dm = module("mask_folder", images(tmp_path, "a.png", "b.png"), annotations=tmp_path, val_fraction=0)
    with pytest.raises(DataError, match=r"b\.png is in no file of annotations"):
        dm.setup()
    dm.on_error = "skip"
    assert names(dm, "train") == ["a.png"]


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_shapes_follow_a_photographs_rotation(tmp_path, drawn_upright):
    stored = np.zeros((50, 40) if drawn_upright else SIZE, np.uint8)
    (np.rot90(stored, -1) if drawn_upright else stored)[10:20, 10:20] = 1
    (exif := Image.Exif())[0x0112] = 6
    save(tmp_path / "a.png", stored, exif=exif)
    coco(tmp_path / "a.json", {"a.png": [(3, SQUARE)]})
    image, target = everything(module("mask_folder", tmp_path, annotations="a.json", val_fraction=0))
    assert target.sum() == 100 and np.array_equal(image[:, 0], target)


def test_annotations_are_read_from_an_archive(tmp_path):
    coco(tmp_path / "data/labels.json", {"a.png": [(3, SQUARE)]})
    archive = shutil.make_archive(tmp_path / "export", "zip", images(tmp_path / "data", "a.png"))
    assert everything(module("mask_folder", archive, annotations="labels.json", val_fraction=0))[1].sum() == 100


def test_labelme_s_export_to_coco_has_pictures_of_the_shapes(tmp_path):
    coco(tmp_path / "annotations.json", {"JPEGImages/a.jpg": [(3, SQUARE)]})
    images(tmp_path, "JPEGImages/a.jpg", "Visualization/a.jpg")
    dm = module("mask_folder", tmp_path, annotations="annotations.json", val_fraction=0)
    assert names(dm, "train") == ["JPEGImages/a.jpg"]
