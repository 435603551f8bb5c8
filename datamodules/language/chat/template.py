"""Rendering a chat template in a sandbox, as Transformers does, and noting where each message's text falls."""

import json
from datetime import date
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

from datamodules.errors import ConfigError, DataError
from datamodules.language.chat.formats import Message

Span = tuple[int, int]
"""A start and an end, in characters."""
_TRACE = "datamodules_trace"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LARGEST_PRODUCT = 1 << 24


class Rendered(NamedTuple):
    text: str
    turns: dict[int, Span]
    """By a message's number: what was written while a loop of the template was at that message."""
    marked: list[Span]
    """The template's `{% generation %}` blocks."""


class _Trace:
    """Positions are counts of the pieces that the template has put out."""

    def __init__(self, messages: list[Message]) -> None:
        self._numbers = {id(message): number for number, message in enumerate(messages)}
        self._open: dict[int, tuple[int | None, int]] = {}
        self.pieces: list[str] = []
        self.turns: dict[int, Span] = {}
        self.marked: list[tuple[int, str]] = []

    def _step(self, loop: int, item: Any = None) -> None:
        """A loop moves on to `item`, or ends."""
        number, start = self._open.get(loop, (None, 0))
        if number is not None and any(self.pieces[start:]):
            self.turns[number] = start, len(self.pieces)
        self._open[loop] = self._numbers.get(id(item)), len(self.pieces)


class _TraceLoops(NodeTransformer):
    """Makes each `for` loop tell the trace of its steps. The output stays the same."""

    def visit_For(self, node: nodes.For) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, nodes.Name):
            return node

        def step(*item: nodes.Expr) -> nodes.Node:
            call = nodes.Filter(nodes.Name(_TRACE, "load"), _TRACE, [nodes.Const(id(node)), *item], [], None, None)
            return nodes.ExprStmt(call).set_lineno(node.lineno)

        node.body.insert(0, step(nodes.Name(node.target.name, "load")))
        return [node, step()]


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark", [nodes.Name(_TRACE, "load")]), [], [], body).set_lineno(line)

    def _mark(self, trace: _Trace, caller: Any) -> str:
        trace.marked.append((len(trace.pieces), text := caller()))
        return str(text)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))
    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # The same result, without an exception on the way.
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's verdict follows from the type and the name, and is slow to reach."""
        if (safe := self._verdicts.get((type(obj), attr))) is None:
            safe = not isinstance(obj, _Trace) and super().is_safe_attribute(obj, attr, value)
            self._verdicts[type(obj), attr] = safe
        return safe

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else abs(side) for side in (left, right)]
        if max(sizes) > 64 if operator == "**" else sizes[0] * sizes[1] > _LARGEST_PRODUCT:
            raise SecurityError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def prints_date(source: str) -> bool:
    return "strftime_now" in source


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, Any], today: date) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        sandbox.filters |= {"tojson": _to_json, _TRACE: _Trace._step}
        # Functions, since a template could reach the attributes of a class or of a method's object.
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: today.strftime(form)}
        sandbox.globals |= {"dict": lambda *pairs, **items: dict(*pairs, **items), **special_tokens}
        try:
            tree = _TraceLoops().visit(sandbox.parse(source))
            self._template = sandbox.from_string(tree.set_environment(sandbox))
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error}. Check chat_template.") from None
        self._globals = dict(sandbox.globals)

    def render(self, messages: list[Message], variables: dict[str, Any], *, prompt: bool = False) -> Rendered:
        """With `prompt`, the text ends with what asks for the assistant's next turn."""
        trace = _Trace(messages)
        names = {**self._globals, **variables, "messages": messages, "add_generation_prompt": prompt, _TRACE: trace}
        try:
            for piece in self._template.root_render_func(self._template.new_context(names, shared=True)):
                trace.pieces.append(piece)
        except Exception as error:  # A template can raise anything.
            raise DataError(f"the chat template refuses it: {error or type(error).__name__}") from None
        text, at = "".join(trace.pieces), [0, *accumulate(map(len, trace.pieces))]
        marked = [(at[piece], at[piece] + len(block)) for piece, block in trace.marked]
        if not all(text.startswith(block, at[piece]) for piece, block in trace.marked):
            marked = []  # The blocks are within a macro, whose output has no position yet.
        return Rendered(text, {number: (at[start], at[end]) for number, (start, end) in trace.turns.items()}, marked)
