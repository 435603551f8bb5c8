"""A reference model for the classification family."""

from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric

from datamodules.models.resnet import cosine_adamw, resnet


class Classifier(LightningModule):
    """A torchvision ResNet. Targets are class indices or class probabilities; of several labels it learns the first."""

    def __init__(
        self, num_classes: int, channels: int = 3, arch: str = "resnet18", lr: float = 1e-3, weight_decay: float = 0.05
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.weight_decay = lr, weight_decay
        self.backbone, width = resnet(arch, channels)
        self.head = nn.Linear(width, num_classes)
        self.means = nn.ModuleDict({name: MeanMetric() for name in ("loss", "accuracy", "top5")})

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.backbone(image.to(self.dtype)))

    def _score(self, batch: Any) -> tuple[Tensor, Tensor]:
        image, target = batch[:2]
        several_labels = target.ndim == 2 and not target.is_floating_point()
        return self(image).float(), target[:, 0] if several_labels else target

    def training_step(self, batch: Any) -> Tensor:
        loss = cross_entropy(*self._score(batch))
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch[0]))
        return loss

    def _evaluate(self, batch: Any, split: str) -> None:
        logits, target = self._score(batch)
        label = target.argmax(dim=1) if target.ndim == 2 else target
        hits = logits.topk(min(5, logits.shape[1])).indices == label[:, None]
        loss = cross_entropy(logits, target, reduction="none")
        for name, values in (("loss", loss), ("accuracy", hits[:, 0]), ("top5", hits.any(dim=1))):
            mean: Any = self.means[name]
            mean.update(values.float())
            self.log(f"{split}/{name}", mean, prog_bar=name != "top5", batch_size=len(label))

    def validation_step(self, batch: Any) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any) -> Tensor:
        """Each class's probability."""
        return self(batch[0]).float().softmax(dim=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return cosine_adamw(self, self.lr, self.weight_decay)
