"""Synthesize copy-moves with both regions marked, for benchmarks/copy_move.py and the detector's tests."""

from collections.abc import Callable

import cv2
import numpy as np

from forgedeploy.data.distortions import apply_jpeg_compression

TRANSFORM_KINDS = "shifted", "rotated", "scaled", "mirrored", "combined"


def _quantize(image: np.ndarray) -> np.ndarray:
    return image.round().clip(0, 255).astype(np.uint8)


def _compress(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    return apply_jpeg_compression(np.dstack([image] * 3), int(rng.integers(60, 96)))[..., 1].copy()


POSTPROCESSING: dict[str, Callable[[np.random.Generator, np.ndarray], np.ndarray]] = {
    "lossless": lambda _, image: image,
    "JPEG 60 to 95": _compress,
    "noise": lambda rng, image: _quantize(image + rng.normal(0, rng.uniform(1, 5), image.shape)),
    "blur": lambda rng, image: cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 1.5)),
}
"""The operations that are applied to a whole grayscale image, whether it is forged or authentic."""


def sample_linear_map(rng: np.random.Generator, kind: str) -> np.ndarray:
    """Return a random [2, 2] matrix of `kind`, one of `TRANSFORM_KINDS`. "combined" also changes the aspect ratio."""
    angle = rng.uniform(-1, 1) * rng.choice([15, 180]) if kind in ("rotated", "combined") else 0
    scale = np.exp(rng.uniform(-0.4, 0.4)) if kind in ("scaled", "combined") else 1
    aspect = {"mirrored": -1, "combined": rng.choice([-1, 1, 1]) * rng.uniform(0.9, 1.1)}.get(kind, 1)
    return cv2.getRotationMatrix2D((0, 0), angle, scale)[:, :2] * [aspect, 1]


def paste_copy(
    image: np.ndarray, source_mask: np.ndarray, transform: np.ndarray, gain: float = 1, feather: float = 0.5
) -> tuple[np.ndarray, np.ndarray]:
    """Return the grayscale `image` with `source_mask` copied by the [2, 3] `transform`, and the mask of both regions.

    The copy is multiplied by `gain`, and its edge is blended by a Gaussian of `feather` pixels.
    """
    size = image.shape[::-1]
    alpha = cv2.warpAffine(cv2.GaussianBlur(source_mask.astype(np.float32), (0, 0), feather), transform, size)
    copy = cv2.warpAffine(image, transform, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return _quantize(alpha * copy * gain + (1 - alpha) * image), source_mask | (alpha > 0.5)


def forge_copy_move(rng: np.random.Generator, image: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the grayscale `image` with a copy-move of `kind`, and the mask of both regions.

    The source region is a random outline of 0.5% to 8% of the image, at a random position, however smooth that is.
    """
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    while True:
        radius = np.sqrt(np.exp(rng.uniform(np.log(0.005), np.log(0.08))) * image.size / np.pi)
        radii = 1 + sum(rng.normal(0, 0.3 / order) * np.cos(order * angles + rng.uniform(0, 7)) for order in (2, 3, 5))
        outline = radius * radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        outline *= np.exp(rng.normal(0, 0.4) * np.array([1, -1]))
        linear_map = sample_linear_map(rng, kind)
        source_center = rng.integers(image.shape[::-1])
        offset = rng.normal(0, 1, 2) * rng.uniform(radius, max(image.shape) / 2)
        offset[1] *= rng.random() < 0.75  # Objects that stand on the ground are often moved horizontally.
        target_center = source_center + offset.round()
        polygons = np.array([source_center + outline, target_center + outline @ linear_map.T]).round().astype(np.int32)
        if (polygons >= 0).all() and (polygons < image.shape[::-1]).all():
            source_mask, target_mask = (cv2.fillPoly(np.zeros_like(image), [polygon], 1) > 0 for polygon in polygons)
            if not (source_mask & target_mask).any():
                break
    transform = np.column_stack([linear_map, target_center - linear_map @ source_center])
    gain = rng.uniform(0.8, 1.2) if rng.random() < 0.25 else 1
    return paste_copy(image, source_mask, transform, gain, rng.uniform(0.3, 2))
