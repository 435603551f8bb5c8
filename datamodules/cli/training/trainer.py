"""The Trainer that a config asks for."""

import logging
import sys
import warnings
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from datamodules.cli.config.build import check_arguments, instantiate
from datamodules.cli.config.compose import Config
from datamodules.cli.config.layers import TARGET, Tree
from datamodules.cli.training import cluster
from datamodules.cli.training.callbacks import EpochLines
from datamodules.cli.training.run_folder import RunFolder
from datamodules.errors import ConfigError, DataModulesError

# Advertisements, and advice that does not apply to these loaders or that the user cannot act on.
_IDLE_NOTES = ("\N{ELECTRIC LIGHT BULB} Tip", "TPU available", "SLURM auto-requeueing", "Loading `train_dataloader`")
_IDLE_WARNINGS = (
    r".*LeafSpec",
    r".*is smaller than the logging interval",
    r".*callbacks used to create the checkpoint",
)


def _worth_saying(record: logging.LogRecord) -> bool:
    tears_the_bar = sys.stdout.isatty() and record.getMessage().startswith("`Trainer.fit` stopped")
    return not tears_the_bar and not record.getMessage().startswith(_IDLE_NOTES)


def quieten() -> None:
    for name in ("utilities.rank_zero", "trainer.connectors.signal_connector"):
        logging.getLogger(f"lightning.pytorch.{name}").addFilter(_worth_saying)
    for pattern in _IDLE_WARNINGS:
        warnings.filterwarnings("ignore", pattern)


def check_trainer(config: Config) -> None:
    """Fit the devices to the processes that a launcher started, and refuse arguments that a Trainer has not."""
    if (launched := cluster.launched()) is not None:
        shape = dict(zip(("devices", "num_nodes"), launched, strict=True))
        config.fill("trainer", {key: value for key, value in shape.items() if not config.set_by_user(key, "trainer")})
    settings = config["trainer"]
    if settings.get(TARGET, "lightning.Trainer").rpartition(".")[2] != "Trainer":
        raise ConfigError(f"trainer.{TARGET} cannot be changed: train.py uses Lightning's Trainer.")
    config.fill("trainer", check_arguments(Trainer, settings, "trainer"))


def _listed(key: str, value: Any) -> list[Any]:
    """Several callbacks or loggers may be given by name, so that the command line can reach into each."""
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, dict | str | int | float):
            raise ConfigError(f"trainer.{key} has {item!r}. Each entry needs a {TARGET} that names its class.")
    return [item for item in items if item is not None]


def _options(settings: Tree, folder: RunFolder, ours: list[Callback]) -> Tree:
    given = {key: value for key, value in folder.placed(settings).items() if key != TARGET}
    options = {"default_root_dir": folder.path, "callbacks": None} | instantiate(given, "trainer")
    for key in ("callbacks", "logger", "plugins"):
        if key in options and not (key == "logger" and options[key] in (None, True, False)):
            options[key] = _listed(key, options[key])
    options["callbacks"] += ours
    has_bar = any(isinstance(callback, ProgressBar) for callback in options["callbacks"])
    if options.get("enable_progress_bar") is None and not has_bar and not sys.stdout.isatty():
        options["enable_progress_bar"] = False
        options["callbacks"].append(EpochLines())
    return options


def build_trainer(settings: Tree, folder: RunFolder, ours: list[Callback]) -> Trainer:
    try:
        trainer = Trainer(**_options(settings, folder, ours))
    except DataModulesError:
        raise
    except (MisconfigurationException, ModuleNotFoundError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"trainer: {error}") from None
    if (launched := cluster.launched()) and trainer.num_devices * trainer.num_nodes != launched[0] * launched[1]:
        raise ConfigError(
            f"{launched[0] * launched[1]} processes were started, but the Trainer is set for "
            f"{trainer.num_devices * trainer.num_nodes}. Leave out trainer.devices and trainer.num_nodes."
        )
    return trainer
