"""ModelZoo's `transforms` lists: as a recipe where every entry allows it, and else through torchvision."""

from datamodules.classification.transforms.chain import Chain

__all__ = ["Chain"]
