"""`datamodules index`."""

import os
from contextlib import suppress
from pathlib import Path

from datamodules.cli.config.compose import Config
from datamodules.cli.config.data import inspected
from datamodules.cli.config.grammar import Arguments
from datamodules.cli.terminal import say, size
from datamodules.core.manifest.roots import common_folder
from datamodules.core.storage import StorageError, is_url, storage
from datamodules.core.storage.containers import saved
from datamodules.core.storage.urls import as_path
from datamodules.errors import ConfigError


def _with_others(folder: str, own: saved.Index) -> saved.Index:
    """The folder's index may cover containers that this dataset does not use."""
    with suppress(OSError, ValueError, StorageError):
        old = saved.from_bytes(storage.read(f"{folder}/{saved.INDEX_NAME}"))
        return own._replace(containers=old.containers | own.containers)
    return own


def _write(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Set output=DIR, and copy it from there.") from None


def index(arguments: Arguments) -> None:
    config = Config(arguments.naming_data(), {"output": None})
    with storage.without_indexes():
        module = inspected(config, allow_demo=False)
        count = sum(len(splits.manifest) for splits in module.all_splits())
    if not (indexes := storage.indexes(module.url_tops())):
        say(
            f"Found {count:,} records, and nothing to index. An index serves zips, shards, tars that are not "
            "compressed, and large folders behind a URL."
        )
        return
    top = common_folder([as_path(f"{folder}/{saved.INDEX_NAME}") for folder in indexes])
    for folder, own in indexes.items():
        content, place = saved.to_bytes(_with_others(folder, own)), f"{folder}/{saved.INDEX_NAME}"
        if config["output"] is None and not is_url(folder):
            path = Path(place)
        else:  # Nothing is ever written to a bucket.
            path = Path(str(config["output"] or ".")).expanduser().absolute() / "/".join(
                as_path(place).parts[len(top.parts) :]
            )
        _write(path, content)
        say(f"Wrote {path} ({size(len(content))})." + f" Copy it to {place}." * (str(path) != place))
    say(f"The dataset has {count:,} records.")
