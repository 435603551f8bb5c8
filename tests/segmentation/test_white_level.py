"""Deep images get the values that their 8-bit originals would, whatever part of their type's range they use."""

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from torchvision import transforms

import datamodules
from datamodules.errors import ConfigError
from datamodules.models.weights import init_from
from tests.segmentation.helpers import everything, folder_of, module, noise, save
from tests.segmentation.test_checkpoints import fitted

PHOTO, MASK = noise(16, 16, 3), noise(16, 16, top=2)
DEFAULT = {"normalize_data_method": "zero_centered"}


def planar(image):
    return torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1)


@pytest.mark.parametrize(
    ("top", "dtype"), [(4095, np.uint16), (65535, np.uint16), (255, np.float32), (16383, np.int32), (8, np.float32)]
)
@pytest.mark.parametrize("settings", [DEFAULT, {"mean": 0.5, "std": 0.5, "max_value": "auto"}])
def test_the_default_scale_follows_the_data(tmp_path, top, dtype, settings):
    dm = folder_of(tmp_path, [MASK], [(PHOTO / 255 * top).astype(dtype)], "tif", **settings)
    assert torch.allclose(everything(dm)[0][0], planar(PHOTO) / 127.5 - 1, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "white", "mean", "std"),
    [
        ({"mean": 0.45, "std": 0.2}, 4095, 0.45, 0.2),
        ({"mean": 0.03, "std": 0.02}, 65535, 0.03, 0.02),
        ({"normalize_data_method": "zero_one"}, 65535, 0, 1),
        (DEFAULT | {"max_value": 10000}, 10000, 0.5, 0.5),
    ],
)
def test_own_statistics_on_12_bits(tmp_path, settings, white, mean, std):
    image = PHOTO.astype(np.uint16) * 16
    dm = folder_of(tmp_path, [MASK], [image], "tif", **settings)
    assert torch.allclose(everything(dm)[0][0], (planar(image) / white - mean) / std, atol=1e-4)


def test_max_value_needs_a_scale():
    with pytest.raises(ConfigError, match="max_value has no effect"):
        module("mask_folder", "demo", max_value=100)


def test_a_checkpoint_keeps_the_white_of_its_training_images(tmp_path):
    image = (PHOTO > 127).astype(np.uint16) * 4095  # Resizing overshoots such edges.
    fitted(folder_of(tmp_path, [MASK] * 2, [image] * 2, "tif", image_shape=(24, 24), **DEFAULT))
    save(tmp_path / "dark.tif", np.full_like(image, 819))
    preprocess = datamodules.load_preprocessing("run.ckpt")
    assert preprocess.config["max_value"] == 4095
    assert torch.allclose(preprocess(tmp_path / "dark.tif"), torch.tensor(-0.6), atol=1e-3)


@pytest.mark.parametrize("divisor", [1, 4095])
def test_floats_are_scaled_once_with_a_transform(tmp_path, divisor):
    settings = DEFAULT | {"transform": lambda image, mask: (image / divisor, mask), "num_workers": 0}
    dm = folder_of(tmp_path, [MASK], [(PHOTO / 255 * 4095).astype(np.float32)], "tif", **settings)
    for split in ("train", "predict"):
        assert torch.allclose(everything(dm, split)[0][0], planar(PHOTO) / 127.5 - 1, atol=1e-3)


@pytest.mark.parametrize("split", ["train", "predict"])
def test_missing_integers_stay_out_of_the_statistics_with_a_transform(tmp_path, split):
    image = PHOTO.astype(np.uint16) + 3000
    image[:, :6] = 65535
    dm = folder_of(tmp_path, [MASK], [image], "tif", normalize_data_method="standard_score", num_workers=0)
    save(tmp_path / "data/images/0.tif", image, extratags=[(42113, "s", 0, "65535")])
    dm.transform = lambda image, mask: (image, mask)
    found, known = everything(dm, split)[0][0], planar(image[:, 6:])
    assert torch.allclose(found[:, :, 6:], (known - known.mean()) / known.std(), atol=1e-4)
    assert not found[:, :, :6].any()


def test_a_first_generation_normalize_with_plain_numbers(tmp_path):
    own = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.3, 0.1)])
    dm = folder_of(tmp_path, [MASK], [PHOTO], transform=own, num_workers=0, **DEFAULT)
    for split in ("train", "predict"):
        assert torch.allclose(everything(dm, split)[0][0], (planar(PHOTO) / 255 - 0.3) / 0.1, atol=1e-4)


def test_a_new_run_from_weights_that_were_trained_on_standard_scores(tmp_path):
    model = fitted(folder_of(tmp_path, [MASK] * 2, normalize_data_method="standard_score"))
    init_from(model, "run.ckpt")
    dm = datamodules.create("mask_folder", data_dir=tmp_path / "data", val_fraction=0, batch_size=2)
    dm.use_defaults(model.data_defaults)
    assert everything(dm)[0].std().item() == pytest.approx(1, abs=0.01)


def test_rotation_of_12_bits_equals_that_of_floats(tmp_path, backend):
    image, batches = PHOTO.astype(np.uint16) * 16, []
    for name, stored in {"integers": image, "floats": image.astype(np.float32)}.items():
        seed_everything(0)
        batches.append(everything(folder_of(tmp_path / name, [MASK], [stored], "tif", rotation=45, backend=backend)))
    (found, labels), (expected, _) = batches
    assert (labels == 255).any() and torch.allclose(found, expected, atol=0.51)
