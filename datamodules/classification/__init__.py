"""Classification: batches of `(image, target)`."""

from datamodules.classification.image_folder import ImageFolderDataModule
from datamodules.classification.indexable import IndexableDataModule
from datamodules.classification.module import ClassificationDataModule
from datamodules.classification.smallnorb import SmallNORBDataModule

__all__ = ["ClassificationDataModule", "ImageFolderDataModule", "IndexableDataModule", "SmallNORBDataModule"]
