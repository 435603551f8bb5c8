"""`datamodules train`. Grammar and names are checked here, before the seconds that importing torch takes."""

from typing import Annotated, Literal

from pydantic import Field

from datamodules.cli.build import checked
from datamodules.cli.compose import Config
from datamodules.cli.grammar import Arguments


def train(arguments: Arguments) -> int:
    config = Config(arguments)
    checked("stage", config["stage"], Literal["fit", "validate", "test", "predict"])
    checked("seed", config["seed"], Annotated[int, Field(ge=0, lt=2**32, strict=True)])
    checked("output_dir", config["output_dir"], Annotated[str, Field(min_length=1)] | int)
    checked("checkpoint_minutes", config["checkpoint_minutes"], Annotated[float, Field(ge=0, strict=True)])
    from datamodules.cli.run import run  # noqa: PLC0415

    return run(config, print_only=arguments.print_config)
