"""Fine-tuning a causal language model of Transformers."""

from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from datamodules.errors import ConfigError, MissingDataError, MissingDependencyError
from datamodules.models.language import Batch, LanguageModel
from datamodules.models.optimizer import cosine_adamw

_PACKING = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def _pretrained(name: str, attention: str | None) -> Any:
    try:
        from transformers import AutoModelForCausalLM  # noqa: PLC0415
    except ImportError as error:
        raise MissingDependencyError(f"model=hf needs Transformers ({error}): `pip install transformers`.") from None
    options: dict[str, Any] = {"trust_remote_code": False, "use_safetensors": True, "attn_implementation": attention}
    try:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise MissingDataError(
            f"model.name: Transformers cannot load a causal model from '{name}' ({cause})."
        ) from None


class HuggingFaceModel(LanguageModel):
    """`name` is a hub name or a folder. `self.model` is the Transformers model, with `save_pretrained`."""

    most_epochs = 3
    """For `train.py`, if no length is set. A pretrained model soon learns a small dataset by heart."""

    def __init__(
        self,
        name: str,
        vocab_size: int | None = None,
        lr: float = 2e-5,
        weight_decay: float = 0.0,
        attention: str | None = None,
        gradient_checkpointing: bool = False,
    ) -> None:
        """The embeddings grow if `vocab_size` has added tokens. `attention` is Transformers' `attn_implementation`."""
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.weight_decay, self._packing_is_tested = lr, weight_decay, False
        self.model = _pretrained(name, attention).train()
        if (vocab_size or 0) > self.model.get_input_embeddings().num_embeddings:
            self.model.resize_token_embeddings(vocab_size)
        if gradient_checkpointing:
            self.model.gradient_checkpointing_enable()

    @staticmethod
    def data_fields(settings: dict[str, Any]) -> dict[str, Any]:
        """For `train.py`: the data's fields that follow from the model's settings, unless they are set."""
        return {"tokenizer": settings["name"]} if settings.get("name") else {}

    def forward(self, input_ids: Tensor, **packing: Any) -> Tensor:
        logits: Tensor = self.model(input_ids=input_ids, use_cache=False, **packing).logits
        return logits

    def logits(self, batch: Batch) -> Tensor:
        ids = batch["input_ids"].long()
        if "position_ids" in batch and not self._packing_is_tested:
            self._require_packing(batch)
        if not len(ids):  # This rank has no sample left, but the others may be waiting for its forward pass.
            return self(ids.new_zeros(1, 2))[:0, :1].expand(0, ids.shape[1], -1)
        packing = {name: batch[name] for name in _PACKING if name in batch}
        return self(ids, **packing | {"position_ids": batch["position_ids"].long()} if packing else {})

    @torch.no_grad()
    def _require_packing(self, batch: Batch) -> None:
        """See that what the model makes of a document does not depend on the one before it."""
        ids = torch.tensor([[3, 4, 5, 6, 7, 8], [9, 10, 11, 6, 7, 8]], device=self.device)
        positions = torch.tensor([[0, 1, 2] * 2], device=self.device)
        edges = torch.tensor([0, 3, 6], dtype=torch.int32, device=self.device)
        packing = dict(
            zip(_PACKING, (positions, (positions == 0).cumsum(1).int() - 1, edges, edges, 3, 3), strict=True)
        )
        training = self.model.training
        self.model.eval()
        first, second = (self(row[None], **packing)[0, 3:].float() for row in ids)
        self.model.train(training)
        if (first - second).abs().max() > 1e-3 * first.abs().max():
            raise ConfigError(
                f"{type(self.model).__name__} lets the documents of a packed row see each other. Set data.pack=false "
                "or data.use_vsl=false."
            )
        if "use_cache" not in batch and "flash" in str(self.model.config._attn_implementation):
            raise ConfigError("Flash attention needs data.batch_format=lightning to keep packed documents apart.")
        self._packing_is_tested = True

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return cosine_adamw(self, self.lr, self.weight_decay)
