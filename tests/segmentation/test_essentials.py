"""Void, rotation, rare classes, overlapping patches, padding, and mapping predictions back."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import datamodules
from datamodules.errors import ConfigError, DataError
from datamodules.models.unet import UNet
from tests.segmentation.helpers import everything, folder_of, noise
from tests.segmentation.test_training import Reads, predict
from tests.support import quiet_trainer, same


def both_splits(root, masks, images=None, **settings):
    return folder_of(root, masks, images, val_data_dir=root / "data", allow_overlap=True, **settings)


def blocks(rows, columns, side, top=3):
    return noise(rows, columns, top=top).repeat(side, 0).repeat(side, 1)


@pytest.mark.parametrize(
    ("ignore_index", "stored", "classes", "expected"),
    [
        (3, [0, 1, 2, 3], 3, [0, 1, 2, 3, 3]),
        (0, [0, 1, 2, 255], 3, [0, 1, 2, 0, 0]),
        (-100, [0, 1, 2, 255], 3, [0, 1, 2, -100, -100]),
        (128, [0, 255, 128, 0], 2, [0, 1, 128, 0, 128]),
    ],
)
def test_ignore_index_marks_its_own_label_void_and_padding(tmp_path, backend, ignore_index, stored, classes, expected):
    dm = both_splits(
        tmp_path, [np.array([stored], np.uint8)], ignore_index=ignore_index, crop_shape=(1, 5), backend=backend
    )
    assert (dm.num_classes, dm.ignore_index) == (classes, ignore_index)
    image, target = everything(dm, "val")
    assert target.tolist() == [[expected]]
    counts = [expected.count(label) * (label != ignore_index) for label in range(classes)]
    assert dm.pixel_counts().tolist() == dm.label_counts((image, target)).tolist() == counts
    dm.loss, dm.crop_shape = "multilabel_bce", None
    assert everything(dm)[1].sum((0, 2, 3)).tolist() == counts


def test_an_ignore_index_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(DataError, match="leave no foreground"):
        folder_of(tmp_path, [np.array([[0, 255]], np.uint8)], ignore_index=255).setup()
    with pytest.raises(ConfigError, match="cannot mark void"):
        folder_of(tmp_path, [], ignore_index=2, loss="bce")


@pytest.mark.parametrize("ignore_index", [None, -100, 0])
def test_show_tells_void_from_any_class_even_on_white(tmp_path, ignore_index):
    mask = np.array([[0, 1, 255]], np.uint8).repeat(24, 0).repeat(8, 1)
    figure = folder_of(
        tmp_path, [mask], [np.full((24, 24, 3), 255, np.uint8)], ignore_index=ignore_index, num_classes=2
    ).show()
    overlay = figure.axes[1].images[0].get_array()
    striped = [np.ptp(overlay[:, at : at + 8, 0]) > 0.5 for at in (0, 8, 16)]
    assert striped == [ignore_index == 0, False, True]
    assert figure.legends[0].get_texts()[-1].get_text() == "not scored"


def test_rotation_turns_masks_with_their_pictures(tmp_path, backend):
    masks = [blocks(4, 6, 10)] * 8
    dm = folder_of(tmp_path, masks, [mask * 100 for mask in masks], rotation=40, backend=backend)
    image, target = everything(dm)
    scored = target != 255
    assert set(target.unique().tolist()) == {0, 1, 2, 255} and 0.7 < scored.float().mean() < 0.97
    assert ((image[:, 0] / 100).round() == target)[scored].float().mean() > 0.93
    assert (target.numpy() == masks[0]).mean() < 0.7


@pytest.mark.parametrize("more", [{}, {"scale_range": (1, 2), "rotation": 30}, {"transform": v2.Identity()}])
def test_foreground_prob_finds_each_class_however_small(tmp_path, more):
    mask = np.zeros((200, 200), np.uint8)
    mask[:40, :40], mask[150:152, 120:122], mask[100:, :50] = 1, 2, 255
    settings = {"crop_shape": (16, 16), "patches_per_image": 200, "batch_size": 100} | more
    for chance, least, most in ((1, 0.4, 0.6), (0.5, 0.17, 0.35), (0, 0, 0.04)):
        target = everything(folder_of(tmp_path, [mask], foreground_prob=chance, **settings))[1].flatten(1)
        assert least <= (target == 2).any(1).float().mean() <= most
        assert chance < 1 or ((target == 1) | (target == 2)).any(1).all()


@pytest.mark.dali
def test_the_backends_choose_the_same_foreground():
    settings = {
        "data_dir": "demo",
        "crop_shape": (12, 12),
        "foreground_prob": 0.7,
        "rotation": 20,
        "pad_to_multiple": 8,
    }
    host, dali = (
        next(iter(datamodules.create("mask_folder", backend=b, **settings).train_dataloader()))
        for b in ("torch", "dali")
    )
    assert same(host[1], dali[1]) and (host[0] - dali[0]).abs().mean() < 0.01


@pytest.mark.parametrize("overlap", [0.25, 0.75, 3])
def test_overlapping_patches_score_each_pixel_once_and_stitch_exactly(tmp_path, backend, overlap):
    masks = [noise(*shape, top=3) for shape in ((37, 50), (16, 12), (5, 13))]
    dm = both_splits(
        tmp_path, masks, masks, crop_shape=(16, 12), patch_overlap=overlap, with_index=True, backend=backend
    )
    image, target, index = everything(dm, "val")
    assert len(index) > 18 and (target != 255).sum() == sum(mask.size for mask in masks)
    for patches in (target, image[:, 0]):
        for (_, whole), mask in zip(dm.stitcher().add(index, patches), masks, strict=True):
            assert np.allclose(whole, mask, atol=1e-5)


def test_blending_leaves_no_seam(tmp_path):
    dm = both_splits(tmp_path, [noise(64, 64, top=2)], crop_shape=(32, 32), patch_overlap=0.5)
    steps = (torch.arange(9.0) % 2).view(9, 1, 1, 1).expand(9, 1, 32, 32)
    ((_, whole),) = dm.stitcher().add(range(9), steps)
    assert whole.max() - whole.min() > 0.99 and max(whole.diff(dim=axis).abs().max() for axis in (1, 2)) < 0.11


class WrongAtTheEdges(Reads):
    def predict_step(self, batch):
        logits = super().predict_step(batch)
        logits[..., -1, :] = 1 - logits[..., -1, :]
        return logits


@pytest.mark.parametrize("options", [{}, {"devices": 2, "strategy": "ddp_fork"}])
def test_overlaps_mend_the_edges_of_predicted_patches(tmp_path, options):
    mask = noise(45, 30, top=2)
    model = WrongAtTheEdges(2, logits=True)
    model.weight = torch.nn.Parameter(torch.zeros(1))
    predict(
        folder_of(tmp_path, [mask], [mask], crop_shape=(16, 16), patch_overlap=0.5), tmp_path / "out", model, **options
    )
    assert np.array_equal(Image.open(tmp_path / "out/0.png"), mask)


def test_padding_is_void_and_is_cut_from_predictions(tmp_path, backend):
    masks = [noise(*shape, top=3) for shape in ((13, 30), (15, 27))]
    dm = both_splits(tmp_path, masks, masks, pad_to_multiple=8, backend=backend)
    for split in ("train", "val"):
        for target, mask in zip(everything(dm, split)[1], masks, strict=True):
            padding = [(0, 16 - mask.shape[0]), (0, 32 - mask.shape[1])]
            assert np.array_equal(target, np.pad(mask, padding, constant_values=255))
    predict(dm, tmp_path / "out")
    assert all(np.array_equal(Image.open(tmp_path / f"out/{at}.png"), mask) for at, mask in enumerate(masks))
    dm.normalize_data_method = "standard_score"
    assert everything(dm, "val")[0][0, :, :13, :30].std() == pytest.approx(1)
    dm.loss = "multilabel_bce"
    with pytest.raises(ConfigError, match="cannot mark padding"):
        dm.setup()


def letterbox():
    import albumentations as A

    return A.Compose([A.LongestMaxSize(32, interpolation=0), A.PadIfNeeded(32, 32)])


@pytest.mark.parametrize(
    ("make", "more"),
    [
        (lambda: v2.Resize((16, 48), v2.InterpolationMode.NEAREST_EXACT), {}),
        (lambda: v2.Resize((8, 12), v2.InterpolationMode.NEAREST_EXACT), {"pad_to_multiple": 16}),
        (lambda: v2.Resize(32, v2.InterpolationMode.NEAREST_EXACT), {"crop_shape": (16, 16), "patch_overlap": 0.5}),
        (lambda: v2.Pad((3, 1, 0, 2)), {}),
        (letterbox, {}),
    ],
)
def test_predictions_are_mapped_back_through_val_transform(tmp_path, make, more):
    mask = blocks(4, 8, 8, top=2)[:, : 64 if make is letterbox else 48]
    dm = folder_of(tmp_path, [mask], [mask], val_transform=make(), num_workers=0, **more)
    dm.setup("fit")
    predict(dm, tmp_path / "out", Reads(2, logits=True))
    assert np.array_equal(Image.open(tmp_path / "out/0.png"), mask)


@pytest.mark.parametrize(
    "transform", [v2.CenterCrop(16), v2.RandomHorizontalFlip(), v2.Compose([v2.Resize(32), v2.CenterCrop(32)])]
)
def test_a_val_transform_that_cannot_be_undone_is_refused_before_training(tmp_path, transform):
    with pytest.raises(ConfigError, match="could not be mapped back"):
        folder_of(tmp_path, [blocks(4, 6, 8)], val_transform=transform).setup("fit")


@pytest.mark.parametrize("field", [{"foreground_prob": 0.5}, {"patch_overlap": 0.5}])
def test_settings_for_patches_need_patches(field):
    with pytest.raises(ConfigError, match="crop_shape"):
        datamodules.create("mask_folder", data_dir="demo", **field)


def test_the_unet_logs_each_classes_iou(tmp_path):
    class Fixed(UNet):
        def forward(self, image):
            return torch.nn.functional.one_hot(image[:, 0].long(), 4).movedim(-1, 1).float()

    predicted, mask = np.array([[0, 1, 1, 2, 2]], np.uint8), np.array([[0, 0, 1, 2, 4]], np.uint8)
    dm = both_splits(tmp_path, [mask], [predicted], class_names=["sky", "road", "car", "bus"], ignore_index=4)
    (scores,) = quiet_trainer().validate(Fixed(**dm.model_arguments()), dm, verbose=False)
    each = {name: score for name, score in scores.items() if "/iou/" in name}
    assert each == {"val/iou/sky": 0.5, "val/iou/road": 0.5, "val/iou/car": 1}
    assert scores["val/miou"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("hdf5_segmentation", {"patch_grid": True}),
        ("mask_folder", {"patches_per_image": 2}),
        ("severstal", {"max_image_shape": (8, 8)}),
        ("volume_folder", {"patches_per_image": 2, "crop_shape": None}),
        ("mask_folder", {"mask_suffix": "_mask", "annotations": "."}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(name, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        datamodules.create(name, data_dir="demo", **settings)
