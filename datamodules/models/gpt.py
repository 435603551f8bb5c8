"""A reference model for the language family."""

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from datamodules.errors import ConfigError
from datamodules.models.language import Batch, LanguageModel
from datamodules.models.optimizer import cosine_adamw


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.into = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, angles: Tensor, visible: Tensor | None) -> Tensor:
        query, key, value = self.into(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = _rotated(query, angles), _rotated(key, angles)
        mixed = scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(LanguageModel):
    """A small decoder with rotary positions, so it takes any length. Packed documents do not see each other."""

    def __init__(
        self,
        vocab_size: int,
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ConfigError(f"width must be a multiple of twice the heads, {2 * heads}, and is {width}.")
        self.save_hyperparameters()
        self.lr, self.weight_decay, self._pairs = lr, weight_decay, width // heads // 2
        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, attention_span: Tensor | None = None
    ) -> Tensor:
        steps, visible = torch.arange(input_ids.shape[1], device=input_ids.device), None
        if attention_span is not None:
            distance = steps[:, None] - steps
            visible = (distance >= 0) & (distance <= attention_span[:, None, None, :])
        rates = 10_000 ** (-torch.arange(self._pairs, device=input_ids.device) / self._pairs)
        angles = (steps[None] if position_ids is None else position_ids)[:, None, :, None] * rates
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, angles, visible)
        return linear(self.norm(x), self.embedding.weight)

    def logits(self, batch: Batch) -> Tensor:
        return self(batch["input_ids"], batch.get("position_ids"), batch.get("attention_span"))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return cosine_adamw(self, self.lr, self.weight_decay)
