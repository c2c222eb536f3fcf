"""This module encodes images for the viewer: thumbnails as data URLs, relative links, and relative names."""

import base64
import os
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from urllib.parse import quote

import cv2
import numpy as np

from forgedeploy.images import render
from forgedeploy.images.resize import make_thumbnail

_PREVIEW_SIZE, PREVIEW_SHORT_SIZE = 384, 256
_PROBABILITY_MAP_SIZE = 192
_JPEG_QUALITY = 70
_MAX_BOXES = 20


def _encode_data_url(subtype: str, content: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def encode_preview_url(image: np.ndarray, max_size: int = _PREVIEW_SIZE) -> str:
    """Return a JPEG data URL of the RGB array `image`, downscaled to at most `max_size` × `max_size`."""
    return _encode_data_url("jpeg", render.encode_jpeg(make_thumbnail(image, max_size), _JPEG_QUALITY))


def encode_probability_map_url(levels: np.ndarray) -> str:
    """Return a PNG data URL of the uint8 heatmap `levels`, which is smooth enough to downsample without averaging."""
    scale = min(1.0, _PROBABILITY_MAP_SIZE / max(levels.shape))
    size = [max(1, round(length * scale)) for length in levels.shape[::-1]]
    return _encode_data_url("png", render.encode_png(cv2.resize(levels, size, interpolation=cv2.INTER_LINEAR)))


def encode_png_url(png: bytes) -> str:
    """Return a data URL with the unmodified bytes of `png`."""
    return _encode_data_url("png", png)


def encode_relative_url(relative_path: str) -> str:
    """Return the percent-encoded URL of `relative_path`."""
    return "./" + quote(os.fsencode(relative_path))


def to_box_lists(regions: Iterable[Mapping[str, int]]) -> list[list[int]]:
    """Return `[x, y, width, height]` for each of the first `_MAX_BOXES` of `regions`."""
    return [[region[key] for key in ("x", "y", "width", "height")] for region in regions][:_MAX_BOXES]


def get_name_fields(path: PurePosixPath) -> dict[str, str | None]:
    """Return the viewer's fields for the file name and the parent directory of `path`."""
    return {"name": path.name, "directory": str(path.parent) if len(path.parts) > 1 else None}
