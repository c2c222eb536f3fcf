"""Measure what separates a true copy from repeated structure, symmetry and drawn graphics."""

from typing import NamedTuple

import cv2
import numpy as np

from forgedeploy.copy_move.geometry import apply_transform, sample_image
from forgedeploy.copy_move.keypoints import Keypoints
from forgedeploy.copy_move.line_art import find_dominant_tone
from forgedeploy.copy_move.matching import Hypothesis
from forgedeploy.copy_move.segmentation import LOCAL_WINDOW, QUANTIZATION_VARIANCE, RegionComparison

_SUFFICIENT_AREA = 1100
"""The pixel count above which a chance match is no concern, so that a large facade gains nothing from its size."""
_MAX_SAMPLED_MATCH_COUNT = 24
_MAX_SAMPLED_POINT_COUNT = 1000
_POSITION_TOLERANCE = 4


class CopyEvidence(NamedTuple):
    """The measurements of one pair of regions that its score is computed from."""

    log_area: float
    """The log of the number of agreeing pixels, up to `_SUFFICIENT_AREA`."""
    texture_agreement: float
    """The lower quartile of log(the structure tensor's smaller eigenvalue / the squared error).

    It is high only if fine texture agrees nearly everywhere. Straight edges and flat areas have no such eigenvalue.
    """
    shading_error: float
    """The log of the low-frequency error after a gain and an offset. Distinct objects are lit differently."""
    boundary_contrast: float
    """The rise of the log error from inside the region to just outside it. A copy ends abruptly."""
    distinctiveness: float
    """The mean log ratio of a keypoint's descriptor distances to the best third location and to its match."""
    lattice_correlation: float
    """The correlation with the region one more step along the transform, or one step back, as in a row of windows."""
    symmetry: float
    """1 if the transform is a reflection about an axis, as for a symmetric object or still water, and otherwise 0."""
    dominant_tone_fraction: float
    """The largest fraction of the pixels within five gray levels, such as the background of text."""
    constant_fraction: float
    """The fraction of the pixels without even sensor noise, as in drawn graphics."""


def _measure_distinctiveness(keypoints: Keypoints, hypothesis: Hypothesis) -> float:
    """Return `CopyEvidence.distinctiveness` for a sample of the matches of `hypothesis`."""
    step = 1 + len(hypothesis.source_indices) // _MAX_SAMPLED_MATCH_COUNT
    sources, targets = hypothesis.source_indices[::step], hypothesis.target_indices[::step]
    similarities = keypoints.descriptors[sources] @ keypoints.descriptors.T
    match_similarities = similarities[np.arange(len(sources)), targets]
    for indices in sources, targets:
        similarities[np.abs(keypoints.positions - keypoints.positions[indices, None]) < _POSITION_TOLERANCE] = -1
    return float(np.log((1.01 - similarities.max(1)) / (1.01 - match_similarities)).mean())


def _measure_repetition(band: np.ndarray, transform: np.ndarray, points: np.ndarray) -> tuple[float, float]:
    """Return `CopyEvidence.lattice_correlation` and `symmetry` from the band-passed image at the source `points`."""
    points = points[:: 1 + len(points) // _MAX_SAMPLED_POINT_COUNT]
    next_points = apply_transform(transform, apply_transform(transform, points))
    if np.abs(next_points - points).mean() < _POSITION_TOLERANCE:  # The transform is its own inverse.
        return 0.0, float(np.linalg.det(transform[:, :2]) < 0)
    previous_points = apply_transform(cv2.invertAffineTransform(transform), points)
    samples = sample_image(band, np.stack([points, next_points, previous_points]))
    samples /= np.linalg.norm(samples, axis=1, keepdims=True) + 1e-3
    return max(float((samples[1:] @ samples[0]).max()), 0.0), 0.0


def _measure_shading_error(source: np.ndarray, target: np.ndarray, interior: np.ndarray) -> float:
    """Return `CopyEvidence.shading_error` over the mask `interior`."""
    source, target = (cv2.blur(image, LOCAL_WINDOW)[interior] for image in (source, target))
    gain = (source.std() + 0.01) / (target.std() + 0.01)
    return float(np.log(np.abs(source - source.mean() - gain * (target - target.mean())).mean() + 0.1))


def measure_evidence(
    comparison: RegionComparison, hypothesis: Hypothesis, keypoints: Keypoints, band: np.ndarray
) -> CopyEvidence:
    """Return the evidence of `comparison`, which verified `hypothesis`. `band` is the whole image, band-passed."""
    left, top, width, height = cv2.boundingRect(comparison.mask.view(np.uint8))
    crop = np.s_[max(top - 12, 0) : top + height + 12, max(left - 12, 0) : left + width + 12]
    mask, source = comparison.mask[crop], comparison.source[crop]
    source_band, target_band = comparison.source_band[crop], comparison.target_band[crop]
    interior = cv2.erode(mask.view(np.uint8), np.ones(LOCAL_WINDOW, np.uint8)) > 0
    interior = interior if np.count_nonzero(interior) >= 30 else mask
    outer, inner = (cv2.dilate(mask.view(np.uint8), np.ones((size, size), np.uint8)) for size in (19, 7))
    surround = (outer > inner) & comparison.is_comparable[crop]
    log_error = cv2.log(cv2.blur((source_band - target_band) ** 2, LOCAL_WINDOW) + QUANTIZATION_VARIANCE)
    # OpenCV divides the eigenvalue by the window's area.
    eigenvalues = 25 * cv2.cornerMinEigenVal((source_band + target_band) / 2, LOCAL_WINDOW[0], ksize=1)[interior]
    agreement = np.log(eigenvalues.clip(0) + QUANTIZATION_VARIANCE) - log_error[interior]
    energy = cv2.blur(source_band**2 + target_band**2, LOCAL_WINDOW)[interior]
    lattice_correlation, symmetry = _measure_repetition(
        band, hypothesis.transform, comparison.list_points(comparison.mask)
    )
    return CopyEvidence(
        log_area=float(np.log(min(int(comparison.is_agreeing.sum()), _SUFFICIENT_AREA))),
        texture_agreement=float(np.partition(agreement, len(agreement) // 4)[len(agreement) // 4]),
        shading_error=_measure_shading_error(source, comparison.target[crop], interior),
        boundary_contrast=float(log_error[surround].mean() - log_error[interior].mean()) if surround.any() else 0.0,
        distinctiveness=_measure_distinctiveness(keypoints, hypothesis),
        lattice_correlation=lattice_correlation,
        symmetry=symmetry,
        dominant_tone_fraction=find_dominant_tone(source[mask])[1],
        constant_fraction=float((energy < 2 * QUANTIZATION_VARIANCE).mean()),
    )
