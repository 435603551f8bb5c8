"""Whether labels were drawn on photographs before or after their EXIF rotation. Annotation tools do either."""

from collections.abc import Iterable
from typing import NamedTuple

from datamodules.errors import DataError
from datamodules.imaging.decode.decoder import Outline
from datamodules.imaging.decode.orientation import SIDEWAYS

TURNED = range(2, 9)
"""The orientations that move pixels."""


class Labelled(NamedTuple):
    """A turned image, and what is known of its labels."""

    path: str
    outline: Outline
    size: tuple[int, ...] | None
    """The labels' height and width, if they state them."""
    known_upright: bool
    """Whether the labels have a rotation of their own, or come from a tool that always shows images upright."""


def drawn_upright(images: Iterable[Labelled]) -> bool | None:
    """What the sizes of sideways images show, for all of them. None if nothing depends on it."""
    doubtful, shown = None, set[bool]()
    for path, outline, size, known_upright in images:
        changes_shape = outline.orientation in SIDEWAYS and outline.height != outline.width
        if changes_shape and size == (outline.width, outline.height):
            shown.add(False)
        elif changes_shape and size and not known_upright:
            shown.add(True)
        elif not known_upright:
            doubtful = doubtful or path
    if not shown and doubtful:
        raise DataError(
            f"{doubtful} has an EXIF tag that turns or mirrors it, and no size shows whether its labels were drawn "
            "before or after that. Set masks_upright=true if they fit the image as a viewer shows it, or "
            "masks_upright=false if they fit its pixels as they are stored. `datamodules preview` draws either."
        )
    return all(shown) if shown else None
