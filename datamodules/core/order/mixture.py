"""Epochs of a chosen length, and mixtures whose weights hold in every stretch of one. Neither needs a table."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from datamodules.core.order.samplers import Indices
from datamodules.core.runtime.jit import brief
from datamodules.errors import ConfigError

_HEAVY = Fraction(1, 20)
"""By default an epoch is long enough to cover each source that has more than this share of the weight."""


def quotas(sizes: Sequence[int], weights: Sequence[float], length: int | None) -> tuple[int, ...]:
    """How many samples each source gives an epoch: at least one. `length` is the epoch's, if the user has set it."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    if length is None:
        heavy = _HEAVY if max(shares) > _HEAVY else max(shares) / 2
        longest = max(size / share for size, share in zip(sizes, shares, strict=True) if share > heavy)
        return tuple(max(math.floor(longest * share), 1) for share in shares)
    if length < len(sizes):
        raise ConfigError(f"num_samples is {length}, too few for a mixture of {len(sizes)} sources.")
    counts = [high - low for low, high in pairwise([0, *(round(length * share) for share in accumulate(shares))])]
    while 0 in counts:
        counts[counts.index(max(counts))] -= 1
        counts[counts.index(0)] = 1
    return tuple(counts)


@brief
def interleave(positions: Indices, ends: Indices, phase: int) -> Any:
    """Each position's source, and how many earlier positions have that source.

    The sources are halved again and again, and at each level the halves alternate as evenly as their counts allow, like
    the steps of a line on a screen. So over any stretch, a source is off its share by less than one sample a level.
    """
    sources, turns = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    for i, turn in enumerate(positions):
        low, high = 0, len(ends) - 1
        while high - low > 1:
            middle = (low + high) // 2
            left, total = ends[middle] - ends[low], ends[high] - ends[low]
            # `turn * left` may overflow. A float gives the quotient nearly, and the wrapped remainder corrects it.
            before = np.int64(float(turn) * left / total)
            rest = turn * left - before * total + phase % total
            before, rest = before + rest // total, rest % total
            low, high, turn = (low, middle, before) if rest + left >= total else (middle, high, turn - before)
        sources[i], turns[i] = low, turn
    return sources, turns


def turns_before(position: int, counts: Sequence[int], phase: int) -> list[int]:
    """How many of the positions before `position` each source has in `interleave`."""
    if len(counts) == 1:
        return [position]
    middle, total = len(counts) // 2, sum(counts)
    left = (position * sum(counts[:middle]) + phase % total) // total
    return turns_before(left, counts[:middle], phase) + turns_before(position - left, counts[middle:], phase)
