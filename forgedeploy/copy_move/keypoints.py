"""Detect blobs in scale space, and describe each one invariantly to rotation, scale, reflection and contrast.

OpenCV's SIFT alone exceeds the time budget, and its contrast threshold leaves smooth regions without keypoints.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from forgedeploy.copy_move.geometry import sample_image

MAX_KEYPOINT_COUNT = 5500
_BASE_SIGMA = 1.0
_LEVELS_PER_OCTAVE = 3
_OCTAVE_COUNT = 3
_MIN_RESPONSE = 0.02
"""In gray levels. It only excludes regions that are constant."""
_MAX_CURVATURE_RATIO = 12
_RINGS = (1.2, 2), (2.4, 3), (3.6, 5), (4.8, 6)
"""The radius of each sampling ring as a multiple of the blob's sigma, and the highest angular harmonic kept of it."""
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_RING_OFFSETS = np.concatenate([radius * np.exp(1j * _ANGLES) for radius, _ in _RINGS]).astype(np.complex64)
_RING_INDICES, _HARMONICS = np.array([(i, m) for i, (_, highest) in enumerate(_RINGS) for m in range(highest + 1)]).T
_FOURIER_BASIS = np.ascontiguousarray(
    (np.eye(len(_RINGS))[:, None, _RING_INDICES] * np.exp(1j * np.outer(_ANGLES, _HARMONICS))).reshape(
        len(_RING_OFFSETS), -1
    ),
    np.complex64,
).view(np.float32)


class Keypoints(NamedTuple):
    """Parallel arrays with one row per keypoint. Points and vectors are complex numbers, x + iy."""

    positions: np.ndarray
    axes: np.ndarray
    """The first axis of each local frame: its modulus is the blob's sigma, and its argument the orientation."""
    is_reflected: np.ndarray
    """Whether the local frame is left-handed. Mirror images have equal descriptors and opposite values."""
    is_bright: np.ndarray
    descriptors: np.ndarray
    """Whitened unit vectors."""


def _find_extrema(responses: list[np.ndarray], level: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the subpixel positions, fractional levels and values of the extrema in `responses[level]`.

    Level 0 has no finer neighbor, so it contributes sensor noise and fine texture, which is all a smooth region has.
    """
    response, width = responses[level], responses[level].shape[1]
    kernel = np.ones((3, 3), np.uint8)
    is_extremum = (response >= cv2.dilate(response, kernel)) & (response > _MIN_RESPONSE)
    is_extremum |= (response <= cv2.erode(response, kernel)) & (response < -_MIN_RESPONSE)
    is_extremum[:3] = is_extremum[-3:] = is_extremum[:, :3] = is_extremum[:, -3:] = False
    indices = np.flatnonzero(is_extremum)
    values, coarser = response.take(indices), responses[level + 1].take(indices)
    levels = np.zeros(len(indices), np.float32)
    if level:
        finer = responses[level - 1].take(indices)
        is_peak = ((values - finer) * values > 0) & ((values - coarser) * values > 0)
        indices, values, finer, coarser = indices[is_peak], values[is_peak], finer[is_peak], coarser[is_peak]
        levels = level + (coarser - finer) / (2 * (2 * values - finer - coarser))
    else:
        is_peak = (values - coarser) * values > 0
        indices, values, levels = indices[is_peak], values[is_peak], levels[is_peak]
    patch = response.take(indices + np.add.outer([-width, 0, width], [-1, 0, 1])[..., None])
    dx, dy = (patch[1, 2] - patch[1, 0]) / 2, (patch[2, 1] - patch[0, 1]) / 2
    dxx, dyy = patch[1, 2] + patch[1, 0] - 2 * values, patch[2, 1] + patch[0, 1] - 2 * values
    dxy = (patch[2, 2] + patch[0, 0] - patch[0, 2] - patch[2, 0]) / 4
    determinant = dxx * dyy - dxy**2
    is_blob = determinant * _MAX_CURVATURE_RATIO > (dxx + dyy) ** 2
    offsets = (dxy * dy - dyy * dx + 1j * (dxy * dx - dxx * dy))[is_blob] / determinant[is_blob]
    rows, columns = np.divmod(indices[is_blob], width)
    positions = columns + 1j * rows + offsets / np.maximum(np.abs(offsets), 1)
    return positions.astype(np.complex64), levels[is_blob], values[is_blob]


def _iterate_levels(image: np.ndarray) -> Iterator[tuple[np.ndarray, int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each pyramid level of `image` with its stride, and its blobs' positions, sigmas and responses."""
    sigmas = _BASE_SIGMA * 2 ** (np.arange(_LEVELS_PER_OCTAVE + 3) / _LEVELS_PER_OCTAVE)
    base = cv2.GaussianBlur(image, (0, 0), np.sqrt(_BASE_SIGMA**2 - 0.5**2))
    for octave in range(_OCTAVE_COUNT):
        blurred = [base]
        for sigma in np.sqrt(np.diff(sigmas**2)):
            blurred.append(cv2.GaussianBlur(blurred[-1], (2 * int(3 * sigma + 0.5) + 1,) * 2, sigma))
        responses = [blurred[level] - blurred[level + 1] for level in range(_LEVELS_PER_OCTAVE + 2)]
        for level in range(octave > 0, _LEVELS_PER_OCTAVE + 1):
            positions, levels, values = _find_extrema(responses, level)
            yield blurred[level], 2**octave, positions, _BASE_SIGMA * 2 ** (levels / _LEVELS_PER_OCTAVE), values
        base = blurred[_LEVELS_PER_OCTAVE][::2, ::2].copy()


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors) + 1e-12)[:, None]


def _describe_rings(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the orientations, reflection flags and descriptors of `samples`, the intensities at `_RING_OFFSETS`."""
    harmonics = ((samples - samples.mean(1, keepdims=True)) @ _FOURIER_BASIS).view(np.complex64)
    orientations = harmonics[:, _HARMONICS == 1].sum(1) + np.float32(1e-6)
    orientations /= np.abs(orientations)
    harmonics *= np.vander(orientations.conj(), _HARMONICS.max() + 1, increasing=True)[:, _HARMONICS]
    is_reflected = harmonics.imag[:, _HARMONICS == 2].sum(1) < 0
    odd_parts = harmonics.imag[:, _HARMONICS > 0] * np.where(is_reflected, -1, 1).astype(np.float32)[:, None]
    descriptors = _normalize_rows(np.hstack([harmonics.real, odd_parts]))
    # Whitening stops the low harmonics, which all edges share, from dominating the distance.
    variances, components = np.linalg.eigh(descriptors.T @ descriptors)
    whitening = components / np.sqrt(variances + 0.1 * variances.mean() + 1e-6)
    return orientations, is_reflected, _normalize_rows(descriptors @ whitening)


def detect_keypoints(image: np.ndarray) -> Keypoints | None:
    """Return up to `MAX_KEYPOINT_COUNT` keypoints of the float32 grayscale `image`, or None if it has none."""
    levels = list(_iterate_levels(image))
    parts, remaining_count = [], MAX_KEYPOINT_COUNT
    for blurred, stride, positions, sigmas, values in reversed(levels):  # The finest level gets what remains.
        indices = np.argsort(-np.abs(values), kind="stable")[:remaining_count]
        if len(indices):
            positions, sigmas = positions[indices], sigmas[indices]
            samples = sample_image(blurred, positions[:, None] + sigmas[:, None] * _RING_OFFSETS)
            parts.append((positions * stride, sigmas * stride, values[indices] > 0, samples))
            remaining_count -= len(indices)
    if not parts:
        return None
    positions, sigmas, is_bright, samples = map(np.concatenate, zip(*parts, strict=True))
    orientations, is_reflected, descriptors = _describe_rings(samples)
    return Keypoints(positions, sigmas * orientations, is_reflected, is_bright, descriptors)
