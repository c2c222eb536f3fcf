"""This module renders and encodes masks, heatmaps and overlays."""

import io
from functools import cache

import cv2
import numpy as np
from PIL import Image

_TINT_COLOR = (255.0, 40.0, 40.0)
_OUTLINE_COLOR = (255, 230, 0)
_OPACITY = 0.45
_JPEG_QUALITY = 88


@cache
def get_heatmap_palette() -> np.ndarray:
    """Return the Inferno colormap (black, purple, orange, yellow) as RGB uint8 [256, 3]."""
    return cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_INFERNO).reshape(256, 3)[:, ::-1]


def quantize_probability(probability: np.ndarray) -> np.ndarray:
    """Return round(255 · `probability`) as uint8."""
    return cv2.convertScaleAbs(probability, alpha=255)


def encode_png(image: np.ndarray) -> bytes:
    """Return the grayscale or BGR array `image` as a PNG."""
    return cv2.imencode(".png", image)[1].tobytes()


def encode_mask_png(mask: np.ndarray) -> bytes:
    """Return the bool array `mask` as a grayscale PNG with the values 0 and 255."""
    return encode_png(mask.view(np.uint8) * np.uint8(255))


def encode_heatmap_png(probability: np.ndarray) -> bytes:
    """Return `probability` as a palette PNG, which displays in color and stores the quantized values as indices."""
    image = Image.fromarray(quantize_probability(probability))
    image.putpalette(get_heatmap_palette().tobytes())
    image.save(encoded := io.BytesIO(), "PNG", compress_level=1)
    return encoded.getvalue()


def _encode_bgr_jpeg(bgr: np.ndarray, quality: int) -> bytes:
    return cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, quality))[1].tobytes()


def encode_jpeg(image: np.ndarray, quality: int = _JPEG_QUALITY) -> bytes:
    """Return the RGB array `image` as a JPEG of the specified `quality`."""
    return _encode_bgr_jpeg(cv2.cvtColor(image, cv2.COLOR_RGB2BGR), quality)


def _render_bgr_overlay(image: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return the overlay of `mask` on `image`, drawn on the BGR copy that OpenCV's encoder requires anyway."""
    overlay = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    if mask is None or not mask.any():
        return overlay
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    box = slice(top, top + height), slice(left, left + width)
    cropped_mask = np.ascontiguousarray(mask[box]).view(np.uint8)
    tint_matrix = np.column_stack([np.eye(3) * (1 - _OPACITY), np.array(_TINT_COLOR[::-1]) * _OPACITY])
    cv2.copyTo(cv2.transform(overlay[box], tint_matrix), cropped_mask, overlay[box])
    contours, _ = cv2.findContours(cropped_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
    return cv2.drawContours(overlay, contours, -1, _OUTLINE_COLOR[::-1], max(1, max(image.shape) // 500))


def render_overlay(image: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return a copy of the RGB array `image` with the bool array `mask` tinted and outlined."""
    return cv2.cvtColor(_render_bgr_overlay(image, mask), cv2.COLOR_BGR2RGB)


def encode_overlay_jpeg(image: np.ndarray, mask: np.ndarray | None) -> bytes:
    """Return the overlay of `mask` on `image` as a JPEG. See `render_overlay`."""
    return _encode_bgr_jpeg(_render_bgr_overlay(image, mask), _JPEG_QUALITY)
