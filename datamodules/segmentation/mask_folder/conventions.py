"""Settling, for a whole dataset, what its masks' values mean."""

from collections.abc import Iterable

from datamodules.errors import DataError
from datamodules.imaging.decode.decoder import Decoder
from datamodules.imaging.render.resize import whole
from datamodules.segmentation.samples.labels import NO_DATA, SIGNED_VOID, VOID, WIDE_VOID, Labeling, distinct

_FEWEST_GAPS = 16


def values_in(decoder: Decoder, labeling: Labeling, path: str) -> tuple[str, set[int]]:
    """The values that a mask shows, apart from those that can only be void."""
    mask, header = decoder.mask(path)
    return path, distinct(labeling.values(whole(mask), path, header)) - {SIGNED_VOID, NO_DATA}


def settle_labels(masks: Iterable[tuple[str, set[int]]], num_classes: int | None) -> tuple[int, list[int]]:
    """The number of classes, and the whites that are foreground if the masks are black and white. Others are void.

    `masks` gives each file's values. It is left unfinished once the answer is certain.
    """
    example: dict[int, str] = {}
    beside_a_class = False
    for path, values in masks:
        example = dict.fromkeys(values, path) | example
        beside_a_class |= bool(values & {VOID, WIDE_VOID} and values - {0, VOID, WIDE_VOID})
        if (lowest := min(values, default=0)) < 0:
            raise DataError(f"{path} has the label {lowest}. Set label_map to give it a class, or 255 for void.")
        more_than_two = bool(values - {0, 1, VOID, WIDE_VOID}) and num_classes != 2
        if num_classes is not None and (beside_a_class or more_than_two):
            return num_classes, []
    whites, classes = sorted(example.keys() & {VOID, WIDE_VOID}), sorted(example.keys() - {0, VOID, WIDE_VOID})
    if num_classes is not None and num_classes > VOID:
        return num_classes, []
    if not classes and whites:
        if num_classes not in (None, 2):
            raise DataError(
                f"The masks, such as {example[whites[0]]}, are black and white, but there are {num_classes} classes. "
                f"Set num_classes=2, or label_map to give {whites[0]} its class."
            )
        return 2, whites
    if whites and classes == [1] and not beside_a_class:
        white = whites[0]
        raise DataError(
            f"{example[1]} holds 1 and {example[white]} holds {white}, and no mask has both, so {white} could be "
            f"foreground or void. Set label_map to {{0: 0, 1: 1, {white}: 1}} or to {{0: 0, 1: 1, {white}: 255}}."
        )
    highest = max(classes, default=1)
    gaps = highest - len(classes)
    # Blurred masks have every grey up to white. Hundreds of classes run on past 255, which is then one of them.
    runs_past_white = {VOID - 1, VOID + 1} <= example.keys() and highest < WIDE_VOID // 2
    reaches_white = highest >= VOID - 1 and VOID in whites and not runs_past_white
    if num_classes is None and (gaps > max(len(classes), _FEWEST_GAPS) or reaches_white):
        raise DataError(
            f"{example[highest]} has the label {highest}, and the masks hold {len(example)} values in all, which do "
            "not look like class indices. Set label_map to number them, mask_threshold if they are blurred black and "
            "white, or num_classes if they are indices."
        )
    return num_classes or highest + 1, []
