"""A user's NIfTI and .npy volumes."""

import shutil
import tracemalloc

import nibabel
import numpy as np
import pytest
import torch

import datamodules
from datamodules.errors import ConfigError, DataError
from datamodules.models.unet import UNet
from tests.segmentation.helpers import everything, module, names, noise
from tests.segmentation.test_training import predict
from tests.support import quiet_trainer, same

AFFINE = np.array([[1.0, 0, 0, -7], [0, 2, 0, 3], [0, 0, 3, 11], [0, 0, 0, 1]])
LABELS = noise(10, 8, 6, top=3)  # Right, anterior, superior.


def write(path, array, axes="RAS", affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        return np.save(path, array)
    turn = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("RAS", axes)))
    nibabel.save(nibabel.Nifti1Image(array, affine).as_reoriented(turn), path)


def folder(root, image, mask, ending=".nii.gz", axes=("RAS", "RAS"), **settings):
    write(root / f"data/images/a{ending}", image, axes[0])
    write(root / f"data/masks/a{ending}", mask, axes[1])
    return module("volume_folder", root / "data", val_data_dir=root / "data", allow_overlap=True, **settings)


@pytest.mark.parametrize(
    ("ending", "axes"), [(".nii.gz", ("LPS", "RAS")), (".nii", ("SLA", "PIR")), (".nii", ("RAS", "ILP"))]
)
def test_image_and_mask_get_one_orientation_and_predictions_the_files_own(tmp_path, backend, ending, axes):
    dm = folder(tmp_path, LABELS.astype(">i2") + 300, LABELS.astype(np.float32), ending, axes, backend=backend)
    image, target = everything(dm)
    assert np.array_equal(target[0], LABELS.T) and np.array_equal(image[0, 0] - 300, LABELS.T)
    dm.crop_shape, dm.patch_overlap = (4, 4, 4), 0.5
    predict(dm, tmp_path / "out")
    result, original = (nibabel.load(tmp_path / f"{part}/a{ending}") for part in ("out", "data/images"))
    assert np.array_equal(result.affine, original.affine) and result.get_data_dtype().name == "uint8"
    assert np.array_equal(result.dataobj, original.get_fdata() - 300)


def test_a_mask_that_lies_elsewhere_is_refused_unless_headers_are_overruled(tmp_path):
    dm = folder(tmp_path, LABELS, LABELS, axes=("LPS", "LPS"))
    write(tmp_path / "data/masks/a.nii.gz", LABELS[::-1, ::-1], affine=np.eye(4))
    with pytest.raises(DataError, match=r"mm from .*mask_headers=false"):
        everything(dm)
    dm.mask_headers = False
    assert np.array_equal(everything(dm)[1][0], LABELS.T)


def test_spacing_resamples_as_torch_does(tmp_path):
    values = noise(10, 8, 6, top=1000, dtype=np.int16)
    dm = folder(tmp_path, values, LABELS, ".nii", spacing=(1.5, 1, 2))
    image, target = everything(dm)
    stored = [torch.tensor(array.T.astype(np.float32))[None, None] for array in (values, LABELS)]
    assert torch.allclose(image, torch.nn.functional.interpolate(stored[0], (12, 16, 5), mode="trilinear"), atol=0.01)
    assert torch.equal(target, torch.nn.functional.interpolate(stored[1], (12, 16, 5), mode="nearest-exact")[0].long())
    predict(dm, tmp_path / "out")
    assert nibabel.load(tmp_path / "out/a.nii").shape == LABELS.shape
    with pytest.raises(ConfigError, match="has none"):
        folder(tmp_path / "npy", values, LABELS, ".npy", spacing=1).setup()


@pytest.mark.parametrize("scaled", [False, True])
def test_a_window_applies_to_true_intensities(tmp_path, backend, scaled):
    values = noise(10, 8, 6, top=2000, dtype=np.int16) - 1000
    dm = folder(
        tmp_path, values, LABELS, intensity_window=(-200, 300), normalize_data_method="standard_score", backend=backend
    )
    if scaled:
        (stored := nibabel.Nifti1Image((values + 1024) * 2, AFFINE)).header.set_slope_inter(0.5, -1024)
        nibabel.save(stored, tmp_path / "data/images/a.nii.gz")
    assert np.allclose(everything(dm)[0][0, 0], (values.T.clip(-200, 300) + 200) / 500, atol=1e-6)


@pytest.mark.parametrize(("ending", "order"), [(".npy", (0, 1, 2, 3)), (".npy", (1, 2, 3, 0)), (".nii", (3, 2, 1, 0))])
def test_channels_come_first_in_a_batch(tmp_path, ending, order):
    channels = np.stack([LABELS, LABELS + 5])
    image, target = everything(
        folder(tmp_path, channels.transpose(order), LABELS.T if ending == ".nii" else LABELS, ending)
    )
    assert np.array_equal(image[0], channels) and np.array_equal(target[0], LABELS)


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
def test_patches_are_the_same_from_the_file_and_from_the_cache(tmp_path, ending):
    settings = {
        "spacing": 0.9,
        "crop_shape": (7, 30, 5),
        "foreground_prob": 0.5,
        "augment_data": "mirror",
        "batch_size": 2,
    }
    dm = folder(
        tmp_path, LABELS * 50, LABELS, ending, ("SLA", "RAS"), normalize_data_method="standard_score", **settings
    )
    passes = []
    for dm.use_worker_cache in (False, True, True):
        (loader := dm.train_dataloader()).set_epoch(0)
        passes.append([torch.cat(parts) for parts in zip(*loader, strict=True)])
        dm.teardown()
    assert same(passes[0], passes[1]) and same(passes[0], passes[2])
    image, target = passes[0]
    assert image[:, 0][target == 2].mean() > 0.5 and image[:, 0][target == 0].mean() < -0.5


def test_foreground_prob_finds_a_small_lesion(tmp_path, backend):
    mask = np.zeros((40, 40, 40), np.uint8)
    mask[31, 2, 17] = 1
    settings = {"crop_shape": (6, 6, 6), "patches_per_image": 100, "batch_size": 50, "backend": backend}
    for chance, least, most in ((1, 100, 100), (0.5, 35, 65), (0, 0, 3)):
        image, target = everything(folder(tmp_path, mask, mask, ".npy", foreground_prob=chance, **settings))
        assert least <= target.sum() <= most and np.array_equal(image[:, 0], target)


def test_an_uncached_patch_reads_only_itself(tmp_path):
    volume = noise(128, 128, 128, top=2)
    settings = {"crop_shape": (8, 8, 8), "num_workers": 0, "use_worker_cache": False, "intensity_window": (0, 1)}
    batches = iter(folder(tmp_path, volume, volume, ".nii", **settings).train_dataloader())
    next(batches)
    tracemalloc.start()
    image, target = next(batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < volume.nbytes / 20 and np.array_equal(image[:, 0], target)


def test_the_decathlons_layout_and_a_label_map(tmp_path):
    for path in ("imagesTr/a_0000", "labelsTr/a", "imagesTs/b_0000"):
        write(tmp_path / f"{path}.nii.gz", LABELS * 2)
    (tmp_path / "imagesTr/._a_0000.nii.gz").write_bytes(b"resource fork")
    folders = {"images_dir": "imagesTr", "masks_dir": "labelsTr", "image_suffix": "_0000"}
    dm = module("volume_folder", tmp_path, label_map={0: 0, 2: 1, 4: 2}, val_fraction=0, **folders)
    assert np.array_equal(everything(dm)[1][0], LABELS.T) and names(dm, "predict") == ["b_0000.nii.gz"]
    assert dm.model_arguments() | {"num_classes": 3, "in_channels": 1, "dims": 3} == dm.model_arguments()


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (LABELS, LABELS[1:], "but its mask"),
        (LABELS, LABELS / 4, "not a whole number"),
        (LABELS[0], LABELS[0], "its shape is"),
        (LABELS, np.stack([LABELS] * 2), "2 channels"),
        (LABELS.astype(object), LABELS, "real numbers"),
    ],
)
def test_faulty_volumes_name_the_cause(tmp_path, image, mask, message):
    with pytest.raises(DataError, match=message):
        everything(folder(tmp_path, image, mask, ".npy"))


@pytest.mark.parametrize("ending", [".npy", ".nii", ".nii.gz"])
def test_a_truncated_volume_is_an_error(tmp_path, ending):
    dm = folder(tmp_path, noise(10, 8, 6), LABELS, ending)
    (path := tmp_path / f"data/images/a{ending}").write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"Cannot read .*images/a"):
        everything(dm)


def test_the_unet_learns_the_demo():
    torch.manual_seed(0)
    dm = datamodules.create("volume_folder", data_dir="demo", foreground_prob=0.5, patch_overlap=0.25)
    model = UNet(**dm.model_arguments(), depth=2, lr=0.02)
    quiet_trainer(max_steps=40, limit_val_batches=0).fit(model, dm)
    assert quiet_trainer().validate(model, dm, verbose=False)[0]["val/miou"] > 0.6


@pytest.mark.parametrize("ending", [".npy", ".nii.gz"])
def test_volumes_are_read_from_an_archive(tmp_path, ending):
    expected = everything(folder(tmp_path, LABELS + 1, LABELS, ending))
    archive = shutil.make_archive(tmp_path / "scans", "zip", tmp_path / "data")
    assert same(everything(module("volume_folder", archive, val_fraction=0)), expected)


@pytest.mark.parametrize(("ending", "part"), [(".nii.gz", "images"), (".nii", "masks"), (".npy", "images")])
@pytest.mark.parametrize("cached", [True, False])
def test_a_rewritten_volume_is_an_error_until_the_next_setup(tmp_path, ending, part, cached):
    dm = folder(tmp_path, LABELS, LABELS, ending, use_worker_cache=cached, crop_shape=(4, 4, 4))
    dm.setup("fit")
    (path := tmp_path / f"data/{part}/a{ending}").chmod(0o600)
    assert everything(dm)[part == "masks"].any()
    write(path, LABELS * 0)
    with pytest.raises(DataError, match=rf"{part}/a{ending} has (changed|become shorter)"):
        everything(dm)
    dm.setup("fit")
    assert not everything(dm)[part == "masks"].any()


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
@pytest.mark.parametrize("cached", [True, False])
def test_voxels_without_data_are_filled_void_and_not_in_the_statistics(tmp_path, backend, ending, cached):
    stored, gaps = noise(10, 8, 6, dtype=np.float32), noise(10, 8, 6, top=4, seed=1) == 0
    stored[gaps] = np.nan
    dm = folder(tmp_path, stored, LABELS, ending, backend=backend, use_worker_cache=cached)
    image, target = everything(dm)
    assert np.array_equal(image[0, 0], np.nan_to_num(stored).T)
    assert np.array_equal(target[0], np.where(gaps, 255, LABELS).T)
    assert dm.pixel_counts().tolist() == np.bincount(LABELS[~gaps]).tolist()
    dm.normalize_data_method = "standard_score"
    expected = (np.nan_to_num(stored) - np.nanmean(stored)) / np.nanstd(stored, ddof=1)
    np.testing.assert_allclose(everything(dm)[0][0, 0], expected.T, atol=1e-4)
    dm.loss, dm.label_map = "bce", {0: 0, 1: 1, 2: 1}
    with pytest.raises(DataError, match=r"images/a\.nii.* has NaN.*cannot mark void"):
        everything(dm)
