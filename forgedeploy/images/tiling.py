"""This module runs inference at native resolution on overlapping tiles and blends them into one probability map."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from forgedeploy.images.resize import resize_to_input, resize_to_original

OVERLAP = 0.25
_TILES_PER_CALL = 16


def crop_tile(image: np.ndarray, top: int, left: int, size: int) -> np.ndarray:
    """Return the `size` × `size` tile of `image` at (`top`, `left`).

    A dimension shorter than `size` is upscaled, in both training and inference.
    """
    return resize_to_input(image[top : top + size, left : left + size], size)


def _compute_axis_tiles(length: int, size: int) -> list[tuple[int, np.ndarray]]:
    """Return each tile's offset along an axis of `length` pixels, with tapered weights that sum to 1 at every pixel."""
    tile_length = min(size, length)
    tile_count = 1 + math.ceil((length - tile_length) / (size * (1 - OVERLAP)))
    starts = np.linspace(0, length - tile_length, tile_count).round().astype(int)
    taper = np.minimum(np.arange(1, tile_length + 1), np.arange(tile_length, 0, -1)).astype(np.float32)
    weight_sum = np.zeros(length, np.float32)
    for start in starts:
        weight_sum[start : start + tile_length] += taper
    return [(int(start), taper / weight_sum[start : start + tile_length]) for start in starts]


def infer_tiled(image: np.ndarray, size: int, infer: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the blended probability map of `image` as float32 [height, width].

    `infer` maps uint8 [n, size, size, 3] to [n, size, size]. Only the result and one batch of tiles are in memory at a
    time.
    """
    blended = np.zeros(image.shape[:2], np.float32)
    tile_positions = itertools.product(
        _compute_axis_tiles(image.shape[0], size), _compute_axis_tiles(image.shape[1], size)
    )
    for batch in itertools.batched(tile_positions, _TILES_PER_CALL):
        probability_maps = infer(np.stack([crop_tile(image, top, left, size) for (top, _), (left, _) in batch]))
        for ((top, row_weights), (left, column_weights)), tile in zip(batch, probability_maps, strict=True):
            weight = np.outer(row_weights, column_weights)
            blended[top : top + size, left : left + size] += resize_to_original(tile, *weight.shape) * weight
    return np.clip(blended, 0, 1, out=blended)
