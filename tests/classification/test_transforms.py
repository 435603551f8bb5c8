"""ModelZoo's lists, against torchvision."""

import numpy as np
import pytest
import torch
from torchvision import transforms as T

from datamodules.classification import IndexableDataModule
from tests.classification.pictures import pixels, repeated
from tests.support import smooth_picture

PICTURE = smooth_picture(0, 45, 61)
STATISTICS = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
FINISH = [{"name": "To_Tensor"}, {"name": "normalize", **STATISTICS}]
BICUBIC = T.InterpolationMode.BICUBIC
FOREIGN = [
    [{"name": "autoaug", "policy": "CIFAR10"}],
    [{"name": "expand_to_square", "background_color": [1, 2, 3]}],
    [{"name": "resize", "size": 20, "interpolation": "nearest"}],
    [{"name": "random_crop", "size": 40, "padding": 4, "padding_mode": "reflect"}],
    [{"name": "randaug", "interpolation": "bicubic", "magnitude_std": 0.5}],
    [{"name": "random_apply", "transforms": [{"name": "random_vertical_flip"}]}],
    [{"name": "random_gaussian_blur_random_radius"}, {"name": "resize_center_crop_pil_image", "size": [9, 20]}],
    [{"name": "color_jitter_with_prob", "hue": 0.1, "p": 1}, {"name": "random_erase", "value": "random"}],
]


@pytest.mark.parametrize(
    ("entries", "steps"),
    [
        ([{"name": "resize", "size": 32}, {"name": "center_crop", "size": [24]}], [T.Resize(32), T.CenterCrop(24)]),
        ([{"name": "resize", "size": [20, 70], "interpolation": "bicubic"}], [T.Resize((20, 70), BICUBIC)]),
        ([{"name": "center_crop", "size": [50, 30]}], [T.CenterCrop((50, 30))]),
        ([{"name": "resize_center_crop_pil_image", "size": 30}], [T.Resize(30, BICUBIC), T.CenterCrop(30)]),
        ([{"name": "random_crop", "size": [49, 63], "padding": [1, 2]}], [T.Pad([1, 2])]),
        ([{"name": "random_horizontal_flip", "p": 1}], [T.RandomHorizontalFlip(1)]),
        ([{"name": "random_vertical_flip", "p": 1}], [T.RandomVerticalFlip(1)]),
        ([{"name": "random_gray_scale", "p": 1}], [T.Grayscale(3)]),
        ([{"name": "random_solarize", "threshold": 99.5, "p": 1}], [T.RandomSolarize(99.5, 1)]),
        ([{"name": "color_jitter_with_prob", "brightness": 0.9}, {"name": "to_dtype", "mp_type": "torch.half"}], []),
        (
            [{"name": "color_jitter_with_prob", "saturation": [0.5, 0.5], "p": 1}],
            [T.ColorJitter(saturation=(0.5, 0.5))],
        ),
    ],
)
def test_native_entries_match_torchvision(entries, steps, backend):
    (ours,) = pixels(repeated(PICTURE, 1, backend=backend, transforms=entries + FINISH))
    theirs = T.Compose([*steps, T.ToTensor(), T.Normalize(**STATISTICS)])(PICTURE).permute(1, 2, 0).numpy()
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).mean() < 0.012


def test_random_apply_throws_one_coin_for_all_its_entries(backend):
    inner = [{"name": "random_solarize", "threshold": 0, "p": 1}, {"name": "random_grayscale", "p": 1}]
    entries = [{"name": "random_apply", "p": 0.3, "transforms": inner}, {"name": "random_grayscale", "p": 0}]
    batch = pixels(repeated(np.full((2, 2, 3), (255, 0, 0), np.uint8), 600, backend=backend, transforms=entries))
    colors, counts = np.unique((batch[:, 0, 0] * 255).round(), axis=0, return_counts=True)
    assert colors.tolist() == [[179] * 3, [255, 0, 0]]
    assert counts[0] / 600 == pytest.approx(0.3, abs=0.06)


def test_random_erase_after_normalize_fills_with_zeros(backend):
    entries = [*FINISH, {"name": "random_erase", "p": 1, "scale": [0.1, 0.2]}]
    batch = pixels(repeated(np.zeros((40, 40, 3), np.uint8), 100, backend=backend, transforms=entries))
    shares = (np.abs(batch) < 0.01).mean(axis=(1, 2, 3))
    assert (shares.min(), shares.max()) == pytest.approx((0.1, 0.2), abs=0.015)


def test_randaug_draws_its_noise_for_each_sample():
    def kinds(noise):
        entries = [{"name": "randaug", "num_ops": 1, "magnitude": 5, "magnitude_std": noise}]
        return len(np.unique(pixels(repeated(PICTURE, 200, transforms=entries)), axis=0))

    assert kinds(0) <= 23 < 60 < kinds(3)


@pytest.mark.parametrize("entries", FOREIGN)
def test_other_entries_run_through_torchvision_and_dali_refuses_them_by_name(entries):
    first, second = (pixels(repeated(PICTURE, 3, transforms=entries)) for _ in range(2))
    assert np.array_equal(first, second)
    assert 0.2 < first.mean() < 0.8
    with pytest.raises(ValueError, match=f"transforms has '{entries[-1]['name']}'"):
        repeated(PICTURE, 1, transforms=entries, backend="dali")


def _validated(**fields):
    return IndexableDataModule(train=[(PICTURE, 0)], val=[(PICTURE, 0)], **fields).val_dataset[0].image


def test_evaluation_drops_the_randomness_of_a_list_and_keeps_its_normalisation():
    random = [{"name": "random_resized_crop", "size": 28}, {"name": "random_vertical_flip", "p": 1}, *FOREIGN[0]]
    expected = T.Compose([T.Resize(32), T.CenterCrop(28), T.ToTensor(), T.Normalize(**STATISTICS)])(PICTURE)
    assert torch.allclose(_validated(transforms=random + FINISH), expected, atol=0.03)
    assert _validated(transforms=random, val_transforms=[{"name": "resize", "size": [5, 6]}]).shape == (3, 5, 6)


def test_noaugment_only_resizes():
    image = _validated(transforms=FINISH, noaugment=True, image_size=[20, 30])
    assert torch.allclose(image, T.ToTensor()(PICTURE.resize((30, 20), 2)), atol=0.005)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "resise"}, "Did you mean 'resize'"),
        ({"name": "resize", "sise": 3}, "cannot set 'sise'. Did you mean 'size'"),
        ({"name": "center_crop"}, r"transforms\[0\] \(center_crop\), size: Field required"),
        ({"name": "to_dtype", "mp_type": "print('code')"}, "mp_type: it should be"),
    ],
)
def test_a_faulty_entry_is_named(entry, message):
    with pytest.raises(ValueError, match=message):
        _validated(transforms=[entry])


def test_fields_that_a_list_replaces_are_reported_once(caplog):
    entries = [{"name": "resize", "size": [8, 8]}]
    module = repeated(np.zeros((8, 8, 3), np.uint8), 2, transforms=entries, rotation=10, mean=0.5)
    module.setup("fit")
    assert caplog.messages == [
        "transforms is set, so these fields have no effect: min_area, aspect_ratio, hflip_prob, rotation, mean, std, "
        "image_size."
    ]
