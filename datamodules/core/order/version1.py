"""The samplers of mixtures in release 0.1.0, which runs that began there keep. `Blend` has taken their place.

Their `repr`s and results are in stored checkpoints, so neither may change.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from datamodules.core.order.mixture import interleave
from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices, Sampler


@dataclass(frozen=True)
class Repeated:
    """`length` samples in passes of another sampler, each in its own order."""

    sampler: Sampler
    length: int

    def __call__(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if self.length <= self.sampler.length:
            return self.sampler(seed, epoch, positions)
        passes, indices = np.divmod(positions, self.sampler.length)
        for number in set(passes.tolist()):
            members = passes == number
            indices[members] = self.sampler(key(seed, "pass", number) if number else seed, epoch, indices[members])
        return indices


@dataclass(frozen=True)
class Mixed:
    """Interleaves sources that lie end to end."""

    parts: tuple[Repeated, ...]
    shuffled: bool

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts)

    def __call__(self, seed: int, epoch: int, positions: Indices) -> Indices:
        ends = np.array([0, *accumulate(part.length for part in self.parts)])
        starts = [0, *accumulate(part.sampler.length for part in self.parts)]
        sources, indices = interleave(positions, ends, key(seed, epoch if self.shuffled else 0, "mixture"))
        for source in set(sources.tolist()):
            part, members = self.parts[source], sources == source
            turns, size = indices[members], part.sampler.length
            if not self.shuffled and part.length < size:  # Or a light source would give the same prefix for ever.
                turns = (turns + epoch * part.length % size) % size
            indices[members] = starts[source] + part(key(seed, "source", source), epoch, turns)
        return indices
