"""The glob patterns of `exclude`."""

import fnmatch
import glob
import json
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from datamodules.core.storage.containers.kinds import is_archive


def _translated(pattern: str) -> str:
    """A regular expression for paths with a newline after each part, which `*` then cannot cross."""
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    if len(parts) == 1 and parts[0].startswith("*"):
        parts.insert(0, "**")
    one_line = (fnmatch.translate(part).replace("(?s:", "(?:", 1)[:-2] + "\n" for part in parts)
    return "".join("(?:.*\n)*" if part == "**" else line for part, line in zip(parts, one_line, strict=True)) or "(?!)"


class Exclusion:
    """A pattern counts from the root, and one that matches a folder covers all that is in it.

    `*` stays within one name and `**` spans folders. A lone name that starts with `*` matches at any depth.
    """

    def __init__(self, patterns: str | Sequence[str] | None) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns or ())
        expressions = [_translated(unicodedata.normalize("NFC", pattern)) for pattern in self.patterns]
        self._match = re.compile("|".join(expressions)).match if expressions else None

    def within(self, root: Path) -> "Exclusion":
        """The same for one root. A pattern may also start with its absolute path, or its name in an archive."""
        patterns = [os.path.expanduser(pattern).removeprefix(f"{root}/") for pattern in self.patterns]
        if is_archive(str(root.parent)):
            patterns += [pattern.removeprefix(f"{root.name}/") for pattern in patterns]
        return Exclusion(patterns)

    def __bool__(self) -> bool:
        return self._match is not None

    def __call__(self, path: str) -> bool:
        return self._match is not None and bool(
            self._match(unicodedata.normalize("NFC", path).replace("/", "\n") + "\n")
        )


def exclude_setting(path: str) -> str:
    """The setting that leaves out `path`, for an error message."""
    return f"exclude={json.dumps([glob.escape(path)], ensure_ascii=False)}"
