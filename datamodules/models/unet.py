"""A small U-Net (Ronneberger et al., 2015) for pictures or volumes of any size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassConfusionMatrix

from datamodules.errors import ConfigError
from datamodules.models.weights import ImageModel

_LOSSES = ("ssce", "ssce_dice", "bce", "multilabel_bce")


def _block(dims: int, channels: int, width: int, stride: int) -> nn.Sequential:
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    first = conv(channels, width, 3, stride, padding=1, bias=False)
    second = conv(width, width, 3, padding=1, bias=False)
    return nn.Sequential(first, norm(width), nn.ReLU(inplace=True), second, norm(width), nn.ReLU(inplace=True))


def _enlarged(features: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(features, like.shape[2:], mode="bilinear" if like.ndim == 4 else "trilinear")


class UNet(ImageModel):
    """Its top level works at half resolution, so that whole street scenes fit in memory.

    `loss` names the target's format, as on the DataModule. `eval_ignore_classes` are trained but not scored.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int = 3,
        dims: int = 2,
        loss: str = "ssce",
        ignore_index: int = 255,
        eval_ignore_classes: Sequence[int] = (),
        width: int = 16,
        depth: int = 3,
        lr: float = 5e-3,
    ) -> None:
        super().__init__()
        if loss not in _LOSSES or dims not in (2, 3):
            raise ConfigError(f"UNet takes dims 2 or 3 and a loss among {', '.join(_LOSSES)}, not {dims} and {loss}.")
        eval_ignore_classes = list(eval_ignore_classes)
        self.save_hyperparameters()
        self.loss, self.ignore_index, self.lr = loss, ignore_index, lr
        self.unscored = eval_ignore_classes + [ignore_index] * (0 <= ignore_index < num_classes)
        widths = [width << level for level in range(depth)]
        self.down = nn.ModuleList(_block(dims, a, b, 2) for a, b in zip([in_channels, *widths], widths, strict=False))
        self.up = nn.ModuleList(_block(dims, 3 * size, size, 1) for size in reversed(widths[:-1]))
        self.head = (nn.Conv2d if dims == 2 else nn.Conv3d)(width, 1 if loss == "bce" else num_classes, 1)
        self.confusion = MulticlassConfusionMatrix(num_classes, ignore_index=ignore_index, validate_args=False)
        self.mean_loss = MeanMetric()

    def forward(self, image: Tensor) -> Tensor:
        features, skips = image.to(self.dtype), []
        for block in self.down:
            skips.append(features := block(features))
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            features = block(torch.cat([_enlarged(features, skip), skip], dim=1))
        return _enlarged(self.head(features), image)

    def _loss(self, logits: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype))
        scored = target != self.ignore_index
        # The stock mean is NaN for a batch that is all void.
        loss = F.cross_entropy(logits, target, ignore_index=self.ignore_index, reduction="sum") / scored.sum().clamp(1)
        if self.loss == "ssce":
            return loss
        truth = torch.zeros_like(logits).scatter_(1, (target * scored)[:, None], 1.0) * scored[:, None]
        chances, axes = logits.softmax(1) * scored[:, None], (0, *range(2, logits.ndim))
        return loss + 1 - ((2 * (chances * truth).sum(axes) + 1) / ((chances + truth).sum(axes) + 1)).mean()

    def _scored(self, logits: Tensor) -> Tensor:
        """The logits, with no chance left for a class that is not scored."""
        if not self.unscored or self.loss == "bce":
            return logits
        return logits.index_fill(1, torch.tensor(self.unscored, device=logits.device), -torch.inf)

    def _classes(self, logits: Tensor) -> Tensor:
        return (logits[:, 0] > 0).long() if self.loss == "bce" else self._scored(logits).max(dim=1).indices

    @property
    def _data(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    def _class_names(self, count: int) -> list[str]:
        """The data's names, if it has one for each class. Otherwise the classes' numbers."""
        names = list(getattr(self._data, "class_names", None) or ())
        return names if len(names) == len(set(names)) == count else list(map(str, range(count)))

    def _truth(self, target: Tensor) -> Tensor:
        if self.loss == "bce":
            target = target[:, 0].long()
        elif self.loss == "multilabel_bce":
            highest, classes = target.max(dim=1)
            target = classes.masked_fill(highest == 0, self.ignore_index)
        for label in self.unscored:
            target = target.masked_fill(target == label, self.ignore_index)
        return target

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss = self._loss(self(batch[0]), batch[1])
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        for image, target in zip(batch[0][:, None], batch[1][:, None], strict=True):  # One's logits can be gigabytes.
            logits = self(image)
            self.mean_loss.update(self._loss(logits, target))
            self.confusion.update(self._classes(logits), self._truth(target))

    def test_step(self, batch: Sequence[Tensor]) -> None:
        self.validation_step(batch)

    def predict_step(self, batch: Sequence[Tensor]) -> Tensor:
        """Each pixel's class, or the logits if overlapping patches are to be blended."""
        if getattr(self._data, "patch_overlap", 0):
            return self._scored(self(batch[0]))
        return torch.cat([self._classes(self(image)) for image in batch[0].split(1)])

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _report(self, stage: str) -> None:
        confusion = self.confusion.compute().float()
        hits, sizes = confusion.diagonal(), confusion.sum(0) + confusion.sum(1)
        present = sizes > 0  # A class that is neither labelled nor predicted has no score.
        iou, dice, count = hits / (sizes - hits), 2 * hits / sizes, present.sum().clamp(1)
        means = {"loss": self.mean_loss.compute(), "miou": iou.nansum() / count, "dice": dice.nansum() / count}
        names = self._class_names(len(hits))
        each = {f"{stage}/iou/{names[label]}": iou[label] for label in present.nonzero()[:, 0].tolist()}
        # Torchmetrics has already summed over the ranks, so their mean changes nothing, and quiets Lightning.
        self.log_dict({f"{stage}/{name}": value for name, value in means.items()}, prog_bar=True, sync_dist=True)
        self.log_dict(each, sync_dist=True)
        self.confusion.reset()
        self.mean_loss.reset()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            return optimizer
        # A function of the step alone, so that a run which is resumed for longer than planned goes on learning.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(max(3 - 3 * step / steps, 0.0), 1.0))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
