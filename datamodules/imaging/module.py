"""The base of every DataModule for pictures."""

import torch
from pydantic import Field

from datamodules.core.fields import Backend
from datamodules.core.job import Batcher
from datamodules.core.module import DataModule
from datamodules.core.schema import Count, datamodule
from datamodules.core.source import Split
from datamodules.imaging.decode import Decoder
from datamodules.imaging.host.job import HostBatcher
from datamodules.imaging.job import ImageBatcher, Rendering
from datamodules.imaging.source import ImageSource


@datamodule
class ImageDataModule(DataModule):
    """A family writes `build_rendering`, and so has both backends."""

    max_pixels: Count = Field(
        default=500_000_000, description="A file that claims more pixels is refused before it is decoded."
    )

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.max_pixels)

    def build_rendering(self, source: ImageSource, split: Split) -> Rendering:
        raise NotImplementedError

    def build_batcher(
        self, source: ImageSource, split: Split, backend: Backend, device: torch.device, workers: int
    ) -> Batcher:
        batcher: type[ImageBatcher] = HostBatcher
        if backend == "dali":
            from datamodules.imaging.dali.job import DaliBatcher  # noqa: PLC0415

            batcher = DaliBatcher
        return batcher(
            source,
            self.build_rendering(source, split),
            dtype=self.float_dtype,
            device=device,
            workers=workers,
            cache=self.cache_settings(),
            training=split == "train",
            skip_errors=self.on_error == "skip",
        )
