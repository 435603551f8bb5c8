"""What all 2-D modules share: sizes, normalisations, targets and augmentation."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from datamodules.errors import DataError
from tests.segmentation.helpers import everything, folder_of, module, noise
from tests.support import smooth_picture

IMAGE, MASK = noise(12, 20, 3), noise(12, 20, top=3, seed=1)
PIXELS = torch.from_numpy(IMAGE).permute(2, 0, 1).float()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"normalize_data_method": None}, PIXELS),
        ({"normalize_data_method": "zero_centered"}, PIXELS / 127.5 - 1),
        ({"normalize_data_method": "zero_one"}, PIXELS / 255),
        ({"normalize_data_method": "standard_score"}, (PIXELS - PIXELS.mean()) / PIXELS.std()),
        ({"mean": [0.1, 0.2, 0.3], "std": 0.5}, (PIXELS / 255 - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 0.5),
    ],
)
def test_normalisations(tmp_path, backend, settings, expected):
    image, _ = everything(folder_of(tmp_path, [MASK], [IMAGE], backend=backend, **settings))
    torch.testing.assert_close(image[0], expected)


def test_a_constant_picture_standardises_to_zero(tmp_path):
    dm = folder_of(tmp_path, [MASK], [np.full_like(IMAGE, 77)], normalize_data_method="standard_score")
    assert not everything(dm)[0].any()


def test_sixteen_bit_pictures_standardise_before_they_become_half_floats(tmp_path):
    stored = 65535 - noise(12, 20, top=50, dtype=np.uint16)
    dm = folder_of(tmp_path, [MASK], [stored], normalize_data_method="standard_score", mixed_precision=True)
    image = everything(dm)[0]
    assert image.dtype == torch.float16
    np.testing.assert_allclose(image[0, 0], (stored - stored.mean()) / stored.std(ddof=1), atol=5e-3)


def test_a_grids_padding_stays_out_of_the_standard_score(tmp_path):
    settings = {"crop_shape": (16, 16), "normalize_data_method": "standard_score"}
    dm = folder_of(tmp_path, [MASK], [IMAGE], val_data_dir=tmp_path / "data", allow_overlap=True, **settings)
    edge, part = everything(dm, "val")[0][1], PIXELS[:, :, 16:]
    torch.testing.assert_close(edge, F.pad((part - part.mean()) / part.std(), (0, 12, 0, 4)))


@pytest.mark.parametrize("precision", [None, "bfloat16"])
@pytest.mark.parametrize("loss", ["ssce", "ssce_dice", "bce", "multilabel_bce"])
def test_target_formats(tmp_path, loss, precision):
    labels = torch.from_numpy(MASK % 2 if loss == "bce" else MASK).long()
    dm = folder_of(tmp_path, [labels.byte().numpy()], loss=loss, mixed_precision=precision)
    (image, target), dtype = everything(dm), torch.bfloat16 if precision else torch.float32
    floats = {"bce": labels[None].to(dtype), "multilabel_bce": F.one_hot(labels).permute(2, 0, 1).to(dtype)}
    assert image.dtype == dtype
    torch.testing.assert_close(target[0], floats.get(loss, labels))
    assert dm.label_counts((image, target)).tolist() == np.bincount(labels.flatten()).tolist()


def test_bce_refuses_more_classes_and_void(tmp_path):
    with pytest.raises(ValueError, match="two classes"):
        module("cityscapes", "demo", loss="bce")
    with pytest.raises(DataError, match=r"0\.png has the label 255.*cannot mark void"):
        everything(folder_of(tmp_path, [np.array([[0, 1, 255]], np.uint8)], loss="bce"))


def test_resizing_is_bicubic_and_centred_and_tiling_repeats(tmp_path, backend):
    picture, mask = smooth_picture(0, 40, 100), noise(40, 100, top=5)
    shapes = {"image_shape": (50, 40, 3), "max_image_shape": (24, 16)}
    image, target = everything(folder_of(tmp_path, [mask], [np.asarray(picture)], backend=backend, **shapes))
    rows, columns = np.ix_(np.arange(50) % 24, np.arange(40) % 16)
    small = np.asarray(picture.resize((16, 24), Image.Resampling.BICUBIC))
    assert np.abs(image[0].permute(1, 2, 0).numpy() - small[rows, columns]).mean() < 0.5
    nearest = mask[np.ix_(((np.arange(24) + 0.5) * 40 / 24).astype(int), ((np.arange(16) + 0.5) * 6.25).astype(int))]
    assert np.array_equal(target[0], nearest[rows, columns])


def test_one_channel_is_pillows_grey(tmp_path):
    image, _ = everything(folder_of(tmp_path, [MASK], [IMAGE], image_shape=(12, 20, 1)))
    assert np.array_equal(image[0], np.asarray(Image.fromarray(IMAGE).convert("L"))[None])


def test_the_default_crop_shrinks_to_an_image_shape():
    assert module("cityscapes", "demo", image_shape=[16, 32, 3]).train_dataset[0].image.shape == (3, 16, 32)


def test_scaled_crops_keep_the_mask_on_its_picture_and_pad_with_void(tmp_path, backend):
    mask = noise(4, 4, top=3).repeat(16, 0).repeat(16, 1)
    settings = {"crop_shape": (48, 48), "scale_range": (0.5, 2), "patches_per_image": 40, "augment_data": "overhead"}
    image, target = everything(folder_of(tmp_path, [mask], [mask * 100 + 50], backend=backend, **settings))
    assert set(target.unique().tolist()) == {0, 1, 2, 255}
    scored = target != 255
    assert not image[:, 0][~scored].any()
    assert ((image[:, 0] - 50 - 100 * target).abs() < 50)[scored].float().mean() > 0.98


@pytest.mark.parametrize(("shape", "poses"), [((6, 6), 8), ((4, 6), 4)])
def test_modelzoo_augmentation_draws_every_pose_and_both_signs_of_brightness(tmp_path, shape, poses):
    mask = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    settings = {"crop_shape": shape, "patches_per_image": 400, "augment_data": "modelzoo", "batch_size": 100}
    image, target = everything(folder_of(tmp_path, [mask], [mask], **settings))
    counts = target.unique(dim=0, return_counts=True)[1]
    assert len(counts) == poses and counts.min() > 0.6 * 400 / poses
    shifts, counts = (image[:, 0] - target).round(decimals=3).flatten(1).unique(dim=0, return_counts=True)
    assert shifts[:, 0].tolist() == pytest.approx([-0.2, 0, 0.2]) and counts.tolist() == pytest.approx(
        [100, 200, 100], 0.3
    )


def test_colour_jitter_scales_brightness_in_training_only(tmp_path):
    settings = {"crop_shape": (12, 20), "patches_per_image": 100, "color_jitter": (0.5, 0, 0, 0)}
    dm = folder_of(
        tmp_path, [MASK], [np.full_like(IMAGE, 100)], val_data_dir=tmp_path / "data", allow_overlap=True, **settings
    )
    image = everything(dm)[0]
    assert 50 <= image.min() < 60 and 140 < image.max() <= 150
    assert (everything(dm, "val")[0] == 100).all()


def test_loss_weights_follow_the_pixels_shares(tmp_path):
    dm = folder_of(tmp_path, [np.array([[0] * 6 + [1] * 3 + [2] + [255] * 5], np.uint8)], num_classes=4)
    assert dm.pixel_counts().tolist() == [6, 3, 1, 0]
    assert dm.loss_weights().tolist() == [0.5, 1, 3, 0]
    assert dm.loss_weights("inverse").tolist() == pytest.approx([10 / 18, 10 / 9, 10 / 3, 0])
    assert dm.loss_weights("enet").tolist() == pytest.approx([*1 / np.log([1.62, 1.32, 1.12]), 0])


@pytest.mark.parametrize(
    "settings",
    [
        {"mean": 0.5},
        {"mean": 0.5, "std": 0.5, "normalize_data_method": "standard_score"},
        {"scale_range": (2, 1)},
        {"loss": "mse"},
        {"val_data_dir": ".", "val_fraction": 0.1},
    ],
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        module("inria", "demo", **settings)


def test_the_plot_names_the_classes_present_as_plain_text(tmp_path):
    figure = folder_of(tmp_path, [MASK], class_names=["_a", r"$\nonsense$", "c", "absent"]).show()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_a", r"$\nonsense$", "c"]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_samples_of_different_sizes_are_drawn_with_their_names(tmp_path, backend):
    figure = folder_of(tmp_path, [noise(8, 12, top=2), noise(10, 6, top=2)], backend=backend).show()
    drawn = [(panel.get_title(), panel.images[0].get_array().shape) for panel in figure.axes[::2]]
    assert drawn == [("0.png", (8, 12, 3)), ("1.png", (10, 6, 3))]
