"""A segmentation checkpoint knows its classes and its preprocessing."""

import shutil

import pytest
import torch

import datamodules
from datamodules.errors import ConfigError
from datamodules.models.unet import UNet
from tests.support import quiet_trainer

NAMES = ["ground", "red", "green", "blue"]


def fitted(module):
    model, trainer = UNet(**module.model_arguments(), width=4, depth=2), quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, module)
    trainer.save_checkpoint("run.ckpt")
    return model


@pytest.mark.parametrize(
    "fields", [{"mean": 0.4, "std": 0.2}, {"normalize_data_method": "standard_score", "pad_to_multiple": 16}]
)
def test_new_images_need_only_the_checkpoint(tmp_path, fields):
    data = shutil.copytree(datamodules.create("mask_folder", data_dir="demo").roots[0], tmp_path / "data")
    model = fitted(
        trained := datamodules.create("mask_folder", data_dir=data, image_shape=(32, 48), class_names=NAMES, **fields)
    )
    expected, name = trained.val_dataset[0].image, trained.val_dataset.name(0)
    (tmp_path / "new").mkdir()
    image = shutil.copy(data / "images" / name, tmp_path / "new")
    shutil.rmtree(data)
    preprocess = datamodules.load_preprocessing("run.ckpt")
    assert torch.equal(preprocess(image), expected)
    assert preprocess.class_names == NAMES and preprocess.config["resize"] == [32, 48]
    module = datamodules.create("mask_folder", predict_dir=tmp_path / "new")
    (classes,) = quiet_trainer().predict(model, module, ckpt_path="run.ckpt")
    assert classes.shape == (1, 32, 48) and module.class_names == NAMES
    assert torch.equal(module.predict_dataset[0].image, expected)


@pytest.mark.parametrize("other", [{"class_names": NAMES[::-1]}, {"label_map": {0: 0, 1: 1, 2: 1, 3: 1}}])
def test_other_classes_are_refused(other):
    model = fitted(datamodules.create("mask_folder", data_dir="demo", class_names=NAMES))
    with pytest.raises(ConfigError, match="The checkpoint has 4 classes"):
        quiet_trainer().validate(
            model, datamodules.create("mask_folder", data_dir="demo", **other), ckpt_path="run.ckpt"
        )


def test_new_volumes_get_the_checkpoint_s_window():
    trained = datamodules.create("volume_folder", data_dir="demo", intensity_window=(0, 200))
    model, images = fitted(trained), trained.roots[0] / "images"
    module = datamodules.create("volume_folder", predict_dir=images)
    assert len(quiet_trainer(limit_predict_batches=1).predict(model, module, ckpt_path="run.ckpt")) == 1
    assert (module.intensity_window, module.crop_shape, module.num_classes) == ((0, 200), (16, 24, 24), 3)
    assert datamodules.load_preprocessing("run.ckpt")(images / "case00.npy").shape == (1, 20, 36, 40)


def test_a_loaded_unet_carries_its_preprocessing_and_classes():
    fitted(datamodules.create("mask_folder", data_dir="demo", image_shape=(32, 48), class_names=NAMES))
    model, module = UNet.load_from_checkpoint("run.ckpt"), datamodules.create("mask_folder", data_dir="demo")
    assert quiet_trainer(limit_predict_batches=1).predict(model, module)[0].shape[1:] == (32, 48)
    with pytest.raises(ConfigError, match="The checkpoint has 4 classes"):
        quiet_trainer().validate(model, datamodules.create("hdf5_segmentation", data_dir="demo"))


def test_a_dataset_s_idle_defaults_do_not_follow_its_checkpoint():
    trained = datamodules.create("severstal", data_dir="demo")
    fitted(trained)
    assert torch.equal(
        datamodules.load_preprocessing("run.ckpt")(trained.source("val").files(0)[0]), trained.val_dataset[0].image
    )
