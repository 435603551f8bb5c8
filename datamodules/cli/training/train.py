"""`datamodules train`. Grammar and names are checked here, before the seconds that importing torch takes."""

from typing import Annotated, Literal

from pydantic import Field

from datamodules.cli.config.build import checked
from datamodules.cli.config.compose import Config
from datamodules.cli.config.grammar import Arguments


def train(arguments: Arguments) -> int:
    config = Config(arguments)
    checked("stage", config["stage"], Literal["fit", "validate", "test", "predict"])
    config.tree["seed"] = checked("seed", config["seed"], Annotated[int, Field(ge=0, lt=2**32)])
    checked("output_dir", config["output_dir"], Annotated[str, Field(min_length=1)] | int)
    minutes = checked("checkpoint_minutes", config["checkpoint_minutes"], Annotated[float, Field(ge=0)])
    config.tree["checkpoint_minutes"] = minutes
    from datamodules.cli.training.run import run  # noqa: PLC0415

    return run(config, print_only=arguments.print_config)
