"""`datamodules check`: a dataset's faults and statistics."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.cli.commands.check_scan import Survey, survey
from datamodules.cli.config.build import checked
from datamodules.cli.config.compose import Config
from datamodules.cli.config.data import inspected
from datamodules.cli.config.grammar import Arguments
from datamodules.cli.terminal import say, table
from datamodules.core.manifest.table import EXCLUDED, IGNORED
from datamodules.core.module import DataModule
from datamodules.core.schema import Count
from datamodules.core.source import LABELLED_SPLITS, Split
from datamodules.core.splits.overlap import OverlapError
from datamodules.errors import DataError, DataModulesError, NoLabelsError
from datamodules.language.text.module import TokenisingDataModule

_MOST_CLASSES = 30


def _manifest_faults(module: DataModule) -> tuple[dict[Split, list[str]], dict[str, None]]:
    """Each split's faults, and apart from those the records that are in two splits."""
    faults: dict[Split, list[str]] = {split: [] for split in LABELLED_SPLITS}
    overlaps = []
    for splits in module.all_splits():
        for split in LABELLED_SPLITS:
            errors = [error for error in splits.faults(split) if not isinstance(error, NoLabelsError)]
            faults[split] += map(str, errors)
            overlaps += [str(error) for error in errors if isinstance(error, OverlapError)]
    return faults, dict.fromkeys(overlaps)


def _say_files(module: DataModule) -> None:
    """How many files are used, and how many are left out for each reason."""
    used, left_out = set[str](), defaultdict[str, dict[str, None]](dict)
    for manifest in (splits.manifest for splits in module.all_splits()):
        used.update(manifest.files(np.arange(len(manifest))), manifest.also_read)
        for reason, paths in manifest.left_out:
            left_out[reason] |= dict.fromkeys(paths)
    if not module.roots and not left_out:
        return
    rows = [(f"{len(used):,}", "used", "")] if used or left_out else []
    for reason in dict.fromkeys([EXCLUDED, IGNORED, *left_out] if rows else ()):
        names = [Path(path).name for path in left_out[reason] if path not in used]
        rows.append((f"{len(names):,}", reason, ", ".join(names[:3]) + ", ..." * (len(names) > 3)))
    if rows:
        say(f"Files\n{table(rows, '><<', '  ')}\n")


def _faulty_rows(module: DataModule, split: Split) -> list[str]:
    """Tokenising stops at the first fault. Told to skip, it finds them all."""
    if not isinstance(module, TokenisingDataModule):
        return []
    settings: dict[str, Any] = module.settings() | {"on_error": "skip"}
    logging.disable(logging.WARNING)  # It would log each one too.
    try:
        return list(type(module)(**settings).source(split).skipped.values())
    except DataModulesError:
        return []
    finally:
        logging.disable(logging.NOTSET)


def _survey_splits(module: DataModule, known: dict[Split, list[str]], faults: list[str]) -> dict[Split, Survey]:
    """Read each split whose manifest has no fault."""
    surveys: dict[Split, Survey] = {}
    for split in LABELLED_SPLITS:
        faults += known[split]
        try:
            source = module.source(split)
        except DataModulesError as error:
            if isinstance(error, NoLabelsError) or (split == "test" and not module.has_manifest):
                say(f"test   not read: {error}")
            else:
                say(f"{split:<7}not read")
                if not any(str(error).startswith(fault) for own in known.values() for fault in own):
                    faults += _faulty_rows(module, split) or [str(error)]
            continue
        if not len(source):
            say(f"{split:<7}no samples")
        else:
            found = surveys[split] = survey(module, split)
            faults += found.faults
            say(f"{split:<7}{len(source):,} samples" + (f", {found.copies:,} of them copies" if found.copies else ""))
    return surveys


def _leaks(module: DataModule, surveys: dict[Split, Survey]) -> Iterator[str]:
    for (first, one), (second, other) in combinations(surveys.items(), 2):
        for content, index in other.contents.items():
            if content in one.contents:
                names = module.source(second).name(index), module.source(first).name(one.contents[content])
                yield f"{names[0]} in {second} is a duplicate of {names[1]} in {first}."


def _first_batches(module: DataModule, surveys: dict[Split, Survey]) -> Iterator[str]:
    """Sound files may still not make a batch, as when their sizes differ."""
    module.drop_last = False  # A set that is smaller than one batch is not faulty.
    for split in surveys:
        try:
            loaders = getattr(module, f"{split}_dataloader")()  # A mixture has one for each source.
            for loader in loaders if isinstance(loaders, list) else [loaders]:
                with closing(loader):
                    next(iter(loader))
        except DataModulesError as error:
            yield str(error)


def _say_balance(module: DataModule, surveys: dict[Split, Survey]) -> None:
    counts = {split: found.classes for split, found in surveys.items() if found.classes.total()}
    if not counts:
        return
    names = dict(enumerate(getattr(module, "class_names", None) or ()))
    first, void = next(iter(counts.values())), getattr(module, "void", None)
    labels = sorted({*names, *(label for each in counts.values() for label in each)})
    title = "Class balance"
    if (unseen := [str(names[label]) for label in names if not first[label]]) and "train" in counts:
        say(f"\nNote: training has no example of {', '.join(unseen[:10])}{' and others' * (len(unseen) > 10)}.")
    if len(labels) > _MOST_CLASSES:
        ranked = sorted(labels, key=lambda label: -first[label])
        title, labels = f"{title}: the 5 largest and the 5 smallest of {len(labels):,}", ranked[:5] + ranked[-5:]
    rows = [["", "", *(cell for split in counts for cell in (split, ""))]]
    for label in labels:
        cells = (cell for each in counts.values() for cell in (f"{each[label]:,}", f"{each[label] / each.total():.2%}"))
        rows.append([str(label), names.get(label, "not scored" if label == void else ""), *cells])
    say(f"\n{title}\n{table(rows, '><' + '>>' * len(counts), '  ')}")


def _say_reading(module: DataModule, surveys: dict[Split, Survey]) -> None:
    notes: list[str] = []
    with suppress(DataModulesError):  # It is among the faults already.
        notes += getattr(module, "reading_notes", list)()
    if count := sum(found.with_gaps for found in surveys.values()):
        notes.append(
            f"{count:,} images have missing values (NaN, infinite or the no-data tag), which are filled with 0."
        )
    if notes:
        say("\n  ".join(["\nStored values", *notes]))


def _say_statistics(found: Survey) -> None:
    if found.moments is not None and found.moments[0].all():
        count, total, squares = found.moments
        mean, std = total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        means, stds = (",".join(f"{value:.4f}" for value in values) for values in (mean, std))
        say(f"\nTraining pixels, divided by {found.divisor:g}\n  mean=[{means}]\n  std=[{stds}]")


def _say_faults(title: str, faults: list[str], most: int) -> None:
    if faults:
        rest = [f"and {len(faults) - most:,} more, which most={len(faults)} lists."] * (len(faults) > most)
        say("\n  ".join([f"\n{title}: {len(faults):,}", *faults[:most], *rest]))


def check(arguments: Arguments) -> int:
    config, faults = Config(arguments.naming_data(), {"most": 20}), list[str]()
    most = checked("most", config["most"], Count)
    config.fill("data", {"use_worker_cache": False, "on_error": "raise"})
    module = inspected(config, allow_demo=False)
    try:
        known, overlaps = _manifest_faults(module)
    except DataModulesError as error:
        _say_faults("Faults", [str(error)], most)
        return 1
    _say_files(module)
    surveys = _survey_splits(module, known, faults)
    if not faults:
        faults += _first_batches(module, surveys)
    try:
        _say_balance(module, surveys)
    except DataError as error:
        faults.append(str(error))
    _say_reading(module, surveys)
    _say_statistics(surveys.get("train", Survey()))
    leaks = list(_leaks(module, surveys))
    _say_faults("Faults", [fault for fault in dict.fromkeys(faults) if fault not in overlaps], most)
    _say_faults("Overlap between splits", list(overlaps), most)
    _say_faults("Duplicates across splits", leaks, most)
    if not faults and not leaks:
        say("\nNo faults found.")
    return 1 if faults or leaks else 0
