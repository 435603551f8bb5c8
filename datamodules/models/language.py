"""What the reference language models share: losses that are weighted by scored tokens, and predictions."""

import logging
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torchmetrics import SumMetric

log = logging.getLogger("datamodules")

_IGNORED = -100
Batch = dict[str, Any]


class LanguageModel(LightningModule):
    """Every scored token counts the same, whichever rank and whichever accumulated batch it is in.

    Of a `preference` batch, only the chosen answers are scored.
    """

    family = "language"
    """Models of one family take the same batches."""

    def __init__(self) -> None:
        super().__init__()
        self._sums: list[tuple[SumMetric, SumMetric]] = []
        self._window: Tensor | float = 0.0
        """This rank's sum of losses, and its scored tokens, since the last optimiser step."""
        self._scale: Tensor | None = None
        self._has_warned = False

    def logits(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, each position's loss times its weight, and that weight. Either batch format will do."""
        logits, labels = self.logits(batch).float(), batch["labels"].long()
        weights = batch.get("attention_mask", labels != _IGNORED)
        if "completion_mask" in batch:
            logits, labels, weights = (each[: len(each) // 2] for each in (logits, labels, weights))
        scored = labels.masked_fill(weights == 0, _IGNORED)
        losses = cross_entropy(logits.flatten(0, 1), scored.flatten(), reduction="none").view_as(labels)
        return logits, losses * weights, weights

    def _over_ranks(self, values: Tensor) -> Tensor:
        """The mean, which is how the ranks' gradients are combined."""
        return self.trainer.strategy.reduce(values.clone(), reduce_op="mean")

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if "completion_mask" in batch and not self._has_warned and self.trainer.is_global_zero:
            self._has_warned = True
            log.warning(
                "This is supervised training on the chosen answers: %s does not use the rejected ones. For DPO, see "
                "Preferences in docs/language.md.",
                type(self).__name__,
            )

    def training_step(self, batch: Batch) -> Tensor:
        """The window's tokens are not known until its end. So its losses are summed, and the gradients divided then."""
        _, losses, weights = self._losses(batch)
        self._window = self._window + torch.stack([losses.sum().detach(), weights.sum()])
        if self._scale is None:  # Any number would do. One near the count keeps half-precision gradients in range.
            self._scale = self._over_ranks(weights.sum().float()).clamp(min=1)
        return losses.sum() / self._scale

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        assert isinstance(self._window, Tensor)
        assert self._scale is not None
        loss, count = self._over_ranks(self._window)
        count = count.clamp(min=1e-9)
        # Lightning has divided each loss by `accumulate_grad_batches`. It clips the gradients after this.
        factor = self._scale * self.trainer.accumulate_grad_batches / count
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        self.log("train/loss", loss / count, prog_bar=True, batch_size=1)
        self._window, self._scale = 0.0, None

    def _start(self, loaders: int) -> None:
        def total() -> SumMetric:
            return SumMetric(nan_strategy="disable").to(self.device)

        self._sums = [(total(), total()) for _ in range(loaders)]

    def _evaluate(self, batch: Batch, loader: int) -> None:
        for total, values in zip(self._sums[loader], self._losses(batch)[1:], strict=True):
            total.update(values.sum().float())

    def _report(self, split: str) -> None:
        """The loss a token over all ranks, and for a mixture also each source's."""
        losses, counts = (
            torch.stack([total.compute() for total in totals]) for totals in zip(*self._sums, strict=True)
        )
        loss = losses.sum() / counts.sum().clamp(min=1)
        figures = {f"{split}/loss": loss, f"{split}/perplexity": loss.exp()}
        if len(losses) > 1:
            figures |= {f"{split}/loss_source{n}": each for n, each in enumerate(losses / counts.clamp(min=1))}
        # They are the same on every rank already, so the largest is that value.
        self.log_dict(figures, prog_bar=len(losses) == 1, sync_dist=True, reduce_fx="max")

    def on_validation_epoch_start(self) -> None:
        trainer = self.trainer
        self._start(len(trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches))

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_start(self) -> None:
        self._start(len(self.trainer.num_test_batches))

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def predict_step(self, batch: Batch, *_: Any) -> dict[str, Tensor]:
        """The likeliest token after each sample's last scored position and, with labels, its loss a token."""
        if "labels" not in batch:
            return {"next_id": self.logits(batch)[:, -1].argmax(dim=1)}
        logits, losses, scored = self._losses(batch)
        last, count = scored.cumsum(dim=1).argmax(dim=1), scored.sum(dim=1)
        next_id = logits[torch.arange(len(last), device=last.device), last].argmax(dim=1)
        return {"loss": losses.sum(dim=1) / count.clamp(min=1), "scored": count, "next_id": next_id}
