"""The same conversation, spelt as another template expects it. Datasets and templates disagree on these details."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, product
from typing import Any

from datamodules.errors import DataError
from datamodules.language.chat.formats import Conversation, Message
from datamodules.language.chat.template import ChatTemplate

_PROBE = [{"role": "user", "content": "Question0"}, {"role": "assistant", "content": "Answer0"}]


def content_speller(template: ChatTemplate) -> Callable[[Message], Message]:
    """What gives a message the content that a template takes: a text, a list of parts, or either.

    Given the other, a template may drop it or print its `repr`, and raise nothing.
    """
    texts, parts = _shows(template, _PROBE), _shows(template, list(map(_with_parts, _PROBE)))
    if not parts:
        return _with_text
    return (lambda message: message) if texts else _with_parts


def _shows(template: ChatTemplate, messages: list[Message]) -> bool:
    with suppress(DataError):
        text = template.render(messages, {"tools": None, "documents": None}).text
        return all(each["content"] in text and repr(each["content"]) not in text for each in _PROBE)
    return False


def _with_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_text(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) and "type" in part for part in parts):
        return message | {"content": "".join(part["text"] for part in parts)}
    if message["role"] in ("system", "user", "assistant"):
        raise DataError(f"the chat template takes only text, and a message by {message['role']} is {parts!r:.60}.")
    return message  # A tool's result may be any JSON.


def tool_spellings(conversation: Conversation) -> Iterator[Conversation]:
    """Tools and calls in full, as Transformers documents them. Then with arguments as JSON text, or a null content."""
    messages, variables, prompt_length = conversation
    if isinstance(tools := variables["tools"], list):
        variables = variables | {"tools": [_wrapped(tool) if isinstance(tool, dict) else tool for tool in tools]}
    if tools or any("tool_calls" in message for message in messages):
        for empty, as_text in product(("", None), (False, True)):
            yield Conversation(list(_with_whole_calls(messages, empty, as_text)), variables, prompt_length)


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", **(function if "function" in function else {"function": function})}


def _with_whole_calls(messages: list[Message], empty: str | None, as_text: bool) -> Iterator[Message]:
    """Each call has an id. Results that name no call answer them in their order."""
    numbers, unanswered = count(1), deque[dict[str, Any]]()
    for message in messages:
        if "tool_calls" in message:
            # Mistral's templates want ids of nine letters or digits.
            calls: list[dict[str, Any]] = [
                {"id": f"call{next(numbers):05d}"} | _wrapped(call) for call in message["tool_calls"]
            ]
            unanswered = deque(call | {"function": _with_arguments(call["function"], as_text)} for call in calls)
            yield message | {"content": message.get("content") or empty, "tool_calls": list(unanswered)}
        elif message["role"] == "tool" and "tool_call_id" not in message and unanswered:
            call = unanswered.popleft()
            yield {"tool_call_id": call["id"], "name": call["function"].get("name"), **message}
        else:
            yield message


def _with_arguments(function: dict[str, Any], as_text: bool) -> dict[str, Any]:
    arguments = function.get("arguments", {})
    if isinstance(arguments, str) != as_text:
        with suppress(ValueError, TypeError, RecursionError):
            arguments = json.dumps(arguments, ensure_ascii=False) if as_text else json.loads(arguments)
    return function | {"arguments": arguments}
