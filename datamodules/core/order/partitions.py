"""An order in which each rank meets the same share of the samples in every epoch, so that its node caches only that."""

from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from datamodules.core.order.blend import Blend, Ingredient, Schedule
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices, InOrder, Sampler, Shuffled, Windowed
from datamodules.core.order.weighted import Repeated, Weighted
from datamodules.errors import ConfigError

_RUN = 64
"""Neighbours stay together, as they lie together in a shard. Runs are short, so that a part has every class."""


def _sizes(length: int, parts: int) -> Indices:
    return length // parts + (np.arange(parts) < length % parts)


def _samples(part: Indices, place: Indices, length: int, parts: int) -> Indices:
    """The samples at places in parts. Parts take runs in turn, then a shorter one, and the first few a last sample."""
    least = length // parts
    run = max(min(_RUN, least), 1)
    in_runs = least // run * run
    return np.select(
        [place < in_runs, place < least],
        [
            (place // run * parts + part) * run + place % run,
            in_runs * parts + part * (least - in_runs) + place - in_runs,
        ],
        least * parts + part,
    )


def _in_whole_steps(positions: Indices, global_batch: int, parts: int) -> tuple[Indices, Indices]:
    """Each position's part, and its place in that part's own epoch."""
    each, (step, slot) = global_batch // parts, np.divmod(positions, global_batch)
    return slot // each, step * each + slot % each


def _resized(sampler: Any, length: int) -> Sampler:
    if isinstance(sampler, Repeated):
        return replace(sampler, sampler=_resized(sampler.sampler, length))
    return cast(Sampler, replace(sampler, length=length))


@dataclass(frozen=True)
class Partitioned:
    """Each step has an equal stretch from each of `parts`, in turn. `sampler` orders each part by itself."""

    parts: int
    global_batch: int
    sampler: InOrder | Shuffled | Windowed | Repeated

    @property
    def length(self) -> int:
        return self.sampler.length

    def __call__(self, seed: int, epoch: int, positions: Indices) -> Indices:
        sizes = _sizes(self.length, self.parts)
        part, place = self._places(positions, sizes)
        for own in np.unique(part).tolist():
            sampler, rows = _resized(self.sampler, sizes.item(own)), part == own
            place[rows] = sampler(key(seed, "part", own), epoch, place[rows])
        return _samples(part, place, self.length, self.parts)

    def _places(self, positions: Indices, sizes: Indices) -> tuple[Indices, Indices]:
        steps, each = self.length // self.global_batch, self.global_batch // self.parts
        part, place = _in_whole_steps(positions, self.global_batch, self.parts)
        slot = positions - steps * self.global_batch
        if (last := slot >= 0).any():  # The short last step has what is left of each part.
            ends = np.cumsum(sizes - steps * each)
            part[last] = np.searchsorted(ends, slot[last], side="right")
            place[last] = sizes[part[last]] - (ends[part[last]] - slot[last])
        return part, place


@dataclass(frozen=True)
class _Share:
    """One part's samples of a mixture's source, by their places in that part."""

    source: Ingredient
    parts: int
    part: int

    def __getitem__(self, places: Indices) -> Indices:
        return self.source[_samples(np.full_like(places, self.part), places, self.source.sampler.length, self.parts)]


def _taken_by_part(schedule: Schedule, parts: int, place: int) -> list[dict[str, int]]:
    """How many samples of each source each part has given before `place` in the whole stream."""
    if schedule.taken_by_part is None or len(schedule.taken_by_part) != parts:  # These parts did not exist then.
        return [{name: count // parts for name, count in schedule.taken_before(place).items()}] * parts
    return [
        schedule._replace(taken=taken).taken_before(place // parts + part * schedule.lead)
        for part, taken in enumerate(schedule.taken_by_part)
    ]


def _divided(schedule: Schedule, global_batch: int, place: int, given: list[dict[str, int]]) -> Schedule:
    """`schedule` for parts that have each `given` so many samples of each source before `place`.

    Each part is further along the pattern of sources than the last, so that a global batch has them in proportion.
    """
    parts, pattern, taken_by_part = len(given), schedule._replace(taken={}), []
    for part, counts in enumerate(given):
        passed = pattern.taken_before((place + part * global_batch) // parts)
        taken_by_part.append(counts | {name: counts.get(name, 0) - count for name, count in passed.items()})
    return schedule._replace(lead=global_batch // parts, taken_by_part=taken_by_part)


@dataclass(frozen=True, repr=False)
class PartitionedBlend(Blend):
    """Each part mixes its own share of every source, by the same weights. All steps are whole."""

    parts: int
    global_batch: int

    def __repr__(self) -> str:
        return f"Partitioned({self.parts}, {self.global_batch}, {super().__repr__()})"

    def __call__(self, seed: int, epoch: int, positions: Indices) -> Indices:
        part, place = _in_whole_steps(positions, self.global_batch, self.parts)
        for own in np.unique(part).tolist():
            place[part == own] = self._of_part(own, epoch)(key(seed, "part", own), epoch, place[part == own])
        return place

    def continuing(self, old: Schedule, epoch: int, position: int, step: int, *, mid_epoch: bool) -> Self:
        """Each part goes on in each source from where it stopped."""
        given = _taken_by_part(old, self.parts, old.in_stream(epoch) + position)
        new = super().continuing(old, epoch, position, step, mid_epoch=mid_epoch).schedule
        return replace(self, schedule=_divided(new, self.global_batch, new.in_stream(epoch) + position, given))

    def _of_part(self, part: int, epoch: int) -> Blend:
        whole = self.schedule
        assert whole.taken_by_part is not None
        start = whole.in_stream(epoch) // self.parts + part * whole.lead
        schedule = whole._replace(taken=whole.taken_by_part[part], epoch=epoch, start=start, following=None)
        return Blend(tuple(self._share(source, part) for source in self.ingredients), schedule)

    def _share(self, source: Ingredient, part: int) -> Ingredient:
        if not (sizes := _sizes(source.sampler.length, self.parts)).all():
            return source  # It has too few samples to divide.
        members = cast(Indices, _Share(source, self.parts, part))
        return replace(source, sampler=_resized(source.sampler, sizes.item(part)), members=members)


def partitioned(sampler: Sampler, parts: int, global_batch: int, *, drop_last: bool) -> Sampler:
    """`sampler`'s kind of order, in `parts` fixed parts."""
    if isinstance(sampler, Blend):
        if not drop_last:
            raise ConfigError("With partitions, a mixture takes only whole steps. Set drop_last=true.")
        schedule = _divided(sampler.schedule, global_batch, 0, [{}] * parts)
        return PartitionedBlend(sampler.ingredients, schedule, parts, global_batch)
    if isinstance(sampler, Repeated) and isinstance(drawn := sampler.sampler, Weighted):
        sampler = Weighted(drawn.weights, replace(sampler, sampler=drawn.sampler))
    if isinstance(sampler, Weighted):  # A part owns stretches of the line of weights, and so the samples on them.
        return replace(sampler, sampler=partitioned(sampler.sampler, parts, global_batch, drop_last=drop_last))
    if not isinstance(sampler, InOrder | Shuffled | Windowed | Repeated):
        raise ConfigError(f"partitions cannot divide this module's own sampler, {type(sampler).__name__}. Unset it.")
    return Partitioned(parts, global_batch, sampler)
