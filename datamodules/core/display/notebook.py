"""A module as a notebook displays it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from html import escape
from pathlib import Path
from typing import Any

import torch

from datamodules.core.demo import DEMO
from datamodules.core.loader.placement import CPU, Placement
from datamodules.core.order.samplers import InOrder
from datamodules.core.order.steps import Order
from datamodules.core.source import LABELLED_SPLITS, Split
from datamodules.core.storage import storage
from datamodules.errors import DataModulesError

_QUICK_SECONDS, _QUICK_BYTES = 0.5, 256 << 20
_MOST_CLASSES = 40


def _is_small(roots: list[Path]) -> bool:
    """Whether there are files, few and near enough to be read at a glance. It gives up as soon as it knows."""
    deadline, size = time.monotonic() + _QUICK_SECONDS, 0
    waiting: list[Iterator[Path]] = [iter(roots)]
    while waiting and size <= _QUICK_BYTES and time.monotonic() < deadline:
        if (path := next(waiting[-1], None)) is None:
            waiting.pop()
        elif (found := storage.find(path)) is not None and found.is_folder:
            entries = storage.list(path)
            waiting.append(map(path.joinpath, [*entries.files, *entries.folders]))
        elif found is not None:
            size += found.size
    return bool(roots) and not waiting


def _may_look(module: Any, downloads: bool) -> bool:
    """Whether finding the splits is light work. It is not for text, which has no classes and must be tokenised."""
    if module.data_dir == DEMO:
        return True
    only_lists = hasattr(type(module), "class_names") and not downloads
    return only_lists and _is_small([*module.roots, *module.val_roots])


def _shapes(part: Any, name: str, batch_size: int) -> Iterator[str]:
    if isinstance(part, torch.Tensor):
        yield f"{name}: {str(part.dtype).removeprefix('torch.')} {(batch_size, *part.shape[1:])}"
    elif isinstance(part, Mapping) or hasattr(part, "_asdict"):
        for key, item in (part if isinstance(part, Mapping) else part._asdict()).items():
            yield from _shapes(item, key, batch_size)
    elif isinstance(part, tuple | list):
        for number, item in enumerate(part):
            yield from _shapes(item, f"{name}[{number}]", batch_size)


def _cells(module: Any, split: Split) -> list[list[str]]:
    """The lines of each cell in a split's row. The shapes cost one sample, read without the cache."""
    if not len(source := module.source(split)):
        return [["0"], [], []]
    try:
        order = module.build_order(source, split, Placement())
        with closing(module.build_batcher(source, split, "torch", CPU, 0)) as batcher:
            batch = batcher.run(next(Order(InOrder(1), 1).steps(0, 0))).batch()
    except Exception as error:
        return [[f"{len(source):,}"], [], [str(error)]]
    return [[f"{len(source):,}"], [f"{len(order):,}"], list(_shapes(batch, "batch", order.batch_size))]


def _row(tag: str, cells: list[list[str]]) -> str:
    texts = ("<br>".join(map(escape, lines)) for lines in cells)
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{text}</{tag}>' for text in texts) + "</tr>"


def _details(module: Any, downloads: bool) -> Iterator[str]:
    module = module.snapshot(use_worker_cache=False)
    splits = (
        LABELLED_SPLITS if _may_look(module, downloads) else [split for split in LABELLED_SPLITS if module.knows(split)]
    )
    if not splits:
        yield "<p>Call <code>setup()</code> to see its splits.</p>"
        return
    rows = [_row("th", [["split"], ["samples"], ["batches"], ["batch"]])]
    for split in splits:
        try:
            rows.append(_row("td", [[split], *_cells(module, split)]))
        except DataModulesError as error:
            if split == "train":
                raise
            rows += [_row("td", [[split], [], [], [str(error)]])] if split == "val" else []
    yield f"<table>{''.join(rows)}</table>"
    if names := getattr(module, "class_names", None):
        more = f" and {len(names) - _MOST_CLASSES:,} more" if len(names) > _MOST_CLASSES else ""
        yield f"<p>{len(names):,} classes: {escape(', '.join(map(str, names[:_MOST_CLASSES])))}{more}</p>"


def summary_html(module: Any, *, downloads: bool) -> str:
    """Splits, sizes, batch shapes and classes, as far as light work can tell. A fault is shown, not raised.

    `downloads` says that the dataset has work of its own in `prepare_data`, so its files may not be there yet.
    """
    name, _, settings = repr(module).partition("(")
    parts = [f"<p><b>{escape(name)}</b>({escape(settings)}</p>"]
    try:
        parts.extend(_details(module, downloads))
    except Exception as error:
        parts.append(f"<p>{escape(str(error) or type(error).__name__)}</p>")
    # The classes keep MathJax from reading a pair of dollar signs in a name as a formula.
    page = f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
    return page.encode(errors="backslashreplace").decode()
