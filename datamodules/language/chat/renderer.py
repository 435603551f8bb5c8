"""From rows to texts, and the parts of them that are scored. It is pure Python, so it can run in forked processes."""

from itertools import chain
from typing import Any, Literal, NamedTuple

from datamodules.core.order.rng import key
from datamodules.errors import DataError
from datamodules.language.chat.formats import Conversation, Message, conversation_of, pair_of
from datamodules.language.chat.masks import AssistantFinder
from datamodules.language.chat.spellings import content_speller, tool_spellings
from datamodules.language.chat.template import ChatTemplate, Span
from datamodules.language.text.documents import require_characters

TrainOn = Literal["assistant", "last", "all"]


class Texts(NamedTuple):
    """A faulty row has empty texts."""

    texts: list[str]
    spans: list[list[Span]]
    """What each text is scored on: in order, apart, and none of them empty."""
    hashes: list[int]
    """Of each row's prompt. Rows that answer the same prompt are held out together."""
    faults: dict[int, str]


class Renderer:
    """A row gives one text, or with two `views` the chosen and the rejected."""

    def __init__(
        self, templates: dict[str, ChatTemplate], added_tokens: list[str], train_on: TrainOn, views: int
    ) -> None:
        """`templates` has `default`, and maybe `tool_use`."""
        self._templates, self._train_on, self._views = templates, train_on, views
        self._finders = {name: AssistantFinder(each, added_tokens) for name, each in templates.items()}
        self._spellers = {name: content_speller(each) for name, each in templates.items()}

    def __call__(self, rows: list[Any]) -> Texts:
        made = Texts([], [], [0] * len(rows), {})
        for position, row in enumerate(rows):
            try:
                conversations = pair_of(row) if self._views == 2 else [conversation_of(row)]
                rendered = [self._in_any_spelling(each) for each in conversations]
                made.hashes[position] = _prompt_hash(conversations[0])
            except DataError as error:
                rendered = [("", [])] * self._views
                made.faults[position] = f": {error}"
            for text, spans in rendered:
                made.texts.append(text)
                made.spans.append(spans)
        return made

    def _in_any_spelling(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """As the row has it, unless the template cannot take that."""
        name = "tool_use" if conversation.variables["tools"] and "tool_use" in self._templates else "default"
        errors = []
        for spelt in chain([conversation], tool_spellings(conversation)):
            try:
                return self._rendered(name, spelt._replace(messages=list(map(self._spellers[name], spelt.messages))))
            except DataError as error:
                errors.append(error)
        raise errors[min(1, len(errors) - 1)]  # That of the documented spelling says most about the template.

    def _rendered(self, name: str, conversation: Conversation) -> tuple[str, list[Span]]:
        messages, variables, prompt_length = conversation
        if self._train_on == "all":
            text = self._templates[name].render(messages, variables).text
            turns, spans = list(range(len(messages))), [(0, len(text))]
        else:
            turns = [turn for turn in range(prompt_length, len(messages)) if messages[turn]["role"] == "assistant"]
            turns = turns[-1:] if self._train_on == "last" else turns
            if not (turns := [turn for turn in turns if messages[turn].get("weight") != 0]):
                raise DataError("it has nothing to score, since it has no answer by the assistant to train on.")
            text, spans = self._finders[name].spans(conversation, turns)
        for turn in turns:
            if "tool_calls" in messages[turn]:
                _require_calls(messages[turn], turn, "".join(text[start:end] for start, end in spans))
        return require_characters(text), _disjoint(spans)


def _require_calls(message: Message, turn: int, scored: str) -> None:
    """A template that knows no tools passes over the calls, and the model would learn to answer with nothing."""
    for call in message["tool_calls"]:
        name = call.get("function", call).get("name")
        if isinstance(name, str) and name.isascii() and name not in scored:
            raise DataError(
                f"the chat template leaves out the call of {name!r:.40} in message {turn + 1}. Set chat_template to "
                "one that writes tool calls."
            )


def _disjoint(spans: list[Span]) -> list[Span]:
    kept: list[Span] = []
    for start, end in sorted(spans):
        if (start := max(start, kept[-1][1] if kept else 0)) < end:
            kept.append((start, end))
    return kept


def _prompt_hash(conversation: Conversation) -> int:
    prompt = conversation.messages[: conversation.prompt_length or -1]
    return key(*(message.get("content", "") for message in prompt or conversation.messages))
