"""A reference model for the classification family."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torchmetrics import MeanMetric, MeanSquaredError, Metric
from torchmetrics.classification import BinaryF1Score

from datamodules.imaging.labelled.classes import Task
from datamodules.models.optimizer import cosine_adamw
from datamodules.models.resnet import resnet
from datamodules.models.weights import ImageModel


class LinearHead(ImageModel):
    """One linear layer on a backbone's features, for one class, several labels or numbers.

    Classes come as indices or probabilities; of several integer labels it learns the first. A regression learns its
    targets standardised, and returns them in their own units.
    """

    family = "classification"
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Linear,
        task: Task,
        scale: tuple[Sequence[float] | None, Sequence[float] | None],
        lr: float,
        weight_decay: float,
        freeze_backbone: bool,
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.task = backbone, head, task
        self.lr, self.weight_decay, self.freeze_backbone = lr, weight_decay, freeze_backbone
        self.backbone.requires_grad_(not freeze_backbone).train(not freeze_backbone)
        metrics: dict[str, Metric] = {"loss": MeanMetric()}
        if task == "regression":
            self.register_buffer("target_mean", torch.tensor(scale[0] or [0.0] * head.out_features))
            self.register_buffer("target_std", torch.tensor(scale[1] or [1.0] * head.out_features))
            metrics |= {"mae": MeanMetric(), "rmse": MeanSquaredError(squared=False)}
        else:
            metrics |= {"accuracy": MeanMetric()}
            metrics |= {"top5": MeanMetric()} if task == "multiclass" else {"f1": BinaryF1Score()}
        self.metrics = nn.ModuleDict(metrics)

    def train(self, mode: bool = True) -> Self:
        """A frozen backbone keeps its batch statistics too."""
        super().train(mode)
        self.backbone.train(mode and not self.freeze_backbone)
        return self

    def forward(self, image: Tensor) -> Tensor:
        """Logits, or a regression's values."""
        output: Tensor = self.head(self.backbone(image.to(self.dtype)))
        return output.float() * self.target_std + self.target_mean if self.task == "regression" else output

    def _score(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, the targets and each sample's loss."""
        output, target = self(batch[0]).float(), batch[1]
        if self.task == "regression":
            return output, target, ((output - target) / self.target_std).square().mean(dim=1)
        if self.task == "multilabel":
            return output, target, binary_cross_entropy_with_logits(output, target, reduction="none").mean(dim=1)
        target = target[:, 0] if target.ndim == 2 and not target.is_floating_point() else target
        return output, target, cross_entropy(output, target, reduction="none")

    def training_step(self, batch: Any) -> Tensor:
        loss = self._score(batch)[2].mean()
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch[0]))
        return loss

    def _evaluate(self, batch: Any, split: str) -> None:
        output, target, loss = self._score(batch)
        values: dict[str, tuple[Tensor, ...]] = {"loss": (loss,)}
        if self.task == "regression":
            values |= {"mae": ((output - target).abs(),), "rmse": (output.flatten(), target.flatten())}
        elif self.task == "multilabel":
            found, wanted = (output > 0).long(), (target > 0.5).long()
            values |= {"accuracy": ((found == wanted).float(),), "f1": (found, wanted)}
        else:
            label = target.argmax(dim=1) if target.ndim == 2 else target
            hits = output.topk(min(5, output.shape[1])).indices == label[:, None]
            values |= {"accuracy": (hits[:, 0].float(),), "top5": (hits.any(dim=1).float(),)}
        for name, arguments in values.items():
            metric: Any = self.metrics[name]
            metric.update(*arguments)
            self.log(f"{split}/{name}", metric, prog_bar=name != "top5", batch_size=len(target))

    def validation_step(self, batch: Any) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any) -> Tensor:
        """Each class's or label's probability, or a regression's values."""
        output: Tensor = self(batch[0]).float()
        if self.task == "regression":
            return output
        return output.sigmoid() if self.task == "multilabel" else output.softmax(dim=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return cosine_adamw(self, self.lr, self.weight_decay)


class Classifier(LinearHead):
    """A torchvision ResNet, from random weights."""

    def __init__(
        self,
        num_classes: int,
        channels: int = 3,
        arch: str = "resnet18",
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        task: Task = "multiclass",
        target_mean: list[float] | None = None,
        target_std: list[float] | None = None,
        freeze_backbone: bool = False,
    ) -> None:
        backbone, width = resnet(arch, channels)
        head = nn.Linear(width, num_classes)
        super().__init__(backbone, head, task, (target_mean, target_std), lr, weight_decay, freeze_backbone)
        self.save_hyperparameters()
