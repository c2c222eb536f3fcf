"""The named outputs of a backend."""

from collections.abc import Collection

import numpy as np

from forgedeploy.metadata import Pooling
from forgedeploy.runtime.score import compute_image_score

SCORE = "score"
"""The image scores, float64 [n]."""
PROBABILITY = "probability"
"""The probability maps, float32 [n, size, size]."""
OUTPUT_NAMES = SCORE, PROBABILITY

Outputs = dict[str, np.ndarray]


def compute_outputs(probabilities: np.ndarray, output_names: Collection[str], pooling: Pooling) -> Outputs:
    """Return the outputs in `output_names` for the maps `probabilities` [n, size, size]."""
    outputs = {PROBABILITY: probabilities} if PROBABILITY in output_names else {}
    if SCORE in output_names:
        outputs[SCORE] = np.array([compute_image_score(probability, pooling) for probability in probabilities])
    return outputs


def select_rows(outputs: Outputs, rows: slice, output_names: Collection[str]) -> Outputs:
    """Return the `rows` of the `outputs` in `output_names`.

    A part of a batch is copied, because a view would keep the entire batch in memory.
    """
    selected = {name: outputs[name][rows] for name in output_names}
    return {name: array if len(array) == len(outputs[name]) else array.copy() for name, array in selected.items()}
