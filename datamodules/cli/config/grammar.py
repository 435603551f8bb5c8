"""Hydra's override grammar: `a.b=value`, `+a.b=value` and `~a.b`.

Values are not read as YAML, where `no` is false, `010` is 8 and `12:00:00` is a number. Unlike in Hydra, a path needs
no quotes for its spaces, brackets, equals signs or script.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from datamodules.errors import ConfigError

_OVERRIDE = re.compile(r"(?P<prefix>~|\+{0,2})(?P<key>[\w-]+(\.[\w-]+)*)(=(?P<value>.*))?", re.DOTALL)
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)")
_FLOAT = re.compile(r"[+-]?(([0-9]+\.[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|[0-9]+e[+-]?[0-9]+|inf|nan)", re.IGNORECASE)
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1).)*)\1""", re.DOTALL)
_MOST_DEPTH = 24
_WORDS = {"null": None, "true": True, "false": False}
_PRINT_FLAGS = ("--print-config", "--print_config", "--cfg", "-c")


def _split(text: str, separator: str) -> list[str]:
    """Cut at each separator that is outside brackets and quotes."""
    parts, depth, start, at = [], 0, 0, 0
    while at < len(text):
        if quoted := _QUOTED.match(text, at):
            at = quoted.end()
            continue
        depth += (text[at] in "[{") - (text[at] in "]}")
        if depth >= _MOST_DEPTH:
            raise ValueError(f"it is nested more than {_MOST_DEPTH} levels deep")
        if text[at] == separator and not depth:
            parts.append(text[start:at])
            start = at + 1
        at += 1
    if depth:
        raise ValueError("a bracket is not closed")
    return [*parts, text[start:]]


def _items(text: str, closing: str) -> list[str]:
    if not text.endswith(closing):
        raise ValueError(f"it lacks a closing '{closing}'")
    return [item for item in _split(text[1:-1], ",") if item.strip()]


def _entry(text: str) -> tuple[Any, Any]:
    key, *value = _split(text, ":")
    if not value or isinstance(name := parse_value(key), list | dict):
        raise ValueError(f"'{text}' is not KEY:VALUE")
    return name, parse_value(":".join(value))


def parse_value(text: str) -> Any:
    """Null, a boolean, a number, a list, a mapping or else a string. Interpolations are left for OmegaConf."""
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        return quoted[2].replace(f"\\{quoted[1]}", quoted[1])
    if text.startswith("["):
        return [parse_value(item) for item in _items(text, "]")]
    if text.startswith("{"):
        return dict(map(_entry, _items(text, "}")))
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)


class Override(NamedTuple):
    key: str
    value: Any
    delete: bool = False


class Arguments(NamedTuple):
    """What follows a command's name."""

    words: list[str]
    overrides: list[Override]
    print_config: bool = False

    @classmethod
    def parse(cls, given: Sequence[str]) -> "Arguments":
        words, overrides = [], []
        for before, word in zip(["", *given], given, strict=False):
            if word in (*_PRINT_FLAGS, "--resolve", "--traceback") or (before in _PRINT_FLAGS and word == "job"):
                continue
            if word in ("-m", "--multirun"):
                raise ConfigError("There are no sweeps. Run one command for each setting.")
            if word.startswith("-"):
                raise ConfigError(f"There is no option {word}. Settings are KEY=VALUE, as in data.batch_size=8.")
            found = _OVERRIDE.fullmatch(word)
            if found is None or (found["value"] is None and found["prefix"] != "~"):
                words.append(word)
                continue
            if found["key"].count(".") > _MOST_DEPTH:
                raise ConfigError(f"The key {found['key'][:40]}... is nested more than {_MOST_DEPTH} levels deep.")
            try:
                overrides.append(Override(found["key"], parse_value(found["value"] or ""), found["prefix"] == "~"))
            except ValueError as error:
                raise ConfigError(f"Cannot read {word}: {error}. Quote a value that has spaces.") from None
        return cls(words, overrides, any(flag in given for flag in _PRINT_FLAGS))

    def allow_words(self, count: int) -> None:
        if len(self.words) > count:
            word = self.words[count]
            example = f"data={word}" if word.isidentifier() else "data.data_dir=DIR"
            raise ConfigError(f"'{word}' is not a setting. Settings are KEY=VALUE without spaces, as in {example}.")

    def naming_data(self) -> "Arguments":
        """Read a lone word as `data=WORD`."""
        self.allow_words(1)
        return Arguments([], [*(Override("data", word) for word in self.words), *self.overrides])
