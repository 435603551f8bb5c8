"""Fast and exact PyTorch Lightning DataModules, on a torch or a DALI backend.

Importing this package is quick: torch loads with the first family, and DALI with the first loader that asks for it.
"""

from datamodules.modelzoo import eval_input_dataloader, inference_input_dataloader, train_input_dataloader
from datamodules.registry import create, names

__all__ = ["create", "eval_input_dataloader", "inference_input_dataloader", "names", "train_input_dataloader"]
