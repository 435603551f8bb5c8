"""Packing whole conversations into rows."""

from typing import Any

import numpy as np

from datamodules.core.order.samplers import Indices
from datamodules.core.runtime.jit import inlined, kernel

_PAIRS_TRIED = 256
_GOLDEN = (5**0.5 - 1) / 2  # The fractions of its multiples are evenly spread.


@inlined
def _longest_left(below: Indices, kind: int) -> int:
    """The longest kind, up to `kind`, that still has conversations; 0 if none has."""
    while below[kind] != kind:
        below[kind] = below[below[kind]]
        kind = below[kind]
    return kind


@kernel
def _fill_rows(lengths: Indices, left: Indices, room: int, spread: Indices, reserve: int) -> Any:
    """The kinds in the order that they are placed, and where each row ends.

    A kind is a distinct length. Kinds count from 1, and `left[k]` conversations of length `lengths[k]` remain.
    While more than `reserve` stays free, a row takes its kinds from `spread`, in turn.
    """
    kinds, ends = np.empty(left.sum(), np.int64), np.empty(left.sum(), np.int64)
    below, placed, rows, turn = np.arange(len(lengths)), 0, 0, 0
    while placed < len(kinds):
        free = room
        while True:
            kind = _longest_left(below, np.searchsorted(lengths, free, "right") - 1)
            if not kind:
                break
            first, tries = kind, _PAIRS_TRIED if lengths[kind] < free < room else 0
            while turn < len(spread) and not left[spread[turn]]:
                turn += 1
            if turn < len(spread) and reserve + lengths[spread[turn]] <= free < room:
                kind, turn, tries = spread[turn], turn + 1, 0
            while tries and 2 * lengths[first] >= free:
                second = np.searchsorted(lengths, free - lengths[first])
                if lengths[second] == free - lengths[first] and left[second] > int(second == first):
                    kind = first
                    break
                first, tries = _longest_left(below, first - 1), tries - 1
            kinds[placed], placed, free = kind, placed + 1, free - lengths[kind]
            left[kind] -= 1
            below[kind] = kind if left[kind] else kind - 1
        ends[rows], rows = placed, rows + 1
    return kinds, ends[:rows]


def pack(lengths: Indices, room: int) -> tuple[Indices, Indices]:
    """The conversations in the order that they are placed, and where each row ends in that order.

    A row takes the longest conversation that fits, again and again, unless two others would fill it exactly. Where
    lengths are much alike, that leaves only the shortest for the last rows, which they cannot fill. So rows that begin
    with a mix of all lengths are tried too, and the packing with the fewest rows is kept.
    """
    distinct, counts = np.unique(lengths, return_counts=True)
    spread = np.repeat(np.arange(len(distinct)) + 1, counts)[np.argsort(np.arange(len(lengths)) * _GOLDEN % 1)]
    mean = int(lengths.sum()) // max(len(lengths), 1)
    packings = (
        _fill_rows(np.append(0, distinct), np.append(0, counts), room, spread, reserve)
        for reserve in (room, 2 * mean, 3 * mean // 2)
    )
    kinds, ends = min(packings, key=lambda packing: len(packing[1]))
    order = np.empty(len(lengths), np.int64)
    order[np.argsort(kinds, kind="stable")] = np.argsort(lengths, kind="stable")
    return order, ends
