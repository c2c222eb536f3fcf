"""Compare an image with its warp pixel by pixel, and find the region in which the two agree."""

from typing import NamedTuple

import cv2
import numpy as np

from forgedeploy.copy_move.geometry import MIN_DISPLACEMENT

QUANTIZATION_VARIANCE = 0.05
"""The order of the variance that rounding to 8 bits leaves in a frequency band, in squared gray levels."""
_RESAMPLING_ERROR = 0.03
"""The fraction of the local energy by which a true copy may differ through interpolation."""
LOCAL_WINDOW = 5, 5
_MIN_EVIDENCE = 0.12
_MIN_LOG_ENERGY_RATIO = 0.9
"""The mean log of energy / residual that a region needs: a correlation of 0.6, which noise does not reach."""
_CLOSING_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (11, 11))


class RegionComparison(NamedTuple):
    """Arrays of one shape, over a window of the source side of a transform."""

    window: tuple[slice, slice]
    source: np.ndarray
    target: np.ndarray
    """The pixels that the transform maps the window to."""
    source_band: np.ndarray
    target_band: np.ndarray
    """With the contrast of `source_band`."""
    is_comparable: np.ndarray
    """Whether a pixel maps to a distant one within the image."""
    is_agreeing: np.ndarray
    mask: np.ndarray
    """`is_agreeing` with its gaps and holes filled."""

    def list_points(self, mask: np.ndarray) -> np.ndarray:
        """Return the image coordinates of the true pixels of `mask`, which has the window's shape."""
        rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
        return (columns + self.window[1].start + 1j * (rows + self.window[0].start)).astype(np.complex64)


def _filter_band(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (3, 3), 0.6) - cv2.GaussianBlur(image, (9, 9), 2)


def _find_comparable_pixels(shape: tuple[int, ...], transform: np.ndarray, window: tuple[slice, slice]) -> np.ndarray:
    """Return which pixels of `window` `transform` maps into an image of `shape`, and not onto their own neighbors."""
    y, x = (axis.astype(np.float32) for axis in np.ogrid[window])
    target_x, target_y = (a * x + (b * y + c) for a, b, c in transform.tolist())
    is_comparable = (target_x > -0.5) & (target_x < shape[1] - 0.5) & (target_y > -0.5) & (target_y < shape[0] - 0.5)
    dx, dy = target_x - x, target_y - y
    is_comparable &= dx * dx + dy * dy >= MIN_DISPLACEMENT**2
    return is_comparable


def compare_regions(
    image: np.ndarray, transform: np.ndarray, seeds: np.ndarray, window: tuple[slice, slice]
) -> RegionComparison | None:
    """Return the region within `window` that is connected to the points `seeds` and that `transform` reproduces.

    Return None if no seed agrees with its target, or if the region as a whole hardly does.
    """
    source, origin = image[window], complex(window[1].start, window[0].start)
    window_transform = np.column_stack([transform[:, :2], transform @ [origin.real, origin.imag, 1]])
    target = cv2.warpAffine(
        image,
        window_transform,
        source.shape[::-1],
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    seed_indices = (seeds - origin).imag.round().astype(int), (seeds - origin).real.round().astype(int)
    source_band, target_band = _filter_band(source), _filter_band(target)
    source_energy, target_energy = (cv2.blur(band * band, LOCAL_WINDOW) for band in (source_band, target_band))
    gain = float(np.median((source_energy[seed_indices] + 1e-3) / (target_energy[seed_indices] + 1e-3)))
    target_band *= gain**0.5
    energy = source_energy + gain * target_energy + QUANTIZATION_VARIANCE
    residual = cv2.blur((source_band - target_band) ** 2, LOCAL_WINDOW) + QUANTIZATION_VARIANCE
    # The expected residual is `energy` for unrelated pixels, and the seeds' for a copy. The evidence is the log ratio
    # of their geometric mean to the actual residual. It is zero where the two are equal, as in a clear sky.
    copy_residual = np.minimum(float(np.median(residual[seed_indices])) + _RESAMPLING_ERROR * energy, energy)
    evidence = cv2.log(cv2.sqrt(copy_residual * energy) / residual).clip(-1, 1)
    is_comparable = _find_comparable_pixels(image.shape, transform, window)
    is_agreeing = (cv2.blur(evidence, (7, 7)) > _MIN_EVIDENCE) & is_comparable
    closed = cv2.morphologyEx(is_agreeing.view(np.uint8), cv2.MORPH_CLOSE, _CLOSING_KERNEL)
    closed = cv2.morphologyEx(closed, cv2.MORPH_OPEN, np.ones(LOCAL_WINDOW, np.uint8))
    label_count, labels = cv2.connectedComponents(closed)
    seed_counts = np.bincount(labels[seed_indices], minlength=label_count)
    seed_counts[0] = 0
    if not seed_counts.any():
        return None
    mask = (seed_counts * 4 > seed_counts.max()).astype(np.uint8).take(np.asarray(labels, np.intp))
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    mask = (cv2.drawContours(mask, contours, -1, 1, cv2.FILLED) > 0) & is_comparable
    is_agreeing &= mask
    if not is_agreeing.any() or np.log(energy[mask] / residual[mask]).mean() < _MIN_LOG_ENERGY_RATIO:
        return None
    return RegionComparison(window, source, target, source_band, target_band, is_comparable, is_agreeing, mask)
