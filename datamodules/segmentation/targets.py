"""The classes of masks, and the formats in which a batch has them."""

import colorsys
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field

from datamodules.core.schema import Count, datamodule
from datamodules.errors import ConfigError
from datamodules.segmentation.checkpointing import MaskCheckpointing
from datamodules.segmentation.samples.labels import (
    CANNOT_MARK_VOID,
    LOWEST,
    VOID,
    WIDE_VOID,
    Color,
    Labeling,
    void_for,
)

ClassCount = Annotated[Count, Field(ge=2, le=WIDE_VOID)]


@datamodule
class MaskTargets(MaskCheckpointing):
    num_classes: ClassCount | None = Field(default=None, description="Classes, with background. Null: from the data.")
    loss: Literal["ssce", "ssce_dice", "bce", "multilabel_bce"] = Field(
        default="ssce",
        description="The target's format. `ssce`, `ssce_dice`: int64 class indices. `bce`: one float channel of 0 and "
        "1, for two classes. `multilabel_bce`: float one-hot, all zero where nothing is scored.",
    )
    ignore_index: Annotated[int, Field(ge=-(1 << 31), le=WIDE_VOID, strict=True)] | None = Field(
        default=None,
        description="The label that is not scored, in masks and in targets; void and padding get it too. Null: 255, "
        "or 65535 with more than 255 classes.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignored and self.loss == "bce":
            raise ConfigError(f"ignore_index is set. {CANNOT_MARK_VOID}")

    # Classes.

    @property
    def class_count(self) -> int:
        """`num_classes`, once it is known to suit `loss`."""
        if (count := self.num_classes) is None:
            raise ConfigError(f"{type(self).__name__} needs num_classes.")
        if self.loss == "bce" and count != 2:
            raise ConfigError(f"loss=bce is for two classes, but there are {count}. Use multilabel_bce or ssce.")
        return count

    def require_classes(self, count: int, reason: str) -> None:
        """For datasets whose other fields settle `num_classes`."""
        if self.num_classes != count:
            raise ConfigError(f"num_classes is {self.num_classes}, but {reason} gives {count} classes.")
        _ = self.class_count

    @property
    def void(self) -> int:
        """The label of pixels that are not scored, in records and in the cache. A target has `ignore_index` there."""
        return void_for(self.num_classes or 2)

    @property
    def _target_void(self) -> int:
        return next(iter(self.ignored), self.void)

    def infer_ignore_index(self) -> int:
        return self.void

    @property
    def ignored(self) -> set[int]:
        """`ignore_index` if it is set. Unlike that field, this is known without reading the data."""
        return {self.__dict__["ignore_index"]} - {None}

    def indices_as_classes(self, count: int) -> dict[int, int]:
        """The class of each stored value, for masks that hold class indices."""
        void = void_for(count)
        stored = {label for label in self.ignored if label >= LOWEST}
        return dict.fromkeys((void, *stored), void) | {label: label for label in range(count)}

    def labeling(self, classes: dict[int, int], expected: str) -> Labeling:
        """Stored values and their classes, less any void that the target could not carry."""
        if self.loss == "bce" and VOID in classes.values():
            classes = {value: label for value, label in classes.items() if label != VOID}
            expected += f" {CANNOT_MARK_VOID}"
        return Labeling(tuple(classes.items()), expected, void=None if self.loss == "bce" else self.void)

    @property
    def class_names(self) -> list[str]:
        if self.class_count == 2:
            return ["background", "foreground"]
        return [f"class {label}" for label in range(self.class_count)]

    @property
    def class_colors(self) -> list[Color]:
        """For drawing: dark for class 0, then hues that step by the golden angle."""
        hues = (colorsys.hsv_to_rgb(k * 0.382 % 1, 0.85, 1 - k // 8 % 2 * 0.35) for k in range(self.class_count - 1))
        return [(30, 30, 30), *((round(255 * r), round(255 * g), round(255 * b)) for r, g, b in hues)]

    # Targets.

    @property
    def float_targets(self) -> bool:
        return self.loss in ("bce", "multilabel_bce")

    def format_target(self, mask: torch.Tensor | None, image: torch.Tensor) -> torch.Tensor:
        """(B, 1, ...) class indices in the format of `loss`. Without labels, a target that scores nothing."""
        if mask is None:
            mask = torch.full_like(image[:, :1], 0 if self.loss == "bce" else self.void, dtype=torch.int64)
        if self.loss == "bce":
            return mask.to(self.float_dtype)
        if self.loss == "multilabel_bce":
            classes = torch.arange(count := self.class_count, dtype=mask.dtype, device=mask.device)
            hot = mask == classes.view(-1, *[1] * (mask.ndim - 2))
            for label in self.ignored.intersection(range(count)):
                hot[:, label] = False
            return hot.to(self.float_dtype)
        target = mask[:, 0].long()
        for label in self.ignored:
            target.masked_fill_(target == self.void, label)
        return target

    def class_indices(self, target: torch.Tensor) -> torch.Tensor:
        """A batch's target as class indices, whatever its format, with `ignore_index` where nothing is scored."""
        if self.loss == "multilabel_bce":
            highest, classes = target.max(dim=1)
            return classes.masked_fill(highest == 0, self._target_void)
        return target[:, 0].long() if self.loss == "bce" else target

    def label_counts(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """How many pixels each class has in a batch."""
        labels = self.class_indices(batch[1])
        return labels[labels != self._target_void].bincount(minlength=self.class_count)[: self.class_count]
