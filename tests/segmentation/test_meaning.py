"""Masks and pixels are read as a viewer shows them. Expected values come from Pillow and tifffile."""

import albumentations as A
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from datamodules.errors import ConfigError, DataError
from tests.segmentation.helpers import everything, folder_of, module, names, noise, save

SHAPE = noise(12, 20, top=2)
BLACK, WHITE, RED, GREEN = (0, 0, 0), (255, 255, 255), (200, 0, 0), (0, 200, 0)


def paletted(indices, *colors, **info):
    (picture := Image.fromarray(np.uint8(indices))).putpalette([value for color in colors for value in color])
    picture.info.update(info)
    return picture


def layer(color, opacity):
    return np.dstack([np.full((*opacity.shape, len(color)), color), opacity]).astype(np.uint8)


def no_data(value):
    return {"extratags": [(42113, "s", 0, str(value), True)]}


def with_masks(root, masks, **settings):
    """`masks` gives each file's name, its picture and options for saving it."""
    for name, (mask, options) in masks.items():
        save(root / "masks" / name, mask, **options)
        save((root / "images" / name).with_suffix(".png"), noise(12, 20, 3))
    return module("mask_folder", root, **{"val_fraction": 0, "batch_size": 16} | settings)


@pytest.mark.parametrize("settings", [{}, {"num_classes": 2}, {"mask_threshold": 128}, {"label_map": {0: 0, 255: 1}}])
def test_black_and_white_in_every_encoding(tmp_path, backend, settings):
    masks = {
        "a.png": (SHAPE * 255, {}),
        "b.png": (SHAPE > 0, {}),
        "c.png": (paletted(SHAPE, BLACK, WHITE), {}),
        "d.png": (paletted(SHAPE, WHITE, BLACK), {}),
        "e.gif": (paletted(SHAPE, WHITE, BLACK), {}),
        "f.bmp": (paletted(SHAPE, WHITE, BLACK), {}),
        "g.tif": (paletted(SHAPE, WHITE, BLACK), {}),
        "h.tif": (SHAPE > 0, {"photometric": "miniswhite"}),
        "i.tif": (SHAPE > 0, {"photometric": "minisblack", "compression": "zlib"}),
        "j.tif": (SHAPE * 255, {"photometric": "miniswhite"}),
        "k.pbm": (SHAPE > 0, {}),
    }
    target = everything(with_masks(tmp_path, masks, backend=backend, **settings))[1]
    for name, found in zip(masks, target, strict=True):
        assert np.array_equal(found, np.asarray(Image.open(tmp_path / "masks" / name).convert("L")) > 127), name


@pytest.mark.parametrize("classes", [None, 8])
def test_optimised_grey_masks_keep_their_labels(tmp_path, backend, classes):
    masks = [paletted(SHAPE, BLACK, (1, 1, 1)), paletted(SHAPE, (2, 2, 2), BLACK), paletted(SHAPE, WHITE, (3, 3, 3))]
    masks.append(Image.fromarray(SHAPE * 2))
    target = everything(folder_of(tmp_path, masks, backend=backend, num_classes=classes))[1]
    assert np.array_equal(target, [mask.convert("L") for mask in masks])


@pytest.mark.parametrize("settings", [{}, {"num_classes": 2}, {"num_classes": 21}, {"label_map": {0: 0, 1: 1}}])
def test_palettes_of_other_colours_need_a_color_table(tmp_path, backend, settings):
    masks = [paletted(SHAPE, BLACK, RED), paletted(SHAPE, BLACK, GREEN)]
    with pytest.raises(DataError, match=r"0\.png.*1\.png.*color_table=\[\[0,0,0\],\[0,200,0\],\[200,0,0\]\]"):
        everything(folder_of(tmp_path, masks, **settings))
    target = everything(folder_of(tmp_path, masks, color_table=[BLACK, RED, GREEN], backend=backend))[1]
    assert np.array_equal(target[1], SHAPE * 2)


def test_one_colour_on_black_is_foreground_at_any_index(tmp_path, backend):
    dm = folder_of(tmp_path, [paletted(SHAPE, BLACK, RED), paletted(1 - SHAPE, RED, BLACK)], backend=backend)
    assert np.array_equal(everything(dm)[1], [SHAPE, SHAPE])


@pytest.mark.parametrize("ending", ["gif", "png"])
def test_black_is_background_when_every_palette_has_it_second(tmp_path, backend, ending):
    masks = {f"{name}.{ending}": (paletted(1 - SHAPE, RED, BLACK), {}) for name in "ab"}
    assert np.array_equal(everything(with_masks(tmp_path, masks, backend=backend))[1], [SHAPE, SHAPE])
    assert np.array_equal(everything(with_masks(tmp_path, masks, label_map={0: 0, 1: 1}))[1][0], 1 - SHAPE)


@pytest.mark.parametrize(
    ("stored", "clear", "settings", "expected"),
    [
        ([255, 0], 255, {}, [0, 1]),
        ([WHITE, RED], WHITE, {}, [0, 1]),
        ([WHITE, RED], WHITE, {"mask_threshold": 128}, [0, 1]),
        ([0, 128], 0, {"label_map": {0: 0, 128: 1}}, [0, 1]),
        ([255, 2], 255, {}, [255, 2]),
    ],
)
def test_a_png_whose_transparency_is_one_colour(tmp_path, backend, stored, clear, settings, expected):
    masks = {"a.png": (np.uint8(stored)[SHAPE], {"transparency": clear})}
    target = everything(with_masks(tmp_path, masks, backend=backend, **settings))[1]
    assert np.array_equal(target[0], np.array(expected)[SHAPE])


@pytest.mark.parametrize(("count", "top", "options"), [(4, 1, {}), (2, 255, {"planarconfig": "contig"})])
def test_a_channel_for_each_class_is_not_taken_for_alpha(tmp_path, count, top, options):
    layers = np.eye(4, dtype=np.uint8)[noise(12, 20, top=4)][:, :, :count] * top
    with pytest.raises(DataError, match=r"a\.tif has different shapes in its channels"):
        everything(with_masks(tmp_path, {"a.tif": (layers, options)}))


@pytest.mark.parametrize(("name", "options"), [("a.webp", {}), ("a.tif", {"compression": "jpeg"})])
def test_lossy_masks_need_a_threshold(tmp_path, name, options):
    with pytest.raises(DataError, match=rf"{name} .* blurs labels"):
        everything(with_masks(tmp_path, {name: (SHAPE * 3, options)}))
    assert np.array_equal(
        everything(with_masks(tmp_path, {name: (SHAPE * 255, options)}, mask_threshold=128))[1][0], SHAPE
    )


def test_complex_pixels_are_not_cut_to_their_real_part(tmp_path):
    with pytest.raises(DataError, match=r"0\.tif: it holds complex numbers"):
        everything(folder_of(tmp_path, [SHAPE], [SHAPE * np.complex64(1j)], ending="tif"))


def test_a_test_mask_is_numbered_by_the_training_palette(tmp_path):
    for split, mask in {"train": paletted(SHAPE * 2, BLACK, RED, GREEN), "test": paletted(SHAPE, GREEN, RED)}.items():
        save(tmp_path / split / "masks/a.png", mask)
        save(tmp_path / split / "images/a.png", SHAPE)
    assert np.array_equal(everything(module("mask_folder", tmp_path, val_fraction=0), "test")[1][0], 2 - SHAPE)
    save(tmp_path / "test/masks/a.png", paletted(SHAPE, BLACK, WHITE))
    with pytest.raises(DataError, match=r"test/masks/a\.png has the colour \(255, 255, 255\).*color_table"):
        everything(module("mask_folder", tmp_path, val_fraction=0), "test")


@pytest.mark.parametrize(("paint", "ending"), [(BLACK, "png"), ((255,), "png"), (RED, "png"), (RED, "tif")])
def test_a_shape_in_alpha(tmp_path, backend, paint, ending):
    shapes = [SHAPE, SHAPE * 0, SHAPE * 0 + 1]
    dm = folder_of(tmp_path, [layer(paint, shape * 255) for shape in shapes], ending=ending, backend=backend)
    assert np.array_equal(everything(dm)[1], shapes)


@pytest.mark.parametrize(
    ("mask", "settings", "expected"),
    [
        (paletted(SHAPE, BLACK, BLACK, transparency=1), {}, 1 - SHAPE),
        (layer(BLACK, 60 + SHAPE * 100), {"mask_threshold": 128}, None),
        (layer(BLACK, SHAPE * 200), {"mask_threshold": 128}, SHAPE),
        (layer((3,), SHAPE * 255), {}, SHAPE * 3),
        (layer(GREEN, SHAPE * 255), {"color_table": [BLACK, RED, GREEN]}, SHAPE * 2),
        (np.dstack([SHAPE * 2] * 4), {}, SHAPE * 2),
        (np.dstack([SHAPE * 2] * 3 + [SHAPE * 0]), {}, SHAPE * 2),
    ],
)
def test_transparent_is_background(tmp_path, backend, mask, settings, expected):
    target = everything(folder_of(tmp_path, [mask], backend=backend, **settings))[1]
    assert np.array_equal(target[0], SHAPE if expected is None else expected)


@pytest.mark.parametrize(
    ("dtype", "void", "options", "settings"),
    [
        (np.int8, -1, {}, {}),
        (np.int64, -1, {}, {"num_classes": 5}),
        (np.int16, -100, {}, {"label_map": {-100: 255, 0: 0, 1: 1}}),
        (np.int16, -9999, no_data(-9999), {}),
        (np.uint8, 9, no_data(9), {}),
        (np.float32, np.nan, {}, {}),
        (np.float32, np.nan, {}, {"mask_threshold": 128}),
    ],
)
def test_void_in_a_mask(tmp_path, backend, dtype, void, options, settings):
    stored, expected = SHAPE.astype(dtype), SHAPE.copy()
    stored[:3], expected[:3] = void, 255
    dm = with_masks(tmp_path, {"a.tif": (stored, options)}, backend=backend, **settings)
    assert np.array_equal(everything(dm)[1][0], expected)


def test_a_mask_that_tags_0_as_no_data(tmp_path):
    assert np.array_equal(everything(with_masks(tmp_path, {"a.tif": (SHAPE, no_data(0))}))[1][0], SHAPE)
    with pytest.raises(DataError, match=r"a\.tif tags 0 as no data.*label_map"):
        everything(with_masks(tmp_path, {"a.tif": (SHAPE * 2, no_data(0))}))


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    ("dtype", "value", "tagged"),
    [
        (np.float32, np.finfo(np.float32).min, True),
        (np.float64, np.finfo(np.float64).min, False),
        (np.float32, np.nan, False),
        (np.int16, -9999, True),
        (np.uint8, 255, True),
    ],
)
def test_pixels_without_data_are_filled_and_void(tmp_path, backend, cached, dtype, value, tagged):
    stored, gaps = noise(32, 32, 3, top=200, dtype=dtype), noise(32, 32, top=4) == 0
    stored[gaps] = value
    if dtype == np.uint8:
        stored[~gaps, 0] = 255  # A saturated band is no gap.
    save(tmp_path / "val/images/a.tif", stored, photometric="rgb", tile=(16, 16), **no_data(value) if tagged else {})
    save(tmp_path / "val/masks/a.png", labels := noise(32, 32, top=3, seed=1))
    dm = module("mask_folder", tmp_path, backend=backend, use_worker_cache=cached, crop_shape=(16, 32))
    image, target = everything(dm, "val")
    expected = np.where(gaps[..., None], 0, tifffile.imread(tmp_path / "val/images/a.tif"))
    assert np.array_equal(image.permute(0, 2, 3, 1).flatten(0, 1), expected)
    assert np.array_equal(target.flatten(0, 1), np.where(gaps, 255, labels))
    assert dm.pixel_counts("val").tolist() == np.bincount(labels[~gaps]).tolist()


@pytest.mark.parametrize(
    "settings", [{"mean": 0, "std": 1e-36}, {"transform": lambda image: image / 0, "num_workers": 0}]
)
def test_no_batch_holds_a_value_that_is_not_finite(tmp_path, settings):
    dm = folder_of(tmp_path, [SHAPE], [SHAPE * np.float32(1e6)], ending="tif", **settings)
    with pytest.raises(DataError, match=r"0\.tif has values that are NaN or infinite"):
        everything(dm)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize(
    "step", [A.Normalize(0.5, 0.25, max_pixel_value=10000), lambda image: image.float() / 10000], ids=["A", "function"]
)
def test_evaluation_has_the_scale_of_training(tmp_path, dtype, step):
    transform = A.Compose([step]) if isinstance(step, A.Normalize) else step
    settings = {"val_data_dir": tmp_path / "data", "allow_overlap": True, "val_fraction": None, "num_workers": 0}
    images = [noise(12, 20, 3, top=10000, dtype=dtype)]
    dm = folder_of(
        tmp_path, [SHAPE], images, "tif", transform=transform, normalize_data_method="zero_centered", **settings
    )
    torch.testing.assert_close(everything(dm, "val")[0], everything(dm)[0], atol=1e-4, rtol=0)
    dm.transform = A.Compose([A.Normalize(normalization="image")])
    with pytest.raises(ConfigError, match="val_transform"):
        everything(dm, "val")


def test_predictions_are_for_the_holdout_or_else_for_everything(tmp_path):
    dm = folder_of(tmp_path, [SHAPE] * 8, val_fraction=0.25)
    assert names(dm, "predict") == names(dm, "val") and len(names(dm, "val")) == 2
    dm.val_fraction = 0
    assert len(names(dm, "predict")) == 8


def test_public_grey_and_palette_files_under_a_threshold(samples, tmp_path, backend):
    paths = sorted((samples / "images/pngsuite").glob("bas?[03]?0*.png"))
    for path in paths:
        save(tmp_path / "images" / path.name, noise(32, 32))
        (tmp_path / "masks").mkdir(exist_ok=True)
        (tmp_path / "masks" / path.name).write_bytes(path.read_bytes())
    target = everything(module("mask_folder", tmp_path, val_fraction=0, mask_threshold=128, backend=backend))[1]
    expected = [np.asarray(Image.open(path).convert("RGB")).max(axis=2) >= 128 for path in paths]
    assert len(paths) > 10 and np.array_equal(target, expected)


@pytest.mark.parametrize("settings", [{}, {"crop_shape": (16, 32), "patches_per_image": 1, "color_jitter": 0.3}])
@pytest.mark.parametrize(("dtype", "value"), [(np.float32, np.nan), (np.uint16, 9999), (np.uint8, 255)])
def test_a_standard_score_leaves_out_missing_values(tmp_path, backend, dtype, value, settings):
    stored = noise(16, 32, top=50, dtype=dtype) + dtype(100)
    stored[:, :12], stored[0, 20] = value, 0
    save(tmp_path / "images/a.tif", stored, **no_data(value) if value > 0 else {})
    save(tmp_path / "masks/a.png", noise(16, 32, top=2))
    dm = module(
        "mask_folder", tmp_path, val_fraction=0, backend=backend, normalize_data_method="standard_score", **settings
    )
    known = tifffile.imread(tmp_path / "images/a.tif")[:, 12:].astype(np.float64)
    expected = np.pad((known - known.mean()) / known.std(ddof=1), ((0, 0), (12, 0)))
    np.testing.assert_allclose(everything(dm)[0][0, 0], expected, atol=1e-4)
    np.testing.assert_allclose(everything(dm, "predict")[0][0, 0], expected, atol=1e-4)


def test_colour_jitter_keeps_12_bit_images_in_their_range(tmp_path, backend):
    picture = noise(12, 20, 3, top=100) + np.uint8(80)
    shallow, deep = (
        everything(folder_of(tmp_path / name, [SHAPE] * 8, [each] * 8, "tif", color_jitter=0.3, backend=backend))[0]
        for name, each in (("shallow", picture), ("deep", np.uint16(picture * (4095 / 255))))
    )
    torch.testing.assert_close((deep * 255 / 4095).clamp(max=255), shallow, atol=1, rtol=0)


def turned_photograph(root, name, orientation, shape, drawn_upright):
    (exif := Image.Exif())[0x112] = orientation
    save(path := root / "images" / name, stored := noise(*shape, top=3), exif=exif)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    save(root / "masks" / name, shown if drawn_upright else stored)
    return shown


@pytest.mark.parametrize("drawn_upright", [True, False])
@pytest.mark.parametrize(("orientation", "shape", "split"), [(6, (8, 8), "train"), (3, (6, 8), "test")])
def test_a_turn_that_no_size_shows_is_never_guessed(tmp_path, backend, orientation, shape, split, drawn_upright):
    turned_photograph(tmp_path / "train", "plain.png", 0, shape, True)
    shown = turned_photograph(tmp_path / split, "a.png", orientation, shape, drawn_upright)
    dm = module("mask_folder", tmp_path, val_fraction=0, backend=backend, batch_size=1)
    with pytest.raises(DataError, match=r"a\.png has an EXIF tag.*masks_upright=true"):
        dm.source(split)
    dm.masks_upright = drawn_upright
    assert np.array_equal(dm.dataset(split)[0].target, shown)
    dm.masks_upright = None
    turned_photograph(tmp_path / "train", "sideways.png", 8, (6, 8), drawn_upright)
    assert np.array_equal(dm.dataset(split)[0].target, shown)
