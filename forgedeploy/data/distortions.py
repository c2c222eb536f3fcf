"""The eight distortions in table 5 of the DFST-UNet paper, plus the JPEG quality that messaging apps use."""

from collections.abc import Callable

import cv2
import numpy as np

from forgedeploy.images import render

Distortion = Callable[[np.ndarray, int], np.ndarray]
"""A function that maps a uint8 RGB image and a random seed to the distorted image."""


def apply_jpeg_compression(image: np.ndarray, quality: int) -> np.ndarray:
    """Return `image` after a JPEG encode and decode at `quality`."""
    encoded = np.frombuffer(render.encode_jpeg(image, quality), np.uint8)
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


def _rescale(image: np.ndarray, scale: float) -> np.ndarray:
    height, width = (max(1, round(length * scale)) for length in image.shape[:2])
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def _add_gaussian_noise(image: np.ndarray, sigma: float, seed: int) -> np.ndarray:
    noisy = np.random.default_rng(seed).standard_normal(image.shape, np.float32)
    noisy *= sigma
    noisy += image
    return noisy.round(out=noisy).clip(0, 255, out=noisy).astype(np.uint8)


DISTORTIONS: dict[str, Distortion] = {
    "resize 0.78": lambda image, _: _rescale(image, 0.78),
    "resize 0.25": lambda image, _: _rescale(image, 0.25),
    "blur 3": lambda image, _: cv2.GaussianBlur(image, (3, 3), 0),
    "blur 15": lambda image, _: cv2.GaussianBlur(image, (15, 15), 0),
    "noise 3": lambda image, seed: _add_gaussian_noise(image, 3, seed),
    "noise 15": lambda image, seed: _add_gaussian_noise(image, 15, seed),
    "jpeg 100": lambda image, _: apply_jpeg_compression(image, 100),
    "jpeg 70": lambda image, _: apply_jpeg_compression(image, 70),
    "jpeg 50": lambda image, _: apply_jpeg_compression(image, 50),
}
