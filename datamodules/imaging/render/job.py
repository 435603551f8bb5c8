"""What the two backends share in making a batch of pictures: reading, planning, masks and finishing."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from datamodules.core.cache import CacheSettings
from datamodules.core.loader.job import Batcher
from datamodules.core.order.steps import Step
from datamodules.core.runtime.transfer import Transfer, TransferJob
from datamodules.errors import ConfigError
from datamodules.imaging.augment.plan import Plan
from datamodules.imaging.augment.recipe import Normalization, Recipe, resolve
from datamodules.imaging.render.canvas import Canvas, Finish
from datamodules.imaging.render.cpu import effects
from datamodules.imaging.render.cpu.geometry import gather
from datamodules.imaging.render.detail import Detail
from datamodules.imaging.render.group import Group
from datamodules.imaging.render.planes import MASK, Ints
from datamodules.imaging.render.reader import Reader
from datamodules.imaging.source import ImageSource


class Rendered(NamedTuple):
    """A batch's parts, on its device, for the family to put together."""

    views: list[torch.Tensor]
    """(B, C, H, W) for each recipe."""
    mask: torch.Tensor | None
    """(B, 1, H, W), with the first view's geometry."""
    labels: torch.Tensor | None
    indices: torch.Tensor
    step: Step


@dataclass(frozen=True, kw_only=True)
class Rendering:
    """How one split's images are augmented, normalised and collated. Its callables must pickle."""

    recipes: Callable[[int], Sequence[Recipe]]
    """For an epoch, a recipe for each view."""
    collate: Callable[[Rendered], Any]
    normalization: Normalization
    image_dtype: torch.dtype | None = None
    """Where `collate` needs another type than the batch's own."""
    mask_fill: int = 255
    mask_dtype: torch.dtype = torch.int64


class BatchOptions(NamedTuple):
    """Where and how one loader's batches are made."""

    device: torch.device
    workers: int
    cache: CacheSettings | None
    training: bool
    skip_errors: bool
    reduce_photographs: bool = False


class CachingBatcher(Batcher):
    """Reads images or volumes through the cache."""

    def __init__(self, source: ImageSource, options: BatchOptions, *, keep_jpegs: bool = False) -> None:
        super().__init__(source, training=options.training, skip_errors=options.skip_errors)
        self.workers, self.transfer = options.workers, Transfer(options.device)
        self.reader = Reader(source, options.cache, keep_jpegs=keep_jpegs)

    def uncached(self, records: Ints) -> Ints:
        return self.reader.uncached(records)

    def close(self) -> None:
        self.reader.close()


class ImageBatcher(CachingBatcher):
    """A backend's subclass starts its own kind of job."""

    decodes_jpegs = False

    def __init__(self, source: ImageSource, rendering: Rendering, dtype: torch.dtype, options: BatchOptions) -> None:
        super().__init__(source, options, keep_jpegs=self.decodes_jpegs)
        self.rendering = rendering
        self.reduces = options.reduce_photographs and source.photographs and not self.decodes_jpegs
        self.image_finish = Finish(rendering.normalization, rendering.image_dtype or dtype, self.transfer)
        self.mask_finish = Finish(None, rendering.mask_dtype, self.transfer)
        self._latest: tuple[int | None, Sequence[Recipe]] = None, ()

    def recipes(self, epoch: int) -> Sequence[Recipe]:
        """Made once for an epoch, and not for each batch."""
        if (latest := self._latest)[0] != epoch:
            latest = self._latest = epoch, self.rendering.recipes(epoch)
        return latest[1]


class ImageJob(TransferJob):
    def __init__(self, batcher: ImageBatcher, step: Step) -> None:
        super().__init__(batcher, step, batcher.transfer)
        self.batcher, self.source = batcher, batcher.reader.source
        self.recipes = batcher.recipes(step.epoch)
        self.leaves_jpegs = batcher.decodes_jpegs and self.source.photographs
        """Whether JPEGs stay encoded until the batch is staged."""
        self.canvases: dict[int | None, Canvas] = {}
        """By view; None for the masks."""
        self._first: dict[int, tuple[tuple[int, int], int]] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def render(self, group: Group, plans: list[Plan], piece: slice) -> None:
        """This backend's work on a piece of a group."""

    def staged_views(self) -> list[Any]:
        """Each view, as a canvas holds it: an array, or a tensor that is on the device already."""
        return [self.canvases[view].array for view in range(len(self.recipes))]

    def fill(self, rows: slice) -> None:
        batcher = self.batcher
        if len(self) == 1:  # A substitute need not have the size of the sample that it replaces.
            self._first.clear()
            self.canvases.clear()
        detail = Detail(self.recipes) if batcher.reduces else None
        for group in batcher.reader.groups(self.indices[rows], rows.start, together=True, detail=detail):
            plans = self.plans(group.rows, group.sizes)
            for piece in group.pieces(plans, leave_jpegs=self.leaves_jpegs):
                self.render(group, plans, piece)
                self._render_masks(group, plans[0], piece)

    def _render_masks(self, group: Group, plan: Plan, piece: slice) -> None:
        if (stored := self.source.mask_dtype) is not None:
            fill = np.array([self.batcher.rendering.mask_fill], stored)
            for part, out in self._canvas(None, 0, 1, stored, self.batcher.mask_finish).paint(group.rows, piece):
                gather(group.planes[MASK, part], plan.geometry[part], fill, out)
                for effect in plan.mask_effects:
                    effects.apply(effect, part, out)

    def plans(self, rows: Any, sizes: Ints) -> list[Plan]:
        """A plan for each view of `rows`, a slice or an array. Asking again gives the same decisions."""
        indices = self.indices[rows]
        regions = self.source.locate(indices)[1]
        plans = [
            resolve(recipe, self.step.draws(view, rows), sizes, regions, indices)
            for view, recipe in enumerate(self.recipes)
        ]
        for view, plan in enumerate(plans):
            shape, first = self._first.setdefault(view, (tuple(plan.shape[0].tolist()), indices.item(0)))
            if (plan.shape != shape).any():
                row = (plan.shape != shape).any(axis=1).argmax()
                raise ConfigError(
                    f"{self.source.name(first)} is {shape[0]}x{shape[1]} but {self.source.name(indices.item(row))} is "
                    f"{plan.shape[row, 0]}x{plan.shape[row, 1]}, and a batch needs one size. Set image_shape=[H,W], "
                    "crop_shape with patch_grid=true, or a batch size of 1."
                )
        return plans

    def canvas(self, view: int) -> Canvas:
        return self._canvas(view, view, self.source.channels, self.source.dtype, self.batcher.image_finish)

    def _canvas(self, name: int | None, view: int, channels: int, stored: DTypeLike, finish: Finish) -> Canvas:
        with self._lock:
            if name not in self.canvases:
                self.canvases[name] = Canvas((len(self), *self._first[view][0], channels), stored, finish)
                self.nbytes += self.canvases[name].array.nbytes
            return self.canvases[name]

    def parts(self) -> dict[Any, Any]:
        stored, labels = self.source.mask_dtype, self.source.labels
        if self.kept.any():
            views = self.staged_views()
        else:  # Nothing was readable. The batch has no rows, but still needs its other axes.
            self._first.clear()
            self.canvases.clear()
            self.plans(slice(0, 1), np.array([[256, 256]]))
            views = [self.canvas(view).array for view in range(len(self.recipes))]
        parts: dict[Any, Any] = dict(enumerate(views))
        if stored is not None:
            parts["mask"] = self._canvas(None, 0, 1, stored, self.batcher.mask_finish).array
        if labels is not None:
            parts["labels"] = labels[self.indices]
        self.canvases.clear()
        return parts

    def collate(self, tensors: dict[Any, torch.Tensor]) -> Any:
        batcher = self.batcher
        views = [batcher.image_finish.deliver(tensors[view]) for view in range(len(self.recipes))]
        mask = batcher.mask_finish.deliver(tensors["mask"]) if "mask" in tensors else None
        return batcher.rendering.collate(Rendered(views, mask, tensors.get("labels"), tensors["indices"], self.step))
