"""Masks that an annotation tool stores as shapes or run-length encodings (RLE) instead of image files."""

import base64
import io
import json
import math
import warnings
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from forgedeploy.errors import ImageError
from forgedeploy.images.header import check_size, get_source_name

_STROKE_WIDTH = 10
"""The width in pixels at which labelme rasterizes a line or a point."""


class VectorMask(NamedTuple):
    """The annotations of one image, rasterized on demand."""

    file: Path
    """The annotation file that contains the shapes."""
    annotation_format: Literal["COCO", "labelme"]
    height: int
    width: int
    """`height` and `width` are 0 if the annotation file does not state them."""
    shapes: str
    """A JSON-encoded list of COCO segmentations or labelme shapes. A shape's `forged` key is its pixel value."""

    def rasterize(self) -> np.ndarray:
        """Return the bool [height, width] mask."""
        check_size(self.file, self.width, self.height)
        try:
            return (_rasterize_coco if self.annotation_format == "COCO" else _rasterize_labelme)(
                json.loads(self.shapes), self.height, self.width
            )
        except (ValueError, TypeError, LookupError, OSError, OverflowError) as error:
            raise ImageError(
                f"The annotation in {get_source_name(self.file)} is not valid {self.annotation_format} ({error}). "
                "Export the annotations again."
            ) from None


def _parse_points(values: Any, height: int, width: int) -> np.ndarray:
    """Return `values` as [n, 2] points, rejecting any far outside the image.

    Rasterization takes time and memory in proportion to the contour length, even outside the image.
    """
    points = np.array(values, float).reshape(-1, 2)
    if not (np.abs(points) <= 4 * max(height, width)).all():
        raise ValueError(f"a point is far outside the {width} x {height} image")
    return points


def _rasterize_coco(segmentations: list[Any], height: int, width: int) -> np.ndarray:
    from pycocotools import mask

    rles: list[Any] = []
    for segmentation in segmentations:
        if isinstance(segmentation, list):
            polygons = [
                _parse_points(polygon, height, width).ravel().tolist() for polygon in segmentation if len(polygon) >= 6
            ]
            rles += mask.frPyObjects(polygons, height, width) if polygons else []
        elif list(segmentation["size"]) != [height, width]:
            raise ValueError(f"the RLE size is {segmentation['size']}, expected {[height, width]}")
        else:
            rles.append(
                mask.frPyObjects(segmentation, height, width)
                if isinstance(segmentation["counts"], list)
                else segmentation
            )
    merged_mask = np.zeros((height, width), bool)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Raised when pycocotools passes its buffer to NumPy.
        for rle in rles:  # `mask.merge` does not check that the run lengths cover the image.
            decoded = mask.decode(rle)
            if np.count_nonzero(decoded) != mask.area(rle):
                raise ValueError(f"the run lengths do not cover the {width} x {height} image")
            merged_mask |= decoded.view(bool)
    return merged_mask


def _rasterize_labelme(shapes: list[Any], height: int, width: int) -> np.ndarray:
    """Draw `shapes` in order, as labelme does, so that one which is not forged erases the earlier ones below it."""
    draw = ImageDraw.Draw(canvas := Image.new("1", (width, height)))
    for shape in shapes:
        points = [(x, y) for x, y in _parse_points(shape["points"], height, width).tolist()]
        fill = int(shape["forged"])
        match shape.get("shape_type") or "polygon":
            case "polygon" | "oriented_rectangle":
                draw.polygon(points, fill, fill)
            case "rectangle":
                draw.rectangle([*np.min(points, 0), *np.max(points, 0)], fill, fill)
            case "circle":
                draw.circle(points[0], math.dist(*points), fill, fill)
            case "line" | "linestrip":
                draw.line(points, fill, _STROKE_WIDTH)
            case "point" | "points":
                for point in points:
                    draw.circle(point, _STROKE_WIDTH / 2, fill, fill)
            case "mask":
                with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
                    offset = int(points[0][0]), int(points[0][1])
                    canvas.paste(fill, offset, Image.fromarray(np.asarray(patch.convert("L")) > 0))
            case shape_type:
                raise ValueError(f"the shape_type {shape_type!r} is unknown")
    return np.asarray(canvas) > 0
