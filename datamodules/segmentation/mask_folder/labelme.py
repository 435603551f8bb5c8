"""labelme's JSON format, rasterised as its own export scripts do it: with Pillow, outlines included."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from datamodules.imaging.source import Pixels
from datamodules.segmentation.mask_folder.shapes import Drawing, Shape, class_name, coordinates, size_of

_LINE_WIDTH, _POINT_RADIUS = 10, 5
_POINTS = {"rectangle": 2, "circle": 2, "line": 2, "mask": 2, "point": 1, "oriented_rectangle": 4}


def read_labelme(content: dict[str, Any]) -> Drawing:
    shapes: list[Shape] = [
        (class_name(each["label"]), each.get("shape_type") or "polygon", (each["points"], each.get("mask")))
        for each in content["shapes"]
    ]
    size = size_of(content.get("imageHeight"), content.get("imageWidth"))
    return Drawing(str(content.get("imagePath") or ""), size, shapes)


def _paste(mask: Pixels, label: int, corners: Pixels, png: str) -> None:
    """A bitmap whose first and last pixels are at `corners`, which may lie outside the image."""
    (left, top), (right, bottom) = corners.astype(np.int64).tolist()
    bitmap = Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"])
    if max(abs(bitmap.width - (right + 1 - left)), abs(bitmap.height - (bottom + 1 - top))) > 1:
        raise ValueError(f"its bitmap is {bitmap.height}x{bitmap.width}, which is not the size of its box.")
    inside = np.asarray(bitmap.convert("L").crop((-left, -top, mask.shape[1] - left, mask.shape[0] - top)))
    mask[inside != 0] = label


def paint_labelme(mask: Pixels, label: int, kind: str, geometry: Any) -> None:
    """Set the pixels of one shape."""
    points = coordinates(geometry[0], mask.shape)
    if kind == "rectangle" and len(points) == 4:  # As tools that are built on labelme write it.
        kind = "polygon"
    if len(points) != _POINTS.get(kind, len(points)) or (kind == "polygon" and len(points) < 3):
        raise ValueError(f"it has {len(points)} points, which no {kind} has.")
    if kind == "mask":
        return _paste(mask, label, points, geometry[1])
    pen = ImageDraw.Draw(layer := Image.new("1", mask.shape[::-1]))
    if kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points.reshape(-1).tolist(), fill=1, outline=1)
    elif kind == "rectangle":
        pen.rectangle([*points.min(axis=0), *points.max(axis=0)], fill=1, outline=1)
    elif kind in ("circle", "point"):
        radius = math.sqrt(((points[0] - points[1]) ** 2).sum()) if kind == "circle" else _POINT_RADIUS
        pen.ellipse([*points[0] - radius, *points[0] + radius], fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        pen.line(points.reshape(-1).tolist(), fill=1, width=_LINE_WIDTH, joint="curve")
    else:
        raise ValueError(f"labelme makes no mask of the shape_type '{kind}'.")
    if box := layer.getbbox():
        mask[box[1] : box[3], box[0] : box[2]][np.asarray(layer.crop(box))] = label
