"""A reference model for the self-supervised family."""

from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate, normalize, pad
from torchmetrics import MeanMetric

from datamodules.errors import ConfigError
from datamodules.models.optimizer import cosine_adamw
from datamodules.models.resnet import resnet
from datamodules.models.weights import ImageModel


def nt_xent(everyone: Tensor, present: Tensor, rank: int, temperature: float) -> Tensor:
    """The loss of each view of `rank`'s pictures, whose other views are its positives and all else its negatives.

    `everyone` is (ranks, B, views, D), of unit length, and `present` (ranks, B) is false for padding.
    """
    ranks, count, views, _ = everyone.shape
    logits = everyone[rank].flatten(0, 1) @ everyone.flatten(0, 2).T / temperature
    keys = torch.arange(ranks * count * views, device=logits.device)
    own = keys.view(ranks, -1)[rank, :, None]
    absent = (keys == own) | ~present.flatten().repeat_interleave(views)
    positive = (keys // views == own // views) & (keys != own)
    losses = logits.masked_fill(absent, -torch.inf).logsumexp(dim=1) - (logits * positive).sum(dim=1) / (views - 1)
    return losses.view(count, views)


class SimCLR(ImageModel):
    """NT-Xent on a ResNet, with negatives from all ranks. A linear probe learns the classes, if any, alongside."""

    def __init__(
        self,
        num_classes: int = 0,
        arch: str = "resnet18",
        projection: int = 128,
        temperature: float = 0.2,
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        channels: int = 3,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.temperature, self.lr, self.weight_decay = temperature, lr, weight_decay
        self.backbone, width = resnet(arch, channels)
        self.projector = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, projection)
        )
        self.probe = None
        if num_classes:
            self.probe = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, num_classes))
        self.loss, self.accuracy = MeanMetric(), MeanMetric()

    def forward(self, image: Tensor) -> Tensor:
        return self.backbone(image.to(self.dtype))

    def _embed(self, views: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Features, view after view, and projections as (B, views, D). Views of one size share a pass."""
        sizes = dict.fromkeys(view.shape for view in views)
        features = torch.cat([self(torch.cat([view for view in views if view.shape == size])) for size in sizes])
        projected = normalize(self.projector(features).float(), dim=1)
        return features, projected.unflatten(0, (len(views), -1)).transpose(0, 1)

    def _gathered(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """Every rank's projections, with their gradients. Ranks' last batches may differ in size."""
        counts = self.all_gather(torch.tensor(len(own))).view(-1, 1)  # type: ignore[union-attr]
        most = int(counts.max()) if self.trainer.world_size > 1 else len(own)
        everyone: Any = self.all_gather(pad(own, (0, 0, 0, 0, 0, most - len(own))).contiguous(), sync_grads=True)
        return everyone.view(-1, most, *own.shape[1:]), torch.arange(most, device=own.device) < counts

    def training_step(self, batch: Any) -> Tensor:
        views, target = batch[:2]
        if len(views) < 2:
            raise ConfigError("SimCLR contrasts views, so it needs at least two. Raise data.copies.")
        features, own = self._embed(views)
        loss = nt_xent(*self._gathered(own), self.global_rank, self.temperature)[: len(own)].mean()
        self.log("train/loss", loss, prog_bar=True, batch_size=len(own))
        if self.probe is None:
            return loss
        # Detached, so that no label shapes the features.
        logits = self.probe(features.detach())
        return loss + cross_entropy(logits, target.repeat(len(views)), ignore_index=-1, reduction="none").mean()

    def _evaluate(self, batch: Any, split: str) -> None:
        """Evaluation has one view, so its loss contrasts that with a mirrored close-up, within this rank's batch."""
        (image, *_), target = batch[:2]
        margin = image.shape[-1] // 8
        close = interpolate(image[..., margin : -margin or None, margin : -margin or None], image.shape[2:])
        features, own = self._embed((image, close.flip(-1)))
        self.loss.update(nt_xent(own[None], torch.ones_like(target, dtype=torch.bool)[None], 0, self.temperature))
        self.log(f"{split}/loss", self.loss, prog_bar=True, batch_size=len(own))
        if self.probe is not None:
            hits = self.probe(features[: len(image)]).argmax(dim=1) == target
            self.accuracy.update(hits.float(), (target >= 0).float())
            self.log(f"{split}/accuracy", self.accuracy, prog_bar=True, batch_size=len(own))

    def validation_step(self, batch: Any) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any) -> Tensor:
        """Each picture's embedding."""
        return self(batch[0][0])

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return cosine_adamw(self, self.lr, self.weight_decay)
