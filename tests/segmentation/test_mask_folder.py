import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from datamodules.errors import ConfigError, DataError
from tests.segmentation.helpers import everything, folder_of, module, names, noise, save

MASK = noise(12, 20, top=4)
COLORS = [(0, 0, 0), (128, 0, 0), (0, 128, 0), (200, 200, 50)]


def row(*values, dtype=np.uint8):
    return np.array([values], dtype)


def palette(mask):
    (picture := Image.fromarray(mask)).putpalette([value for color in COLORS for value in color])
    return picture


@pytest.mark.parametrize(
    ("stored", "ending", "settings"),
    [
        (MASK, "png", {}),
        (palette(MASK), "png", {}),
        (palette(MASK), "tif", {}),
        (palette(MASK), "bmp", {}),
        (palette(MASK), "png", {"color_table": COLORS}),
        (MASK.astype(np.uint16), "png", {}),
        (MASK.astype(np.float32), "tif", {}),
        (np.dstack([MASK] * 3), "png", {}),
        (np.array(COLORS, np.uint8)[MASK], "png", {"color_table": COLORS}),
        (np.array(COLORS, np.uint8)[3 - MASK], "tif", {"color_table": COLORS, "label_map": {0: 3, 1: 2, 2: 1, 3: 0}}),
        (MASK.astype(np.uint16) * 1000, "png", {"label_map": {"0": 0, "1000": 1, "2000": 2, "3000": 3}}),
    ],
)
def test_every_kind_of_mask_gives_its_indices(tmp_path, stored, ending, settings):
    dm = folder_of(tmp_path, [stored], ending=ending, **settings)
    assert dm.num_classes == 4 and np.array_equal(everything(dm)[1][0], MASK)


def test_resizing_a_palette_mask_invents_no_label(tmp_path, backend):
    dm = folder_of(tmp_path, [palette(MASK // 2 * 3)], image_shape=(31, 9), backend=backend)
    assert everything(dm)[1].unique().tolist() == [0, 3]


@pytest.mark.parametrize(
    ("masks", "settings", "classes", "expected"),
    [
        ([row(0, 255), row(0, 0)], {}, 2, [[0, 1], [0, 0]]),
        ([row(0, 255), row(0, 0)], {"num_classes": 2}, 2, [[0, 1], [0, 0]]),
        ([row(0, 65535, dtype=np.uint16)], {}, 2, [[0, 1]]),
        ([row(False, True, dtype=bool)], {}, 2, [[0, 1]]),
        ([row(0, 255), row(1, 255)], {}, 2, [[0, 255], [1, 255]]),
        ([row(0, 255), row(1, 255)], {"num_classes": 2}, 2, [[0, 255], [1, 255]]),
        ([row(0, 255), row(1, 2)], {}, 3, [[0, 255], [1, 2]]),
        ([row(0, 255)], {"label_map": {0: 0, 255: 255}}, 2, [[0, 255]]),
        ([row(3, 251)], {"mask_threshold": 128}, 2, [[0, 1]]),
        ([row(255, 299, 65535, dtype=np.uint16)], {"num_classes": 300}, 300, [[255, 299, 65535]]),
    ],
)
def test_white_is_settled_for_the_whole_dataset(tmp_path, masks, settings, classes, expected):
    dm = folder_of(tmp_path, masks, **settings)
    assert dm.num_classes == classes and everything(dm)[1][:, 0].tolist() == expected
    assert dm.ignore_index == (65535 if classes > 255 else 255)


@pytest.mark.parametrize(
    ("masks", "settings", "message"),
    [
        ([row(0, 255), row(0, 1)], {}, r"1\.png holds 1 and .*0\.png holds 255"),
        ([row(0, 128, 255)], {}, r"0\.png has the label 128.*label_map"),
        ([row(*range(256))], {}, "mask_threshold"),
        ([row(0, 1), row(0, 3)], {"num_classes": 3}, r"masks/1\.png has the label 3 at row 0, column 1"),
        ([row(0, 1), row(0, 3)], {"num_classes": 2}, r"masks/1\.png has the label 3"),
        ([row(0, 9)], {"label_map": {0: 0, 1: 1}}, r"0\.png has the label 9.*label_map"),
        ([row(0, -100, dtype=np.int16)], {"ending": "tif"}, r"0\.tif has the label -100.*label_map"),
        ([row(0, 255), row(0, 1)], {"num_classes": 3}, r"1\.png holds 1 and .*0\.png holds 255"),
        ([row(0, 255)], {"num_classes": 3}, "black and white, but there are 3 classes"),
        ([row(0, 1)], {"mask_threshold": 128}, "as bright as mask_threshold=128"),
        ([row(0, 255)], {"ending": "jpg"}, r"0\.jpg is a JPEG"),
        ([row(*COLORS)], {}, r"0\.png is in colour.*color_table"),
        ([row(*COLORS)], {"color_table": COLORS[:3]}, r"0\.png has the colour \(200, 200, 50\) at row 0, column 3"),
        ([MASK], {"images": [noise(12, 21, 3)]}, r"images/0\.png is 12x21, but its mask .*masks/0\.png is 12x20"),
        ([MASK], {"images": [noise(12, 21)], "image_shape": (8, 8)}, "is 12x21, but its mask"),
        ([MASK] * 2, {"images": [MASK, MASK.astype(np.uint16)]}, r"0\.png is uint8 but .*1\.png is uint16"),
        ([MASK] * 2, {"images": [noise(12, 20, 3), noise(12, 20, 4)]}, r"1\.png has 4.*bands"),
        (
            [MASK % 2],
            {"images": [MASK * np.float32("nan")], "ending": "tif", "loss": "bce"},
            r"0\.tif has pixels without",
        ),
        ([MASK], {"max_pixels": 100}, r"0\.png claims 12x20"),
    ],
)
def test_faults_name_their_file(tmp_path, masks, settings, message):
    with pytest.raises(DataError, match=message):
        everything(folder_of(tmp_path, masks, **settings))


def test_files_pair_by_stem_and_not_by_order(tmp_path):
    for label, (image, mask) in enumerate([("a.png", "A_gt.PNG"), ("a1.bmp", "a1_gt.tif"), ("x/a.png", "x/a_gt.png")]):
        save(tmp_path / "pics" / image, row(label))
        save(tmp_path / "masks" / mask, row(label))
    settings = {"images_dir": "pics", "mask_suffix": "_gt", "val_fraction": 0}
    image, target = everything(module("mask_folder", tmp_path, **settings))
    assert image.flatten().tolist() == target.flatten().tolist() == [0, 1, 2]
    save(tmp_path / "pics/b.png", row(0))
    with pytest.raises(DataError, match=r"pics/b\.png has no mask\. Expected .*masks/b_gt\.png"):
        module("mask_folder", tmp_path, **settings).setup("fit")
    for name in "cd":
        save(tmp_path / f"pics/{name}.png", row(0))
    with pytest.raises(DataError, match=r"b\.png has no mask.* first of 3 faults"):
        module("mask_folder", tmp_path, **settings).setup("fit")


@pytest.mark.parametrize(("bands", "ending"), [(1, "png"), (3, "png"), (4, "png"), (6, "tif")])
def test_bands_and_depth_are_kept(tmp_path, backend, bands, ending):
    stored = noise(12, 20, bands, top=65536, dtype=np.uint16)
    save(tmp_path / "masks/a.png", MASK)
    if ending == "tif":
        save(tmp_path / "images/a.tif", stored, photometric="minisblack", planarconfig="contig")
    else:
        (tmp_path / "images").mkdir()
        (tmp_path / "images/a.png").write_bytes(imagecodecs.png_encode(stored))
    dm = module("mask_folder", tmp_path, backend=backend, val_fraction=0)
    assert np.array_equal(everything(dm)[0][0], np.moveaxis(stored, 2, 0))
    dm.bands, dm.normalize_data_method = [bands - 1, 0], "zero_one"
    np.testing.assert_allclose(everything(dm)[0][0], np.moveaxis(stored, 2, 0)[[-1, 0]] / 65535, rtol=1e-6)


def test_grey_pictures_among_rgb_become_rgb(tmp_path):
    image, _ = everything(folder_of(tmp_path, [MASK] * 2, [MASK, noise(12, 20, 3)]))
    assert np.array_equal(image[0], [MASK] * 3)


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_masks_follow_their_photographs_rotation(tmp_path, drawn_upright):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x112] = orientation
        save(path := tmp_path / f"images/{orientation}.png", MASK, exif=exif)
        save(
            tmp_path / "masks" / path.name,
            np.asarray(ImageOps.exif_transpose(Image.open(path))) if drawn_upright else MASK,
        )
    dataset = module("mask_folder", tmp_path, val_fraction=0).train_dataset
    for orientation, (image, target) in enumerate(dataset, 1):
        expected = ImageOps.exif_transpose(Image.open(tmp_path / f"images/{orientation}.png"))
        assert np.array_equal(image[0], expected) and np.array_equal(target, expected)


@pytest.mark.parametrize("layout", ["{split}/{part}", "{part}/{split}"])
def test_given_splits(tmp_path, layout):
    for split, parts in (("train", ("images", "masks")), ("Valid", ("images", "masks")), ("test", ("images",))):
        for part in parts:
            save(tmp_path / layout.format(split=split, part=part) / f"{split}.png", MASK)
    dm = module("mask_folder", tmp_path)
    assert [names(dm, split) for split in ("train", "val", "predict")] == [["train.png"], ["Valid.png"], ["test.png"]]
    with pytest.raises(DataError, match="stage=predict"):
        dm.setup("test")
    dm.predict_dir = tmp_path / layout.format(split="train", part="images")
    assert names(dm, "predict") == ["train.png"]


def test_a_holdout_keeps_groups_together_and_ignores_the_run_seed():
    def scenes(split, **settings):
        dm = module("mask_folder", "demo", group_pattern=r"(scene\d+)_", val_fraction=0.25, num_classes=4, **settings)
        return {name.partition("_")[0] for name in names(dm, split)}

    assert len(scenes("val")) == 10 and len(scenes("train") - scenes("val")) == len(scenes("train")) == 30
    assert scenes("val", shuffle_seed=5) == scenes("val") != scenes("val", split_seed=1)


def test_pictures_of_many_sizes_need_a_size_or_become_patches(tmp_path):
    masks = [noise(12, 20, top=4), noise(40, 33, top=4)]
    with pytest.raises(ConfigError, match="a batch needs one size"):
        everything(dm := folder_of(tmp_path, masks, val_data_dir=tmp_path / "data", allow_overlap=True))
    dm.crop_shape = (16, 16)
    assert names(dm, "train") == ["0.png"] + ["1.png"] * 5
    assert dm.label_counts(everything(dm, "val")).tolist() == sum(np.bincount(mask.flat) for mask in masks).tolist()


def array_masks(root, *masks):
    (root / "masks").mkdir()
    for number, mask in enumerate(masks):
        save(root / "images" / f"{number}.png", noise(*MASK.shape, 3))
        np.save(root / "masks" / f"{number}.npy", mask)
    return module("mask_folder", root, val_fraction=0)


def test_masks_may_be_npy_files_of_any_type_and_order(tmp_path, backend):
    masks = [MASK, MASK.astype(np.int64)[None], MASK.astype(">i2")[:, :, None], np.asfortranarray(MASK, np.float16)]
    dm = array_masks(tmp_path, *masks, MASK > 1, np.where(MASK == 1, -1, MASK.astype(np.int8)))
    dm.backend = backend
    assert np.array_equal(everything(dm)[1], [*[MASK] * 4, MASK > 1, np.where(MASK == 1, 255, MASK)])
    assert dm.num_classes == 4


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.stack([MASK, MASK], axis=2), "Save a mask as"),
        (MASK.astype(object), "holds object"),
        (MASK.T, "is 20x12"),
        (MASK / 2, "not a whole number"),
    ],
)
def test_an_array_that_is_no_mask_of_its_image_is_refused(tmp_path, mask, cause):
    with pytest.raises(DataError, match=rf"1\.npy.*{cause}"):
        everything(array_masks(tmp_path, MASK, mask))
