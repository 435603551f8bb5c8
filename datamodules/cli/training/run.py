"""One run of `train.py`, from a config to a run folder, which is made only once nothing is left to refuse."""

import traceback
import warnings
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities import rank_zero_only

from datamodules.cli.config.build import check_arguments, find, instantiate, parameters
from datamodules.cli.config.checkpoint import LENGTH, Checkpoint, Record
from datamodules.cli.config.compose import Config
from datamodules.cli.config.data import DEMO_NOTICE, build_data, choose_demo
from datamodules.cli.config.layers import TARGET, Tree
from datamodules.cli.terminal import say
from datamodules.cli.training.callbacks import KeepRecord, LastCheckpoint, Predictions, Stopped, metrics_line
from datamodules.cli.training.run_folder import RunFolder, as_yaml
from datamodules.cli.training.trainer import build_trainer, check_trainer, quieten
from datamodules.core.demo import DEMO
from datamodules.core.model_inputs import listed
from datamodules.core.module import SPLITS_OF_STAGE, DataModule
from datamodules.core.schema import primitive
from datamodules.core.source import Split
from datamodules.errors import ConfigError
from datamodules.models.weights import ImageModel, init_from
from datamodules.registry import names, preset

_MOST_EPOCHS, _ENOUGH_BATCHES = 100, 100_000
_say = rank_zero_only(say)


def _family(name: str) -> object:
    """Models of one family take the same batches."""
    kind = find(preset(name, "model")[TARGET], "model")
    return getattr(kind, "family", kind)


def _follow_model(config: Config) -> None:
    """Give the data the fields that a model's settings decide, such as its tokenizer, unless they are set."""
    if TARGET in config.tree["model"] and TARGET in config.tree["data"]:
        model, data = config["model"], config["data"]
        decided: dict[str, Any] = getattr(find(model[TARGET], "model"), "data_fields", lambda _: {})(model)
        fields = parameters(find(data[TARGET], "data"))
        config.fill("data", {key: value for key, value in decided.items() if key in fields and not data.get(key)})


def _choose_model(config: Config, data: Any) -> None:
    name, chosen = getattr(data, "reference_model", None), config.choices["model"]
    if name and chosen and _family(chosen) != _family(name):
        fitting = [other for other in names("model") if _family(other) == _family(name)]
        raise ConfigError(f"The model {chosen} does not take this data's batches. Use model={' or '.join(fitting)}.")
    if TARGET not in config.tree["model"]:
        if name is None:
            raise ConfigError(
                f"{type(data).__name__} has no reference model. Set model.{TARGET}=my.pkg.Model, or model=NAME with "
                f"one of: {', '.join(names('model'))}."
            )
        _choose_default_model(config, name)
    kind = find(config["model"][TARGET], "model")
    if config.choices["model"] == "timm" and (config.checkpoint or config["init_from"]):
        config.fill("model", {"pretrained": False})  # The weights are about to be replaced.
    check_arguments(kind, config["model"], "model")


def _choose_default_model(config: Config, name: str) -> None:
    """The data's reference model, but with the architecture of the run that `init_from` names."""
    if config["init_from"] is None:
        config.choose("model", name)
        return
    origin = Checkpoint.open(config["init_from"], "init_from")
    earlier = origin.record.choices.get("model") if origin.record else None
    if earlier and earlier in names("model") and _family(earlier) == _family(name):
        name = earlier
    config.choose("model", name)
    taken = parameters(find(config["model"][TARGET], "model"))
    inherited = {
        key: value
        for key, value in origin.architecture().items()
        if key in taken and not config.set_by_user(key, "model")
    }
    origin.require_chosen_code({"model": inherited}, trusted=[])
    config.fill("model", inherited)


def _build_model(config: Config, data: Any, settings: Tree, folder: RunFolder) -> LightningModule:
    """Also gives the data the preprocessing that pretrained weights expect, and notes that in `settings`."""
    if not isinstance(model := instantiate(folder.placed(settings["model"]), "model"), LightningModule):
        raise ConfigError(f"model.{TARGET} is {settings['model'][TARGET]}, which is not a LightningModule.")
    if getattr(model, "freeze_backbone", False):
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
    if config.checkpoint is not None:
        if config["init_from"] is not None:
            _say("Note: ckpt_path is set, so init_from is not used.")
        return model
    if config["init_from"] is not None:
        new = init_from(model, config["init_from"])
        _say(f"Weights:     from {config['init_from']}" + f", except {listed(new, 4)}" * bool(new))
    if isinstance(data, DataModule):
        data.use_defaults(defaults := getattr(model, "data_defaults", {}))
        used = data.settings() | data.found_settings()
        settings["data"] |= {key: primitive(value) for key, value in used.items() if key in defaults}
    return model


def _look_at_data(data: DataModule, stage: str) -> dict[Split, int]:
    """Each split's batches on one device."""
    data.prepare_data()
    if stage == "validate" and not len(data.source("val")):
        raise ConfigError("There is no validation data. Set data.val_data_dir or data.val_fraction.")
    return {split: len(getattr(data, f"{split}_dataloader")()) for split in SPLITS_OF_STAGE[stage]}


def _tell_model(config: Config, data: DataModule) -> list[str]:
    """Give the model the facts of the data that its constructor names, and return which."""
    settings = config["model"]
    taken = parameters(find(settings[TARGET], "model"))
    facts = {key: value for key, value in primitive(data.model_arguments()).items() if key in taken}
    for key in facts.keys() & settings.keys():
        sized = key == "vocab_size" or (key == "num_classes" and config["stage"] != "predict")
        if (
            sized
            and settings[TARGET].startswith("datamodules.")
            and isinstance(settings[key], int)
            and 0 < settings[key] < facts[key]
        ):
            raise ConfigError(f"model.{key} is {settings[key]}, but the data needs {facts[key]}. Make them agree.")
        if settings[key] != facts[key] and config.set_by_user(key, "model"):
            _say(f"Note: model.{key} is {settings[key]}, while the data's is {facts[key]}.")
    config.fill("model", {key: value for key, value in facts.items() if key not in settings})
    return [key for key in facts if not config.set_by_user(key, "model")]


def _choose_length(config: Config, data: Any, batches: int) -> None:
    """A schedule needs an end, and Lightning's 1,000 epochs suit no dataset."""
    settings = config["trainer"]
    if config["stage"] == "fit" and all(settings.get(key) is None for key in LENGTH):
        most = getattr(find(config["model"][TARGET], "model"), "most_epochs", _MOST_EPOCHS)
        epochs = min(-(-_ENOUGH_BATCHES // max(batches, 1)), most)
        epochs = data.demo_epochs if isinstance(data, DataModule) and data.data_dir == DEMO else epochs
        config.fill("trainer", {"max_epochs": max(epochs, settings.get("min_epochs") or 0)})


def _starting_point(config: Config, folder: RunFolder, model: LightningModule) -> Checkpoint | None:
    start, stage = config.checkpoint, config["stage"]
    if folder.checkpoint.exists():
        start = Checkpoint.open(folder.checkpoint)
        _say(f"This job has run before, and goes on from step {start.step}.")
    if start is None:
        if stage != "fit" and config["init_from"] is None:
            _say("Note: no ckpt_path is set, so the model has the weights that its constructor gave it.")
        return None
    if stage == "fit" and not start.resumable:
        raise ConfigError(f"{start.path} holds weights alone, so training cannot go on from it. Use a full checkpoint.")
    if type(model).on_load_checkpoint in (LightningModule.on_load_checkpoint, ImageModel.on_load_checkpoint):
        start.require_fit(model)
    return start


def _callbacks(settings: Tree, record: Record, folder: RunFolder, data: Any) -> list[Callback]:
    callbacks: list[Callback] = [KeepRecord(record)]
    options = settings["trainer"]
    if options.get("enable_checkpointing") is not False and not (
        options.get("barebones") or options.get("fast_dev_run")
    ):
        callbacks.append(LastCheckpoint(folder.checkpoint, settings["checkpoint_minutes"]))
    if settings["stage"] == "predict" and isinstance(data, DataModule):
        callbacks.append(Predictions(folder.path / "predictions", record.class_names))
    return callbacks


def _report(trainer: Trainer, stage: str, folder: RunFolder, start: Checkpoint | None) -> None:
    if stage == "fit" and start is not None and trainer.global_step == start.step:
        say(f"Nothing was left to train after step {start.step}. Raise trainer.max_epochs or trainer.max_steps.")
    say()
    if stage == "fit" and trainer.callback_metrics:
        say(f"Result:      {metrics_line(trainer.callback_metrics)}")
    for title, path in (("Checkpoint: ", folder.checkpoint), ("Predictions:", folder.path / "predictions")):
        if path.exists():
            say(f"{title} {path}")
    say(f"Run folder:  {folder.path}")


def run(config: Config, *, print_only: bool) -> int:
    quieten()
    stage = config["stage"]
    if demo := stage == "fit" and choose_demo(config):
        _say("# " * print_only + DEMO_NOTICE)
    _follow_model(config)
    data = build_data(config)
    _choose_model(config, data)
    check_trainer(config)
    if print_only:
        print(as_yaml(config.resolved(), config.choices), end="")
        return 0

    seed_everything(config["seed"], workers=True, verbose=False)
    batches = _look_at_data(data, stage) if isinstance(data, DataModule) else {}
    facts = _tell_model(config, data) if isinstance(data, DataModule) else []
    if isinstance(data, DataModule):
        config.fill("data", primitive(data.found_settings()))
    _choose_length(config, data, batches.get("train", 0))
    settings = config.resolved()
    folder = RunFolder.choose(label := config.choices["data"] or type(data).__name__, settings)
    if isinstance(data, DataModule) and not config.set_by_user("output_dir"):
        data.output_folder(folder.path, "output_dir=")
    # Predictions are named after the classes that the model learnt, and need no classes of the data.
    learnt = config.checkpoint and config.checkpoint.record and config.checkpoint.record.class_names
    class_names = (learnt or []) if stage == "predict" else primitive(getattr(data, "class_names", None)) or []
    model = _build_model(config, data, settings, folder)
    record = Record.of(settings, config.choices, facts, list(map(str, class_names)))
    trainer = build_trainer(settings["trainer"], folder, _callbacks(settings, record, folder, data))
    start = _starting_point(config, folder, model)
    if start is not None and start.inputs is None and not config.set_by_user("class_names", "data"):
        start.require_classes(record.class_names)

    if trainer.is_global_zero:
        folder.create(as_yaml(settings, config.choices))
        counts = ", ".join(f"{len(data.source(split)):,} {split}" for split in batches)
        kind = " (demo)" if settings["data"].get("data_dir") == DEMO else ""
        say(f"Data:        {label}{kind}{counts and f', {counts} samples'}")
        say(f"Model:       {config.choices['model'] or type(model).__name__}")
        say(f"Config:      {folder.path / 'config.yaml'}")
    options = {"return_predictions": False} if stage == "predict" else {}
    try:
        getattr(trainer, stage)(model, datamodule=data, ckpt_path=start and start.path, weights_only=True, **options)
    except Stopped as stop:
        # Lightning kills rank 0 if a process that it started fails, so those leave the status to rank 0.
        return int(stop.code or 1) if trainer.is_global_zero else 0
    except (MisconfigurationException, ValueError) as error:
        # Lightning refuses limits that do not suit the data's length only once it has the loaders.
        if isinstance(error, ValueError) and traceback.extract_tb(error.__traceback__)[-1].name != "setup_data":
            raise
        raise ConfigError(str(error).strip()) from None
    if trainer.is_global_zero:
        folder.finish()
        _report(trainer, stage, folder, start)
        if demo:
            say(DEMO_NOTICE)
    return 0
