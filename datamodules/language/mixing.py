"""Mixtures of tokens, text or conversations: each source has its own splits, and its own validation loader."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field

from datamodules.core.loader.loader import Loader
from datamodules.core.mixing import MixingDataModule, Mixture, weighted
from datamodules.core.order.blend import Ingredient
from datamodules.core.order.rng import key
from datamodules.core.schema import Count, datamodule
from datamodules.errors import ConfigError
from datamodules.language.combined import Concatenated
from datamodules.language.module import TokenDataModule
from datamodules.language.source import TokenSource


def _part_of(source: Callable[[], Any], number: int) -> TokenSource:
    return source().parts[number]


@datamodule
class MixedTokenDataModule(MixingDataModule, TokenDataModule):
    """The split of a mixture is a `Concatenated`."""

    batch_size: Count = Field(default=8, description="Samples in a batch on each device.")
    val_mixture: Mixture | None = Field(default=None, description="In place of `val_data_dir`: sources, kept apart.")
    val_num_samples: Count | None = Field(default=None, description="Evaluate on at most this many samples.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if weighted(self.val_mixture) and self.val_data_dir is not None:
            raise ConfigError("Set only one of val_data_dir and val_mixture.")
        if self.val_mixture is not None and self.folds:
            raise ConfigError("Set val_mixture or folds, not both.")

    def ingredients(self, source: TokenSource) -> list[Ingredient]:
        whole = source if isinstance(source, Concatenated) else Concatenated([source], ["the data"], [1.0])
        return [
            self.ingredient(
                name, f"{key(each.fingerprint, each.label_fingerprint):x}", weight, len(each), start=each.first_index
            )
            for each, name, weight in zip(whole.parts, whole.names, whole.weights, strict=True)
        ]

    def val_dataloader(self) -> Loader | list[Loader]:
        """For a mixture, a loader for each source."""
        if not isinstance(source := self.snapshot().source("val"), Concatenated):
            return super().val_dataloader()
        spec = self.snapshot(for_loading=True).loader_spec("val")
        parts = (partial(_part_of, spec.source, number) for number in range(len(source.parts)))
        loaders = [Loader(replace(spec, source=part)) for part in parts]
        self._loaders.update(loaders)
        return loaders
