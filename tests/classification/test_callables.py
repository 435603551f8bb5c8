"""Users' own transforms and datasets."""

import os
import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from lightning.pytorch import LightningModule
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import FakeData, ImageFolder
from torchvision.transforms import v2

import datamodules
from datamodules.classification import IndexableDataModule
from datamodules.errors import ConfigError, DataError
from datamodules.imaging.labelled.photographs import Photographs
from tests.support import first_batches, quiet_trainer, same, smooth_picture, write_photographs

STATISTICS = (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)
TRANSFORMS = {
    "v1": v1.Compose([v1.RandomResizedCrop(16), v1.ToTensor(), v1.Normalize(*STATISTICS)]),
    "v2": v2.Compose([v2.RandomResizedCrop(16), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*STATISTICS)]),
    "albumentations": A.Compose([A.RandomResizedCrop((16, 16)), A.Normalize(*STATISTICS), ToTensorV2()]),
}


@pytest.fixture
def create(tmp_path):
    settings = {"data_dir": write_photographs(tmp_path / "data"), "cache_dir": tmp_path / "cache", "num_workers": 0}
    return lambda name="imagenet", **fields: datamodules.create(name, **settings | {"batch_size": 4} | fields)


def noise(picture):
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()), os.getpid() % 4096 / 4096]).view(1, 2, 2)


@pytest.mark.parametrize("library", TRANSFORMS)
def test_batches_do_not_depend_on_workers_and_evaluation_shares_the_normalisation(create, library):
    inline, forked = (create(transform=TRANSFORMS[library], num_workers=count).train_dataloader() for count in (0, 2))
    first = list(inline)
    assert first[0].image.shape == (4, 3, 16, 16)
    assert same(first, list(forked))
    assert not same(first, list(inline))
    expected = create(mean=STATISTICS[0], std=STATISTICS[1], image_size=16).val_dataset[0]
    assert same(create(transform=TRANSFORMS[library], image_size=16).val_dataset[0], expected)


def test_each_sample_is_seeded_and_the_callers_generators_are_left_alone(create):
    def draws(workers):
        return torch.cat(
            [batch.image for batch in create(transform=noise, num_workers=workers).train_dataloader()]
        ).flatten(1)

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, inline, forked = states(), draws(0), draws(1)
    assert states() == before
    assert len(inline[:, :3].unique()) == 36
    assert torch.equal(inline[:, :3], forked[:, :3])
    assert (inline[:, 3] != forked[:, 3]).all()


def test_8_bit_results_are_normalised_and_come_through_a_cache_that_they_cannot_change(create, monkeypatch):
    def invert(picture):
        return np.invert(np.array(picture.resize((8, 8), Image.Resampling.NEAREST)))

    module = create(val_transform=invert, mean=0, std=1 / 255, mixed_precision=True)
    cold = list(loader := module.val_dataloader())
    loader.close()
    assert cold[0].image.dtype == torch.float16
    assert np.array_equal(cold[0].image[1].permute(1, 2, 0), invert(smooth_picture(1, 45, 58)))
    monkeypatch.setattr(Photographs, "read", None)
    assert same(list(loader), cold)


def test_a_scale_that_evaluation_cannot_copy_is_refused(create):
    def crop(picture):
        return v1.ToTensor()(picture)[:, :8, :8]

    assert same(create(transform=crop).val_dataset[0], create(mean=0, std=1, image_size=8).val_dataset[0])
    with pytest.raises(ConfigError, match="Set val_transform too"):
        create(transform=lambda picture: crop(picture).sqrt() - 5).val_dataset[0]


@pytest.mark.parametrize("library", TRANSFORMS)
def test_evaluation_takes_the_size_of_the_transform_unless_one_is_set(create, library):
    own = TRANSFORMS[library]
    assert same(create(transform=own).val_dataset[0], create(transform=own, image_size=16).val_dataset[0])
    assert create(transform=own, image_size=224).val_dataset[0].image.shape == (3, 224, 224)
    assert create("simclr", transform=own).val_dataset[0].views[0].shape == (3, 16, 16)
    assert create(transform=own).found_settings() == {"image_size": 16}


def test_sizes_that_are_not_one_square(create):
    assert create(transform=v1.Resize((8, 12))).predict_dataset[0].image.shape == (3, 8, 12)
    crops = create("simclr", transform=lambda picture: [picture.resize((n, n)) for n in (4, 8)])
    assert crops.val_dataset[0].views[0].shape == (3, 8, 8)
    with pytest.raises(ConfigError, match="Set input_height or val_transform"):
        create("simclr", transform=v1.Resize((8, 12))).val_dataset[0]
    with pytest.raises(ConfigError, match="Set image_size or val_transform"):
        create(transform=v1.RandomHorizontalFlip()).val_dataset[0]


def test_an_augmentation_that_the_transform_would_drop_is_refused_unless_it_is_a_preset_s(create):
    own = TRANSFORMS["v1"]
    with pytest.raises(ConfigError, match="remove rotation, re_prob"):
        create(transform=own, rotation=10, re_prob=0.5).train_dataloader()
    (module := create(rotation=10)).transform = own
    with pytest.raises(ConfigError, match="remove rotation"):
        module.train_dataloader()
    assert len(create(transform=own, hflip_prob=0).train_dataloader())
    for name in ("imagenet_sota", "byol", "dino", "simclr_overhead"):
        assert len(create(name, transform=own).train_dataloader())


def test_results_of_several_sizes_are_named(create):
    with pytest.raises(ConfigError, match=r"for [ab]/0\d\d\.\w+ and .* a resize or a crop"):
        first_batches(create(transform=v2.RandomHorizontalFlip()).train_dataloader())


@pytest.mark.parametrize("name", ["imagenet", "simclr", "cityscapes"])
@pytest.mark.parametrize("field", ["transform", "val_transform", "target_transform"])
def test_dali_refuses_a_callable_by_name(name, field):
    with pytest.raises(ValueError, match=f"{field} is Python code"):
        datamodules.create(name, data_dir="demo", backend="dali", **{field: noise})


def test_target_transform_maps_labels_before_they_are_one_hot(create):
    module = create(target_transform={0: 2, 1: 0}.get, num_classes=3, one_hot=True, batch_size=12, image_size=8)
    assert next(iter(module.val_dataloader())).target.tolist() == [[0, 0, 1]] * 6 + [[1, 0, 0]] * 6


def test_each_view_is_a_call_unless_the_transform_makes_them_all(create):
    views, _ = create("simclr", transform=TRANSFORMS["v2"], copies=3).train_dataset[0]
    assert len(torch.stack(views).unique(dim=0)) == 3
    views, _ = create("simclr", transform=lambda picture: [picture.resize((n, n)) for n in (8, 4, 4)]).train_dataset[0]
    assert [view.shape[1] for view in views] == [8, 4, 4]


def mirror(picture, mask):
    return v2.functional.horizontal_flip(picture), mask.flip(-1)


@pytest.mark.parametrize(
    "transform",
    [
        v1.Compose(
            [v1.RandomCrop(24), v1.RandomApply([v1.RandomVerticalFlip(1)]), v1.Lambda(lambda p: p), v1.PILToTensor()]
        ),
        v2.Compose([v2.RandomCrop(24), v2.RandomHorizontalFlip()]),
        A.Compose([A.RandomCrop(24, 24), A.RandomRotate90()]),
        mirror,
    ],
)
def test_a_picture_and_its_mask_move_together(tmp_path, transform):
    for number in range(4):
        mask = np.random.default_rng(number).integers(0, 3, (40, 48), np.uint8)
        for path, values in (("leftImg8bit", np.dstack([mask] * 3)), ("gtFine_labelIds", np.uint8([7, 8, 11])[mask])):
            (folder := tmp_path / path.partition("_")[0] / "train" / "a").mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(folder / f"{number}_{path}.png")
    fields = {"crop_shape": (32, 32), "scale_range": None, "batch_size": 4, "num_workers": 0, "with_index": True}
    module = datamodules.create(
        "cityscapes", data_dir=tmp_path, transform=transform, target_transform=lambda m: m + 1, **fields
    )
    image, target, _ = next(iter(module.train_dataloader()))
    assert target.dtype == torch.int64
    assert target.shape == ((4, 32, 32) if transform is mirror else (4, 24, 24))
    assert torch.equal(((image[:, 0] + 1) * 127.5).round().long() + 1, target)


def test_every_form_of_indexable_gives_the_same_batch(backend):
    grey, labels = np.random.default_rng(0).integers(0, 256, (6, 9, 7), np.uint8), [0, 1, 2] * 2
    planar = torch.from_numpy(grey)[:, None].expand(-1, 3, -1, -1)
    forms = [
        (grey, np.array(labels)),
        (np.stack([grey] * 3, axis=3), labels),
        (planar.numpy(), labels),
        torch.utils.data.TensorDataset(planar / 255, torch.tensor(labels)),
        list(zip(map(Image.fromarray, grey), labels, strict=True)),
    ]
    modules = [IndexableDataModule(train=form, batch_size=3, image_size=8, backend=backend) for form in forms]
    first, *others = (list(module.train_dataloader()) for module in modules)
    assert all(same(first, other) for other in others)
    assert (modules[0].num_classes, modules[0].source("val").labels.tolist().count(2)) == (3, 1)


def test_a_torchvision_dataset_gives_what_its_folder_does(create):
    folder = create(image_size=16)
    module = IndexableDataModule(
        train=ImageFolder(folder.data_dir / "train"), val_fraction=0, image_size=16, batch_size=4
    )
    assert module.class_names == ["a", "b"]
    for ours, theirs in zip(module.train_dataloader(), folder.train_dataloader(), strict=True):
        assert torch.equal(ours.target, theirs.target)
        assert torch.allclose(ours.image, theirs.image, atol=0.1)


def test_normalised_pictures_and_odd_targets_are_refused():
    normalised = FakeData(2, (3, 8, 8), transform=TRANSFORMS["v1"])
    with pytest.raises(DataError, match=r"sample 0.*unnormalised"):
        IndexableDataModule(train=normalised, val=normalised, allow_overlap=True).val_dataset[0]
    with pytest.raises(ValueError, match="sample 1 has the target 'cat'"):
        IndexableDataModule(train=(np.zeros((2, 4, 4)), [0, "cat"]))


def test_evaluation_under_a_transform_leaves_out_what_it_cannot_read_and_predictions_keep_their_names(create, tmp_path):
    class Corner(LightningModule):
        def predict_step(self, batch):
            image, _ = batch
            return image[:, :2, 0, 0] / 255

    module = create(val_transform=v1.CenterCrop(1), on_error="skip", batch_size=2, mean=0, std=1 / 255)
    files = sorted((module.data_dir / "val").glob("*/*"))
    for path in files[1:4]:
        path.write_bytes(b"damaged")
    quiet_trainer(callbacks=[module.prediction_writer(tmp_path)]).predict(Corner(), module)
    rows = [line.split(",") for line in (tmp_path / "predictions.csv").read_text().splitlines()[1:]]
    assert len(rows) == 9
    for name, _, _, score in rows:
        centre = v1.CenterCrop(1)(Image.open(module.data_dir / "val" / name)).getpixel((0, 0))
        assert float(score) == pytest.approx(1 / (1 + np.exp(-abs(centre[0] - centre[1]) / 255)), abs=0.003)


def test_a_std_that_would_make_pixels_infinite_is_refused(create):
    with pytest.raises(ConfigError, match="infinite"):
        next(iter(create(std=1e-45).train_dataloader()))
