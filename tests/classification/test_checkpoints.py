"""A checkpoint knows its classes and its preprocessing, whichever Trainer saved it."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from lightning.pytorch import LightningModule
from PIL import Image
from torchvision import transforms as T
from tqdm import tqdm

import datamodules
from datamodules.classification import ImageFolderDataModule, IndexableDataModule
from datamodules.errors import ConfigError
from datamodules.models.classifier import Classifier
from datamodules.models.weights import init_from
from tests.support import SaveEverywhere, quiet_trainer, smooth_picture

HOOKS = ("on_train_batch_end", "on_train_epoch_end")


class Echo(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.trained = torch.nn.Parameter(torch.zeros(1)), [], []

    def training_step(self, batch):
        return self.weight.sum()

    def validation_step(self, batch):
        self.seen.append(batch)

    def predict_step(self, batch):
        return batch[0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def write(folder, classes="abc"):
    for split in ("train", "val"):
        for name in classes:
            (folder / split / name).mkdir(parents=True)
            for number, ending in enumerate(("jpg", "png")):
                smooth_picture(ord(name) + number, 70 + 40 * number, 90).save(
                    folder / split / name / f"{number}.{ending}"
                )
    return folder


def fit(module, model=None, path="run.ckpt", **options):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model or Echo(), module)
    trainer.save_checkpoint(path, **{"weights_only": False} | options)
    return path


def folder(name="image_folder", **fields):
    return datamodules.create(name, **{"batch_size": 2, "num_workers": 0} | fields)


def validated(module, path):
    quiet_trainer().validate(model := Echo(), module, ckpt_path=path, verbose=False)
    return [torch.cat(parts) for parts in zip(*model.seen, strict=True)]


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data")


@pytest.mark.parametrize("weights_only", [False, True])
def test_new_images_are_predicted_as_validation_was_without_the_training_data(data, tmp_path, weights_only):
    trained = folder(data_dir=data, image_size=40, mean=0.3, interpolation="bicubic")
    path, expected = fit(trained, weights_only=weights_only), torch.stack([each.image for each in trained.val_dataset])
    new = shutil.move(data / "val", tmp_path / "new")
    shutil.rmtree(data)
    modules = [folder(predict_dir=new), folder("table", predict_dir=new), folder(data_dir=data, predict_dir=new)]
    for module in (*modules, ImageFolderDataModule.load_from_checkpoint(path, predict_dir=new)):
        assert torch.equal(torch.cat(quiet_trainer().predict(Echo(), module, ckpt_path=path)), expected)
        assert module.class_names == ["a", "b", "c"]


def test_a_size_that_the_user_sets_wins_even_if_it_is_the_default(data, caplog):
    path = fit(folder(data_dir=data, image_size=40))
    assert validated(folder(data_dir=data, image_size=224), path)[0].shape[-1] == 224
    assert "image_size is 224 and was 40" in caplog.text
    assert validated(ImageFolderDataModule.load_from_checkpoint(path, image_size=224), path)[0].shape[-1] == 224


def test_some_of_its_classes_keep_their_numbers_and_others_are_refused(data, tmp_path):
    path = fit(folder(data_dir=data, image_size=16, classes=["c", "b", "a"]))
    module = folder(data_dir=write(tmp_path / "some", "ab"))
    assert validated(module, path)[1].tolist() == [2, 2, 1, 1] and module.num_classes == 3
    other = write(tmp_path / "other", "axy")
    with pytest.raises(ConfigError, match=r"3 classes \(c, b, a\), and this data has others \(x, y\)"):
        validated(folder(data_dir=other), path)
    with pytest.raises(ConfigError, match="has others"):
        quiet_trainer(max_steps=2).fit(Echo(), folder(data_dir=other), ckpt_path=path)
    fit(module, path="new.ckpt")  # A new run owes the old one nothing.
    assert datamodules.load_preprocessing("new.ckpt").class_names == ["a", "b"]


def test_a_loaded_reference_model_brings_its_record(data):
    path = fit(folder(data_dir=data, image_size=32), Classifier(3))
    quiet_trainer().predict(Classifier.load_from_checkpoint(path), module := folder(data_dir=data))
    assert module.image_size == 32


def test_a_bare_loader_that_does_not_match_is_refused(data):
    path = fit(folder(data_dir=data, image_size=40).train_dataloader())
    with pytest.raises(ConfigError, match="image_size is 224 and was 40"):
        validated(folder(data_dir=data).val_dataloader(), path)
    assert len(validated(folder(data_dir=data, image_size=40).val_dataloader(), path)[0]) == 6


def test_transforms_must_be_given_again(data):
    own = T.Compose([T.Resize((20, 20)), T.ToTensor()])
    path = fit(trained := folder(data_dir=data, transform=own, val_transform=own))
    for use in (ImageFolderDataModule.load_from_checkpoint, datamodules.load_preprocessing):
        with pytest.raises(ConfigError, match="val_transform"):
            use(path)
    with pytest.raises(ConfigError, match="val_transform"):
        validated(folder(data_dir=data), path)
    with pytest.raises(ConfigError, match="own transform,"):
        ImageFolderDataModule.load_from_checkpoint(path, val_transform=own)
    assert ImageFolderDataModule.load_from_checkpoint(path, transform=None, val_transform=own).val_transform is own
    assert torch.equal(datamodules.load_preprocessing(path, own)(data / "val/a/0.jpg"), trained.val_dataset[0].image)


@pytest.mark.parametrize(
    ("name", "fields", "resize"),
    [
        ("image_folder", {"image_size": 160}, 176),
        ("image_folder", {"image_size": 40, "val_crop": 0.95, "interpolation": "bicubic", "std": 0.5}, 42),
        ("image_folder", {"image_size": 40, "noaugment": True}, [40, 40]),
        ("image_folder", {"schedule": [{"start": 0, "image_size": 32}]}, 32),
        ("image_folder", {"transforms": [{"name": "random_resized_crop", "size": 48}, {"name": "to_tensor"}]}, 48),
        (
            "image_folder",
            {"image_size": 32, "transform": T.Compose([T.CenterCrop(32), T.ToTensor(), T.Normalize(0.4, 0.3)])},
            32,
        ),
        ("simclr", {"input_height": 35}, 40),
    ],
)
def test_load_preprocessing_gives_validation_s_tensor_and_a_config_for_torchvision(data, name, fields, resize):
    preprocess = datamodules.load_preprocessing(fit(module := folder(name, data_dir=data, **fields)))
    config = json.loads(json.dumps(preprocess.config))
    assert preprocess.class_names == ["a", "b", "c"] and config["resize"] == resize
    steps = [T.Resize(config["resize"], T.InterpolationMode(config["interpolation"]))]
    steps += [T.CenterCrop(config["crop"])] if config["crop"] else []
    rebuilt = T.Compose([*steps, T.ToTensor(), T.Normalize(config["mean"], config["std"])])
    for index in range(2):
        path, expected = data / "val" / module.val_dataset.name(index), module.val_dataset[index][0]
        expected = expected[0] if name == "simclr" else expected
        assert all(
            torch.equal(preprocess(each), expected) for each in (path, Image.open(path), Image.open(path).copy())
        )
        assert (rebuilt(Image.open(path)) - expected).abs().mean() * min(config["std"]) * 255 < 0.5


def test_a_checkpoint_keeps_the_size_that_evaluation_took_from_a_transform(data):
    own, larger = (T.Compose([T.RandomResizedCrop(side), T.ToTensor()]) for side in (20, 28))
    path = fit(folder(data_dir=data, transform=own))
    assert datamodules.load_preprocessing(path)(data / "val/a/0.jpg").shape == (3, 20, 20)
    for module in (folder(data_dir=data), folder(data_dir=data, transform=own)):
        assert validated(module, path)[0].shape[-1] == 20
    assert validated(folder(data_dir=data, transform=own).val_dataloader(), path)[0].shape[-1] == 20
    new = folder(predict_dir=data / "val/a", transform=own)
    assert quiet_trainer().predict(Echo(), new, ckpt_path=path)[0].shape[-1] == 20

    def resumed_size(path):
        quiet_trainer(max_epochs=2).fit(model := Echo(), folder(data_dir=data, transform=larger), ckpt_path=path)
        return model.seen[-1][0].shape[-1]

    assert resumed_size(path) == resumed_size(fit(folder(data_dir=data, image_size=40), path="recipe.ckpt")) == 28
    assert resumed_size(fit(folder(data_dir=data, transform=own, image_size=40), path="chosen.ckpt")) == 40
    assert validated(folder(data_dir=data, transform=own), "recipe.ckpt")[0].shape[-1] == 40


@pytest.mark.parametrize(
    "fields",
    [
        {"transform": T.Compose([T.RandomResizedCrop(32), T.ToTensor(), T.Normalize(0.4, 0.3)])},
        {"transforms": [{"name": "random_resized_crop", "size": 32}, {"name": "normalize", "mean": 0.4, "std": 0.3}]},
        {"noaugment": True, "image_size": 32},
    ],
)
def test_init_from_gives_the_scale_and_size_that_took_the_place_of_the_fields(data, fields):
    path = fit(folder(data_dir=data, **fields), model := Classifier(3))
    init_from(model, path)
    old, new = (datamodules.load_preprocessing(each).config for each in (path, fit(folder(data_dir=data), model, "2")))
    assert (new["mean"], new["std"], new["crop"]) == (old["mean"], old["std"], [32, 32])


def test_deep_images_keep_their_bands_and_range(tmp_path):
    for number, name in enumerate(("train/a", "train/b", "val/a")):
        (tmp_path / name).mkdir(parents=True)
        pixels = np.random.default_rng(number).integers(0, 200 if "val" in name else 4000, (24, 24, 5), np.uint16)
        tifffile.imwrite(tmp_path / name / "0.tif", pixels, planarconfig="contig", photometric="minisblack")
    preprocess = datamodules.load_preprocessing(fit(module := folder(data_dir=tmp_path, image_size=16, bands=[4, 1])))
    assert preprocess.config["max_value"] == 4095 and "other_steps" not in preprocess.config
    assert torch.equal(preprocess(tmp_path / "val/a/0.tif"), module.val_dataset[0].image)


def test_arrays_can_be_preprocessed_too():
    images = np.random.default_rng(0).random((4, 6, 20, 24), np.float32)
    module = IndexableDataModule(train=(images, [0, 1] * 2), val=(images[:1], [0]), image_size=16, batch_size=2)
    assert torch.equal(datamodules.load_preprocessing(fit(module))(images[0]), module.val_dataset[0].image)


@pytest.mark.parametrize(
    "fields", [{"intensity_window": (-50, 200), "patch_overlap": 4}, {"slices": True, "crop_shape": None}]
)
def test_a_volume_is_preprocessed_whole(fields):
    preprocess = datamodules.load_preprocessing(fit(module := folder("volume_folder", data_dir="demo", **fields)))
    volume, sample = preprocess(module.records("val").locations[0]), module.val_dataset[0].image
    assert volume.shape[2:] == (36, 40) and preprocess.config["standardize"] == ("slices" in fields)
    assert torch.equal(volume[:, 0] if "slices" in fields else volume[:, :16, :24, :24], sample)


def test_a_checkpoint_has_the_size_of_its_own_stage(data, tmp_path):
    schedule = [{"start": epoch, "image_size": size} for epoch, size in enumerate((16, 24, 32))]
    module, saver = folder(data_dir=data, schedule=schedule, batch_size=3), SaveEverywhere(tmp_path, *HOOKS)
    (trainer := quiet_trainer(max_epochs=2, callbacks=[saver])).fit(Echo(), module)
    trainer.save_checkpoint("end.ckpt")
    paths = [*(path for path, _ in saver.saved), "end.ckpt"]
    assert [datamodules.load_preprocessing(path).config["crop"][0] for path in paths] == [16] * 3 + [24] * 4
    images = validated(module := folder(data_dir=data), paths[0])[0]
    assert images.shape[-1] == 16
    assert torch.equal(datamodules.load_preprocessing(paths[0])(data / "val/a/0.jpg"), images[0])
    with pytest.raises(ConfigError, match="another stage"):
        validated(folder(data_dir=data, schedule=schedule).val_dataloader(), paths[0])
    module.batch_size = 3
    (trainer := quiet_trainer(max_epochs=3)).fit(model := Echo(), module, ckpt_path=paths[0])
    trainer.validate(model, module, verbose=False)
    assert model.seen[-1][0].shape[-1] == 32


def test_a_wrapped_loader_s_checkpoint_has_its_stage_too(data, tmp_path):
    class Wrapping(ImageFolderDataModule):
        def train_dataloader(self):
            return tqdm(super().train_dataloader(), disable=True)

    schedule = [{"start": epoch, "image_size": size} for epoch, size in enumerate((16, 24, 32))]
    trainer = quiet_trainer(max_epochs=2, callbacks=[saver := SaveEverywhere(tmp_path, *HOOKS)])
    trainer.fit(Echo(), Wrapping(data_dir=data, schedule=schedule, batch_size=3))
    trainer.save_checkpoint("end.ckpt")
    paths = [*(path for path, _ in saver.saved), "end.ckpt"]
    assert [datamodules.load_preprocessing(path).config["crop"][0] for path in paths] == [16] * 3 + [24] * 4


def test_two_ranks_record_and_follow_a_checkpoint(data, tmp_path):
    environment = {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    write(tmp_path / "some", "bc")
    command = [sys.executable, "-m", "tests.classification.two_ranks"]
    subprocess.run(command, env=os.environ | environment, cwd=tmp_path, check=True, timeout=280)
    preprocess, seen = datamodules.load_preprocessing(tmp_path / "run.ckpt"), []
    assert (preprocess.class_names, preprocess.config["crop"]) == (["c", "b", "a"], [24, 24])
    for rank in range(2):
        seen += zip(*torch.load(tmp_path / f"{rank}.pt"), strict=True)
    files = sorted((tmp_path / "some/val").glob("*/*"))
    assert len(seen) == len(files) == 4
    for image, target, index in seen:
        assert torch.equal(image, preprocess(files[index])) and "cba"[target] == files[index].parent.name
