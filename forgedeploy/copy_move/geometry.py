"""Apply and check [2, 3] affine transforms. Points are complex numbers, x + iy."""

import cv2
import numpy as np

MIN_DISPLACEMENT = 12
"""The distance in pixels below which a point is similar to its image merely because the two are neighbors."""
_MAX_SCALE = 2.5
_MAX_ANISOTROPY = 1.6


def to_coordinates(points: np.ndarray) -> np.ndarray:
    """Return the complex `points` as [..., 2] x and y."""
    return np.stack([points.real, points.imag], -1)


def apply_transform(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the images of `points` under `transform`."""
    x_axis, y_axis, origin = (complex(x, y) for x, y in transform.T)
    return points.real * x_axis + points.imag * y_axis + origin


def is_plausible_transform(transform: np.ndarray) -> bool:
    """Return whether `transform` is finite, and within the scale and anisotropy that the descriptors can match."""
    if not np.isfinite(transform).all():
        return False
    largest, smallest = np.linalg.svd(transform[:, :2], compute_uv=False)
    return bool(smallest > 1 / _MAX_SCALE and largest < min(_MAX_SCALE, _MAX_ANISOTROPY * smallest))


def sample_image(image: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `image` interpolated at `positions`, a non-empty 2-D array of x + iy."""
    coordinates = np.ascontiguousarray(positions, np.complex64).view(np.float32).reshape(*positions.shape, 2)
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
