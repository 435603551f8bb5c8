"""Which tokenizers give a word the same ids wherever it stands, and where their words end.

Each function takes a parsed `tokenizer.json`. A kind that is not known to be safe is left to the library.
"""

import re
import string
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Cuts = NDArray[np.bool_]
"""For each two bytes: whether a word ends between them. One always ends before the space that follows it."""
_SPACE_SPLITTERS = ("WhitespaceSplit", "Whitespace", "BertPreTokenizer")
_LOCAL_NORMALIZERS = ("Precompiled", "BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD")
_CONTRACTION, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {
    rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    for digits in ("", "{1,3}")
}
"""Those of Qwen and Llama 3. A space can only open a match, or continue other white space."""


def _steps(definition: dict[str, Any], stage: str, listed_as: str) -> list[dict[str, Any]]:
    step = definition.get(stage)
    return list(step.get(listed_as, [step])) if step else []


def is_byte_level(definition: dict[str, Any]) -> bool:
    """Whether it is a BPE of the GPT-2 family, whose tokens never run from a word into a space or punctuation."""
    model = definition["model"]
    *before, last = _steps(definition, "pre_tokenizer", "pretokenizers") or [{}]
    by_pattern = [
        step.get("pattern", {}).get("Regex") in _PATTERNS and step["behavior"] == "Isolated" and not step.get("invert")
        for step in before
        if step["type"] != "Digits"
    ]
    return (
        "merges" in model
        and not model.get("dropout")
        and definition.get("normalizer") in (None, {"type": "NFC"})
        and last.get("type") == "ByteLevel"
        and last.get("add_prefix_space") is False
        and all(by_pattern)
        and bool(by_pattern or last.get("use_regex", True))
        and not any(token.get("rstrip") or re.search(r"\S ", token["content"]) for token in definition["added_tokens"])
    )


def byte_level_cuts(definition: dict[str, Any]) -> Cuts:
    """Before punctuation, unless an added token runs across."""
    cuts, added = np.zeros((256, 256), np.bool_), definition["added_tokens"]
    if not any(token.get("single_word") for token in added):
        letters, others = (string.ascii_letters + string.digits).encode(), (string.punctuation + "\r\n").encode()
        cuts[np.ix_(list(letters), list(others))] = True
    for token in added:
        for pair in pairwise(token["content"].encode()):
            cuts[pair] = False
    return cuts


def drops_spaces(definition: dict[str, Any]) -> bool:
    """Whether it begins by splitting at white space, as BERT, T5 and XLM-R do."""
    first, *later = _steps(definition, "pre_tokenizer", "pretokenizers") or [{}]
    return (
        first.get("type") in _SPACE_SPLITTERS
        and all(step["type"] == "Metaspace" and step.get("prepend_scheme") != "first" for step in later)
        and all(step["type"] in _LOCAL_NORMALIZERS for step in _steps(definition, "normalizer", "normalizers"))
        and not definition["model"].get("dropout")
        and not any(re.search(r"\s", token["content"]) for token in definition["added_tokens"])
    )


def space_cuts() -> Cuts:
    """On both sides of spaces and line breaks."""
    cuts = np.zeros((256, 256), np.bool_)
    cuts[np.ix_(list(b" \n"), range(0x21, 0x7F))] = True
    return cuts | cuts.T
