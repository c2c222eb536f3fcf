"""This module reads ground-truth masks in any common encoding and aligns them with the EXIF-oriented image."""

from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from forgedeploy.errors import ImageError
from forgedeploy.images.decode import apply_exif_orientation
from forgedeploy.images.header import EncodedSource, get_exif_orientation, get_source_name, open_image

MaskEncoding = Literal["bright", "black", "green"]
"""The color that marks a forged pixel."""
MaskFrame = Literal["", "upright", "stored"]
"""Whether a mask matches the image after ("upright") or before ("stored") EXIF orientation. Empty if unknown."""

_MAX_CLASS_INDEX = 31  # Levels up to this value are class indices or noise, not brightness.
_IGNORE_LABEL = 255
_MIN_BACKGROUND_FRACTION = 0.75
_NEIGHBORHOOD = np.ones((3, 3), np.uint8)


def read_mask(
    path: Path, image_source: EncodedSource, encoding: MaskEncoding = "bright", frame: MaskFrame = ""
) -> np.ndarray:
    """Return the mask at `path` as bool [height, width], aligned with the EXIF-oriented image `image_source`.

    `encoding` is the color of forged pixels, and `frame` is the orientation in which the mask was drawn.
    """
    with open_image(path) as mask:
        mask_orientation = get_exif_orientation(mask)
        mask.load()
        binary_mask = apply_exif_orientation(
            _binarize_mask(mask, encoding, get_source_name(path)).view(np.uint8), get_exif_orientation(mask)
        )
    return align_mask(
        binary_mask, path, image_source, frame or ("upright" if mask_orientation and mask_orientation > 1 else "")
    )


def align_mask(mask: np.ndarray, path: Path, image_source: EncodedSource, frame: MaskFrame) -> np.ndarray:
    """Return the uint8 `mask` as bool [height, width], aligned with the EXIF-oriented image `image_source`.

    `path` names the mask in error messages. If `frame` is empty, it is inferred from the shapes.
    """
    with open_image(image_source) as image:
        orientation, shape = get_exif_orientation(image) or 1, _get_upright_shape(image)
    masks_by_frame = {
        "upright": mask,
        "stored": apply_exif_orientation(mask.copy(), orientation) if orientation > 1 else mask,
    }
    matching_masks = [
        candidate
        for frame_name, candidate in masks_by_frame.items()
        if frame in ("", frame_name) and candidate.shape == shape
    ]
    if not matching_masks:
        raise ImageError(
            f"The mask {get_source_name(path)} is {mask.shape[1]}×{mask.shape[0]}, but its image is "
            f"{shape[1]}×{shape[0]}. Save it at the image's size and orientation."
        )
    if matching_masks[0] is not matching_masks[-1] and not np.array_equal(matching_masks[0], matching_masks[-1]):
        raise ImageError(
            f"The mask {get_source_name(path)} fits its image both as stored and after EXIF orientation, and marks "
            "different pixels in each. List it in a manifest and set the `mask_frame` column to upright or stored."
        )
    return matching_masks[0].view(bool)


def read_upright_shape(source: EncodedSource) -> tuple[int, int]:
    """Return the height and width of the image `source` after EXIF orientation, reading only its header."""
    with open_image(source) as image:
        return _get_upright_shape(image)


def _get_upright_shape(image: Image.Image) -> tuple[int, int]:
    # Pillow reports the size of a TIFF after orientation, and that of other formats as stored.
    is_transposed = (get_exif_orientation(image) or 1) > 4 and image.format != "TIFF"
    return image.size if is_transposed else (image.height, image.width)


def _binarize_mask(mask: Image.Image, encoding: MaskEncoding, name: str) -> np.ndarray:
    """Return the forged pixels of `mask` as bool [height, width]. `name` is used in error messages."""
    if encoding == "green":
        return np.asarray(mask.convert("RGB").getchannel("G")) > 127
    if len(mask.getbands()) == 1 and mask.mode not in ("P", "1") and not mask.has_transparency_data:
        colors = np.asarray(mask)[..., None]
    else:
        colors, alpha = np.split(np.asarray(mask.convert("RGBA")), [3], 2)
        if alpha.min() < alpha.max() / 2:
            opaque = alpha > alpha.max() / 2
            opaque_brightness = _compute_brightness(colors)[opaque[..., 0]]
            if opaque_brightness.min() >= opaque_brightness.max() / 2:  # A single color on a transparent background.
                return np.asarray(opaque[..., 0])
            colors = np.where(opaque, colors, np.uint8(255 if encoding == "black" else 0))
    level = _compute_brightness(colors)
    if encoding == "black":
        return np.asarray(level <= (level.max() / 2 if level.max() > _MAX_CLASS_INDEX or mask.mode == "F" else 0))
    if mask.mode == "F":
        return np.asarray(level > level.max() / 2)
    if level.min() > _MAX_CLASS_INDEX and np.ptp(colors, axis=(0, 1)).max() > _MAX_CLASS_INDEX:
        level = _compute_background_distance(colors, name)
    return _threshold_levels(level, mask.format in ("JPEG", "MPO"), name)


def _compute_brightness(colors: np.ndarray) -> np.ndarray:
    """Return the per-pixel maximum over the channels of `colors` [height, width, channels]."""
    return np.asarray(np.maximum.reduce([colors[..., channel] for channel in range(colors.shape[2])]))


def _compute_background_distance(colors: np.ndarray, name: str) -> np.ndarray:
    """Return each pixel's distance from the background, which in a mask without black is the border color."""
    border = np.concatenate([colors[0], colors[-1], colors[:, 0], colors[:, -1]])
    background = np.median(border, 0).astype(colors.dtype)
    if np.mean(np.abs(border.astype(int) - background).max(1) <= _MAX_CLASS_INDEX) < _MIN_BACKGROUND_FRACTION:
        raise ImageError(f"The mask {name} has no black pixels and no uniform border color. Make its background black.")
    return _compute_brightness(np.maximum(colors, background) - np.minimum(colors, background))


def _threshold_levels(level: np.ndarray, is_lossy: bool, name: str) -> np.ndarray:
    """Return the foreground of `level` [height, width] as a bool array.

    A value that fills uniform regions is a label. One that occurs only in isolated pixels and thin lines is
    anti-aliasing or noise.
    """
    max_level = int(level.max())
    if max_level <= _MAX_CLASS_INDEX:
        return np.asarray(level > 0)
    if np.count_nonzero(level) == np.count_nonzero(level == max_level):
        return np.asarray(level == max_level)
    level = level.clip(0, 65535).astype(np.uint16) if level.dtype != np.uint8 else level
    uniform = cv2.erode(level, _NEIGHBORHOOD) == cv2.dilate(level, _NEIGHBORHOOD)
    counts, uniform_counts = (_compute_histogram(level, max_level, selection) for selection in (None, uniform))
    is_label = 2 * uniform_counts > counts
    is_label[: 1 + (_MAX_CLASS_INDEX if is_lossy else int(level.min()))] = False
    if (
        is_label[: _MAX_CLASS_INDEX + 1].any()
        and max_level == _IGNORE_LABEL
        and not counts[_MAX_CLASS_INDEX + 1 : _IGNORE_LABEL].any()
    ):
        # The mask holds class indices, and 255 for "ignore", which follows outlines and so has no thick region.
        if cv2.erode((level == _IGNORE_LABEL).view(np.uint8), np.ones((9, 9), np.uint8)).any():
            raise ImageError(
                f"The mask {name} contains both class indices and regions of 255, which may mean forged or ignored. "
                "Save it with 255 for forged and 0 for the rest."
            )
        return np.asarray((level > level.min()) & (level != _IGNORE_LABEL))
    is_label[: _MAX_CLASS_INDEX + 1] = False
    return np.asarray(level > (is_label.argmax() if is_label.any() else max_level) / 2)


def _compute_histogram(level: np.ndarray, max_level: int, selection: np.ndarray | None) -> np.ndarray:
    mask = None if selection is None else selection.view(np.uint8)
    return cv2.calcHist([level], [0], mask, [max_level + 1], [0, max_level + 1]).ravel()
