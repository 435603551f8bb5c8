"""`preview` and `export`: the commands that write a file where they are told to."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from datamodules.cli.config.build import checked
from datamodules.cli.config.compose import Config
from datamodules.cli.config.data import inspected
from datamodules.cli.config.grammar import Arguments
from datamodules.cli.terminal import say
from datamodules.core.module import DataModule
from datamodules.core.schema import Whole
from datamodules.core.source import Split
from datamodules.errors import ConfigError, DataModulesError


def _output(config: Config, module: DataModule) -> Path:
    path = Path(str(config["output"])).expanduser().absolute()
    if not config.set_by_user("output"):
        module.output_folder(path, "output=")
    return path


def preview(arguments: Arguments) -> None:
    config = Config(arguments.naming_data(), {"split": "train", "count": 8, "epoch": 0, "output": "preview.png"})
    split, epoch = checked("split", config["split"], Split), checked("epoch", config["epoch"], Whole)
    count = checked("count", config["count"], Annotated[int, Field(ge=1, le=64)])
    module = inspected(config, allow_demo=True)
    path = _output(config, module)
    try:
        figure = module.show(split, count, epoch)
    except NotImplementedError:
        raise ConfigError(f"{type(module).__name__} cannot be drawn, since it has no `plot` method.") from None
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"output is {path}, which is not a picture's name. End it in .png.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, bbox_inches="tight")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Set output=FILE.png.") from None
    say(f"Wrote {path}")


def export(arguments: Arguments) -> None:
    config = Config(arguments.naming_data(), {"output": None})
    if config["output"] in (None, ""):
        raise ConfigError("Set output=DIR, the folder to write.")
    module = inspected(config, allow_demo=False)
    if not hasattr(module, "export"):
        raise ConfigError(f"{type(module).__name__} has nothing to export: it reads its files as they are.")
    folder = module.output_folder(_output(config, module), "output=")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} is not an empty folder. Set output= to a new one.")
    try:
        module.export(folder)
    except DataModulesError:
        raise
    except OSError as error:
        raise ConfigError(f"Cannot write {folder}: {error.strerror}.") from None
    say(f"Wrote {folder}")
