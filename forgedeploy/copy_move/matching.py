"""Match an image's keypoints to each other, and group the matches into affine hypotheses."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from forgedeploy.copy_move.geometry import MIN_DISPLACEMENT, apply_transform, is_plausible_transform, to_coordinates
from forgedeploy.copy_move.keypoints import Keypoints

_BLOCK_SIZE = 128
"""The rows of the similarity matrix that are computed at once, so that they stay in the CPU cache."""
_DISTANCE_FLOOR = 0.02
"""Added to cosine distances, so that the ratio of two that are both near zero is near 1."""
_MAX_MATCH_COUNT = 1200
_MAX_PAIR_COUNT = 30_000
_MAX_SEED_COUNT = 12
_NEIGHBORHOOD_RADIUS = 64
_INLIER_TOLERANCE = 2.0


class Hypothesis(NamedTuple):
    """A [2, 3] affine transform, and the indices of the keypoints that it maps onto each other."""

    transform: np.ndarray
    source_indices: np.ndarray
    target_indices: np.ndarray


def match_keypoints(keypoints: Keypoints) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two index arrays of the most distinctive pairs of `keypoints` and their distance ratios, best first.

    Each keypoint is compared only with later ones of its polarity, which finds a pair once at a quarter of the cost.
    The ratio is of the nearest distance to the second nearest. A region that is pasted many times still matches,
    because the last but one of its keypoints in that order has only one copy after it.
    """
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32))]
    for indices in np.flatnonzero(keypoints.is_bright), np.flatnonzero(~keypoints.is_bright):
        descriptors = keypoints.descriptors[indices]
        for start in range(0, len(indices), _BLOCK_SIZE):
            similarities = descriptors[start : start + _BLOCK_SIZE] @ descriptors[start:].T
            rows = np.arange(len(similarities))
            similarities[:, : len(rows)][rows[:, None] >= rows] = 0
            columns = similarities.argmax(1)
            best = similarities[rows, columns]
            similarities[rows, columns] = 0
            ratios = (1 + _DISTANCE_FLOOR - best) / (1 + _DISTANCE_FLOOR - similarities.max(1))
            parts.append((indices[start + rows], indices[start + columns], ratios))
    sources, targets, ratios = map(np.concatenate, zip(*parts, strict=True))
    is_distant = np.abs(keypoints.positions[sources] - keypoints.positions[targets]) >= MIN_DISPLACEMENT
    order = np.argsort(ratios, kind="stable")
    order = order[is_distant[order]][:_MAX_MATCH_COUNT]
    return sources[order], targets[order], ratios[order]


def _find_consistent_pairs(
    keypoints: Keypoints, sources: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs of nearby matches where the first one's local frames predict the second one.

    The second half of `sources` and `targets` reverses the first half. Only the first half is in the first array.
    """
    is_mirrored = keypoints.is_reflected[sources] != keypoints.is_reflected[targets]
    source_axes = keypoints.axes[sources]
    factors = keypoints.axes[targets] / np.where(is_mirrored, source_axes.conj(), source_axes)
    starts, ends = keypoints.positions[sources], keypoints.positions[targets]
    # One matrix product finds the matches that are close in position, rotation and scale.
    embedding = np.column_stack(
        [
            to_coordinates(starts) / _NEIGHBORHOOD_RADIUS,
            to_coordinates(ends) / _NEIGHBORHOOD_RADIUS,
            to_coordinates(factors / np.abs(factors)) * 2,
            np.log(np.abs(factors)) * 2,
            is_mirrored * np.float32(2),
        ]
    )
    half_norms, ones = (embedding**2).sum(1) / 2, np.ones(len(embedding), np.float32)
    left = np.column_stack([-embedding, half_norms, ones])[: len(embedding) // 2]
    right = np.column_stack([embedding, ones, half_norms]).T.copy()
    pairs = np.concatenate(
        [
            np.flatnonzero(left[start : start + _BLOCK_SIZE] @ right < 1) + start * len(embedding)
            for start in range(0, len(left), _BLOCK_SIZE)
        ]
    )
    first, second = np.divmod(pairs[:: 1 + len(pairs) // _MAX_PAIR_COUNT], len(embedding))
    offsets = starts[second] - starts[first]
    predictions = ends[first] + factors[first] * np.where(is_mirrored[first], offsets.conj(), offsets)
    distances = np.abs(offsets)
    is_consistent = (np.abs(predictions - ends[second]) < 1 + 0.2 * distances) & (distances > 2)
    return first[is_consistent], second[is_consistent]


def _fit_transform(starts: np.ndarray, ends: np.ndarray, is_mirrored: bool) -> np.ndarray | None:
    """Return the transform that maps most of `starts` to `ends`: affine if they are many, else a similarity."""
    estimate = cv2.estimateAffine2D if len(starts) >= 10 else cv2.estimateAffinePartial2D
    transform, _ = estimate(
        to_coordinates(starts.conj() if is_mirrored else starts),
        to_coordinates(ends),
        ransacReprojThreshold=_INLIER_TOLERANCE,
        maxIters=50,
    )
    if transform is None or not is_plausible_transform(transform):
        return None
    return transform * [1, -1 if is_mirrored else 1, 1]


def generate_hypotheses(keypoints: Keypoints) -> Iterator[Hypothesis]:
    """Yield up to `_MAX_SEED_COUNT` hypotheses from the matches among `keypoints`, best supported first."""
    sources, targets, ratios = match_keypoints(keypoints)
    if not (match_count := len(sources)):
        return
    sources, targets = np.concatenate([sources, targets]), np.concatenate([targets, sources])
    starts, ends = keypoints.positions[sources], keypoints.positions[targets]
    first, second = _find_consistent_pairs(keypoints, sources, targets)
    # Distinctive matches have larger votes, so that a small exact copy outranks a large repeated pattern.
    weights = np.tile(ratios, 2) ** -1.5
    is_unused = np.ones(match_count, bool)
    for _ in range(_MAX_SEED_COUNT):
        is_retained = is_unused[first] & is_unused[second % match_count]
        first, second = first[is_retained], second[is_retained]
        if not len(first):
            return
        seed = np.bincount(first, weights[first] * weights[second]).argmax()
        members = np.append(seed, second[first == seed])
        is_unused[members % match_count] = False
        is_mirrored = keypoints.is_reflected[sources[seed]] != keypoints.is_reflected[targets[seed]]
        if (transform := _fit_transform(starts[members], ends[members], is_mirrored)) is None:
            continue
        errors = np.abs(apply_transform(transform, starts) - ends)
        inliers = np.flatnonzero(errors < _INLIER_TOLERANCE)
        if len(inliers) > max(len(members), 9):
            refitted = _fit_transform(starts[inliers], ends[inliers], is_mirrored)
            transform = transform if refitted is None else refitted
            inliers = np.flatnonzero(np.abs(apply_transform(transform, starts) - ends) < _INLIER_TOLERANCE)
        # A reflection or half turn is its own inverse, so keep only the direction that starts on the seed's side.
        inliers = inliers[np.argsort(np.abs(starts[inliers] - starts[seed]), kind="stable")]
        inliers = inliers[np.sort(np.unique(inliers % match_count, return_index=True)[1])]
        is_unused[inliers % match_count] = False
        if len(inliers) >= 3:
            yield Hypothesis(transform, sources[inliers], targets[inliers])
