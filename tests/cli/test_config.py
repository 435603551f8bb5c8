from pathlib import Path

import pytest

from datamodules.cli.config.grammar import parse_value
from datamodules.registry import names

STOPPING = "lightning.pytorch.callbacks.EarlyStopping"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("8", 8), ("-1", -1), ("10_000", 10000), ("1e-3", 0.001), (".5", 0.5), ("NULL", None), ("True", True)],
        *[(text, text) for text in ("no", "010", "00:12:00:00", "2024_01", "a/epoch=1 (é).ckpt", "${oc.env:A,b}", "")],
        *[("'8'", "8"), ('"a \\" b"', 'a " b'), ("[1, [2,x],'a,b']", [1, [2, "x"], "a,b"]), ("[]", [])],
        ("{a:1,b: {c:[${x},null]}, d:http://x}", {"a": 1, "b": {"c": ["${x}", None]}, "d": "http://x"}),
    ],
)
def test_values(text, value):
    assert repr(parse_value(text)) == repr(value)


def test_overrides_add_remove_and_interpolate(config, monkeypatch):
    monkeypatch.setenv("PLACE", "/some where")
    words = ["data=imagenet", "data.data_dir=${oc.env:PLACE}/x", "+trainer.max_steps=${data.batch_size}", "++seed=3"]
    found = config(*words, "~trainer.logger", "model=resnet50", "trainer=ddp_cpu")
    assert (found["data"]["data_dir"], found["seed"], found["model"]["arch"]) == ("/some where/x", 3, "resnet50")
    assert (found["trainer"]["max_steps"], found["trainer"]["devices"]) == (256, 2)
    assert "logger" not in found["trainer"]


@pytest.mark.parametrize("choice", ["defaults:\n- _self_\n- override /data: imagenet\ndata:", "data:\n  _target_: {}"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_command_line_wins_over_a_file(config, choice, encoding, newline):
    text = choice.format("datamodules.classification.ImageFolderDataModule")
    text += "\n  data_dir: /données\n  batch_size: 4\n  num_workers: 1\ntrainer: cpu\n"
    Path("my.yaml").write_text(text, encoding, newline=newline)
    found = config("data.batch_size=6", "config=my.yaml")
    assert [found["data"][key] for key in ("data_dir", "batch_size", "num_workers")] == ["/données", 6, 1]
    assert (found["model"]["arch"], found["trainer"]["accelerator"]) == ("resnet18", "cpu")


def test_a_printed_config_reads_back_and_gives_way_to_other_presets(cli, config):
    words = ["data=imagenet", "data.data_dir=/a\\${b}", "trainer=ddp_cpu", "model.lr=0.5"]
    Path("saved.yaml").write_text(cli("train", *words, "--cfg", "job"))
    assert config("config=saved.yaml") == config(*words)
    changed = config("config=saved.yaml", "model=resnet50", "trainer=cpu")
    assert (changed["model"]["arch"], changed["model"]["lr"], changed["trainer"]["devices"]) == ("resnet50", 0.5, 1)
    assert "strategy" not in changed["trainer"]
    assert "image_size" not in config("config=saved.yaml", "data=cityscapes", "model=unet")["data"]


@pytest.mark.parametrize("name", names())
def test_every_dataset_has_a_model_and_a_config_that_reads_back(cli, config, name):
    Path("saved.yaml").write_text(cli("train", f"data={name}", "--print-config"))
    found = config("config=saved.yaml")
    assert found == config(f"data={name}")
    assert found["model"]["_target_"].startswith("datamodules.models.")


def test_params_give_the_data_and_cannot_read_the_environment(config, monkeypatch):
    monkeypatch.setenv("SECRET", "hidden")
    section = "data_processor: CityscapesDataProcessor, data_dir: '/${oc.env:SECRET}', batch_size: 6"
    Path("params.yaml").write_text(f"train_input: {{{section}}}")
    data = config("params=params.yaml", "data.num_workers=1")["data"]
    assert (data["global_batch_size"], data["num_classes"], data["num_workers"]) == (6, 20, 1)
    assert config("params=params.yaml", "data.batch_size=2")["data"]["global_batch_size"] is None
    assert data["data_dir"] == "/\\${oc.env:SECRET}"


@pytest.mark.parametrize(
    "entry", ["transform: {_target_: os.mkdir, _args_: [ran]}", "shuffle: !!python/object/apply:os.mkdir [ran]"]
)
def test_params_cannot_run_code(cli, entry):
    Path("params.yaml").write_text(f"train_input:\n  data_processor: ImageNet1KProcessor\n  data_dir: demo\n  {entry}")
    assert "params.yaml" in cli("train", "params=params.yaml", status=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cityscapes", "as in data=cityscapes"),
        ("data=citiscapes", "Did you mean 'cityscapes'?"),
        ("dta=cityscapes", "Did you mean 'data'?"),
        ("data.batch_sise=3", "Did you mean 'batch_size'?"),
        ("data.batch_size=abc", "data.batch_size has 'abc': it should be a valid integer"),
        ("data.crop_shape=[3,", "lacks a closing ']'"),
        ("data.data_dir=/no/such", "'/no/such' does not exist"),
        ("data.data_dir=", "'' does not exist"),
        ("data.data_dir=null", "data.data_dir has None"),
        ("data.val_data_dir=.", "data.data_dir is not set"),
        ("stage=validate", "data.data_dir is not set"),
        ("stage=test data.data_dir=demo", "no labels"),
        ("data.batch_size=5000", "Lower batch_size"),
        ("stage=fitt", "'fit', 'validate', 'test' or 'predict'"),
        ("seed=-1", "seed has -1"),
        ("--data", "no option --data"),
        ("-m", "no sweeps"),
        ("~data.nothing", "removes nothing"),
        ("trainer.max_epoch=3", "Did you mean 'max_epochs'?"),
        ("trainer.max_epochs=many", "trainer.max_epochs has 'many'"),
        ("trainer.strategy=dpp", "invalid strategy name"),
        ("trainer.logger=wandb", "needs a _target_"),
        (f"trainer.callbacks.stop._target_={STOPPING}", "trainer.callbacks.stop.monitor is not set"),
        (f"trainer.callbacks=[{{_target_:{STOPPING},monitor:a,mode:up}}]", "`mode` can be min, max"),
        ("model.lrr=1", "Did you mean 'lr'?"),
        ("model.lr=${nothing}", "Cannot resolve model.lr"),
        ("model=resnet18", "Use model=unet"),
        ("model._target_=no.such.Model", "Cannot import 'no.such.Model'"),
        ("model._target_=torch.nn.ReLU", "not a LightningModule"),
        ("ckpt_path=none.ckpt", "none.ckpt' does not exist"),
        ("config=none.yaml", "'none.yaml' is not a file"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, words, message):
    error = cli("train", *words.split(), status=2)
    assert message in error
    assert error.count("\n") == 1
    assert not list(Path().iterdir())


def test_names_within_the_dataset_are_not_taken_for_paths_in_the_working_folder(config, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for name in ("images", "masks", "data"):
        Path(name).mkdir()
    data = config("data=mask_folder", "data.data_dir=data")["data"]
    assert (data["data_dir"], data["images_dir"], data["masks_dir"]) == (str(Path.cwd() / "data"), "images", "masks")
    words = ["data=table", "data.data_dir=~/data", "data.table=train.csv"]
    Path("train.csv").touch()
    assert config(*words)["data"]["table"] == str(Path.cwd() / "train.csv")
    Path("data/train.csv").touch()
    assert config(*words)["data"]["table"] == "train.csv"


def test_a_tokenizer_in_the_working_folder_is_found_again_from_another(config):
    Path("words").mkdir()
    data = config("data=gpt_text", "data.data_dir=.", "data.tokenizer=words")["data"]
    assert data["tokenizer"] == str(Path.cwd() / "words")


@pytest.mark.parametrize("words", ["cache clear", "export cityscapes data.data_dir=demo output=out"])
def test_print_config_never_runs_another_command(cli, words):
    assert "only for train" in cli(*words.split(), "--print-config", status=2)
    assert not list(Path().iterdir())
