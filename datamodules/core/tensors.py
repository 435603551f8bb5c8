"""The tensors in a batch, however it nests them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning_utilities import apply_to_collection


def tensors_in(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def host_bytes(batch: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(batch) if tensor.is_cpu and not tensor.is_sparse)


def map_tensors(change: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    return apply_to_collection(batch, torch.Tensor, change, allow_frozen=True)
