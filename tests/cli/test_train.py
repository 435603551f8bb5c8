import os
import sys
from pathlib import Path

import pytest
import torch
import yaml

from datamodules.cli.config.checkpoint import RECORD
from tests.cli.helpers import NUMBERS, journal, runs
from tests.support import write_photographs

SMALL = ["data=cityscapes", "model.width=4", "trainer=cpu", "trainer.limit_train_batches=2", "trainer.max_epochs=1"]


def saved(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_the_demo_says_so_first_and_last_and_its_checkpoint_serves_every_stage(cli):
    lines = cli("train", *SMALL).splitlines()
    assert "demo" in lines[0] and "demo" in lines[-1]
    (run,) = runs()
    assert (saved(run)["data"]["data_dir"], saved(run)["model"]["num_classes"]) == ("demo", 19)
    assert "val/miou" in next(run.rglob("metrics.csv")).read_text()
    result = next(line for line in lines if line.startswith("Result")).split()

    assert "cityscapes (demo), 24 val" in cli("train", f"ckpt_path={run}", "stage=validate")
    header, row = (line.split(",") for line in next(runs()[-1].rglob("metrics.csv")).read_text().splitlines())
    assert float(row[header.index("val/loss")]) == pytest.approx(float(result[result.index("val/loss") + 1]), 1e-3)
    cli("train", f"ckpt_path={run}/checkpoints/last.ckpt", "stage=predict")
    assert len(list((runs()[-1] / "predictions").rglob("*.png"))) == 8

    assert "Nothing was left" in cli("train", f"ckpt_path={run}")
    assert "Epoch 2/2  step 4" in cli("train", f"ckpt_path={run}", "trainer.max_epochs=2")
    assert "same classes" in cli("train", f"ckpt_path={run}", "data.num_classes=20", status=2)
    assert "does not fit" in cli("train", f"ckpt_path={run}", "model.width=3", status=2)
    assert "data_dir is not set" in cli("train", f"ckpt_path={run}", "data=imagenet", status=2)


def test_real_data_gets_a_length_and_is_found_again_from_another_folder(cli, monkeypatch, tmp_path):
    write_photographs(Path("pictures"))
    words = ["data=imagenet", "data.data_dir=pictures", "data.batch_size=4", "data.image_size=16", NUMBERS[1]]
    assert "demo" not in cli("train", *words, "stage=predict")
    assert len((runs()[0] / "predictions/predictions.csv").read_text().splitlines()) == 13
    cli("train", *words[:-1], "trainer.fast_dev_run=true")
    config = saved(runs()[-1])
    assert (config["trainer"]["max_epochs"], config["model"]["num_classes"]) == (100, 2)
    assert config["data"]["data_dir"] == str(Path("pictures").absolute())


def test_a_large_dataset_gets_few_epochs(cli):
    cli("train", *NUMBERS, "data.train_size=90000", "trainer.fast_dev_run=true")
    assert saved(runs()[0])["trainer"]["max_epochs"] == 3


def test_no_run_folder_is_made_among_the_data(cli, monkeypatch):
    monkeypatch.chdir(write_photographs(Path("pictures")) / "train")
    assert "inside the dataset" in cli("train", "data=imagenet", "data.data_dir=.", "data.batch_size=2", status=2)
    assert sorted(os.listdir()) == ["a", "b"]


def test_the_seed_decides_weights_and_order(cli):
    for name, seed in (("a", 0), ("b", "'0'"), ("c", 1)):
        cli("train", *NUMBERS, f"seed={seed}", f"model.path={name}", "trainer.max_epochs='1'", "model.lr='0.1'")
    weights = [torch.load(run / "checkpoints/last.ckpt")["state_dict"]["layer.bias"] for run in runs()]
    assert journal("a") == journal("b") != journal("c")
    assert weights[0] == weights[1] != weights[2]


def test_callbacks_loggers_and_a_model_in_the_working_folder(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("my_own.py").write_text("from tests.cli.helpers import Journal as Model")
    touch = "trainer.callbacks.touch={_target_:tests.cli.helpers.Touch,path:${run_dir}/touched}"
    best = "trainer.callbacks.best={_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:val/loss}"
    cli(
        "train",
        *NUMBERS,
        "model._target_=my_own.Model",
        touch,
        best,
        "trainer.logger.name=mine",
        "trainer.max_epochs=1",
    )
    (first,) = runs()
    assert (first / "touched").exists()
    assert RECORD in torch.load(next((first / "mine").rglob("epoch=0*.ckpt")))
    before = sorted(first.rglob("*"))
    cli("train", f"config={first}/config.yaml")
    assert (runs()[1] / "touched").exists()
    assert sorted(first.rglob("*")) == before


@pytest.mark.parametrize("steps", [4, 6, 7])
def test_a_run_stopped_by_max_steps_goes_on_exactly(cli, steps):
    cli("train", *NUMBERS, "model.path=whole", "trainer.max_epochs=2", "seed=5")
    cli("train", *NUMBERS, f"trainer.max_steps={steps}", "seed=5")
    cli("train", *NUMBERS, f"ckpt_path={runs()[-1]}", "trainer.max_epochs=2")
    assert journal() == journal("whole")


def test_other_data_is_not_passed_over_for_the_run_s_own_validation_folder(cli, tmp_path):
    cli("train", *NUMBERS, f"data.val_data_dir={tmp_path}", "trainer.max_epochs=1")
    words = ["train", *NUMBERS, f"ckpt_path={runs()[0]}", "stage=validate"]
    assert "Set data.val_data_dir too" in cli(*words, status=2)
    cli(*words, "data.val_data_dir=null")


class Mkdir:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(model={"_target_": "os.mkdir", "_args_": ["ran"]}), "may not choose code"),
        (lambda record: record["data"].update(transform={"_target_": "os.mkdir", "path": "ran"}), "may not choose"),
        (lambda record: record["model"].update(lr="${oc.create:{_target_:os.mkdir,path:ran}}"), "valid number"),
        (lambda record: record.update(seed=Mkdir()), "could run code"),
        (lambda record: record.update(data=[]), "cannot read"),
    ],
)
def test_a_checkpoint_cannot_run_code(cli, change, message):
    data = {"_target_": "datamodules.segmentation.CityscapesDataModule", "data_dir": "demo"}
    model = {"_target_": "datamodules.models.unet.UNet"}
    change(record := {"seed": 0, "data": data, "model": model, "trainer": {}, "choices": {}, "facts": []})
    torch.save({"state_dict": {}, "pytorch-lightning_version": "2.6.0", RECORD: record}, "other.ckpt")
    assert message in cli("train", "ckpt_path=other.ckpt", "stage=validate", status=2)
    assert os.listdir() == ["other.ckpt"]


@pytest.mark.parametrize("wrap", [lambda call: call, lambda call: [call], lambda call: {"inner": call}])
def test_a_checkpoint_to_take_weights_from_cannot_run_code(cli, wrap):
    model = {"width": wrap({"_target_": "os.mkdir", "_args_": ["ran"]})}
    record = {"seed": 0, "data": {}, "model": model, "trainer": {}, "choices": {}, "facts": []}
    torch.save({"state_dict": {}, "pytorch-lightning_version": "2.6.0", RECORD: record}, "other.ckpt")
    assert "may not choose code" in cli("train", "data=cityscapes", "init_from=other.ckpt", status=2)
    assert os.listdir() == ["other.ckpt"]


def test_own_classes_come_back_from_a_checkpoint_only_if_named_again(cli):
    cli("train", *NUMBERS, "data.val_size=7", "trainer.max_epochs=1")
    (run,) = runs()
    assert f"add {NUMBERS[0]}" in cli("train", f"ckpt_path={run}", "stage=validate", status=2)
    assert "7 val" in cli("train", f"ckpt_path={run}", "stage=validate", *NUMBERS)
    assert "7 val" in cli("train", f"ckpt_path={run}", "stage=validate", f"config={run}/config.yaml")


def test_a_checkpoint_knows_its_classes(cli):
    write_photographs(Path("pictures"))
    words = [
        "data=imagenet",
        "data.data_dir=pictures",
        "data.batch_size=4",
        "data.image_size=16",
        "trainer.max_steps=1",
    ]
    assert "the data needs 2" in cli("train", *words, "model.num_classes=1", status=2)
    cli("train", *words)
    (run,) = runs()
    for split in ("train", "val"):
        Path("pictures", split, "a").rename(Path("pictures", split, "c"))
    assert "this data has others (c)" in cli("train", f"ckpt_path={run}", "stage=validate", status=2)
    cli("train", f"ckpt_path={run}", "stage=predict")
    rows = [line.split(",") for line in (runs()[-1] / "predictions/predictions.csv").read_text().splitlines()[1:]]
    assert len(rows) == 12 and all(row[2] == "ab"[int(row[1])] for row in rows)
