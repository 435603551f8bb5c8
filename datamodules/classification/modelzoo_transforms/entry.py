"""What every entry of a list has."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from datamodules.errors import ConfigError
from datamodules.hints import did_you_mean
from datamodules.imaging.augment.fields import checked
from datamodules.imaging.augment.recipe import Recipe

Filter = Annotated[Literal["nearest", "bilinear", "bicubic"], BeforeValidator(lambda name: str(name).lower())]
_Byte = Annotated[int, Field(ge=0, le=255)]
Fill = _Byte | tuple[_Byte, _Byte, _Byte]
_ENTRIES: dict[str, type["Entry"]] = {}


class Entry:
    """A subclass's fields are the entry's arguments."""

    names: ClassVar[tuple[str, ...]]
    torchvision_name: ClassVar[str]
    """The torchvision class that takes the same arguments."""
    random: ClassVar[bool] = True
    kind: ClassVar[Literal["size", "flip", "color", "effect", "tensor"]] = "effect"

    def __init_subclass__(cls) -> None:
        _ENTRIES.update(dict.fromkeys(vars(cls).get("names", ()), cls))

    def native(self) -> Recipe | None:
        """None if only torchvision can do it."""
        return None

    def for_evaluation(self) -> list["Entry"]:
        """What evaluation does in its place."""
        return [] if self.random else [self]

    def torchvision(self) -> Callable[..., Any]:
        return self.build(self.torchvision_name, **vars(self))

    @staticmethod
    def build(torchvision_name: str, *given: Any, **arguments: Any) -> Any:
        """A torchvision transform, from those of `arguments` that it takes. Importing torchvision is slow, so waits."""
        transforms = import_module("torchvision.transforms")
        kind = getattr(transforms, torchvision_name)
        for name, choices in (
            ("interpolation", transforms.InterpolationMode),
            ("policy", transforms.AutoAugmentPolicy),
        ):
            if name in arguments:
                arguments[name] = choices(arguments[name])
        taken = inspect.signature(kind).parameters
        return kind(*given, **{name: value for name, value in arguments.items() if name in taken})


def parse(entries: Sequence[Mapping[str, Any]], field: str) -> list[Entry]:
    parsed = []
    for number, entry in enumerate(entries):
        arguments = dict(entry)
        name = str(arguments.pop("name", "")).lower()
        if name not in _ENTRIES:
            hint = did_you_mean(name, _ENTRIES) or f" Choose from: {', '.join(sorted(_ENTRIES))}."
            raise ConfigError(f"{field}[{number}] has the name '{name}', which is no transform.{hint}")
        parsed.append(checked(_ENTRIES[name], arguments, f"{field}[{number}] ({name})"))
    return parsed
