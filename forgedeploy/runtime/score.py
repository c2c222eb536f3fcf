"""The image-level score. Stored thresholds depend on its definition, so changing it changes the file formats."""

import math

import numpy as np

from forgedeploy.metadata import Pooling

TOP_K_FRACTION = 0.02
_PREFILTER_ROWS = 8
TEMPERATURE = 3.0
PROBABILITY_EPSILON = 2.0**-20
"""Probabilities are clipped this far from 0 and 1, beyond which float32 cannot distinguish their logits."""


def get_top_k_count(pixel_count: int) -> int:
    """Return how many of `pixel_count` pixels contribute to the image score."""
    return max(1, round(pixel_count * TOP_K_FRACTION))


def compute_image_score(probability: np.ndarray, pooling: Pooling) -> float:
    """Return a score in [0, 1] from the top 2% of `probability`, a map at the network's resolution.

    With `pooling="probabilities"` it is their mean, which saturates near 1 for any image with a marked region.
    Otherwise it is the temperature-scaled sigmoid of their mean logit, which still ranks such images.
    """
    values, top_k = probability.ravel(), get_top_k_count(probability.size)
    # At least `top_k` values reach the `top_k`-th largest column maximum, so smaller values need no sorting.
    (
        column_maxima := np.maximum.reduce(
            values[: len(values) // _PREFILTER_ROWS * _PREFILTER_ROWS].reshape(_PREFILTER_ROWS, -1)
        )
    ).partition(-top_k)
    (candidates := values[values >= column_maxima[-top_k]]).sort()
    top_values = candidates[-top_k:].astype(np.float64)
    if pooling == "probabilities":
        return float(np.add.reduce(top_values)) / top_k
    if top_values[0] < PROBABILITY_EPSILON or top_values[-1] > 1 - PROBABILITY_EPSILON:
        top_values = top_values.clip(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
    return 1 / (1 + math.exp(-float(np.add.reduce(np.log(top_values / (1 - top_values)))) / top_k / TEMPERATURE))
