"""Pydantic's findings as short sentences that name the field."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from datamodules.errors import ConfigError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


class FieldError(ConfigError):
    """Values that a module's fields do not take. The command line words its `faults` again, with its own keys."""

    faults: Sequence[Any] = ()

    @classmethod
    def of(cls, error: ValidationError, given: Mapping[str, Any]) -> "FieldError":
        faults = error.errors(include_context=False, include_input=False)
        made = cls(explain(faults, given))
        made.faults = faults
        return made


def either(causes: Iterable[str]) -> str:
    """One clause from pydantic's messages, of which a union gives one for each member."""
    causes = (re.sub("is not a valid path.*", "should be a path", cause) for cause in causes)
    short = dict.fromkeys(cause.removeprefix("Value error, ").split(", unable to")[0].rstrip(".") for cause in causes)
    return ", or ".join(short).replace(", or Input should be", ", or").replace("Input should", "it should")


def explain(faults: Iterable[Any], given: Mapping[str, Any], key: str = "") -> str:
    """A line for each field at fault. `key` is that of the whole object in a config."""
    causes: dict[str, list[str]] = {}
    for fault in faults:
        name, *inner = fault["loc"] or [None]
        place = f"{key}.{name}" if key else name
        if name is None:
            causes.setdefault(key, []).append(fault["msg"])
        elif name not in given and fault["type"] == "missing":
            causes[f"{place} is not set"] = [f"add {place}={'DIR, or =demo' if name == 'data_dir' else 'VALUE'}"]
        else:
            within = f" ({inner[-1]})" if inner and fault["type"].startswith(("missing", "extra", "unexpected")) else ""
            is_secret = name == "storage_options" or "://" in str(given.get(name))
            if name in given and not is_secret and "\n" not in (shown := _BRIEF.repr(given[name])):  # Not an array.
                place = f"{place} has {shown}"
            causes.setdefault(str(place), []).append(fault["msg"] + within)
    lines = (f"{place}{': ' if place else ''}{either(each)}." for place, each in causes.items())
    return "\n".join(lines).replace("?.", "?")
