"""Segmentation: batches of `(image, target)`, with a label for every pixel."""

from datamodules.segmentation.cityscapes import CityscapesDataModule
from datamodules.segmentation.module import SegmentationDataModule

__all__ = ["CityscapesDataModule", "SegmentationDataModule"]
