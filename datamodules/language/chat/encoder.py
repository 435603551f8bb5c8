"""From rendered conversations to tokens, whose top bit says that they are scored."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.core.order.samplers import Indices
from datamodules.core.runtime.jit import kernel
from datamodules.language.chat.renderer import Renderer, Texts, TrainOn
from datamodules.language.chat.template import ChatTemplate, Span
from datamodules.language.store.inputs import Encoded
from datamodules.language.text.tokenizer import BulkEncoder, Tokenizer
from datamodules.language.text.word_cache import Ids

Scored = NDArray[np.bool_]
_RULES = 4
"""Goes up when a row would be rendered or scored otherwise, so that stored tokens are made again."""


@kernel
def _overlapping(offsets: Indices, counts: Indices, spans: Indices) -> Scored:
    """The tokens that overlap a span, given as its text, start and end. One may join a header to the answer."""
    scored, token, span = np.zeros(len(offsets), np.bool_), 0, 0
    for text, count in enumerate(counts):
        for _ in range(count):
            start, end = offsets[token, 0], offsets[token, 1]
            while span < len(spans) and (spans[span, 0] < text or (spans[span, 0] == text and spans[span, 2] <= start)):
                span += 1
            scored[token] = span < len(spans) and spans[span, 0] == text and spans[span, 1] < max(end, start + 1)
            token += 1
    return scored


@kernel
def _byte_offsets(ids: Ids, counts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    """Each token's start and end within its text, and each text's count of bytes."""
    offsets, totals, token = np.empty((len(ids), 2), np.int64), np.zeros(len(counts), np.int64), 0
    for text, count in enumerate(counts):
        for _ in range(count):
            offsets[token, 0] = totals[text]
            totals[text] += lengths[ids[token]]
            offsets[token, 1] = totals[text]
            token += 1
    return offsets, totals


def _in_bytes(text: str, spans: list[Span]) -> tuple[list[Span], int]:
    """The spans, and the text's length."""
    if text.isascii():
        return spans, len(text)
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    *edges, length = accumulate(len(text[start:end].encode()) for start, end in pairwise(edges))
    return list(zip(edges[::2], edges[1::2], strict=True)), length


def _table(spans: list[list[Span]]) -> Indices:
    return np.array([(text, *span) for text, own in enumerate(spans) for span in own], np.int64).reshape(-1, 3)


class ChatEncoder:
    """The token store's `Encoder` for conversations.

    For each row it also stores the hash of the prompt, each text's count of tokens, and each one's first scored token.
    """

    def __init__(
        self, tokenizer: Tokenizer, templates: dict[str, ChatTemplate], train_on: TrainOn, views: int, described: object
    ) -> None:
        """The `repr` of `described` goes into the store's key. It covers the templates and how rows are read."""
        self._tokenizer, self._views, self.columns = tokenizer, views, 1 + 2 * views
        self._described = repr((_RULES, tokenizer.identity, train_on, views, described))
        self._encode = BulkEncoder(tokenizer)
        self.prepare = Renderer(templates, tokenizer.added_tokens, train_on, views)

    def __repr__(self) -> str:
        return self._described

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint16 if self._tokenizer.vocab_size <= 1 << 15 else np.uint32)

    def encode(self, rendered: Texts) -> Encoded:
        ids, counts, scored = self._tokenised(rendered.texts, rendered.spans)
        starts = counts.cumsum() - counts
        scored[starts[counts > 0]] = False  # Nothing comes before a first token.
        places = np.append(np.flatnonzero(scored), len(ids))
        firsts = (places[places.searchsorted(starts)] - starts).reshape(-1, self._views)
        counts = counts.reshape(-1, self._views)
        sound = (firsts < counts).all(axis=1)
        faults = {
            position: rendered.faults.get(position, ": the chat template leaves nothing of it to score.")
            for position in np.flatnonzero(~sound).tolist()
        }
        tokens = (ids | scored.astype(np.uint32) << 8 * self.dtype.itemsize - 1).astype(self.dtype)
        tokens = tokens[np.repeat(sound, counts.sum(axis=1))] if faults else tokens
        facts = np.column_stack([np.array(rendered.hashes, np.int64), counts, firsts])
        return Encoded(tokens, counts.sum(axis=1) * sound, facts, faults)

    def _tokenised(self, texts: list[str], spans: list[list[Span]]) -> tuple[Ids, Indices, Scored]:
        """The bytes of a byte-level tokenizer's ids tell where they lie, which is much quicker than to ask it."""
        if not self._tokenizer.is_byte_level:
            return self._by_library(texts, spans)
        ids, counts = self._encode(texts)
        offsets, totals = _byte_offsets(ids, counts, self._tokenizer.byte_lengths)
        measured = list(map(_in_bytes, texts, spans))
        scored, ends = _overlapping(offsets, counts, _table([own for own, _ in measured])), counts.cumsum()
        for text in np.flatnonzero(totals != [length for _, length in measured]):  # The tokenizer changed these.
            scored[ends[text] - counts[text] : ends[text]] = self._by_library([texts[text]], [spans[text]])[2]
        return ids, counts, scored

    def _by_library(self, texts: list[str], spans: list[list[Span]]) -> tuple[Ids, Indices, Scored]:
        if self._tokenizer.has_offsets:
            ids, counts, offsets = self._tokenizer.encode_with_offsets(texts)
            return ids, counts, _overlapping(offsets, counts, _table(spans))
        ids, counts = self._tokenizer.encode_flat(texts)
        scored = np.zeros(len(ids), np.bool_)
        for text, own, end, count in zip(texts, spans, counts.cumsum(), counts, strict=True):
            whole, marks = ids[end - count : end], scored[end - count : end]
            for span in own:  # An edge lies where the ids of the text before it part from those of the whole.
                before, through = self._tokenizer.encode([text[:edge] for edge in span])
                first, last = _shared(before, whole), _shared(through, whole)
                marks[first : last + (last < len(through))] = True
        return ids, counts, scored


def _shared(first: list[int], second: Ids) -> int:
    """The length of their common start."""
    count = min(len(first), len(second))
    return int(np.append(np.not_equal(first[:count], second[:count]), True).argmax())
