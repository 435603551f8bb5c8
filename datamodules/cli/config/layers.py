"""Each place that settings come from, as a layer of plain values."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, BinaryIO

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from datamodules.cli.config.grammar import Override
from datamodules.cli.config.yaml_limits import MOST_BYTES, require_bounded
from datamodules.errors import ConfigError, MissingDataError
from datamodules.hints import did_you_mean

GROUPS = ("data", "model", "trainer")
TARGET = "_target_"
Tree = dict[str, Any]


def merge(below: Any, above: Any) -> Any:
    """Mappings merge key by key, unless they describe different classes. Anything else is replaced."""
    if not isinstance(below, dict) or not isinstance(above, dict):
        return above
    if TARGET in below and above.get(TARGET, below[TARGET]) != below[TARGET]:
        return above
    return below | {key: merge(below.get(key), value) for key, value in above.items()}


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def literal(value: Any) -> Any:
    """`value` with its interpolations escaped, so that OmegaConf takes its text as it stands."""
    return map_strings(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def targets(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each `_target_` at any depth, and the dotted key of the mapping that holds it."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from [(path, item)] if key == TARGET else targets(item, f"{path}.{key}")


def _padded_as_text(stream: BinaryIO) -> IO[Any]:
    """The document with quotes around values such as `010`, which YAML would read as the octal number 8."""
    events = list(yaml.parse(stream, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    scalars = (event for event in events if isinstance(event, yaml.ScalarEvent) and event.implicit[0])
    if not (padded := [event for event in scalars if re.fullmatch(r"0\d+", event.value)]):
        stream.seek(0)
        return stream
    for event in padded:
        event.implicit, event.style = (False, True), "'"
    return io.StringIO(yaml.emit(events))


def read_yaml(key: str, path: Any) -> Tree:
    """The mapping in the file that the setting `key` names. YAML's tags for Python objects are refused."""
    if not (file := Path(str(path)).expanduser()).is_file():
        raise MissingDataError(f"{key}: '{path}' is not a file. Check the path.")
    if file.stat().st_size > MOST_BYTES:
        raise ConfigError(f"{key}: {file} is larger than {MOST_BYTES >> 20} MiB, which is too much for settings.")
    try:
        with file.open("rb") as stream:
            require_bounded(stream)
            stream.seek(0)
            content: Any = OmegaConf.to_container(OmegaConf.load(_padded_as_text(stream)))
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"Cannot read {file} as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} holds a list. It needs lines of KEY: VALUE.")
    return content


@dataclass
class Layer:
    choices: dict[str, str | None] = field(default_factory=dict)
    """The preset that it picks for a group."""
    values: Tree = field(default_factory=dict)

    @classmethod
    def of_file(cls, path: Any) -> "Layer":
        """A group is picked by `data: NAME` or, to change its settings too, in Hydra's `defaults` list."""
        layer = cls(values=read_yaml("config", path))
        defaults = layer.values.pop("defaults", None) or []
        for entry in defaults if isinstance(defaults, list) else [defaults]:
            if entry == "_self_":
                continue
            for key, name in entry.items() if isinstance(entry, dict) else [(entry, None)]:
                if (group := str(key).removeprefix("override ").lstrip("/")) not in GROUPS or key is entry:
                    raise ConfigError(
                        f"{path}: defaults has '{key}', but each entry picks a data, model or trainer, as in "
                        f"`- data: cityscapes`.{did_you_mean(group, set(GROUPS) - {group})}"
                    )
                layer.choices[group] = name and str(name)
        for group in GROUPS:
            if not isinstance(layer.values.get(group, {}), dict) and (name := layer.values.pop(group)) is not None:
                layer.choices[group] = str(name)
        return layer

    @classmethod
    def of_overrides(cls, overrides: list[Override]) -> "Layer":
        layer = cls()
        for key, value, _ in overrides:
            if key in GROUPS and not isinstance(value, dict):
                layer.choices[key] = None if value is None else str(value)
                continue
            for name in reversed(key.split(".")):
                value = {name: value}
            layer.values = merge(layer.values, value)
        return layer

    @classmethod
    def of_params(cls, path: Any) -> "Layer":
        """A params file is data: it picks among the datasets by name, and cannot name code or read the environment."""
        from datamodules.modelzoo import data_config  # noqa: PLC0415

        params = read_yaml("params", path)
        settings = dict(data_config(params))
        for key, _ in targets({name: value for name, value in settings.items() if name != TARGET}, "data"):
            raise ConfigError(f"{path} names code to run, for {key}. Set that on the command line or with config=.")
        return cls(values={"data": literal(settings)})
