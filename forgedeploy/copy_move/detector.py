"""Run the stages of copy-move detection on one image, within a fixed budget of work."""

from dataclasses import dataclass

import cv2
import numpy as np

from forgedeploy.copy_move.alignment import RegionAligner
from forgedeploy.copy_move.evidence import CopyEvidence, measure_evidence
from forgedeploy.copy_move.geometry import apply_transform
from forgedeploy.copy_move.keypoints import Keypoints, detect_keypoints
from forgedeploy.copy_move.line_art import is_line_art
from forgedeploy.copy_move.matching import Hypothesis, generate_hypotheses
from forgedeploy.copy_move.scoring import compute_score
from forgedeploy.copy_move.segmentation import RegionComparison, compare_regions
from forgedeploy.errors import ImageError

WORKING_SIZE = 512
"""An image is downscaled to at most the square of this many pixels, with its aspect ratio kept.

A JPEG may therefore be decoded at any scale that leaves both of its sides at least this long.
"""
_MIN_IMAGE_SIZE = 16
_PIXEL_BUDGET = 1.5 * WORKING_SIZE**2
"""The number of compared pixels after which no further hypothesis is verified. It bounds the time."""
_HYPOTHESIS_COST = 30_000
"""The fixed cost of verifying a hypothesis, in compared pixels."""
_MIN_CORRELATION = 0.55
_MAX_PATCH_COUNT = 40
_PATCH_OFFSETS = np.add.outer(np.linspace(-3, 3, 5), 1j * np.linspace(-3, 3, 5)).ravel().astype(np.complex64)
_MASK_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))
"""Restores the rim of a region, where the comparison's windows straddle the boundary."""


@dataclass(frozen=True, eq=False)
class CopyMove:
    """Two regions that may be copies of each other, in the coordinates of the image at the working resolution.

    The pixels do not tell which one is the original: the source is the smaller one, or either if they are equal.
    """

    score: float
    """From 0 to 1. Most authentic images have some low-scoring pairs, so compare it with a threshold."""
    transform: np.ndarray
    """The [2, 3] affine matrix that maps a source pixel's (x, y, 1) to the target's (x, y)."""
    source_mask: np.ndarray
    """A bool [height, width] array, like `target_mask`."""
    target_mask: np.ndarray
    evidence: CopyEvidence


def _resize_to_working_size(grayscale: np.ndarray) -> np.ndarray:
    """Return `grayscale` with at most `WORKING_SIZE` squared pixels. It is never enlarged."""
    scale = min(WORKING_SIZE / grayscale.size**0.5, 1)
    height, width = (max(int(length * scale), 1) for length in grayscale.shape)
    while grayscale.shape[0] >= 2 * height and grayscale.shape[1] >= 2 * width:  # OpenCV vectorizes only a factor of 2.
        grayscale = cv2.resize(grayscale, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(grayscale, (width, height), interpolation=cv2.INTER_AREA)


def _compute_window(points: np.ndarray, margin: int, shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the bounding box of `points` with `margin` pixels around it, within an image of `shape`."""
    rows, columns = (
        slice(max(int(values.min()) - margin, 0), min(int(values.max()) + margin + 1, length))
        for values, length in zip((points.imag, points.real), shape, strict=True)
    )
    return rows, columns


def _is_explained(copy_move: CopyMove, starts: np.ndarray, ends: np.ndarray) -> bool:
    """Return whether the transform of `copy_move` maps most of `starts` to `ends`, or the reverse."""
    return any(
        np.median(np.abs(apply_transform(copy_move.transform, first) - second)) < 3
        for first, second in ((starts, ends), (ends, starts))
    )


class _HypothesisVerifier:
    """This class verifies hypotheses about one image pixel by pixel, and counts the work in `remaining_budget`."""

    def __init__(self, image: np.ndarray, keypoints: Keypoints) -> None:
        self._image, self._keypoints, self._aligner = image, keypoints, RegionAligner(image)
        self.remaining_budget = _PIXEL_BUDGET

    def _grow_region(self, transform: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, RegionComparison] | None:
        """Return the refined `transform` and the region around `seeds`, or None if they do not agree.

        Alignment and segmentation alternate, in a window that is enlarged while the region reaches its border.
        """
        points = (seeds[:: 1 + len(seeds) // _MAX_PATCH_COUNT, None] + _PATCH_OFFSETS).ravel()
        for iteration, margin in enumerate((24, 48, WORKING_SIZE // 2)):
            transform, correlation = self._aligner.refine_transform(transform, points)
            if correlation < _MIN_CORRELATION:
                return None
            window = _compute_window(np.concatenate([points, seeds]), margin, self._image.shape)
            self.remaining_budget -= self._image[window].size + (0 if iteration else _HYPOTHESIS_COST)
            if (comparison := compare_regions(self._image, transform, seeds, window)) is None:
                return None
            points = comparison.list_points(comparison.is_agreeing)
            extent = _compute_window(points, 1, self._image.shape)
            is_enclosed = all(a.start <= b.start and b.stop <= a.stop for a, b in zip(window, extent, strict=True))
            if self.remaining_budget < 0 or (iteration and is_enclosed):
                break
        assert comparison
        return transform, comparison

    def verify_hypothesis(self, hypothesis: Hypothesis) -> CopyMove | None:
        """Return the scored regions of `hypothesis`, or None if its pixels do not agree or are line art."""
        # Compare at the smaller region's resolution, since an enlarged copy has no finer detail than that.
        if abs(np.linalg.det(hypothesis.transform[:, :2])) < 1:
            inverse = cv2.invertAffineTransform(hypothesis.transform)
            hypothesis = Hypothesis(inverse, hypothesis.target_indices, hypothesis.source_indices)
        if not (
            region := self._grow_region(hypothesis.transform, self._keypoints.positions[hypothesis.source_indices])
        ):
            return None
        transform, comparison = region
        if is_line_art(comparison.source, comparison.mask):
            return None
        hypothesis = hypothesis._replace(transform=transform)
        evidence = measure_evidence(comparison, hypothesis, self._keypoints, self._aligner.band)
        source_mask = np.zeros(self._image.shape, np.uint8)
        source_mask[comparison.window] = cv2.dilate(comparison.mask.view(np.uint8), _MASK_KERNEL)
        target_mask = cv2.warpAffine(source_mask, transform, source_mask.shape[::-1])
        return CopyMove(compute_score(evidence), transform, source_mask > 0, target_mask > 0, evidence)


def find_copy_moves(grayscale: np.ndarray) -> list[CopyMove]:
    """Return the candidate copy-moves in `grayscale`, a uint8 [height, width] image, by descending score.

    The function is deterministic and thread-safe. It raises `ImageError` for any other kind of array.
    """
    if grayscale.dtype != np.uint8 or grayscale.ndim != 2 or not grayscale.size:
        raise ImageError(f"The array is {grayscale.dtype} {grayscale.shape}. Pass grayscale as uint8 (height, width).")
    image = _resize_to_working_size(grayscale).astype(np.float32)
    if min(image.shape) < _MIN_IMAGE_SIZE or (keypoints := detect_keypoints(image)) is None:
        return []
    verifier = _HypothesisVerifier(image, keypoints)
    copy_moves: list[CopyMove] = []
    for hypothesis in generate_hypotheses(keypoints):
        starts, ends = keypoints.positions[hypothesis.source_indices], keypoints.positions[hypothesis.target_indices]
        if any(_is_explained(copy_move, starts, ends) for copy_move in copy_moves):
            continue
        if copy_move := verifier.verify_hypothesis(hypothesis):
            copy_moves.append(copy_move)
        if verifier.remaining_budget < 0:
            break
    return sorted(copy_moves, key=lambda copy_move: -copy_move.score)
