"""Drawing a batch of tokens as text."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.patches import Rectangle

from datamodules.core.display.figure import PLAIN_TEXT, panels
from datamodules.errors import ConfigError
from datamodules.language.batch.collate import IGNORED
from datamodules.language.text.tokenizer import Tokenizer

_FONT = FontProperties(family="DejaVu Sans Mono", size=8)
_CHARACTER = 0.64 * 8 / 72  # That font's width in inches, with room for rounding to pixels.
_COLUMNS, _LINE, _EDGE = 130, 0.19, 20
_SCORED, _UNSCORED, _BOUNDARY = ("#dcebfa", "#f2f7fd"), ("#f8d9b4", "#fbe9d2"), "#b00020"

Cell = tuple[str, str, bool]
"""A token's text, its colour, and whether a document starts with it."""
_GAP: Cell = (" ... ", "white", False)


def _abridged(cells: list[Cell]) -> list[Cell]:
    """With one cell for the padding, and without the middle of a long turn, so that each turn's edges can be seen."""
    end = len(cells)
    while end > 1 and cells[end - 1][1] in _UNSCORED and cells[end - 1][0] == cells[-1][0]:
        end -= 1
    if end < len(cells) - 1:
        cells = [*cells[:end], (" (padding)", _UNSCORED[1], False)]
    runs = (list(run) for _, run in groupby(cells, lambda cell: cell[1] in _SCORED))
    return [cell for run in runs for cell in (run if len(run) <= 3 * _EDGE else [*run[:_EDGE], _GAP, *run[-_EDGE:]])]


def _printable(text: str) -> str:
    glyphs = get_font(findfont(_FONT)).get_charmap()
    shown = (c if c.isprintable() and ord(c) in glyphs else c.encode("unicode_escape").decode() for c in text)
    return "".join(shown)[:_COLUMNS] or "·"


def _lines(cells: list[Cell]) -> Iterator[list[Cell]]:
    line: list[Cell] = []
    for cell in cells:
        if sum(len(text) for text, _, _ in line) + len(cell[0]) > _COLUMNS:
            yield line
            line = []
        line.append(cell)
    yield line


def _draw(panel: Axes, lines: list[list[Cell]]) -> None:
    panel.set(xlim=(0, _COLUMNS), ylim=(len(lines), 0))
    for y, line in enumerate(lines):
        x = 0
        for text, colour, first in line:
            panel.add_patch(Rectangle((x, y + 0.05), len(text), 0.9, facecolor=colour, linewidth=0))
            panel.text(x, y + 0.72, text, fontproperties=_FONT, **PLAIN_TEXT)
            if first:
                panel.plot([x, x], [y, y + 1], color=_BOUNDARY, linewidth=1.5, clip_on=False)
            x += len(text)


def plot_tokens(batch: Any, tokenizer: Tokenizer | None, *, by_target: bool = False) -> Figure:
    """Each sample's inputs, or the start and end of a long one, coloured by whether the next token is scored.

    `by_target` colours the scored tokens themselves, which suits rows whose labels are all among their inputs.
    """
    if not isinstance(batch, dict) or "input_ids" not in batch:
        raise ConfigError("Only a batch with input_ids can be drawn.")
    inputs = batch["input_ids"]
    scored = batch.get("attention_mask", batch.get("labels", inputs * 0 + IGNORED) != IGNORED).bool()
    texts = {i: f"{i} " if tokenizer is None else _printable(tokenizer.decode([i])) for i in inputs.unique().tolist()}
    samples = []
    for row, ids in enumerate(inputs.tolist()):
        marks = [False] * by_target + scored[row].tolist()
        positions = batch["position_ids"][row].tolist() if "position_ids" in batch else [1] * len(ids)
        cells = [
            (texts[token], (_SCORED if marks[i] else _UNSCORED)[i % 2], i > 0 and positions[i : i + 2] == [0, 1])
            for i, token in enumerate(ids)
        ]
        lines, kept = list(_lines(_abridged(cells) if by_target else cells)), 4 if by_target else 2
        samples.append(lines if len(lines) <= 2 * kept + 1 else [*lines[:kept], [_GAP], *lines[-kept:]])
    height = max(map(len, samples))
    figure, axes = panels(len(samples), 1, _COLUMNS * _CHARACTER + 0.12, height * _LINE + 0.35)
    for row, (panel, lines) in enumerate(zip(axes, samples, strict=True)):
        _draw(panel, lines + [[]] * (height - len(lines)))
        name = f"sample {int(batch['index'][row % len(batch['index'])])}" if "index" in batch else f"row {row}"
        name += (", chosen" if 2 * row < len(samples) else ", rejected") * ("completion_mask" in batch)
        panel.set_title(f"{name}: {int(scored[row].sum()):,} of {inputs.shape[1]:,} scored", loc="left", fontsize=8)
    legend = f"Blue: {'this' if by_target else 'the next'} token is scored.  Orange: it is not."
    figure.suptitle(legend + "  Red bar: a document starts." * ("position_ids" in batch), fontsize=9)
    return figure
