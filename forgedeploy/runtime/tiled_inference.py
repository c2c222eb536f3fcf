"""Inference for a model that was trained on native-resolution crops: the resized image and its tiles together."""

from collections.abc import Callable

import numpy as np

from forgedeploy.images.lazy_image import LazyImage
from forgedeploy.images.resize import resize_to_input, resize_to_original
from forgedeploy.images.tiling import infer_tiled
from forgedeploy.metadata import ModelMetadata
from forgedeploy.runtime.outputs import PROBABILITY, SCORE, Outputs
from forgedeploy.runtime.score import compute_image_score


def infer_with_tiles(image: LazyImage, metadata: ModelMetadata, infer: Callable[[np.ndarray], Outputs]) -> Outputs:
    """Return one row of outputs for `image`, with a map at its full resolution. `infer` runs the network on a batch.

    A region that is detected in either the resized image or a tile is marked, and contributes to the score.
    """
    size = metadata.preprocessing.size
    scores: list[float] = []

    def infer_and_record_scores(inputs: np.ndarray) -> np.ndarray:
        outputs = infer(inputs)
        scores.extend(outputs[SCORE])
        return outputs[PROBABILITY]

    global_map = infer_and_record_scores(image.get_network_input(metadata.preprocessing)[None])[0]
    upsampled_map = resize_to_original(global_map, image.height, image.width)
    tiled_map = infer_tiled(image.decode(None), size, infer_and_record_scores)
    if metadata.pooling == "probabilities":  # Its threshold was calibrated on the mean of the two maps.
        mean_map = (resize_to_input(tiled_map, size, "area") + resize_to_input(upsampled_map, size, "area")) / 2
        scores = [compute_image_score(mean_map, metadata.pooling)]
    return {SCORE: np.array([max(scores)]), PROBABILITY: np.maximum(tiled_map, upsampled_map, out=tiled_map)[None]}
