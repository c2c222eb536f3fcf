"""Recognize text and other line art, whose glyphs repeat exactly without being forged."""

import cv2
import numpy as np

_MIN_BACKGROUND_FRACTION = 0.4
_MIN_STROKE_CONTRAST = 12
_MIN_STROKE_FRACTION = 0.05
_MAX_STROKE_WIDTH = 6
_MAX_SOLID_FRACTION = 0.1


def find_dominant_tone(pixels: np.ndarray) -> tuple[int, float]:
    """Return the center of the five gray levels that hold the most `pixels`, and the fraction that they hold."""
    counts = np.convolve(np.bincount(pixels.astype(np.uint8), minlength=256), np.ones(5), "same")
    return int(counts.argmax()), float(counts.max() / pixels.size)


def is_line_art(image: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether the `mask` region of `image` holds only thin strokes on a uniform background.

    An object against a clear sky has a solid interior, and a smooth surface has no strokes.
    """
    tone, background_fraction = find_dominant_tone(image[mask])
    if background_fraction < _MIN_BACKGROUND_FRACTION:
        return False
    contrast = np.abs(image - tone) * mask
    stroke_mask = (contrast > max(_MIN_STROKE_CONTRAST, contrast.max() / 3)).view(np.uint8)
    solid_mask = cv2.erode(stroke_mask, np.ones((_MAX_STROKE_WIDTH + 1,) * 2, np.uint8))
    return bool(
        stroke_mask.sum() > _MIN_STROKE_FRACTION * mask.sum()
        and solid_mask.sum() < _MAX_SOLID_FRACTION * stroke_mask.sum()
    )
