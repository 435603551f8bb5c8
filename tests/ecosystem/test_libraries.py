import inspect
import sys

import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import datamodules
from datamodules.core.schema import datamodule
from datamodules.registry import CONF, names, preset, resolve_target
from datamodules.segmentation import CityscapesDataModule
from tests.support import NumbersDataModule, Recorder, indices_of, quiet_trainer, same

QUIET = ["--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]


@pytest.fixture(autouse=True)
def _no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["cli"])


def test_lightning_cli_trains_and_reads_its_own_config_back():
    from datamodules.models.unet import UNet

    data = ["--data.data_dir=demo", "--data.crop_shape=[16,24]", "--data.batch_size=2"]
    model = ["--model.num_classes=19", "--model.width=4", "--trainer.max_steps=2", "--trainer.limit_val_batches=1"]
    cli = LightningCLI(UNet, CityscapesDataModule, args=["fit", *data, *model, *QUIET])
    assert cli.trainer.global_step == 2
    assert next(iter(cli.datamodule.train_dataloader())).image.shape == (2, 3, 16, 24)
    again = LightningCLI(
        UNet, CityscapesDataModule, args=["validate", "--config=config.yaml"], save_config_callback=None
    )
    assert again.datamodule.settings() == cli.datamodule.settings()


@pytest.mark.parametrize("target", sorted({preset(name)["_target_"] for name in names()}))
def test_lightning_cli_builds_every_class_as_python_does(target):
    cli = LightningCLI(Recorder, args=[f"--data={target}", "--data.data_dir=/data", *QUIET], run=False)
    assert cli.datamodule.settings() == resolve_target(target)(data_dir="/data").settings()


@pytest.mark.parametrize("name", names())
def test_hydra_builds_every_preset(name):
    config = OmegaConf.merge({"size": 3}, {"data": OmegaConf.load(CONF / "data" / f"{name}.yaml")})
    config.data.merge_with({"data_dir": "demo", "batch_size": "${size}", "overfit_indices": [1, 2]})
    expected = datamodules.create(name, data_dir="demo", batch_size=3, overfit_indices=[1, 2])
    assert instantiate(config.data).settings() == expected.settings()


def test_a_notebook_can_complete_a_constructor_that_was_never_called():
    @datamodule
    class Fresh(CityscapesDataModule):
        pass

    parameters = inspect.signature(Fresh).parameters
    assert (parameters["data_dir"].default, parameters["crop_shape"].default) == (inspect.Parameter.empty, (512, 1024))


def test_the_tuner_scales_the_batch_and_the_fit_then_starts_from_the_beginning():
    module, tuned, plain = NumbersDataModule(train_size=64, shuffle_seed=0), Recorder(), Recorder()
    trainer = quiet_trainer(max_epochs=1)
    size = Tuner(trainer).scale_batch_size(tuned, datamodule=module, max_trials=2, steps_per_trial=2)
    assert module.batch_size == size > 2
    tuned.trained.clear()
    trainer.fit(tuned, module)
    quiet_trainer(max_epochs=1).fit(plain, NumbersDataModule(train_size=64, shuffle_seed=0, batch_size=size))
    assert tuned.trained == plain.trained
    assert len(set(indices_of(tuned.trained))) == 64 // size * size


def test_the_tuner_stops_at_the_size_of_the_data():
    module = NumbersDataModule(train_size=12)
    size = Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(Recorder(), datamodule=module, steps_per_trial=1)
    assert 8 <= size <= 12


@pytest.mark.parametrize("workers", [0, 2])
def test_datasets_serve_a_stock_data_loader(workers):
    module = datamodules.create("cityscapes", data_dir="demo", batch_size=6)
    assert same(list(DataLoader(module.val_dataset, 6, num_workers=workers)), list(module.val_dataloader()))
    twice = DataLoader(module.train_dataset, 2, sampler=[5, 5, 5, 5], num_workers=workers)
    images = torch.cat([batch.image for _ in range(2) for batch in twice])
    assert len(images.unique(dim=0)) == 8
