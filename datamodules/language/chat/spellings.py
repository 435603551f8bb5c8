"""The same conversation, spelt as another template expects it. Datasets and templates disagree on these details."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from datamodules.errors import DataError
from datamodules.language.chat.formats import Conversation, Message
from datamodules.language.chat.template import ChatTemplate

_WORDS = {"user": "Question0", "assistant": "Answer0"}


def takes_parts(template: ChatTemplate) -> bool:
    """Whether a message's content may be a list of parts. Other templates refuse that, drop it, or print its `repr`."""
    messages = [{"role": role, "content": [{"type": "text", "text": word}]} for role, word in _WORDS.items()]
    with suppress(DataError):
        text = template.render(messages, {"tools": None, "documents": None}).text
        return all(word in text and f"'{word}'" not in text and f'"{word}"' not in text for word in _WORDS.values())
    return False


def with_plain_content(conversation: Conversation) -> Conversation:
    """Lists of text parts become texts. A tool's result may be any JSON, and other lists stay as they are."""
    if not any(isinstance(message.get("content"), list) for message in conversation.messages):
        return conversation
    return conversation._replace(messages=list(map(_joined, conversation.messages)))


def _joined(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    if all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts
    ):
        return message | {"content": "".join(part["text"] for part in parts)}
    if message["role"] in ("system", "user", "assistant"):
        raise DataError(f"the chat template takes only text, and a message by {message['role']} is {parts!r:.60}.")
    return message


def other_spellings(conversation: Conversation) -> Iterator[Conversation]:
    """Tool calls with their arguments as an object or as JSON text, and with an empty content or a null one."""
    if any("tool_calls" in message for message in conversation.messages):
        for empty, as_text in product(("", None), (False, True)):
            yield conversation._replace(messages=[_respelt(each, empty, as_text) for each in conversation.messages])


def _respelt(message: Message, empty: str | None, as_text: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        {"type": "function", **call, "function": _with_arguments(call.get("function", call), as_text)}
        for call in message["tool_calls"]
    ]
    return message | {"content": message.get("content") or empty, "tool_calls": calls}


def _with_arguments(function: dict[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = function.get("arguments", {})
    if isinstance(arguments, str) != as_text:
        with suppress(ValueError, TypeError, RecursionError):
            arguments = json.dumps(arguments, ensure_ascii=False) if as_text else json.loads(arguments)
    return function | {"arguments": arguments}
