"""The command line. Only the chosen command is imported, so help and mistakes in grammar cost no import of torch."""

import sys
from collections.abc import Sequence
from importlib import import_module

from datamodules.cli.config.grammar import Arguments
from datamodules.cli.terminal import printable
from datamodules.cli.usage import COMMANDS, usage
from datamodules.errors import ConfigError, DataModulesError
from datamodules.hints import did_you_mean


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 1 if `check` finds a fault, 2 for an error that the user can mend."""
    words = list(sys.argv[1:] if argv is None else argv)
    name = "train" if words and "=" in words[0] else words.pop(0) if words else "help"
    try:
        if name in ("help", "-h", "--help"):
            print(usage(None))
            return 0
        if name not in COMMANDS:
            raise ConfigError(f"There is no command '{name}'.{did_you_mean(name, COMMANDS)} See --help.")
        if "-h" in words or "--help" in words:
            print(usage(name))
            return 0
        arguments = Arguments.parse(words)
        if arguments.print_config and name != "train":
            raise ConfigError(f"--print-config is only for train. Remove it to run {name}.")
        module, _, function = COMMANDS[name].function.rpartition(".")
        return getattr(import_module(f"{__name__}.{module}"), function)(arguments) or 0
    except DataModulesError as error:
        if "--traceback" in words:
            raise
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
