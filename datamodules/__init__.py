"""Fast and exact PyTorch Lightning DataModules, on a torch or a DALI backend.

Importing this package is quick: torch loads with the first family, and DALI with the first loader that asks for it.
"""

from datamodules.registry import create, names

__all__ = ["create", "names"]
