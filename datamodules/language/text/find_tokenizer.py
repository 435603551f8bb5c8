"""From a name, a path or an object to a `Tokenizer`.

Transformers' classes add tokens and rules that `tokenizer.json` lacks, so it loads every tokenizer that has a
configuration. Without it, as beside `tokenizers` 1.0, the files are read as they are published.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import tokenizers
from pydantic import AfterValidator

from datamodules.core.manifest.kinds import is_hidden_name, is_never_data
from datamodules.core.storage import located, storage
from datamodules.core.storage.containers.kinds import is_archive
from datamodules.errors import DataError, MissingDataError, MissingDependencyError
from datamodules.language.text.tokenizer import PythonTokenizer, Tokenizer, byte_level_bpe

_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")
_FILES = ("tokenizer.json", *_SETTINGS, "chat_template.jinja")
_OTHER_FILES = ("config.json", "added_tokens.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")
_END_OF_TEXT = "<|endoftext|>"
_MOST_WRAPPERS = 8  # A link may lead back to its own folder.
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def _a_tokenizer(value: Any) -> Any:
    if isinstance(value, str | Path | tokenizers.Tokenizer) or hasattr(value, "special_tokens_map"):
        return value
    raise ValueError("Input should be a name, a path, or a tokenizer of Transformers or of the tokenizers library")


TokenizerField = Annotated[str | Path | object, AfterValidator(_a_tokenizer)]


def holds_tokenizer(folder: Path) -> bool:
    return any(storage.is_file(folder / name) for name in ("tokenizer.json", "tokenizer_config.json", "merges.txt"))


def wrapped_tokenizer(root: Path) -> Path | None:
    """The folder of a tokenizer that lies deeper in `root`, within folders and archives that only wrap the dataset."""
    with suppress(OSError, DataError):  # A fault is reported when the data is listed.
        for _ in range(_MOST_WRAPPERS if storage.is_folder(root) else 0):
            entries = storage.list(root)
            if not all(is_archive(name) or is_hidden_name(name) or is_never_data(name) for name in entries.files):
                return None
            # An archive may lie beside the folder that it was unpacked to.
            archives = [name for name in entries.files if is_archive(name) and not is_hidden_name(name)]
            inner = [name for name in entries.folders if not is_hidden_name(name)] or archives
            if len(inner) != 1:
                return None
            if holds_tokenizer(root := root / inner[0]):
                return root
    return None


def find_tokenizer(given: Any, *, as_published: bool = False) -> Tokenizer:
    """From a hub name, a tokenizer's folder, a `tokenizer.json` or an object. `as_published` avoids Transformers."""
    if isinstance(given, tokenizers.Tokenizer):
        return Tokenizer(given.to_str(), "the tokenizer")
    if not isinstance(given, str | Path):
        return _from_transformers(given, given.name_or_path or "the tokenizer")
    path = located(given)
    if storage.find(path) is None:
        if isinstance(given, Path) or path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", given):
            raise MissingDataError(f"tokenizer: '{given}' does not exist. Check the path.")
        return _from_hub(given, as_published)
    path = path.parent if path.name in (*_FILES, *_OTHER_FILES) else path
    folder = path if storage.is_folder(path) else path.parent
    files = [file for file in (path, *(folder / name for name in (*_FILES, *_OTHER_FILES))) if storage.is_file(file)]
    return _from_path(path, storage.version(files), as_published)


def from_merges(merges: Path, encoder: Path) -> Tokenizer:
    """From GPT-2's two files. As in ModelZoo, no part of a text is taken for a special token."""
    return Tokenizer(json.dumps(_merges_definition(merges, encoder)), f"{merges} with {encoder}")


def _merges_definition(merges: Path, encoder: Path) -> dict[str, Any]:
    lines = enumerate(_read(merges).split("\n"), 1)
    pairs = {number: line.split() for number, line in lines if line.strip() and not line.startswith("#version")}
    for number, pair in pairs.items():
        if len(pair) != 2:
            raise DataError(
                f"Line {number} of {merges} is not two symbols. vocab_file holds the merges (vocab.bpe), and "
                "encoder_file the ids (encoder.json)."
            )
    return dict(json.loads(byte_level_bpe(_parsed(encoder), list(pairs.values()))))


@lru_cache(4)
def _from_path(path: Path, version: int, as_published: bool) -> Tokenizer:
    if not storage.is_folder(path):
        return _from_files(path.parent, path, str(path))
    model = path / "config.json"
    configured = storage.is_file(path / "tokenizer_config.json") or (
        storage.is_file(model) and "model_type" in _parsed(model)
    )
    if configured and not as_published and (auto := _auto_tokenizer()):
        try:
            return _from_transformers(
                auto.from_pretrained(storage.local_path(path), trust_remote_code=False), str(path)
            )
        except Exception as error:  # Each class has errors of its own.
            raise DataError(f"Transformers cannot load the tokenizer in {path}: {_first_line(error)}") from None
    if not (storage.is_file(path / "tokenizer.json") or storage.is_file(path / "merges.txt")):
        if configured:
            raise MissingDependencyError(f"The tokenizer in {path} needs Transformers: `pip install transformers`.")
        raise MissingDataError(f"tokenizer: {path} has no tokenizer.json or tokenizer_config.json. Check the path.")
    return _from_files(path, path / "tokenizer.json", str(path))


@lru_cache(4)
def _from_hub(name: str, as_published: bool) -> Tokenizer:
    from huggingface_hub import hf_hub_download  # noqa: PLC0415
    from huggingface_hub.errors import EntryNotFoundError  # noqa: PLC0415

    try:
        if not as_published and (auto := _auto_tokenizer()):
            return _from_transformers(auto.from_pretrained(name, trust_remote_code=False), name)
        path = Path(hf_hub_download(name, _FILES[0]))
        for optional in _FILES[1:]:
            with suppress(EntryNotFoundError):
                hf_hub_download(name, optional)
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        raise MissingDataError(
            f"tokenizer: '{name}' is not a path here, and cannot be loaded from the Hugging Face hub "
            f"({_first_line(error)}). Check the name, or give the path of a tokenizer's folder."
        ) from None
    return _from_files(path.parent, path, name)


def _auto_tokenizer() -> Any:
    try:
        from transformers import AutoTokenizer  # noqa: PLC0415
    except ImportError:  # Also raised if it does not accept the installed `tokenizers`.
        return None
    return AutoTokenizer


def _from_transformers(tokenizer: Any, origin: str) -> Tokenizer:
    if not tokenizer.is_fast or tokenizer.split_special_tokens:
        return PythonTokenizer(tokenizer, origin)
    backend = tokenizer.backend_tokenizer
    definition = backend.to_str()
    if (
        backend.padding or backend.truncation
    ):  # A call with either leaves it set, which must not cost the stored tokens.
        backend = tokenizers.Tokenizer.from_str(definition)
        backend.no_padding()
        backend.no_truncation()
        definition = backend.to_str()
    return Tokenizer(definition, origin, tokenizer.special_tokens_map, tokenizer.chat_template)


def _from_files(folder: Path, path: Path, origin: str) -> Tokenizer:
    """`path` is the `tokenizer.json`, or where it would be."""
    settings: dict[str, Any] = {}
    for name in _SETTINGS:
        settings |= _parsed(folder / name) if storage.is_file(folder / name) else {}
    named = {name: token["content"] if isinstance(token, dict) else token for name, token in settings.items()
             if name.endswith("_token") and isinstance(token, str | dict)}  # fmt: skip
    definition = _parsed(path) if storage.is_file(path) else None
    wanted = set(named.values()) if definition else {_END_OF_TEXT, *named.values()}
    definition = definition or _merges_definition(folder / "merges.txt", folder / "vocab.json")
    try:
        _add_tokens(definition, settings.get("added_tokens_decoder") or {}, wanted)
        template = settings.get("chat_template")
        template = {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{origin} is not a tokenizer that the tokenizers library reads: {error!r}") from None
    if storage.is_file(folder / "chat_template.jinja"):
        template = _read(folder / "chat_template.jinja")
    return Tokenizer(json.dumps(definition), origin, named, template)


def _add_tokens(definition: dict[str, Any], listed: dict[str, Any], special: set[str]) -> None:
    """Enter the tokens that only the configuration marks as added."""
    added, vocab = definition.setdefault("added_tokens", []), definition["model"]["vocab"]
    more = [{"id": int(number), **token} for number, token in listed.items()]
    more += [{"id": vocab[text], "content": text} for text in sorted(special) if text in vocab]
    known = {token["content"] for token in added}
    for token in more:
        if token["content"] not in known:
            added.append(_FLAGS | token)
            known.add(token["content"])


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _read(path: Path) -> str:
    try:
        return storage.read_text(path)
    except (OSError, UnicodeError) as error:
        raise DataError(f"Cannot read the tokenizer file {path}: {error}") from None


def _parsed(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_read(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DataError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold a JSON object.")
    return content
