"""One interface to `tokenizers` before and after 1.0, which moved encoding to `Tokenizer.compile()`."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import tokenizers

from datamodules.core.order.rng import key
from datamodules.core.order.samplers import Indices
from datamodules.errors import ConfigError, DataError
from datamodules.language.text import word_rules
from datamodules.language.text.word_cache import ByteLevelCache, Ids, SeparatedCache, WordCache

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
# Before a space between words, after a line, and before punctuation, for scripts without spaces.
_CUTS = [re.compile(pattern) for pattern in (r"(?<=\S)(?= \S)", r"(?<=\S\n)(?=\S)", r"(?<=\w)(?=[^\w\s])")]
_CONTEXT, _LONGEST_PIECE = 128, 1 << 22


def byte_level_bpe(vocab: dict[str, int], merges: Sequence[Sequence[str]]) -> str:
    """The `tokenizer.json` of a tokenizer that works as GPT-2's does."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor"))
    parts = {"pre_tokenizer": byte_level, "decoder": byte_level, "added_tokens": []}
    return json.dumps({"version": "1.0", **unused, **parts, "model": {"type": "BPE", "vocab": vocab, "merges": merges}})


def _flat(ids: list[list[int]]) -> tuple[Ids, Indices]:
    counts = np.fromiter(map(len, ids), np.int64, len(ids))
    return np.fromiter(chain.from_iterable(ids), np.uint32, counts.sum()), counts


@lru_cache(2)
def _load(definition: str) -> tuple[Any, dict[str, Any]]:
    """The library's tokenizer, and its parsed definition less the large tables. A mixture's sources share them."""
    parts = json.loads(definition)
    if "added_tokens" not in parts or parts.get("padding") or parts.get("truncation"):
        parts = {"added_tokens": []} | parts | {"padding": None, "truncation": None}
        definition = json.dumps(parts)
    engine = tokenizers.Tokenizer.from_str(definition)
    parts["model"] |= {name: None for name in ("vocab", "merges") if name in parts["model"]}
    return engine.compile() if hasattr(engine, "compile") else engine, parts


class Tokenizer:
    """A tokenizer that never pads or truncates, and adds no token unasked. It pickles as its definition."""

    def __init__(
        self,
        definition: str,
        origin: str,
        special_tokens: Mapping[str, Any] | None = None,
        chat_template: str | Mapping[str, str] | None = None,
    ) -> None:
        """`definition` is a `tokenizer.json`. `special_tokens` has `eos_token` and the like."""
        self.definition, self.origin = definition, origin
        self.special_tokens, self.chat_template = dict(special_tokens or {}), chat_template

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.definition, self.origin, self.special_tokens, self.chat_template)

    @cached_property
    def identity(self) -> int:
        """The same for tokenizers that give the same ids."""
        return key(self.definition)

    @cached_property
    def _loaded(self) -> tuple[Any, dict[str, Any]]:
        try:
            return _load(self.definition)
        except Exception as error:  # The library raises nothing narrower.
            raise DataError(f"{self.origin} is not a tokenizer that the tokenizers library reads: {error}") from None

    @property
    def _engine(self) -> Any:
        return self._loaded[0]

    @property
    def _parts(self) -> dict[str, Any]:
        return self._loaded[1]

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._engine.get_vocab())

    @cached_property
    def vocab_size(self) -> int:
        return int(max(self.vocabulary.values(), default=0)) + 1

    @cached_property
    def added_tokens(self) -> list[str]:
        """Those that are matched in the text as they are, such as the special ones."""
        return [token["content"] for token in self._parts["added_tokens"]]

    @cached_property
    def byte_lengths(self) -> Indices:
        """For a byte-level tokenizer, whose vocabulary has a character for each byte: the bytes of each id."""
        lengths = np.zeros(self.vocab_size, np.int64)
        lengths[list(self.vocabulary.values())] = list(map(len, self.vocabulary))
        for token in self.added_tokens:
            lengths[self.vocabulary[token]] = len(token.encode())
        return lengths

    def id_of(self, field: str, token: str) -> int:
        if token not in self.vocabulary:
            raise ConfigError(f"{field} is {token!r}, which is not a token of {self.origin}.")
        return self.vocabulary[token]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text, such as its BOS."""
        (bare,), (framed,) = self.encode(["a"]), self.encode(["a"], framed=True)
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    def end_id(self, *, by_name: bool = False) -> int | None:
        """The configured end token; else, unless `by_name`, what it puts after a text; else a customary one."""
        own = self.vocabulary.get(token) if (token := self.special_tokens.get("eos_token")) else None
        customary = map(self.vocabulary.get, _END_TOKENS)
        last = [] if by_name else self.frame[1][-1:]
        return next((each for each in (own, *last, *customary) if each is not None), None)

    def encode(self, texts: list[str], *, framed: bool = False) -> list[list[int]]:
        with self._encoding():
            return self._encode(texts, framed)

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except Exception as error:
            raise DataError(f"The tokenizer {self.origin} cannot encode the text: {error}") from None

    def _encode(self, texts: list[str], framed: bool) -> list[list[int]]:
        encode = getattr(self._engine, "encode_batch_fast", self._engine.encode_batch)
        return [encoding.ids for encoding in encode(texts, add_special_tokens=framed)]

    def encode_flat(self, texts: list[str]) -> tuple[Ids, Indices]:
        """All the ids, end to end, and each text's count."""
        return _flat(self.encode(texts))

    @cached_property
    def is_byte_level(self) -> bool:
        """Whether it is a byte-level BPE that tokenises each word by itself."""
        return word_rules.is_byte_level(self._parts)

    def word_cache(self) -> WordCache | None:
        """A new one, if the tokenizer is of a kind that allows it."""
        if self.is_byte_level:
            return ByteLevelCache(self.encode_flat, word_rules.byte_level_cuts(self._parts), self.byte_lengths)
        if not word_rules.drops_spaces(self._parts):
            return None
        plain = (each for each in self._parts["added_tokens"] if not each.get("normalized"))
        separator = next((each["content"] for each in plain), None)
        # A SentencePiece normaliser has a table of its own, which need not keep white space.
        spaced, broken, first, second = self.encode(["a b", "a\nb", "a", "b"])
        if separator is None or not spaced == broken == first + second:
            return None
        return SeparatedCache(self.encode_flat, separator, self.vocabulary[separator])

    @property
    def has_offsets(self) -> bool:
        """Whether the library tells each token's characters. From 1.0 it does not."""
        return not hasattr(tokenizers.Tokenizer, "compile")

    def encode_with_offsets(self, texts: list[str]) -> tuple[Ids, Indices, Indices]:
        """As `encode_flat`, and each token's start and end in its text."""
        with self._encoding():
            found = self._engine.encode_batch(texts, add_special_tokens=False)
        ids, counts = _flat([each.ids for each in found])
        edges = chain.from_iterable(chain.from_iterable(each.offsets for each in found))
        return ids, counts, np.fromiter(edges, np.int64, 2 * len(ids)).reshape(-1, 2)

    def decode(self, ids: list[int]) -> str:
        return str(self._engine.decode(ids, skip_special_tokens=False))

    def pieces(self, blocks: Iterable[str]) -> Iterator[str]:
        """A document's blocks, cut again where that changes no token, so that a huge one takes little memory."""
        held = ""
        for block in blocks:
            if held and (cut := self._cut(held)):
                yield held[: cut[0]]
                held = held[cut[1] :]
            held += block
        if held:
            yield held

    def _cut(self, text: str) -> tuple[int, int] | None:
        """Where a piece may end and the next begin, which is after a space if the tokenizer puts one back."""
        for pattern in _CUTS:
            for found in islice(
                pattern.finditer(text, max(len(text) - 16 * _CONTEXT, _CONTEXT), len(text) - _CONTEXT), 4
            ):
                at = found.start()
                before, after = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
                whole, left, *rights = self.encode([before + after, before, after, after.removeprefix(" ")])
                for skipped, right in enumerate(rights):
                    if left + right == whole:
                        return at, at + skipped
        return (len(text), len(text)) if len(text) > _LONGEST_PIECE else None


class PythonTokenizer(Tokenizer):
    """A Transformers tokenizer that no `tokenizer.json` describes, such as ByT5's. It is called as it is."""

    def __init__(self, wrapped: Any, origin: str) -> None:
        super().__init__("", origin, wrapped.special_tokens_map, wrapped.chat_template)
        self._wrapped, self._lock = wrapped, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonTokenizer, (self._wrapped, self.origin)

    @cached_property
    def identity(self) -> int:
        options = {name: value for name, value in self._wrapped.init_kwargs.items() if isinstance(value, bool | str)}
        return key(type(self._wrapped).__name__, repr(sorted(self.vocabulary.items())), repr(sorted(options.items())))

    @cached_property
    def _loaded(self) -> tuple[Any, dict[str, Any]]:
        return self._wrapped, {"model": {}, "added_tokens": []}

    def _encode(self, texts: list[str], framed: bool) -> list[list[int]]:
        with self._lock:
            return [self._wrapped.encode(text, add_special_tokens=framed, verbose=False) for text in texts]

    @cached_property
    def added_tokens(self) -> list[str]:
        return list(self._wrapped.get_added_vocab())

    @property
    def has_offsets(self) -> bool:
        return False


class BulkEncoder:
    """A tokenizer's `encode_flat` for much text, from many threads. It holds a `WordCache` for each, if that suits."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._own = tokenizer, threading.local()

    def __call__(self, texts: list[str]) -> tuple[Ids, Indices]:
        if not hasattr(self._own, "cache"):
            self._own.cache = self._tokenizer.word_cache()
        cache: WordCache | None = self._own.cache
        return self._tokenizer.encode_flat(texts) if cache is None else cache.encode(texts)
