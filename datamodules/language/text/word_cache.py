"""Tokenising each distinct word once.

Most tokenizers never make a token that runs from one word into the next (see `word_rules`). So the ids of a text are
those of its words, and most words have been seen already. The library still tokenises every new word, so the ids are
its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.order.samplers import Indices
from datamodules.core.runtime.jit import inlined, kernel
from datamodules.language.text.word_rules import Cuts, space_cuts

Ids = NDArray[np.uint32]
Encode = Callable[[list[str]], tuple[Ids, Indices]]
"""From texts to all their ids, end to end, and each text's count."""

_MOST_WORDS, _MOST_BYTES, _SLOTS = 1 << 21, 1 << 25, 1 << 22
_END_OF_WORD = 0xFF  # No UTF-8 has it.
_WORDS_A_TEXT = 256  # New words go to the library in runs, since each text that it is given is costly.


@inlined
def _follows_a_word(text: Any, at: int) -> bool:
    """Whether the character before `at` is certainly no white space."""
    if text[at - 1] < 0x80:
        return bool(0x20 < text[at - 1] < 0x7F)
    while text[at - 1] < 0xC0:
        at -= 1
    return text[at - 1] != 0xC2 and not 0xE1 <= text[at - 1] <= 0xE3


@inlined
def _holds(spellings: Any, at: int, text: Any, start: int, stop: int) -> bool:
    for i in range(stop - start):
        if spellings[at + i] != text[start + i]:
            return False
    return bool(spellings[at + stop - start] == _END_OF_WORD)


@kernel
def _find_words(text: Any, ends: Indices, cuts: Any, slots: Any, spellings: Any, places: Any, known: int) -> Any:
    """Each word's number, each text's last word, and the count of words known now that the new ones are entered.

    `slots` is a hash table of numbers, from 1. Word `n` is spelt from `places[n]` in `spellings`.
    """
    words, lasts = np.empty(len(text), np.int32), np.empty(len(ends), np.int64)
    count, start = 0, 0
    for number, end in enumerate(ends):
        while start < end:
            stop, code = start + 1, np.uint64(text[start])
            while stop < end and not cuts[text[stop - 1], text[stop]]:
                if text[stop] == 0x20 and _follows_a_word(text, stop):
                    break
                code = code * np.uint64(257) + np.uint64(text[stop])
                stop += 1
            slot = np.int64(code * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) & (_SLOTS - 1)
            while slots[slot] and not _holds(spellings, places[slots[slot] - 1], text, start, stop):
                slot = (slot + 1) & (_SLOTS - 1)
            if not slots[slot]:
                at = places[known]
                for i in range(stop - start):
                    spellings[at + i] = text[start + i]
                spellings[at + stop - start] = _END_OF_WORD
                known += 1
                places[known], slots[slot] = at + stop - start + 1, known
            words[count], count, start = slots[slot] - 1, count + 1, stop
        lasts[number] = count
    return words[:count], lasts, known


@kernel
def _joined(spellings: Any, places: Any, cuts: Any) -> NDArray[np.uint8]:
    """Words in runs, without the mark between two that would part there anyway."""
    out, made = np.empty(places[-1] - places[0], np.uint8), 0
    for word in range(1, len(places)):
        mark = places[word] - 1
        for at in range(places[word - 1], mark):
            out[made], made = spellings[at], made + 1
        following = spellings[mark + 1] if word % _WORDS_A_TEXT and word < len(places) - 1 else _END_OF_WORD
        if not (cuts[spellings[mark - 1], following] or (following == 0x20 and _follows_a_word(spellings, mark))):
            out[made], made = _END_OF_WORD, made + 1
    return out[:made]


@kernel
def _spell_out(words: Any, lasts: Indices, ids: Ids, places: Any) -> tuple[Ids, Indices]:
    total = 0
    for word in words:
        total += places[word + 1] - places[word]
    out, counts = np.empty(total, np.uint32), np.empty(len(lasts), np.int64)
    made, first = 0, 0
    for number, last in enumerate(lasts):
        before = made
        for word in words[first:last]:
            for i in range(places[word], places[word + 1]):
                out[made], made = ids[i], made + 1
        counts[number], first = made - before, last
    return out, counts


def _texts(spelt: NDArray[np.uint8]) -> list[str]:
    return spelt.tobytes().decode(errors="surrogateescape").split("\udcff")[:-1]


class WordCache:
    """For one thread. It starts again when it is full, so it never takes much over 100 MB."""

    def __init__(self, encode: Encode, cuts: Cuts) -> None:
        self._encode, self._cuts = encode, cuts
        self._spellings, self._ids = np.empty(_MOST_BYTES, np.uint8), np.empty(0, np.uint32)
        self._spelling_places, self._id_places = np.zeros((2, _MOST_WORDS + 1), np.int32)
        self._clear()

    def _clear(self) -> None:
        self._slots, self._known = np.zeros(_SLOTS, np.int32), 0

    def encode(self, texts: list[str]) -> tuple[Ids, Indices]:
        encoded = [text.encode() for text in texts]
        text = np.frombuffer(b"".join(encoded), np.uint8)
        most = len(text) // 2 + 128  # New words, of which only so many have one byte.
        if most > _MOST_WORDS:
            return self._encode(texts)
        if self._known + most > _MOST_WORDS or self._spelling_places[self._known] + len(text) + most > _MOST_BYTES:
            self._clear()
        ends = np.fromiter(map(len, encoded), np.int64, len(texts)).cumsum()
        words, lasts, known = _find_words(
            text, ends, self._cuts, self._slots, self._spellings, self._spelling_places, self._known
        )
        try:
            self._learn(known)
        except BaseException:
            self._clear()  # The table names words that have no ids.
            raise
        found: tuple[Ids, Indices] = _spell_out(words, lasts, self._ids, self._id_places)
        return found

    def _learn(self, known: int) -> None:
        """Tokenise the words that were just entered."""
        places = self._spelling_places[self._known : known + 1]
        ids, counts = self._in_runs(places) or self._encode(self._words(places))
        if (used := self._id_places.item(self._known)) + len(ids) > len(self._ids):
            self._ids = np.concatenate([self._ids[:used], np.empty(used + len(ids), np.uint32)])
        self._ids[used : used + len(ids)] = ids
        self._id_places[self._known + 1 : known + 1], self._known = used + counts.cumsum(), known

    def _words(self, places: NDArray[np.int32]) -> list[str]:
        return _texts(self._spellings[places[0] : places[-1]])

    def _in_runs(self, places: NDArray[np.int32]) -> tuple[Ids, Indices] | None:
        """The ids of the words between `places`, and each one's count; None if they must be tokenised one by one."""
        raise NotImplementedError


class ByteLevelCache(WordCache):
    """The tokens' bytes tell which word each is from, unless the tokenizer has changed some."""

    def __init__(self, encode: Encode, cuts: Cuts, byte_lengths: Indices) -> None:
        super().__init__(encode, cuts)
        self._byte_lengths = byte_lengths

    def _in_runs(self, places: NDArray[np.int32]) -> tuple[Ids, Indices] | None:
        ids, _ = self._encode(_texts(_joined(self._spellings, places, self._cuts)))
        token_edges, word_edges = np.append(0, self._byte_lengths[ids].cumsum()), (np.diff(places) - 1).cumsum()
        lasts = token_edges.searchsorted(word_edges).clip(max=len(ids))
        if np.array_equal(token_edges[lasts], word_edges) and lasts.max(initial=0) == len(ids):
            return ids, np.diff(lasts, prepend=0)
        return None


class SeparatedCache(WordCache):
    """For a tokenizer that drops white space. An added token marks each word's end, unless the words hold it too."""

    def __init__(self, encode: Encode, separator: str, separator_id: int) -> None:
        super().__init__(encode, space_cuts())
        self._separator, self._separator_id = f"\n{separator}\n", separator_id

    def _in_runs(self, places: NDArray[np.int32]) -> tuple[Ids, Indices] | None:
        words = self._words(places)
        runs = (words[start : start + _WORDS_A_TEXT] for start in range(0, len(words), _WORDS_A_TEXT))
        ids, _ = self._encode([self._separator.join([*run, ""]) for run in runs])
        if len(ends := np.flatnonzero(ids == self._separator_id)) != len(words):
            return None
        return np.delete(ids, ends), np.diff(ends, prepend=-1) - 1
