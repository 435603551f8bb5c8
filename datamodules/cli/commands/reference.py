"""`datamodules reference`, which writes docs/configuration.md. A field is listed once, under the class that adds it."""

from collections.abc import Iterator
from typing import Any

from datamodules.cli.commands.field_tables import Row, rows_of, written
from datamodules.cli.config.grammar import Arguments
from datamodules.cli.config.layers import TARGET
from datamodules.core.fields import CommonFields
from datamodules.core.module import DataModule
from datamodules.registry import names, preset, resolve_target

_OPENING = """\
# Configuration

Every field of every DataModule. Set one as a keyword in Python, under `data:` in a YAML file, or as `data.FIELD=VALUE`
on the [command line](command-line.md). A dataset has the common fields, those of the sections that its own section
names, and its own. `datamodules describe NAME all=true` prints all of one dataset's fields.

`datamodules reference > docs/configuration.md` writes this page from the schemas.
"""


def _table(rows: list[Row]) -> Iterator[str]:
    yield from ("| Field | Values | Default | Meaning |", "|---|---|---|---|")
    for row in rows:
        default = row.default if row.default == "required" else f"`{row.default}`"
        cells = (f"`{row.name}`", f"`{row.kind}`", default, row.meaning)
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
    yield ""


def _bases(cls: type) -> list[type]:
    """The classes between `DataModule` and `cls` that declare fields, the most general first."""
    declaring = (base for base in reversed(cls.__mro__[1:]) if base not in DataModule.__mro__)
    return [base for base in declaring if any(_differences(base))]


def _differences(cls: type) -> tuple[list[Row], list[Row]]:
    """The fields that `cls` adds or redefines, and those of which it changes only the default."""
    if "__pydantic_fields__" not in vars(cls):
        return [], []
    parents = (base for base in reversed(cls.__mro__[1:]) if "__pydantic_fields__" in vars(base))
    inherited = {row.name: row for base in parents for row in rows_of(base)}
    changed = [row for row in rows_of(cls) if row != inherited.get(row.name)]
    defaults = [
        row
        for row in changed
        if row.name in inherited and row._replace(default="") == inherited[row.name]._replace(default="")
    ]
    return [row for row in changed if row not in defaults], defaults


def _settings(pairs: Any) -> str:
    return ", ".join(f"`{name}={value}`" for name, value in pairs)


def _section(cls: type, presets: dict[str, dict[str, Any]]) -> Iterator[str]:
    own, defaults = _differences(cls)
    yield from (f"## {cls.__name__}", "")
    notes = [
        f"`data={name}`"
        + (f" sets {_settings((key, written(value)) for key, value in changes.items())}." if changes else ".")
        for name, changes in presets.items()
    ]
    if bases := _bases(cls):
        notes.append(
            f"Has the fields of {', '.join(f'[{base.__name__}](#{base.__name__.lower()})' for base in bases)}."
        )
    if defaults:
        notes.append(f"Other defaults: {_settings((row.name, row.default) for row in defaults)}.")
    yield from (*(f"- {note}" for note in notes), "") if notes else ()
    yield from _table(own) if own else ()


def markdown() -> str:
    classes: dict[type, dict[str, dict[str, Any]]] = {}
    for name in names():
        settings = preset(name)
        if (target := settings.pop(TARGET)).startswith("datamodules."):
            classes.setdefault(resolve_target(target), {})[name] = settings
    links = sorted(f"[{name}](#{cls.__name__.lower()})" for cls, presets in classes.items() for name in presets)
    lines = [_OPENING, f"Datasets: {', '.join(links)}.", "", "## Common fields", "", *_table(rows_of(CommonFields))]
    ordered = sorted(classes, key=lambda cls: cls.__module__)
    for cls in dict.fromkeys(each for leaf in ordered for each in (*_bases(leaf), leaf)):
        lines += _section(cls, classes.get(cls, {}))
    return "\n".join(lines)


def reference(arguments: Arguments) -> None:
    arguments.allow_words(0)
    print(markdown(), end="")
