"""The base of the modules that keep their images' own bands and depth."""

from pydantic import Field

from datamodules.core.schema import Whole, datamodule
from datamodules.imaging.depth import Depth
from datamodules.imaging.labelled.module import LabelledDataModule


@datamodule
class BandsDataModule(LabelledDataModule):
    """The depth is that of the checkpoint that the module follows, or else what `find_depth` says."""

    bands: list[Whole] | None = Field(
        default=None, min_length=1, description="The pictures' channels to keep, counted from 0. Null: all but alpha."
    )

    def find_depth(self) -> Depth | None:
        """From a few of the training images. None for 8-bit photographs."""
        raise NotImplementedError

    @property
    def depth(self) -> Depth | None:
        if (record := self.trained_on) is None or record.settings.get("bands") != self.bands:
            return self.remember("depth", self.find_depth)
        return Depth.from_plain(record.found["depth"])
