"""Finding how a user's transform scales pixel values, so that evaluation can scale them alike.

The scale is measured, by running the transform on flat pictures. Where random changes of colour hide it, only the
transform's scaling steps are run.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from datamodules.core.workers.global_rng import borrowed_generators
from datamodules.errors import ConfigError
from datamodules.imaging.augment.recipe import Normalization
from datamodules.imaging.render.user.adapters import Caller, Transform, is_from_library, pipelines, statistics
from datamodules.imaging.source import Pixels, white

Line = tuple[NDArray[np.float64], NDArray[np.float64]]
"""Each channel's scale and shift."""
_SCALING = {"ToTensor", "PILToTensor", "ToImage", "ToTensorV2", "ToDtype", "ConvertImageDtype", "ToFloat", "Normalize"}
_SEEDS, _SEEDS_FOR_ALWAYS = 3, 32


def _level(view: torch.Tensor) -> NDArray[np.float64]:
    """Each channel's value in what has become of a flat picture."""
    return view.flatten(1).double().median(dim=1).values.numpy()


def _levels(sample: Pixels) -> Pixels:
    """Three dark values within a picture's range, which a change of brightness does not clip."""
    top = 255.0 if sample.dtype == np.uint8 else float(np.abs(sample).max()) or white(sample.dtype)
    return (np.array([0.1, 0.25, 0.4]) * (top if sample.dtype.kind == "f" else max(top, 20))).astype(sample.dtype)


def _measured(run: Callable[[Pixels, int], torch.Tensor], sample: Pixels) -> Line | None:
    """None unless `run` maps values by one straight line for each channel, whatever its seed."""
    levels, found = _levels(sample), []
    for seed in range(_SEEDS):
        try:
            views = [run(np.full_like(sample, level), seed) for level in levels]
        except Exception:  # A user's step may refuse a flat picture, or need one that was left out.
            return None
        found.append(list(map(_level, views)))
    values, stored = np.array(found), levels.astype(np.float64)
    if values.shape[2] != sample.shape[2] or not np.isfinite(values).all():
        return None
    rise = values[0, -1] - values[0, 0]
    scale = rise / (stored[-1] - stored[0])
    shift = values[0, 0] - scale * stored[0]
    straight = (np.abs(values - (stored[:, None] * scale + shift)) < 1e-3 * np.abs(rise)).all()
    return (scale, shift) if straight else None


def _run_steps(steps: Sequence[Any], image: Pixels, seed: int) -> torch.Tensor:
    return Caller.of_steps(steps)(image, None, seed)[0][0]


def _scaling_steps(pipeline: Sequence[Any], *, own: bool) -> list[Any]:
    """With `own`, also the user's functions, which may scale too."""

    def wanted(step: Any) -> bool:
        if any(kind.__name__ in _SCALING for kind in type(step).__mro__):  # timm's steps are subclasses.
            return True
        return own and (type(step).__name__ == "Lambda" or not is_from_library(step))

    return list(filter(wanted, pipeline))


def _lines_of_steps(transform: Transform, sample: Pixels) -> Iterator[Line | None]:
    """One for each of the transform's pipelines that has a scaling step."""
    for pipeline in pipelines(transform):
        if known := _scaling_steps(pipeline, own=False):
            with_own = _measured(partial(_run_steps, _scaling_steps(pipeline, own=True)), sample)
            yield with_own or _measured(partial(_run_steps, known), sample)


def _same(one: Line, other: Line) -> bool:
    return np.allclose(one[0], other[0], rtol=1e-4, atol=0) and np.allclose(one[1], other[1], atol=1e-4)


def scales_down(transform: Transform, flat: Pixels) -> bool:
    """Whether the values of a flat picture come out far smaller than any change of brightness would make them."""
    with borrowed_generators():
        try:
            views = [Caller(transform)(flat.copy(), None, seed)[0][0] for seed in range(_SEEDS)]
        except Exception:  # A user's step may refuse a flat picture.
            return False
    return not any(view.abs().max() > flat.max() / 16 for view in views)


def mixes_channels(transform: Transform, sample: Pixels, has_mask: bool) -> bool:
    """Whether it always reorders, blends, adds or drops channels in one way that changes `sample`."""
    caller, mask = Caller(transform), np.zeros(sample.shape[:2], np.uint8) if has_mask else None
    low, _, high = _levels(sample)
    flat, tinted, first = np.full_like(sample, low), np.full_like(sample, low), None
    tinted[:, :, 0] = high
    with borrowed_generators():
        for seed in range(_SEEDS_FOR_ALWAYS):
            try:
                before, after = (_level(caller(image.copy(), mask, seed)[0][0]) for image in (flat, tinted))
            except Exception:  # A user's step may refuse a flat picture.
                return False
            if len(change := np.abs(after - before)) != sample.shape[2]:
                return True
            first = change if first is None else first
            if not (change[1:] > change[0] / 2).any() or not np.allclose(change, first):
                return False
    return bool((sample != sample[:, :, :1]).any())


def training_scale(transform: Transform, sample: Pixels, has_mask: bool, own: Normalization) -> Normalization | None:
    """What takes a stored value to where training does, given the module's `own`. None if no one line does."""
    caller, channels = Caller(transform), sample.shape[2]
    mask = np.zeros(sample.shape[:2], np.uint8) if has_mask else None
    with borrowed_generators():
        result = caller(sample.copy(), mask, 0)[0][0]
        if not result.is_floating_point() and result.numpy().dtype == sample.dtype:
            return own
        line = _measured(lambda image, seed: caller(image, mask, seed)[0][0], sample)
        lines = [line] if line else list(_lines_of_steps(transform, sample))
    declared = statistics(transform)
    as_stored = not result.is_floating_point() or (sample.dtype.kind == "f" and declared is None)
    if not lines and as_stored:
        return own
    if not lines and sample.dtype == np.uint8 and 0 <= result.min() <= result.max() <= 1:
        return Normalization.of(0.0, 1.0, channels)
    if not lines or (line := lines[0]) is None or not all(each and _same(line, each) for each in lines):
        return None
    scale, shift = (line[0] * own.scale, line[1] * own.scale + own.shift) if as_stored else line
    for mean, std in filter(None, (declared, (0.0, 1.0))):  # Stated numbers are exact, and measured ones only close.
        try:
            stated = Normalization.of(mean, std, channels, sample.dtype)
        except ConfigError:
            continue
        if _same((scale, shift), (stated.scale.astype(np.float64), stated.shift.astype(np.float64))):
            return stated
    return Normalization.linear(scale, shift, sample.dtype)
