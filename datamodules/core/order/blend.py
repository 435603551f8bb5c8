"""A mixture as one endless stream, of which each epoch takes the next stretch.

Each source is passed over again and again, so it repeats only after all of it has come, wherever epochs end. Where the
weights or the batch size change, a `Schedule` says how far the stream and each source had come.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from datamodules.core.order.mixture import interleave, quotas, turns_before
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices, InOrder, Sampler
from datamodules.core.order.version1 import Mixed, Repeated

_PHASE = key("mixture")


@dataclass(frozen=True)
class Ingredient:
    """One source of a mixture."""

    name: str
    identity: str
    """The same wherever the source lies, and whatever the others are."""
    weight: float
    sampler: Sampler
    start: int = 0
    members: Indices | None = field(default=None, compare=False)
    """Its samples' indices, unless they follow one another from `start`."""

    def __getitem__(self, samples: Indices) -> Indices:
        """The indices, in the whole split, of some of this source's samples."""
        return self.start + samples if self.members is None else self.members[samples]


class Schedule(NamedTuple):
    """What a checkpoint keeps of a mixture. The lists have an entry for each source."""

    names: list[str]
    identities: list[str]
    weights: list[float]
    num_samples: int | None
    quotas: list[int]
    taken: dict[str, int]
    """By identity: the samples that a source had given when these weights took over."""
    stride: int
    """The positions that an epoch uses, which are fewer than its length under `drop_last`."""
    epoch: int = 0
    start: int = 0
    following: int | None = None
    """Where in the stream `epoch` starts, and the next one, if that is not a `stride` later."""
    lead: int = 0
    """With `partitions`: how much further along the pattern of sources each part is than the part before it."""
    taken_by_part: list[dict[str, int]] | None = None
    """With `partitions`: each part's own `taken`."""

    def in_stream(self, epoch: int) -> int:
        """Where an epoch starts."""
        if epoch <= self.epoch or self.following is None:
            return self.start + (epoch - self.epoch) * self.stride
        return self.following + (epoch - self.epoch - 1) * self.stride

    def taken_before(self, place: int) -> dict[str, int]:
        rounds, rest = divmod(place, sum(self.quotas))
        more = zip(self.identities, self.quotas, turns_before(rest, self.quotas, _PHASE), strict=True)
        return self.taken | {name: self.taken.get(name, 0) + rounds * quota + turns for name, quota, turns in more}

    def cut_short(self, epoch: int, position: int) -> "Schedule":
        """For an epoch that ended at `position`. What it did not reach opens the next one."""
        start = self.in_stream(epoch)
        if self.in_stream(epoch + 1) == start + position:
            return self
        return self._replace(epoch=epoch, start=start, following=start + position)

    def has_data_of(self, other: "Schedule") -> bool:
        """Whether the two share a source, and no source of both has changed. Sources may come and go."""
        known = set(other.identities)
        kept = [identity in known for identity in self.identities]
        return any(kept) and all(same or name not in other.names for name, same in zip(self.names, kept, strict=True))

    def to_text(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(**json.loads(text))


@dataclass(frozen=True, repr=False)
class Blend:
    ingredients: tuple[Ingredient, ...]
    schedule: Schedule

    @classmethod
    def of(cls, ingredients: Sequence[Ingredient], num_samples: int | None) -> Self:
        """The mixture of a new run."""
        identities = [each.identity for each in ingredients]
        identities = [f"{name}.{identities[:number].count(name)}" for number, name in enumerate(identities)]
        names, weights = [each.name for each in ingredients], [each.weight for each in ingredients]
        counts = list(quotas([each.sampler.length for each in ingredients], weights, num_samples))
        return cls(tuple(ingredients), Schedule(names, identities, weights, num_samples, counts, {}, sum(counts)))

    def __repr__(self) -> str:
        """What may not change within an epoch. The rest is in the schedule."""
        kind = replace(self.ingredients[0].sampler, length=0)  # type: ignore[type-var]
        return f"Blend({self.length}, {kind!r})"

    @property
    def length(self) -> int:
        return sum(self.schedule.quotas)

    def __call__(self, seed: int, epoch: int, positions: Indices) -> Indices:
        schedule = self.schedule
        rounds, places = np.divmod(positions + schedule.in_stream(epoch), self.length)
        sources, indices = interleave(places, np.array([0, *accumulate(schedule.quotas)]), _PHASE)
        for source in set(sources.tolist()):
            own, identity, chosen = self.ingredients[source], schedule.identities[source], sources == source
            turns = schedule.taken.get(identity, 0) + rounds[chosen] * schedule.quotas[source] + indices[chosen]
            passes, picked = np.divmod(turns, own.sampler.length)
            for number in set(passes.tolist()):
                picked[passes == number] = own.sampler(key(seed, identity), number, picked[passes == number])
            indices[chosen] = own[picked]
        return indices

    def in_steps_of(self, step: int) -> Self:
        """For epochs that leave out a tail shorter than `step`. That opens the next one."""
        return replace(self, schedule=self.schedule._replace(stride=self.length // step * step))

    def continuing(self, old: Schedule, epoch: int, position: int, step: int, *, mid_epoch: bool) -> Self:
        """Going on from a position that `old` has reached. An epoch that has begun keeps its length."""
        new, place = self.schedule, old.in_stream(epoch) + position
        if (new.identities, new.weights, new.num_samples) == (old.identities, old.weights, old.num_samples):
            new = old._replace(names=new.names)
            if old.stride == sum(old.quotas) // step * step:
                return replace(self, schedule=new)
        else:
            sizes, length = [each.sampler.length for each in self.ingredients], sum(old.quotas)
            counts = quotas(sizes, new.weights, length) if mid_epoch and new.num_samples is None else new.quotas
            new, place = new._replace(quotas=list(counts), taken=old.taken_before(place)), 0
        length = sum(new.quotas)
        rest = (length - position) // step * step if mid_epoch or not position else 0
        moved = {"stride": length // step * step, "epoch": epoch, "start": place - position, "following": place + rest}
        return replace(self, schedule=new._replace(**moved))  # type: ignore[arg-type]

    def as_in_version_1(self) -> Sampler:
        """The sampler that release 0.1.0 had for these settings, which started each source anew in every epoch."""
        parts = tuple(map(Repeated, (each.sampler for each in self.ingredients), self.schedule.quotas))
        return parts[0] if len(parts) == 1 else Mixed(parts, not isinstance(parts[0].sampler, InOrder))
