"""Augmentations for both forged and authentic images: photometric changes, tiling, rescaling and recompression."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from forgedeploy.data.distortions import apply_jpeg_compression


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize `image` with area interpolation if both dimensions shrink, and with bicubic interpolation otherwise."""
    interpolation = cv2.INTER_AREA if height < image.shape[0] and width < image.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(image, (max(1, width), max(1, height)), interpolation=interpolation)


def apply_photometric_augmentation(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Return `image` with random changes to color, sharpness, noise and JPEG quality that simulate another camera."""
    if rng.random() < 0.6:
        saturation = rng.uniform(0.6, 1.45)
        color_matrix = (saturation * np.eye(3) + (1 - saturation) / 3) * np.exp(rng.normal(0, 0.04, (3, 1)))
        tone_curve = np.linspace(0, 1, 256) ** sample_log_uniform(rng, 0.75, 1.45)
        tone_curve = 0.5 + (tone_curve - 0.5) * rng.uniform(0.85, 1.25)
        image = cv2.LUT(cv2.transform(image, color_matrix), (255 * tone_curve).clip(0, 255).round().astype(np.uint8))
    if (filter_selector := rng.random()) < 0.5:
        amount = rng.uniform(0.2, 1.4)
        image = cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 1.1)), -amount, 0)
    elif filter_selector < 0.57:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 0.9))
    if rng.random() < 0.2:
        noise = rng.standard_normal((*image.shape[:2], rng.choice([1, 3])), np.float32) * sample_log_uniform(rng, 1, 5)
        image = (image + noise).clip(0, 255).round().astype(np.uint8)
    return apply_jpeg_compression(image, int(rng.integers(70, 96))) if rng.random() < 0.4 else image


def make_tiled_pattern(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Return a texture of the shape of `image`, made by mirror-tiling and rotating a high-detail crop of it.

    Splice boundaries are hard to detect in such a repeating texture.
    """
    height, width = image.shape[:2]
    scale, crop_size = rng.uniform(0.55, 1), max(1, round(min(height, width) * rng.uniform(0.3, 0.8)))
    offsets = rng.integers(np.subtract((height, width), crop_size - 1), size=(4, 2))
    crops = [image[top : top + crop_size, left : left + crop_size] for top, left in offsets]
    tile = max(crops, key=lambda crop: cv2.norm(cv2.Laplacian(crop, cv2.CV_16S), cv2.NORM_L1))
    tile = resize_image(tile, *[round(crop_size * scale)] * 2)[
        ..., rng.permutation(3) if rng.random() < 0.5 else slice(None)
    ]
    padding = math.ceil(math.hypot(height, width)) + 4
    texture = np.pad(tile, [(0, padding), (0, padding), (0, 0)], "reflect")
    center = padding / 2 + rng.uniform(0, len(tile), 2)
    transform = cv2.getRotationMatrix2D(tuple(center), rng.uniform(0, 360), 1)
    transform[:, 2] += (width / 2, height / 2) - center
    return cv2.warpAffine(texture, transform, (width, height), flags=cv2.INTER_CUBIC)


class RecompressionParams(NamedTuple):
    """A scale factor and a JPEG quality. They are sampled independently of the image, so they cannot leak its label."""

    scale: float
    quality: int

    @classmethod
    def sample(cls, rng: np.random.Generator) -> "RecompressionParams":
        return cls(rng.uniform(0.7, 1) if rng.random() < 0.2 else 1.0, int(rng.integers(65, 99)))

    def rescale(self, image: np.ndarray) -> np.ndarray:
        """Return `image` resized by `scale`."""
        height, width = (round(length * self.scale) for length in image.shape[:2])
        return image if self.scale == 1 else resize_image(image, height, width)


def add_rounding_noise(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Return the uint8 `image` with noise of up to about one level, by which two decodings of one JPEG differ."""
    noise = rng.standard_normal(image.shape, np.float32) * np.float32(rng.uniform(0.3, 1.2))
    return np.asarray(cv2.add(image, noise, dtype=cv2.CV_8U))
