"""Calling a user's own transform in the way that its library expects, with that library's randomness seeded."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from datamodules.core.workers.global_rng import seed_generators
from datamodules.errors import ConfigError
from datamodules.imaging.source import Pixels

Transform = Callable[..., Any]
_V1, _V2, _ALBUMENTATIONS = "torchvision.transforms.", "torchvision.transforms.v2.", "albumentations."
_IN_TURN = ("Compose", "Sequential", "ReplayCompose")
_DEEPEST = 6


def _is_from(library: str, transform: Any) -> bool:
    return any(kind.__module__.startswith(library) for kind in type(transform).__mro__)


def _steps(transform: Any) -> Iterator[Any]:
    """What a composition is made of, at any depth."""
    if not hasattr(transform, "transforms"):
        yield transform
    for step in getattr(transform, "transforms", ()):
        yield from _steps(step)


def is_from_library(step: Any) -> bool:
    return type(step).__module__.startswith((_V1, _ALBUMENTATIONS))


def _members(holder: Any) -> list[Any]:
    """The callables that an object keeps in its attributes, alone or in lists."""
    values = getattr(holder, "__dict__", {}).values()
    groups = (v.values() if isinstance(v, dict) else v if isinstance(v, list | tuple) else [v] for v in values)
    return [member for group in groups for member in group if callable(member) and not isinstance(member, type)]


def pipelines(transform: Any, depth: int = 0) -> list[list[Any]]:
    """A transform as flat lists of steps: one for each view, where it holds several compositions."""
    if depth > _DEEPEST:
        return [[transform]]
    if type(transform).__name__ in _IN_TURN:
        found: list[list[Any]] = [[]]
        for step in getattr(transform, "transforms", None) or _members(transform):
            *others, last = pipelines(step, depth + 1)
            found = [before + last for before in found] + [found[0] + other for other in others]
        return found
    if is_from_library(transform) or not (members := _members(transform)):
        return [[transform]]
    inner = [pipeline for member in members for pipeline in pipelines(member, depth + 1)]
    composed = [pipeline for pipeline in inner if len(pipeline) > 1]
    return composed or [[pipeline[0] for pipeline in inner if pipeline]]


def statistics(transform: Transform) -> tuple[Any, Any] | None:
    """The mean and std of a transform's `Normalize` step, if it has one, at any depth."""
    for step in (step for pipeline in pipelines(transform) for step in pipeline):
        if type(step).__name__ == "Normalize" and hasattr(step, "mean") and hasattr(step, "std"):
            return np.asarray(step.mean), np.asarray(step.std)
    return None


def _needs_mask(function: Any) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function).bind(None)
    except (TypeError, ValueError) as error:  # The latter: a built-in without a signature.
        return isinstance(error, TypeError)
    return False


def _paired(step: Any) -> Transform:
    """A step that takes and returns a picture and its mask. torchvision's v1 cannot, so v2's twin stands in."""
    from torchvision.transforms import v2  # noqa: PLC0415

    name = type(step).__name__
    if _is_from(_V2, step) or _needs_mask(step):
        return step
    if not type(step).__module__.startswith(_V1) or name in ("Lambda", "Normalize"):
        return lambda image, mask: (step(image), mask)
    twin = getattr(v2, name)
    settings = {field: getattr(step, field) for field in inspect.signature(twin).parameters if hasattr(step, field)}
    if "transforms" in settings:
        settings["transforms"] = [_paired(inner) for inner in step.transforms]
    return twin(**settings)


def _tensor(result: Any, *, planar: bool = True) -> torch.Tensor:
    """A picture as (C, H, W). Tensors already are; arrays and Pillow's pictures are (H, W) or (H, W, C)."""
    if isinstance(result, Image.Image | np.ndarray):
        result, planar = torch.from_numpy(np.array(result)), False
    if not isinstance(result, torch.Tensor) or result.ndim not in (2, 3):
        found = f"{type(result).__name__}{list(getattr(result, 'shape', ())) or ''}"
        raise ConfigError(f"A transform must return a picture as a tensor, an array or Pillow's, not {found}.")
    plain = result.as_subclass(torch.Tensor)
    return plain[None] if plain.ndim == 2 else plain if planar else plain.permute(2, 0, 1)


class Caller:
    """Gives a transform an (H, W, C) picture and perhaps an (H, W) mask, and returns (C, H, W) tensors."""

    def __init__(self, transform: Transform) -> None:
        self._albumentations = _is_from(_ALBUMENTATIONS, transform)
        # Albumentations keeps its generators in the transform, and the user's own are not ours to seed.
        self._transform: Any = copy.deepcopy(transform) if self._albumentations else transform
        self._for_pairs: Transform | None = None
        self._wants_tensors = all(
            type(step).__module__.startswith(_V2) and type(step).__name__ not in {"ToTensor", "PILToTensor", "Lambda"}
            for step in _steps(transform)
        )

    @classmethod
    def of_steps(cls, steps: Sequence[Any]) -> "Caller":
        """For some of a composition's steps, in turn."""
        if any(_is_from(_ALBUMENTATIONS, step) for step in steps):
            import albumentations  # noqa: PLC0415

            return cls(albumentations.Compose(copy.deepcopy(list(steps))))
        from torchvision.transforms import Compose  # noqa: PLC0415

        return cls(Compose(steps))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_for_pairs": None}

    def __call__(self, image: Pixels, mask: Pixels | None, seed: int) -> tuple[list[torch.Tensor], torch.Tensor | None]:
        """The views, which are several if the transform returns several, and the mask."""
        seed_generators(seed)
        if self._albumentations:
            self._transform.set_random_seed(seed)
            result = self._transform(image=image) if mask is None else self._transform(image=image, mask=mask)
            return [_tensor(result["image"])], None if mask is None else _tensor(result["mask"], planar=False)
        if mask is None and not _needs_mask(self._transform):
            result = self._transform(self._picture(image))
            return [_tensor(view) for view in (result if isinstance(result, list | tuple) else [result])], None
        from torchvision.tv_tensors import Mask  # noqa: PLC0415

        if self._for_pairs is None:
            self._for_pairs = _paired(self._transform)
        labels = np.zeros(image.shape[:2], np.uint8) if mask is None else mask
        result = self._for_pairs(
            self._picture(image), Mask(labels if labels.itemsize == 1 else labels.astype(np.int32))
        )
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise ConfigError("A transform that takes a picture and its mask must return both.")
        return [_tensor(result[0])], None if mask is None else _tensor(result[1])

    def _picture(self, image: Pixels) -> Any:
        """Pillow's picture, as torchvision's datasets give, unless that cannot hold it or v2 does better without."""
        if not self._wants_tensors and image.dtype == np.uint8 and image.shape[2] in (1, 3):
            return Image.fromarray(image if image.shape[2] == 3 else image[..., 0])
        from torchvision import tv_tensors  # noqa: PLC0415

        return tv_tensors.Image(torch.from_numpy(image).permute(2, 0, 1))
