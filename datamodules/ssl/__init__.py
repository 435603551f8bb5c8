"""Self-supervised learning: batches of `(views, target)`, with several augmented views of each picture."""

from datamodules.ssl.batch import IndexedViews, Views
from datamodules.ssl.simclr import SimCLRDataModule

__all__ = ["IndexedViews", "SimCLRDataModule", "Views"]
