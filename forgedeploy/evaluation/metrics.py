"""Compute pixel-level and image-level metrics and their confidence intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forgedeploy.metadata import Rate

_CHUNK_SIZE = 1 << 20
_RESAMPLE_COUNT = 1000
_Z_SCORE_95 = 1.959964


class PixelScores(NamedTuple):
    """This tuple holds the pixel-level metrics of one forged image."""

    f1: float
    iou: float
    precision: float
    recall: float
    accuracy: float
    auc: float | None
    """None when every pixel is forged."""


def compute_auc(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    """Return the probability that a score in `positives` exceeds one in `negatives`, with a tie counting as half.

    Both arrays are sorted in place. Return None if either is empty.
    """
    if not (positives.size and negatives.size):
        return None
    positives.sort()
    negatives.sort()
    doubled_u_statistic = 0
    for start in range(0, positives.size, _CHUNK_SIZE):
        chunk = positives[start : start + _CHUNK_SIZE]
        doubled_u_statistic += int(
            negatives.searchsorted(chunk, "left").sum() + negatives.searchsorted(chunk, "right").sum()
        )
    return doubled_u_statistic / (2 * positives.size * negatives.size)


def compute_pixel_scores(probability: np.ndarray, ground_truth: np.ndarray, threshold: float = 0.5) -> PixelScores:
    """Return the metrics of the [H, W] map `probability`, in which values above `threshold` count as forged.

    `ground_truth` is an [H, W] bool mask with at least one forged pixel.
    """
    positives, negatives = probability[ground_truth], probability[~ground_truth]
    true_positives, false_positives = (
        int(np.count_nonzero(positives > threshold)),
        int(np.count_nonzero(negatives > threshold)),
    )
    false_negatives = positives.size - true_positives
    return PixelScores(
        f1=2 * true_positives / (2 * true_positives + false_positives + false_negatives),
        iou=true_positives / (true_positives + false_positives + false_negatives),
        precision=true_positives / max(1, true_positives + false_positives),
        recall=true_positives / positives.size,
        accuracy=1 - (false_positives + false_negatives) / ground_truth.size,
        auc=compute_auc(positives, negatives),
    )


def compute_roc(positives: np.ndarray, negatives: np.ndarray, false_positive_rates: np.ndarray) -> np.ndarray:
    """Return the true-positive rate at each of `false_positive_rates`, for the scores `positives` and `negatives`."""
    thresholds = np.append(np.sort(negatives)[::-1], -np.inf)[
        (false_positive_rates * negatives.size + 1e-9).astype(int)
    ]
    return 1 - np.sort(positives).searchsorted(thresholds, "right") / positives.size


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% bootstrap interval of the mean of `values`, independent of their order, or None if empty."""
    if not values:
        return None
    rng, sorted_values = np.random.default_rng(0), np.sort(values)
    chunks = np.array_split(np.arange(_RESAMPLE_COUNT), -(-_RESAMPLE_COUNT * len(values) // _CHUNK_SIZE))
    return _compute_percentile_interval(
        [mean for chunk in chunks for mean in rng.choice(sorted_values, (len(chunk), len(sorted_values))).mean(1)]
    )


def compute_auc_interval(positives: Sequence[float], negatives: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% bootstrap interval of the AUC, or None if `positives` or `negatives` is empty."""
    if not (positives and negatives):
        return None
    rng, class_scores = np.random.default_rng(0), (np.sort(positives), np.sort(negatives))
    return _compute_percentile_interval(
        [
            compute_auc(*(rng.choice(scores, len(scores)) for scores in class_scores)) or 0.0
            for _ in range(_RESAMPLE_COUNT)
        ]
    )


def compute_auc_margin(positive_count: int, negative_count: int) -> float:
    """Return the half-width of the 95% interval of an AUC at chance, from the Mann-Whitney statistic's variance.

    Unlike the bootstrap interval, it does not collapse when a few samples happen to be perfectly ranked.
    """
    return _Z_SCORE_95 * math.sqrt((positive_count + negative_count + 1) / (12 * positive_count * negative_count))


def compute_auc_difference(positives: np.ndarray, negatives: np.ndarray) -> tuple[float, tuple[float, float]]:
    """Return the AUC of column 0 minus that of column 1, and its paired 95% bootstrap interval.

    `positives` and `negatives` are [image_count, 2] arrays of scores, with one column per model.
    """

    def compute_difference(*class_scores: np.ndarray) -> float:
        first_auc, second_auc = (
            compute_auc(*(scores[:, column].copy() for scores in class_scores)) or 0.0 for column in (0, 1)
        )
        return first_auc - second_auc

    rng = np.random.default_rng(0)
    resamples = ([rng.choice(scores, len(scores)) for scores in (positives, negatives)] for _ in range(_RESAMPLE_COUNT))
    return compute_difference(positives, negatives), _compute_percentile_interval(
        [compute_difference(*class_scores) for class_scores in resamples]
    )


def _compute_percentile_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the 2.5th and 97.5th percentiles of `values`."""
    low, high = np.percentile(values, (2.5, 97.5))
    return float(low), float(high)


def compute_rate(outcomes: Sequence[bool], origin: str = "", synthetic_count: int = 0) -> Rate | None:
    """Return the fraction of `outcomes` that are true with its Wilson interval, or None if `outcomes` is empty."""
    return compute_wilson_interval(sum(outcomes), len(outcomes), origin, synthetic_count) if outcomes else None


def compute_wilson_interval(success_count: int, count: int, origin: str = "", synthetic_count: int = 0) -> Rate:
    """Return the rate `success_count / count` with its 95% Wilson score interval.

    `origin` describes the images, and `synthetic_count` is how many of them are synthetic.
    """
    proportion, correction = success_count / count, _Z_SCORE_95**2 / count
    center = (proportion + correction / 2) / (1 + correction)
    half_width = (correction * proportion * (1 - proportion) + correction**2 / 4) ** 0.5 / (1 + correction)
    return Rate(
        proportion, max(0.0, center - half_width), min(1.0, center + half_width), count, origin, synthetic_count
    )
