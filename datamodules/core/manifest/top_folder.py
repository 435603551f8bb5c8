"""An archive that was made from a folder holds just that folder, and stands for it."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from datamodules.core.manifest.kinds import is_hidden_name
from datamodules.core.splits.names import mentions_split
from datamodules.core.storage import storage
from datamodules.core.storage.containers.kinds import is_archive, kind_of
from datamodules.errors import DataError

_LOOKED_AT = 64


def _may_be_shard(archive: Path) -> bool:
    """Whether a tar begins with an image and other parts of one sample. WebDataset's keys may share a folder."""
    names = storage.container(archive).members.names[:_LOOKED_AT] if kind_of(str(archive)) != "zip" else []
    keys = {name: (Path(name).parent, Path(name).name.partition(".")[0]) for name in names}
    parts = Counter(key for key in keys.values() if key[1])
    return any(
        parts[key] > 1 for name, key in keys.items() if name.lower().endswith((".jpg", ".jpeg", ".png", ".webp"))
    )


def top_folder(path: Path) -> str | None:
    """The one folder that an archive holds, unless its name says which split it is."""
    with suppress(DataError):  # Its listing reports that.
        if is_archive(str(path)) and storage.is_container(str(path)) and not _may_be_shard(path):
            found = storage.list(path)
            folders = [name for name in found.folders if not is_hidden_name(name)]
            if len(folders) == 1 and all(map(is_hidden_name, found.files)) and not mentions_split(folders[0]):
                return folders[0]
    return None


def shared_top_folder(paths: list[Path]) -> str | None:
    """The folder that several archives are parts of, as Google Drive sends a large one."""
    if len(tops := set(map(top_folder, paths))) != 1 or (top := tops.pop()) is None:
        return None
    names = [name for path in paths for name in storage.container(path).members.names if name.startswith(f"{top}/")]
    shown = [name for name in names if not is_hidden_name(name.rpartition("/")[2])]
    return top if len(set(shown)) == len(shown) else None
