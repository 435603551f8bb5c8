"""Weighted mixtures of sources, for any family."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from datamodules.core.loader.loader import TrainingLoader
from datamodules.core.loader.mixture import MixtureLoader
from datamodules.core.loader.placement import Placement
from datamodules.core.manifest.roots import existing
from datamodules.core.module import DataModule
from datamodules.core.order.blend import Blend, Ingredient
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Sampler
from datamodules.core.order.steps import Order
from datamodules.core.schema import Count, Paths, datamodule, without_url_secrets
from datamodules.core.source import Source, Split
from datamodules.core.splits.ranges import Ranges, parse_subset
from datamodules.errors import ConfigError, DataError

log = logging.getLogger("datamodules")

Subset = Annotated[str, AfterValidator(lambda text: parse_subset(text) and text)]


class MixtureEntry(BaseModel):
    """One source of a mixture."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    data_dir: Annotated[Paths, BeforeValidator(without_url_secrets)]
    weight: float = Field(ge=0, allow_inf_nan=False)
    data_subset: Subset | None = None


Mixture = Annotated[list[MixtureEntry], Field(min_length=1)]


def weighted(mixture: Sequence[MixtureEntry] | None) -> list[MixtureEntry]:
    """The sources that count."""
    entries = [each for each in map(MixtureEntry.model_validate, mixture or ()) if each.weight]
    if mixture and not entries:
        raise ConfigError("Every weight in the mixture is 0. Give at least one source a positive weight.")
    return entries


@datamodule
class MixingDataModule(DataModule):
    """Orders a training split that is made of several sources. A family says which samples each source has."""

    data_dir: Paths | None = Field(  # type: ignore[assignment]
        default=None, description="The dataset's files or folders. `demo` generates a small learnable set."
    )
    mixture: Mixture | None = Field(
        default=None, description="In place of `data_dir`: sources, each `data_dir`, `weight` and maybe `data_subset`."
    )
    num_samples: Count | None = Field(default=None, description="The length of an epoch. Samples repeat to fill it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if weighted(self.mixture) and self.data_dir is not None:
            raise ConfigError("Set exactly one of data_dir and mixture.")

    def ingredients(self, source: Any) -> list[Ingredient]:
        """The sources of the training split, or the one that it is. `ingredient` makes each."""
        raise NotImplementedError

    def ingredient(self, name: str, identity: str, weight: float, size: int, **place: Any) -> Ingredient:
        return Ingredient(name, identity, weight, self._plain_sampler(size, "train"), **place)

    @property
    def roots(self) -> list[Path]:
        return self.mixed_roots() or super().roots

    def mixed_roots(self) -> list[Path]:
        paths = (path for entry in weighted(self.mixture) for path in self.entry_roots(entry))
        return list(dict.fromkeys(paths))

    def entry_roots(self, entry: MixtureEntry) -> list[Path]:
        return existing("mixture", entry.data_dir)

    @property
    def _blends(self) -> bool:
        subset = any(entry.data_subset for entry in weighted(self.mixture))
        return len(weighted(self.mixture)) > 1 or subset or self.num_samples is not None

    def build_sampler(self, source: Any, split: Split) -> Sampler:
        plain = super().build_sampler(source, split)
        if split != "train" or not self._blends:
            return plain
        if plain != self._plain_sampler(len(source), split):
            raise ConfigError(
                "mixture and num_samples decide how samples are drawn. Unset the other sampling settings."
            )
        blend = Blend.of(self.ingredients(source), self.num_samples)
        self.remember("mixture logged", lambda: _log_shares(blend))
        return blend

    def build_order(self, source: Source, split: Split, placement: Placement) -> Order:
        order = super().build_order(source, split, placement)
        if isinstance(order.sampler, Blend) and order.drop_last:
            return dataclasses.replace(order, sampler=order.sampler.in_steps_of(order.global_batch))
        return order

    @property
    def training_loader_class(self) -> type[TrainingLoader]:
        return MixtureLoader if self._blends else TrainingLoader


def _log_shares(blend: Blend) -> None:
    for number, (each, count) in enumerate(zip(blend.ingredients, blend.schedule.quotas, strict=True)):
        figures = 100 * count / blend.length, count / each.sampler.length, each.sampler.length
        log.info("Source %d, %s: %.3g%% of an epoch, %.3g passes over its %d samples", number, each.name, *figures)


@datamodule
class RootMixture(MixingDataModule):
    """For a dataset whose samples are its records, such as class folders.

    The sources are roots of one manifest, so they share their classes, their holdout and their validation loader.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_dir is None and self.mixture is None:
            raise ConfigError("data_dir is not set. Set it to the dataset's folder, or to demo.")

    def ingredients(self, source: Any) -> list[Ingredient]:
        return [
            self.ingredient(name, identity, weight, len(members), members=members)
            for name, identity, weight, members in self.remember("sources", self._members)
        ]

    def _members(self) -> list[tuple[str, str, float, Any]]:
        records, found = self.records("train"), []
        roots, firsts = np.unique(records.roots, return_index=True)
        locations, keys = list(records.locations), list(records.keys)
        for entry in weighted(self.mixture) or [MixtureEntry(data_dir=[*self.roots], weight=1)]:
            folders = self.entry_roots(entry)
            own = [any(map(Path(locations[first]).is_relative_to, folders)) for first in firsts]
            members = np.flatnonzero(np.isin(records.roots, roots[own]))
            if not len(chosen := Ranges.subset(len(members), entry.data_subset)):
                raise DataError(f"Found no train samples in {folders[0]}.")
            members = members[chosen[np.arange(len(chosen))]]
            identity = f"{key(*(keys[member] for member in members.tolist())):x}"
            found.append((str(folders[0]), identity, entry.weight, members))
        return found
