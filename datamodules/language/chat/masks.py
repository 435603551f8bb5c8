"""Finding what the assistant says in a rendered conversation, with its end-of-turn token.

The template's own `{% generation %}` blocks say so, if it has them. Otherwise a turn is what the template wrote while
it was at that message, less the header that a prompt would end with. That takes one rendering, and holds for templates
that rewrite earlier turns. For a template that cannot be followed so, the conversation is rendered up to each turn.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from datamodules.errors import DataError
from datamodules.language.chat.formats import Conversation, Message
from datamodules.language.chat.template import ChatTemplate, Rendered, Span

_TAGS = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ANSWER = "Answer0"
_PROBE = [
    {"role": role, "content": content}
    for role, content in zip(("user", "assistant") * 2, ("Question0", _ANSWER, "Question1", "Answer1"), strict=True)
]


class _Style(NamedTuple):
    """How a template writes an ordinary turn of the assistant."""

    prompt: str
    """What a generation prompt has of that turn."""
    lead: str
    """What precedes the content."""
    closes: bool
    """Whether an end-of-turn token follows the content. If not, what opens the next turn stops the model."""
    trailer: str
    """What follows the end-of-turn token."""


class AssistantFinder:
    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self._template, self._styles = template, dict[str, _Style | None]()
        others = sorted((token for token in added_tokens if token.strip() and not re.fullmatch(_TAGS, token)), key=len)
        marker = "|".join([*map(re.escape, reversed(others)), _TAGS])
        self._marker, self._markers = re.compile(marker), re.compile(f"(?:{marker})+")
        self._last_marker, self._atoms = re.compile(rf"(?:{marker})\Z"), re.compile(rf"{marker}|\w+|.", re.DOTALL)

    def spans(self, conversation: Conversation, turns: list[int]) -> tuple[str, list[Span]]:
        """The text, and the parts of it that these turns of the assistant are scored on."""
        messages, variables, _ = conversation
        rendered = self._template.render(messages, variables)
        if not (marked := [self._to_end_of_turn(rendered.text, span) for span in rendered.marked if span[0] < span[1]]):
            return rendered.text, [self._turn(conversation, rendered, turn) for turn in turns]
        marked = [self._without_header(rendered, variables, span) for span in marked]
        if len(turns) < sum(message["role"] == "assistant" for message in messages):
            wanted = [self._turn(conversation, rendered, turn) for turn in turns]
            marked = [(low, high) for low, high in marked if any(low < end and start < high for start, end in wanted)]
        return rendered.text, marked

    def _to_end_of_turn(self, text: str, span: Span) -> Span:
        """Some templates close their block before the end-of-turn token, and a model would never learn to stop."""
        start, end = span
        closed = self._last_marker.search(text[max(start, end - 256) : end].rstrip())
        following = None if closed else self._marker.match(text, end)
        return start, following.end() if following else end

    def _without_header(self, rendered: Rendered, variables: dict[str, Any], span: Span) -> Span:
        """Others put the whole turn in their block, with the header that a prompt gives the model."""
        start, end = span
        opens_turn = any(start == first for first, _ in rendered.turns.values())
        if opens_turn and (style := self._style(variables)) is not None:
            start = min(self._after(style.prompt, rendered.text, start), end)
        return start, end

    def _turn(self, conversation: Conversation, rendered: Rendered, turn: int) -> Span:
        (messages, variables, _), text = conversation, rendered.text
        if turn not in rendered.turns or (style := self._style(variables)) is None:
            return self._by_prefixes(conversation, text, turn)
        (start, end), prompt = rendered.turns[turn], style.prompt
        if turn and messages[turn - 1]["role"] != "user":  # After a tool's result, the header may be another.
            with suppress(DataError):
                before = self._template.render(messages[:turn], variables, prompt=True).text
                prompt = before[start:] if before.startswith(text[:start]) else prompt
        elif not turn:  # The template's BOS or default system message may be written along with the first message.
            headers = (text.find(header, start, end) for header in (prompt, style.lead) if header)
            start = next((at for at in headers if at >= 0), start)
        opening, start = start, self._after(prompt, text, start)
        if start == opening:
            start = self._after(style.lead, text, start)
        if _holds_a_result(rendered, messages, turn):
            alone = self._template.render(messages[: turn + 1], variables).text
            if not alone.startswith(text[:start]):
                raise _not_found(turn)
            end = min(end, self._after(alone[start:], text, start))
        elif style.trailer and text.endswith(style.trailer, start, end):
            end -= len(style.trailer)
        if style.closes:
            end = start + len(text[start:end].rstrip())
        elif following := self._marker.match(text, end):
            end = following.end()
        if start >= end:
            raise _not_found(turn)
        return start, end

    def _after(self, header: str, text: str, start: int) -> int:
        """Where `text` parts from `header`, which it may have at `start`. A word or a tag matches only whole."""
        if text.startswith(header, start):
            return start + len(header)
        for atom in self._atoms.findall(header):
            if not text.startswith(atom, start):
                break
            start += len(atom)
        return start

    def _style(self, variables: dict[str, Any]) -> _Style | None:
        options = variables | {"tools": None, "documents": None}
        if (name := repr(options)) not in self._styles:
            try:
                self._styles[name] = self._probe(options)
            except DataError:
                self._styles[name] = None
        return self._styles[name]

    def _probe(self, variables: dict[str, Any]) -> _Style | None:
        text, turns, _ = self._template.render(_PROBE, variables)
        start, end = turns.get(1, (0, 0))
        lead, answer, tail = text[start:end].partition(_ANSWER)
        if not answer or "Question" in text[start:end]:
            return None
        prompt = self._template.render(_PROBE[:1], variables, prompt=True).text
        # The two may differ before the question, as when the system message moves to the last turn.
        between = text[:start].rpartition("Question0")[2]
        asked = prompt.rpartition("Question0")[2]
        closing = self._markers.search(tail)
        trailer = tail[closing.end() :] if closing else ""
        return _Style(asked[len(between) :] * asked.startswith(between), lead, bool(tail.strip()), trailer)

    def _by_prefixes(self, conversation: Conversation, text: str, turn: int) -> Span:
        messages, variables, _ = conversation
        prompt = self._template.render(messages[:turn], variables, prompt=True).text if turn else ""
        alone = self._template.render(messages[: turn + 1], variables).text
        start, end = len(prompt), self._after(alone, text, 0)
        # Only a token that ends the whole conversation, such as EOS, may be missing where it goes on.
        rest = alone[end:].strip()
        if not turn or not text.startswith(prompt) or (rest and not self._marker.fullmatch(rest)):
            raise _not_found(turn)
        if not _says(text[start:end], messages[turn]):
            raise _not_found(turn)
        closed = self._last_marker.search(stripped := text[start:end].rstrip())
        return start, start + len(stripped) if closed else end


def _holds_a_result(rendered: Rendered, messages: list[Message], turn: int) -> bool:
    """Whether the template wrote a tool's result along with the turn that called it."""
    if turn + 1 == len(messages) or turn + 1 in rendered.turns or messages[turn + 1]["role"] in ("user", "assistant"):
        return False
    return _says(rendered.text[slice(*rendered.turns[turn])], messages[turn + 1])


def _says(text: str, message: Message) -> bool:
    """Whether a text has the end of a message. Words are compared, since a template may quote or escape the rest."""
    content, lowered = message.get("content"), text.lower()
    words = re.findall(r"\w+", content.lower())[-3:] if isinstance(content, str) else []
    return bool(text) and all(word in lowered for word in words)


def _not_found(turn: int) -> DataError:
    return DataError(
        f"the assistant's part of message {turn + 1} cannot be found in what the chat template makes of it. Set "
        "chat_template to one that puts {% generation %} and {% endgeneration %} around it, or set train_on=all."
    )
