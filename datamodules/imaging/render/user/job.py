"""Batches that a user's own callables make, in place of a recipe. Records still come through the cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from datamodules.core.loader.job import Job
from datamodules.core.order.rng import key
from datamodules.core.order.steps import Step
from datamodules.core.workers.global_rng import borrowed_generators, seed_generators
from datamodules.errors import ConfigError
from datamodules.imaging.augment.geometric import RandomCrop
from datamodules.imaging.augment.recipe import resolve
from datamodules.imaging.render.cpu.geometry import gather, resample
from datamodules.imaging.render.job import ImageBatcher, Rendered
from datamodules.imaging.render.planes import IMAGE, MASK
from datamodules.imaging.render.user.adapters import Caller, Transform, statistics
from datamodules.imaging.source import Pixels


class TransformJob(Job):
    def __init__(self, batcher: "TransformBatcher", step: Step) -> None:
        super().__init__(batcher, step)
        self.batcher, self.source = batcher, batcher.reader.source
        self._recipes = batcher.recipes(step.epoch)
        self.views: dict[int, list[torch.Tensor]] = {}
        """By row, as the transform returned them."""
        self._masks: dict[int, Any] = {}

    def fill(self, rows: slice) -> None:
        source, rendering = self.source, self.batcher.rendering
        patches = tuple(operation for operation in self._recipes[0] if isinstance(operation, RandomCrop))
        for group in self.batcher.reader.groups(self.indices[rows], rows.start):
            regions = source.locate(self.indices[group.rows])[1]
            plan = resolve(patches, self.step.draws(0, group.rows), group.sizes, regions, self.indices[group.rows])
            images = group.decoded(IMAGE, [plan])
            masks = None if source.mask_dtype is None else group.decoded(MASK, [plan])
            with borrowed_generators():
                for at, shape in enumerate(plan.shape.tolist()):
                    # Rendered into new arrays, so that a transform that works in place cannot touch the cache.
                    one, image, mask = slice(at, at + 1), np.empty((1, *shape, source.channels), source.dtype), None
                    resample(images[one], plan.geometry[one], rendering.normalization.fill, image)
                    if masks is not None:
                        mask = np.empty((1, *shape, 1), source.mask_dtype)
                        gather(masks[one], plan.geometry[one], np.array([rendering.mask_fill], mask.dtype), mask)
                    self._transform(group.rows.start + at, image[0], None if mask is None else mask[0, ..., 0])

    def _transform(self, row: int, image: Pixels, mask: Pixels | None) -> None:
        self.views[row] = []
        for view in range(len(self._recipes)):
            seed = key(self.step.seed, self.step.epoch, "transform", self.step.positions.item(row), view)
            views, self._masks[row] = self.batcher.caller(image.copy() if len(self._recipes) > 1 else image, mask, seed)
            self.views[row] += views
            if len(views) > 1:  # The transform makes all the views itself.
                break

    def _stacked(self, pictures: dict[int, torch.Tensor], channels: int) -> torch.Tensor:
        if not pictures:
            return torch.empty(0, channels, 256, 256)
        by_shape = {tuple(picture.shape): row for row, picture in pictures.items()}
        if len(by_shape) > 1:
            found = [f"{list(shape)} for {self.source.name(self.indices.item(row))}" for shape, row in by_shape.items()]
            raise ConfigError(
                f"The transform returned {found[0]} and {found[1]}, and a batch needs one size. It takes the place of "
                "the module's own resizing, so give it a resize or a crop."
            )
        return torch.stack(list(pictures.values())).to(self.batcher.transfer.device)

    def _finished(self, image: torch.Tensor) -> torch.Tensor:
        """Values that are still as stored are normalised; a transform's own floats are left alone."""
        batcher = self.batcher
        if not image.is_floating_point() or batcher.floats_are_raw:
            normalization = batcher.rendering.normalization
            scale, shift = (
                torch.from_numpy(part).to(image.device) for part in (normalization.scale, normalization.shift)
            )
            image = image.float() * scale[:, None, None] + shift[:, None, None]
        return image.to(batcher.image_finish.dtype).contiguous()

    def batch(self) -> Any:
        source, rendering, rows = self.source, self.batcher.rendering, np.flatnonzero(self.kept).tolist()
        count = len(self.views[rows[0]] if rows else self._recipes)
        views = [self._stacked({row: self.views[row][view] for row in rows}, source.channels) for view in range(count)]
        mask, indices, upload = None, self.indices[self.kept], self.batcher.transfer.upload
        if source.mask_dtype is not None:
            mask = self._stacked({row: self._masks[row] for row in rows}, 1).to(rendering.mask_dtype)
            if mask.shape[2:] != views[0].shape[2:]:
                raise ConfigError(
                    "The transform resized the picture and not its mask. Use torchvision's or Albumentations' "
                    "transforms, or a function that takes and returns both."
                )
        labels = None if source.labels is None else upload(source.labels[indices])[0]
        return rendering.collate(
            Rendered(list(map(self._finished, views)), mask, labels, upload(indices)[0], self.step)
        )


class TransformBatcher(ImageBatcher):
    def __init__(self, transform: Transform, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.caller = Caller(transform)
        self.floats_are_raw = np.dtype(self.reader.source.dtype).kind == "f" and statistics(transform) is None

    def start(self, step: Step) -> TransformJob:
        return TransformJob(self, step)


def with_targets(transform: Transform, collate: Callable[[Rendered], Any], parts: Rendered) -> Any:
    """`collate`, after `transform` has had each label, as a number, or each (H, W) mask. -1 is no label."""
    step, targets = parts.step, parts.labels if parts.mask is None else parts.mask[:, 0]
    if targets is None or not len(targets):
        return collate(parts)
    results = []
    with borrowed_generators():
        for position, target in zip(step.positions.tolist(), targets.cpu(), strict=False):
            seed_generators(key(step.seed, step.epoch, "target", position))
            results.append(transform(target) if target.ndim else -1 if target < 0 else transform(target.item()))
    changed = default_collate(results)
    if not isinstance(changed, torch.Tensor):
        raise ConfigError(f"target_transform must return a number, an array or a tensor, not {results[0]!r}.")
    changed = changed.to(targets.device, torch.float32 if changed.is_floating_point() else targets.dtype)
    if parts.mask is None:
        return collate(parts._replace(labels=changed))
    return collate(parts._replace(mask=changed[:, None] if changed.ndim == 3 else changed))
