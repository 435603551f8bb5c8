"""From a row, in any of the usual formats, to a conversation."""

import ast
import json
import math
import re
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

from datamodules.errors import DataError

Message = dict[str, Any]

_TURNS = ("messages", "conversations", "conversation")
_TASKS = ("instruction", "question", "input")
_PROMPTS = ("prompt", *_TURNS, *_TASKS)
_ANSWERS = ("completion", "output", "response", "answer")
_SYSTEMS = ("system", "system_prompt")
_LISTS = (*_TURNS, "history")
_PAIR, _OPENAI_PAIR = ("chosen", "rejected"), ("preferred_output", "non_preferred_output")
_MEDIA, _CHOICES = ("image", "images", "videos", "audios"), ("choices", "options")
_EXTRAS = ("label", "context", "instances", "history", "tools", "documents", "chat_template_kwargs")
COLUMNS = (*_PROMPTS, *_ANSWERS, *_PAIR, *_OPENAI_PAIR, *_SYSTEMS, *_EXTRAS, *_MEDIA, *_CHOICES)
_TEXTS = (*_TASKS, *_ANSWERS, "prompt", "context", *_PAIR)
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_MESSAGES = re.compile(r"""\[\{.*["'](role|from)["']: ?["'](system|user|assistant|human|gpt)["']""", re.DOTALL)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    """What else the template is given, such as `tools`."""
    prompt_length: int = 0
    """The messages that the row calls its prompt, which are not scored."""


def conversation_of(row: Any) -> Conversation:
    """A row of `messages`, ShareGPT, Alpaca, or `prompt` and `completion`."""
    row = _checked({"messages": row} if isinstance(row, list) else row)
    row |= _instance(row) if "instances" in row else {}
    if str(row.get("label")).lower() == "false":
        raise DataError("its label is false, so it is an answer to avoid.")
    answer = next((name for name in _ANSWERS if name in row), None)
    if (name := next((name for name in _TURNS if name in row), None)) and "completion" not in row:
        messages = _with_system(row, _messages(row[name], name, "user"))
        if answer is None or messages[-1]["role"] == "assistant":
            return Conversation(messages, _variables(row))
    if "instruction" in row and "completion" not in row:
        row.pop("prompt", None)  # It is the row through some template, often with the answer.
    if answer is None or not (prompt := _prompt(row)):
        other = " For chosen and rejected answers use data=preference." * ("chosen" in row or _OPENAI_PAIR[0] in row)
        other += " For plain text use data=gpt_text." * ("text" in row)
        raise DataError(
            "it needs messages, conversations, instruction with output, or prompt with completion, and has "
            f"{list(row)[:20]}.{other}"
        )
    # Alpaca's earlier turns are trained on too, unlike those of a prompt.
    unscored = len(prompt) * ("prompt" in row)
    return Conversation(prompt + _messages(row[answer], answer, "assistant"), _variables(row), unscored)


def pair_of(row: Any) -> tuple[Conversation, Conversation]:
    """The chosen and the rejected conversation. The prompt is what they share, whether or not the row names it."""
    if not set(_PAIR) <= (row := _from_openai(_checked(row))).keys():
        raise DataError(f"it needs chosen and rejected, and has {list(row)[:20]}.")
    row |= _from_transcripts(row)
    chosen, rejected = (_messages(row[name], name, "assistant") for name in _PAIR)
    if chosen == rejected:
        raise DataError("chosen and rejected are the same, so it shows no preference.")
    if chosen[0]["role"] == "assistant":
        if not (prompt := _prompt(row)):
            raise DataError("it has no prompt, and chosen and rejected do not begin with one as lists of messages.")
        chosen, rejected = prompt + chosen, prompt + rejected
    else:
        chosen, rejected = _with_system(row, chosen), _with_system(row, rejected)
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((number for number, (one, other) in pairs if one != other), min(len(chosen), len(rejected)))
    return Conversation(chosen, _variables(row), shared), Conversation(rejected, _variables(row), shared)


def _from_openai(row: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's preference format has other names for the two answers, and its prompt and tools within `input`."""
    if not set(_OPENAI_PAIR) <= row.keys():
        return row
    if not isinstance(request := _parsed(row.pop("input", None), "input"), dict) or "messages" not in request:
        raise DataError("with preferred_output, input must be an object that has messages.")
    answers = {ours: row[theirs] for ours, theirs in zip(_PAIR, _OPENAI_PAIR, strict=True)}
    return _checked(row | request | answers)


def _from_transcripts(row: dict[str, Any]) -> dict[str, Any]:
    """The cells that are written as in Anthropic's hh-rlhf, as messages.

    Either both answers are whole transcripts and there is no prompt, or the prompt is one that ends at `Assistant:`.
    Any other text that looks like a transcript may be a quotation, and stays a text.
    """
    if not any(row.get(name) for name in _PROMPTS):
        whole = {name: _transcript(row[name]) for name in _PAIR}
        return whole if all(whole.values()) else {}
    prompt = _transcript(row.get("prompt"))
    if prompt[-1:] != [{"role": "assistant", "content": ""}]:
        return {}
    return {"prompt": prompt[:-1]} | {name: row[name].strip() for name in _PAIR if isinstance(row[name], str)}


def _transcript(text: Any) -> list[Message]:
    """The turns of `Human: ...` and `Assistant: ...`, with blank lines between them. Empty for any other value."""
    before, *parts = _SPEAKER.split(text) if isinstance(text, str) else [""]
    if before or parts[:1] != ["Human"]:
        return []
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [_message({"role": speaker, "content": said.strip()}) for speaker, said in turns]


def without_nulls(value: Any) -> Any:
    """A table gives every row the fields that any row has. This takes the empty ones away again."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _checked(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise DataError(f"it must be an object, and is {row!r:.40}.")
    cells = ((name if name.lower() in row else name.lower(), value) for name, value in row.items())
    row = {name: value for name, value in cells if not _is_missing(value)}
    # A multiple-choice question cannot be answered without its choices. Other formats have them in their text.
    asked = "question" in row and not any(name in row for name in ("prompt", *_TURNS))
    if unread := next((name for name in (*_MEDIA, *_CHOICES * asked) if row.get(name)), None):
        raise DataError(f"its {unread} would be left out, since only the text of the conversation is read.")
    for name, value in row.items():
        if name in _TEXTS and type(value) in (int, float):
            row[name] = str(value)
        elif isinstance(value, str) and value.startswith("[") and _holds_a_list(name, value):
            row[name] = _parsed(value, name)
    return row


def _is_missing(value: Any) -> bool:
    """pandas gives NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _holds_a_list(name: str, cell: str) -> bool:
    """A table may hold a list as text. A prompt or an answer may be JSON too, so there it must have messages."""
    return name in _LISTS or (name in ("prompt", "completion", *_PAIR) and bool(_MESSAGES.match(cell)))


def _instance(row: dict[str, Any]) -> dict[str, Any]:
    """Alpaca's seed tasks, like Self-Instruct's, keep `input` and `output` in a list of one."""
    if not isinstance(instances := row["instances"], list) or len(instances) != 1:
        raise DataError("instances must be a list of one input and output. Give each a row of its own.")
    return _checked(instances[0])


def _prompt(row: dict[str, Any]) -> list[Message]:
    if (name := next((name for name in _PROMPTS if name in row), None)) is None:
        return []
    prompt = row[name]
    if name in _TASKS:
        parts = dict.fromkeys((name, "context", "input"))
        prompt = "\n\n".join(filter(None, (_text(row, part) for part in parts)))
    if name not in _TURNS and isinstance(prompt, str):
        prompt = _with_rest_of_task(row, prompt)
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise DataError("history must be a list of [question, answer] pairs.")
    turns = (zip(("user", "assistant"), turn, strict=True) for turn in history)
    earlier = [_message({"role": role, "content": text}) for turn in turns for role, text in turn]
    return _with_system(row, earlier + _messages(prompt, name, "user"))


def _with_rest_of_task(row: dict[str, Any], prompt: str) -> str:
    """Adds the columns that the answer depends on, unless the prompt was made from them and so has their text."""
    for name in ("context", "input", "question"):
        text = row.get(name)
        if isinstance(text, str) and text not in prompt and " ".join(text.split()) not in " ".join(prompt.split()):
            prompt = f"{prompt}\n\n{text}" if prompt else text
    return prompt


def _text(row: dict[str, Any], name: str) -> str:
    if not isinstance(text := row.get(name, ""), str):
        raise DataError(f"{name} must be text, and is {text!r:.40}.")
    return text


def _with_system(row: dict[str, Any], messages: list[Message]) -> list[Message]:
    system = next(filter(None, (_text(row, name) for name in _SYSTEMS)), "")
    if system and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def _messages(value: Any, name: str, role: str) -> list[Message]:
    """`role` is that of a bare text."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not value or not isinstance(value, list | dict):
        raise DataError(f"{name} must be text or a list of messages, and is {value!r:.40}.")
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        # `datasets` turns a `Sequence` of messages into a list for each of their fields.
        value = [dict(zip(value, cells, strict=True)) for cells in zip_longest(*value.values())]
    return list(map(_message, value if isinstance(value, list) else [value]))


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise DataError(f"a message must be an object with role and content, and one is {given!r:.40}.")
    message = {name: value for name, value in given.items() if value is not None}
    if "from" in message and "role" not in message:
        message["role"] = message.pop("from")
        message |= {"content": message.pop("value")} if "value" in message else {}
    if (role := message.get("role")) not in _ROLES:
        if (role := str(role).lower()) not in (*_ROLES, *_SHAREGPT_ROLES):
            raise DataError(f"a message has the role {message.get('role')!r:.40}. Use one of {', '.join(_ROLES[:5])}.")
        message["role"] = _SHAREGPT_ROLES.get(role, role)
        if role == "function_call":
            calls = _parsed(message.get("content"), "a function_call")
            calls = calls if isinstance(calls, list) else [calls]
            message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    if not isinstance(message.get("content", [] if "tool_calls" in message else None), str | list | dict):
        raise DataError(f"the content of a message by {role} must be text, and is {message.get('content')!r:.40}.")
    if "tool_calls" in message:
        message["tool_calls"] = _calls(message["tool_calls"])
    if len(message) > 2 and (names := [name for name in _REASONING if name in message]):
        # Templates know these by different names.
        message = {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}
    return message


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = _parsed(value or [], "tool_calls")
    if not isinstance(calls, list) or not all(
        isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls
    ):
        raise DataError(
            f"tool_calls must be a list of objects with a function's name and arguments, not {value!r:.40}."
        )
    return calls


def _parsed(value: Any, name: str) -> Any:
    """A table may hold a list or an object as text: as JSON, or from pandas as Python prints it."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value)
        raise DataError(f"{name} is not JSON ({error}).") from None


def _variables(row: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(more := _parsed(row.get("chat_template_kwargs") or {}, "chat_template_kwargs"), dict):
        raise DataError("chat_template_kwargs must be an object.")
    return {
        "tools": _parsed(row.get("tools") or None, "tools") or None,
        "documents": row.get("documents") or None,
    } | more
