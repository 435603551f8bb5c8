"""Classification: batches of `(image, target)`."""

from datamodules.classification.image_folder import ImageFolderDataModule

__all__ = ["ImageFolderDataModule"]
