"""What a checkpoint keeps of the splits, so that a run that continues it validates on nothing that it trained on."""

import base64
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import ConfigError

RULES = 2
"""The version of the split rules. Version 1 is that of loader state 1, and lives in `version1.py`."""
_PROBES = 32


def packed(numbers: NDArray[np.int64]) -> str:
    return base64.b64encode(numbers.astype("<i8").tobytes()).decode()


def unpacked(text: str) -> NDArray[np.int64]:
    return np.frombuffer(base64.b64decode(text), "<i8").astype(np.int64)


def probes_of(hashes: NDArray[np.int64]) -> list[int]:
    """A few of the hashes, which the same data still has after some of it has changed."""
    return sorted(set(np.partition(hashes, min(_PROBES, len(hashes)) - 1)[:_PROBES].tolist())) if len(hashes) else []


@dataclass(frozen=True)
class SavedSplits:
    rules: int = RULES
    roots: Sequence[int] = ()
    """The digests of several roots, in the order that they were read in."""
    holdout: str = ""
    """The settings that chose the holdout; empty if all training data was trained on."""
    held: str = ""
    """What was held out, packed: hashes of groups, or stretches of token files."""
    probes: Sequence[int] = ()
    """Hashes of some training records. Data that has none of them is another dataset."""
    stems: Sequence[int] = ()
    """Hashes of those records' bare file names, which they keep if they are moved or converted."""
    fingerprint: str = ""
    """Under version 1 of the rules, which cannot follow a change of the data: the training source's."""
    date: str = ""
    """The day on which the run began, for a chat template that prints it."""

    def to_state(self) -> dict[str, Any]:
        return asdict(self) | {"roots": list(self.roots), "probes": list(self.probes), "stems": list(self.stems)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "SavedSplits":
        if state["rules"] > RULES:
            raise ConfigError("This checkpoint's splits were saved by a later release. Upgrade datamodules.")
        tuples: dict[str, Any] = {name: tuple(state[name]) for name in ("roots", "probes", "stems")}
        return cls(**state | tuples)

    def plus(self, other: "SavedSplits") -> "SavedSplits":
        """With those of another source of a mixture."""
        return replace(
            self,
            roots=(*self.roots, *other.roots),
            holdout=self.holdout or other.holdout,
            held=packed(np.concatenate([unpacked(self.held), unpacked(other.held)])),
            probes=(*self.probes, *other.probes),
            stems=(*self.stems, *other.stems),
        )


def would_leak(cause: str) -> ConfigError:
    return ConfigError(
        f"Validation would include data that the checkpoint has trained on, since {cause}. Restore that, validate on "
        "val_data_dir, start a new run from the weights alone, or accept it with allow_overlap=true."
    )
