"""The DataModule that a config asks for."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule

from datamodules.cli.config.build import checked, find, instantiate
from datamodules.cli.config.compose import Config
from datamodules.cli.config.layers import TARGET, Tree, targets
from datamodules.cli.terminal import say
from datamodules.core.demo import DEMO
from datamodules.core.manifest.roots import as_list
from datamodules.core.module import DataModule
from datamodules.core.schema import Whole, primitive
from datamodules.core.storage import is_url, located, storage
from datamodules.errors import ConfigError
from datamodules.registry import names

DEMO_NOTICE = "This is generated demo data, since no data was named. Set data.data_dir=DIR to use your own."
_WITHIN_DATASET = ("data_files", "images_dir", "masks_dir")


def _places(settings: Tree) -> list[str]:
    """The keys that say where some data is."""
    endings = ("_dir", "_files", "_file", "_path", "mixture", "table")
    return [key for key in settings if str(key).endswith(endings) and key != "cache_dir"]


def choose_demo(config: Config) -> bool:
    """Take the demo data if nothing at all is said of where the data is, and say whether that was so."""
    if TARGET not in (settings := config.tree["data"]) or config.checkpoint or config["params"] is not None:
        return False
    fields = getattr(find(config["data"][TARGET], "data"), "__pydantic_fields__", {})
    field = fields.get("data_dir")
    if field is None or not (field.is_required() or field.default is None) or _places(settings):
        return False
    config.fill("data", {"data_dir": DEMO})
    return True


def _has_table(settings: Tree) -> bool:
    """Whether `table` names a file in `data_dir`, which then wins over its namesake in the working folder."""
    if not isinstance(table := settings.get("table"), str) or not os.path.exists(table):
        return False
    roots = (located(root) for root in as_list(settings.get("data_dir")) if not is_url(str(root)))
    return any(storage.is_file(root / table) for root in roots)


def _portable(place: Any) -> Any:
    """Paths that mean the same in another working folder. Those that count from the dataset stay as they are."""
    if isinstance(place, list):
        return [_portable(each) for each in place]
    if isinstance(place, dict):
        relative = (*_WITHIN_DATASET, "table") if _has_table(place) else _WITHIN_DATASET
        paths = [*_places(place), *place.keys() & {"tokenizer"}]
        return place | {key: _portable(place[key]) for key in paths if key not in relative}
    exists = isinstance(place, str) and place not in ("", DEMO) and os.path.exists(os.path.expanduser(place))
    return primitive(Path(place)) if exists else place


def build_data(config: Config) -> Any:
    """Also writes every field's value into `config`, so that it records the defaults of today."""
    if TARGET not in config.tree["data"]:
        raise ConfigError(f"Name a dataset with data=NAME. Choose from: {', '.join(names())}.")
    module = instantiate(given := config["data"], "data")
    if not isinstance(module, LightningDataModule):
        raise ConfigError(f"data.{TARGET} is {given[TARGET]}, which is not a LightningDataModule.")
    if isinstance(module, DataModule) and type(module) is find(given[TARGET], "data"):
        objects = {key: value for key, value in given.items() if any(targets(value, ""))}
        inherited = config.checkpoint is not None and config["params"] is None
        module.mark_chosen([key for key in given if not inherited or config.set_by_user(key, "data")])
        if config.checkpoint is not None and config.checkpoint.inputs is not None:
            module.follow_checkpoint(config.checkpoint.inputs, config["stage"])
        config.tree["data"] = {}
        config.fill("data", {TARGET: given[TARGET]} | _portable(primitive(module.settings()) | objects))
    return module


def inspected(config: Config, *, allow_demo: bool) -> DataModule:
    """The prepared module of a command that looks at data without training."""
    if allow_demo and choose_demo(config):
        say(DEMO_NOTICE)
    if not isinstance(module := build_data(config), DataModule):
        raise ConfigError(
            f"This command needs a subclass of datamodules' DataModule, and {type(module).__name__} is not."
        )
    if module.shuffle_seed is None:
        module.shuffle_seed = checked("seed", config["seed"], Whole)
    module.prepare_data()
    return module
