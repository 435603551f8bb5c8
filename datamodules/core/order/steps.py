"""Cutting an epoch into steps and sharing each step among ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from datamodules.core.order.rng import Draws, recent_key
from datamodules.core.order.samplers import Indices, Sampler

AFTER_TRAINING = -1
"""The epoch of an evaluation pass outside `fit`."""
_SAMPLED_AT_ONCE = 4096


class Step(NamedTuple):
    """One rank's batch: which samples, and where in the epoch they stand."""

    seed: int
    epoch: int
    positions: Indices
    indices: Indices

    def draws(self, purpose: int | str, rows: slice | Indices = slice(None)) -> Draws:
        """Random numbers for these samples that do not depend on ranks, workers, batch size or backend."""
        return Draws(recent_key(self.seed, self.epoch, "draws", purpose), self.positions[rows])


@dataclass(frozen=True)
class Order:
    """Step `s` covers positions from `s * global_batch`, and ranks take consecutive parts of it.

    No position is repeated to fill a step. A tail too short to give every rank a sample borrows from the step before.
    At batch size 1 that step has none to spare: the two are then joined, or else some ranks have a step fewer.
    """

    sampler: Sampler
    batch_size: int
    rank: int = 0
    ranks: int = 1
    may_join: bool = False
    drop_last: bool = False
    first: int = 0
    start: int = 0
    """The position of step `first`. Both are 0, except for the rest of an epoch that began with another batch size."""

    def resumed_at(self, position: int) -> "Order":
        """The rest of an epoch. Its steps are numbered so that it ends at the same number as a whole epoch."""
        rest = replace(self, start=position)
        return replace(rest, first=len(self) - len(rest))

    @property
    def whole(self) -> "Order":
        return replace(self, first=0, start=0)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks

    @cached_property
    def _ending(self) -> tuple[int, int, int]:
        """The number of steps, and the last one's first position and end."""
        steps, last, end = self._cut(self.sampler.length - self.start)
        return self.first + steps, self.start + last, self.start + end

    def _cut(self, length: int) -> tuple[int, int, int]:
        full, tail = divmod(length, self.global_batch)
        if self.drop_last or not tail:
            return full, (full - 1) * self.global_batch, full * self.global_batch
        if tail < self.ranks and full and self.batch_size > 1:
            return full + 1, length - self.ranks, length
        if tail < self.ranks and full and self.may_join:
            return full, (full - 1) * self.global_batch, length
        return full + 1, length - tail, length

    def __len__(self) -> int:
        steps, start, stop = self._ending
        return steps - (steps > 0 and stop - start <= self.rank)

    @property
    def most_steps(self) -> int:
        """The steps of the rank that has the most."""
        return self._ending[0]

    def position(self, step: int) -> int:
        """How many positions all ranks together have covered before `step`."""
        steps, last, end = self._ending
        return end if step >= steps else min(self.start + (step - self.first) * self.global_batch, last)

    def steps(self, seed: int, epoch: int, first: int = 0) -> Iterator[Step]:
        """This rank's steps of one epoch, from step `first`."""
        last = max(len(self) - 2, first)  # Only the last two steps can be short.
        together = max(_SAMPLED_AT_ONCE // self.batch_size, 1)
        for low, high in pairwise(chain(range(first, last, together), range(last, len(self) + 1))):
            start = self.position(low)
            each, extra = divmod(self.position(low + 1) - start, self.ranks)
            start += self.rank * each + min(self.rank, extra)
            starts = start + self.global_batch * np.arange(high - low, dtype=np.int64)
            positions = starts[:, None] + np.arange(each + (self.rank < extra))
            indices = self.sampler(seed, epoch, positions.ravel()).reshape(positions.shape)
            yield from map(partial(Step, seed, epoch), positions, indices)
