"""This module resizes to and from the network's input size, for training, calibration and inference alike."""

import cv2
import numpy as np

from forgedeploy.metadata import Scaling


def resize_to_input(image: np.ndarray, size: int, scaling: Scaling = "full") -> np.ndarray:
    """Resize the image or mask `image` from [height, width, ...] to [size, size, ...] with the method `scaling`."""
    return _resize_by_area(image, size) if scaling == "area" else _resize_by_halving(image, size)


def _resize_by_halving(image: np.ndarray, size: int) -> np.ndarray:
    """Halve each dimension until it is below 2 · `size`, as reduced JPEG decoding does, then resize bilinearly."""
    while max(image.shape[:2]) >= 2 * size:
        height, width = (length // 2 if length >= 2 * size else length for length in image.shape[:2])
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_LINEAR)


def _resize_by_area(image: np.ndarray, size: int) -> np.ndarray:
    while min(image.shape[:2]) >= 4 * size:  # Halving also averages, at an eighth of the cost.
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
    height, width = image.shape[:2]
    if (height < size) != (width < size):
        # INTER_AREA averages only when both dimensions shrink, so downscale the longer dimension first.
        image = cv2.resize(image, (min(width, size), min(height, size)), interpolation=cv2.INTER_AREA)
    is_downscaling = min(image.shape[:2]) >= size
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR)


def resize_to_original(probability: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the map `probability` resized bilinearly to [height, width]."""
    if probability.shape == (height, width):
        return probability
    return cv2.resize(probability, (width, height), interpolation=cv2.INTER_LINEAR)


def make_thumbnail(image: np.ndarray, max_size: int) -> np.ndarray:
    """Return a copy of `image` for display, whose width and height are at most `max_size`."""
    height, width = image.shape[:2]
    scale = min(1.0, max_size / max(height, width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
