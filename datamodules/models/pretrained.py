"""Fine-tuning any of timm's models."""

from typing import Any

import numpy as np
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn

from datamodules.errors import ConfigError, DataError, MissingDependencyError
from datamodules.hints import did_you_mean
from datamodules.imaging.labelled.classes import Task
from datamodules.models.classifier import LinearHead
from datamodules.models.optimizer import cosine_adamw

_HEAD_SPEED = 10


def _create(name: str, **options: Any) -> Any:
    try:
        import timm  # noqa: PLC0415
    except ImportError:
        raise MissingDependencyError("model=timm needs timm. Install it with: pip install timm") from None
    if ":" not in name:  # Otherwise `hf-hub:owner/model` or `local-dir:folder`.
        known = timm.list_pretrained()
        if not timm.is_model(name) or ("." in name and name not in known):
            raise ConfigError(f"timm has no model '{name}'.{did_you_mean(name, known)}")
    try:
        return timm.create_model(name, num_classes=0, **options)
    except TypeError as error:
        raise ConfigError(f"timm's {name} does not take these options: {error}") from None
    except Exception as error:  # The hub's client and timm raise many kinds.
        raise DataError(
            f"Cannot load timm's {name}: {error} Give name=local-dir:FOLDER for a copy on disk, or pretrained=false."
        ) from None


class TimmClassifier(LinearHead):
    """A pretrained backbone under a new head. `options` go to `timm.create_model`, as in `{"img_size": 160}`."""

    def __init__(
        self,
        num_classes: int,
        name: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        channels: int = 3,
        lr: float | None = None,
        weight_decay: float = 0.05,
        task: Task = "multiclass",
        target_mean: list[float] | None = None,
        target_std: list[float] | None = None,
        freeze_backbone: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        backbone = _create(name, pretrained=pretrained, in_chans=channels, **options or {})
        head = nn.Linear(getattr(backbone, "head_hidden_size", backbone.num_features), num_classes)
        nn.init.zeros_(head.weight)  # A random head's first gradients would only disturb the pretrained features.
        if lr is None:  # Networks without batch norm need smaller steps.
            has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules())
            lr = 1e-3 if freeze_backbone or has_batch_norm else 1e-4
        super().__init__(backbone, head, task, (target_mean, target_std), lr, weight_decay, freeze_backbone)
        self.save_hyperparameters()
        self.hparams["pretrained"] = False  # A checkpoint has all the weights, so loading it downloads nothing.

        config = backbone.pretrained_cfg
        mean, std = (
            list(config[key]) if len(config[key]) == channels else float(np.mean(config[key]))
            for key in ("mean", "std")
        )
        height, width = np.broadcast_to((options or {}).get("img_size", config["input_size"][1:]), 2).tolist()
        self.data_defaults = {
            "image_size": height if height == width else [height, width],
            "val_crop": min(config.get("crop_pct") or 0.875, 1.0),
            "interpolation": "bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
            "mean": mean,
            "std": std,
            "max_value": "auto",
        }
        """What the weights were trained with. A DataModule takes these for the fields that you have not set."""

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """The new head learns faster than the backbone, which starts close to where it should be."""
        head = {"params": self.head.parameters(), "lr": _HEAD_SPEED * self.lr}
        return cosine_adamw(self, self.lr, self.weight_decay, [{"params": self.backbone.parameters()}, head])
