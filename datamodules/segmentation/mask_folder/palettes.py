"""Comparing the palettes and the transparency of a dataset's masks."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import DataError
from datamodules.imaging.decode.decoder import CLEAR, Decoder, MaskHeader, Palette, Rgba
from datamodules.imaging.render.resize import whole
from datamodules.segmentation.samples.appearance import Appearance, hidden, is_grey, shown

Survey = Callable[[Callable[[str], Any], Sequence[str]], Iterator[Any]]
_BLACK, _GREYS = (0, 0, 0, 255), 256
_DARK = 40  # Greys below this look alike, so they are class numbers and not colours for display.


class _Paints(NamedTuple):
    path: str
    colors: set[tuple[int, ...]]
    """Up to two of the visible ones."""
    clear: bool = False
    """Whether any of the mask is transparent, or more so than the rest."""
    layered: bool = False
    """Whether its last channel is no opacity, and would hide shapes in the others."""


def _paints(decoder: Decoder, path: str) -> _Paints:
    picture, header = decoder.mask(path)
    mask = whole(picture) if header.palette is None else shown(header.palette, whole(picture))
    clear = hidden(mask)
    colors = mask[:, :, : 3 if mask.shape[2] > 2 else 1]
    visible = colors.reshape(-1, colors.shape[2]) if clear is None else colors[~clear]
    examples = [*visible[:1], *visible[(visible != visible[:1]).any(axis=1)][:1]]
    paints = {tuple(np.resize(color, 3).tolist()) for color in examples}
    if clear is None:
        return _Paints(path, paints)
    last = mask[:, :, -1]
    is_band = header.untagged_band or (mask.dtype.kind != "f" and last.max() == 1)
    layered = is_band and bool(((beneath := colors[clear]) != beneath[:1]).any())
    return _Paints(path, paints, bool((last != last[0, 0]).any() or clear.any()), layered)


def _drawn_in_alpha(decoder: Decoder, headers: Mapping[str, MaskHeader], survey: Survey) -> bool:
    paints, any_clear = set[tuple[int, ...]](), False
    paths = [path for path, header in headers.items() if header.alpha]
    for path, colors, clear, layered in filter(None, survey(partial(_paints, decoder), paths)):
        if layered:
            raise DataError(
                f"{path} has different shapes in its channels, and the last is not opacity. Save a mask as one "
                "channel of class indices, such as the argmax of one-hot channels."
            )
        paints, any_clear = paints | colors, any_clear or clear
        if len(paints) > 1:
            return False
    is_class_number = any(len(set(paint)) == 1 and 0 < paint[0] < _DARK for paint in paints)
    return any_clear and len(paints) == 1 and not is_class_number


def _used(decoder: Decoder, path: str) -> tuple[str, dict[int, Rgba]]:
    picture, header = decoder.mask(path)
    palette = header.palette or ()
    indices = np.flatnonzero(np.bincount(whole(picture).reshape(-1))[: len(palette)]).tolist()
    return path, {index: palette[index] for index in indices}


def _plainly_indices(palettes: Collection[Palette]) -> Palette | None:
    """The one palette of all files, if it has colours or is the ramp of greys. No pixels need be read then."""
    longest = max(palettes, key=len)
    if any(palette != longest[: len(palette)] for palette in palettes):
        return None
    if longest[0] != _BLACK and set(longest) == {longest[0], _BLACK}:
        return None
    keyed = len(longest) == _GREYS and longest.count(CLEAR) == 1
    is_ramp = all(color == (at, at, at, 255) or (keyed and color == CLEAR) for at, color in enumerate(longest))
    return longest if is_ramp or not all(map(is_grey, longest)) else None


def _conflict(used: Mapping[str, Mapping[int, Rgba]]) -> str | None:
    """Two files that give one index two colours, or one colour two indices."""
    colors: dict[int, tuple[Rgba, str]] = {}
    indices: dict[Rgba, tuple[int, str]] = {}
    # A colour that one file gives to two indices, such as a black void, does not identify a class.
    shared = {color for own in used.values() for color, count in Counter(own.values()).items() if count > 1}
    for path, own in used.items():
        for index, color in own.items():
            other_color, other = colors.setdefault(index, (color, path))
            if other_color != color:
                return f"Index {index} is {other_color[:3]} in {other} but {color[:3]} in {path}"
            other_index, other = indices.setdefault(color, (index, path))
            if other_index != index and color not in shared:
                return f"The colour {color[:3]} is index {other_index} in {other} but {index} in {path}"
    return None


def settle_appearance(
    decoder: Decoder, headers: Mapping[str, MaskHeader], survey: Survey, mapped: Collection[int], *, by_color: bool
) -> Appearance:
    """`mapped` are the keys of `label_map`. `by_color`: a setting gives colours their classes, so indices are moot."""
    if _drawn_in_alpha(decoder, headers, survey):
        return Appearance(in_alpha=True)
    palettes = {path: header.palette for path, header in headers.items() if header.palette}
    if by_color or not palettes:
        return Appearance()
    if common := _plainly_indices(set(palettes.values())):
        return Appearance(tuple(enumerate(common)))
    used = dict(filter(None, survey(partial(_used, decoder), list(palettes))))
    colors, conflict = {color for own in used.values() for color in own.values()}, _conflict(used)
    if all(map(is_grey, colors)):
        greys = {color[0] for color in colors}
        are_labels = greys <= set(mapped) if mapped else all(grey < _DARK or grey == 255 for grey in greys)
        if conflict or are_labels:
            return Appearance()
    pairs = sorted({pair for own in used.values() for pair in own.items()})
    # An encoder that builds its own palette, as Pillow does for a GIF, may put the paint before the black.
    black_is_second = not mapped and len(pairs) == len(colors) == 2 and pairs[1] == (1, _BLACK)
    if conflict is None and not black_is_second:
        return Appearance(tuple(pairs))
    ordered = sorted(colors)
    if len(ordered) == 2 and ordered[0][:3] == CLEAR[:3] and not mapped:
        return Appearance(tuple(enumerate(ordered)))
    table = json.dumps(sorted({color[:3] for color in colors})[:64], separators=(",", ":"))
    raise DataError(
        f"{conflict}. The masks' palettes differ, so their indices are not classes. Set color_table to the "
        f"classes' colours, in order: color_table={table}."
    )


def describe(appearance: Appearance, headers: Collection[MaskHeader]) -> list[str]:
    """A sentence for each kind of mask that is not read as plain numbers."""
    palettes = [header.palette for header in headers if header.palette]
    way = "as indices" if appearance.palette else "by the colours that they show"
    alpha = "Their shapes are drawn in it" if appearance.in_alpha else "What is transparent is background"
    kinds = [
        (len(palettes), f"have a palette ({len(set(palettes)):,} different), and are read {way}"),
        (sum(header.alpha for header in headers), f"have alpha. {alpha}"),
        (sum(header.one_bit for header in headers), "have 1 bit. What a viewer shows as white is 255"),
        (sum(bool(header.no_data) for header in headers), "have a no-data tag. Such pixels are void"),
    ]
    return [f"{count:,} masks {text}." for count, text in kinds if count]
