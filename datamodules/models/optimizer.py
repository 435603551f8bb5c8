"""The optimiser that the reference classifiers, SimCLR and the language models share."""

import math
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import optim


def cosine_adamw(
    model: LightningModule, lr: float, weight_decay: float, groups: list[dict[str, Any]] | None = None
) -> OptimizerLRScheduler:
    """AdamW with a warm-up and a cosine decay; at a constant rate if the run has no end."""
    optimizer = optim.AdamW(
        groups or model.parameters(), lr, weight_decay=weight_decay, fused=model.device.type == "cpu" or None
    )
    steps = model.trainer.estimated_stepping_batches
    if not 0 < steps < math.inf:
        return optimizer

    # A function of the step alone, so that a resumed run may be given more epochs.
    def share(step: int) -> float:
        return min((step + 1) / (0.1 * steps), (1 + math.cos(math.pi * min(step / steps, 1))) / 2)

    schedule = optim.lr_scheduler.LambdaLR(optimizer, share)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
