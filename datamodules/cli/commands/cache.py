"""`datamodules cache`."""

import time
from pathlib import Path

from datamodules.cli.config.grammar import Arguments
from datamodules.cli.terminal import say, size, table
from datamodules.core.cache.directory import CacheSettings, Space, default_parent, folder_bytes
from datamodules.errors import ConfigError


def _contents(space: Space) -> dict[Path, int]:
    return {folder: used for folder in reversed(space.datasets()) if (used := folder_bytes(folder))}


def _list(space: Space) -> None:
    contents = _contents(space)
    total = size(sum(contents.values()))
    say(f"{space.root} holds {total}. With cache_size=auto it may hold {size(space.limit)}.")
    if tokens := sum(used for folder, used in contents.items() if folder.name.startswith("tokens-")):
        say(f"Tokenised text takes {size(tokens)} of that.")
    if contents:
        rows = [
            (folder.name, size(used), time.strftime("%Y-%m-%d %H:%M", time.localtime(folder.stat().st_mtime)))
            for folder, used in contents.items()
        ]
        say("\n" + table([("dataset", "size", "last used"), *rows], "<><"))


def _clear(space: Space) -> None:
    before = sum(_contents(space).values())
    space.clear()
    left = _contents(space)
    say(f"Freed {size(before - sum(left.values()))} in {space.root}.")
    if left:
        say(f"Kept what a run has open: {', '.join(folder.name for folder in left)}.")


def cache(arguments: Arguments) -> None:
    settings = {key.removeprefix("data."): value for key, value, _ in arguments.overrides}
    if arguments.words not in ([], ["list"], ["clear"]) or settings.keys() - {"cache_dir"}:
        raise ConfigError("Use `datamodules cache` or `datamodules cache clear`, with cache_dir=DIR if you set one.")
    chosen = settings.get("cache_dir")
    parent = default_parent() if chosen is None else Path(str(chosen)).expanduser().absolute()
    if not parent.is_dir():
        say(f"There is no cache in {parent}.")
        return
    try:
        # Under the automatic limit, clearing would also cut open datasets that were given a larger one.
        clearing = arguments.words == ["clear"]
        (_clear if clearing else _list)(Space(CacheSettings(parent, 1 << 62 if clearing else None)))
    except OSError as error:
        raise ConfigError(f"Cannot use the cache in {parent}: {error}") from None
