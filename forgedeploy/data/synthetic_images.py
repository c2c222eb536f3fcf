"""Procedurally generated images, for golden samples and for checks that run without a dataset."""

import cv2
import numpy as np

from forgedeploy.data.forgery_synthesis import Forgery, SourceImage, synthesize_forgery


def generate_image(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Return a uint8 [height, width, 3] landscape with a sky, a random color cast and simulated sensor noise."""

    def generate_smooth_noise(grid_size: int) -> np.ndarray:
        coarse_noise = rng.standard_normal((grid_size, grid_size), np.float32)
        return cv2.resize(coarse_noise, (width, height), interpolation=cv2.INTER_CUBIC)

    def sample_color(low: tuple[int, ...], high: tuple[int, ...]) -> np.ndarray:
        return rng.uniform(low, high)[:, None, None]  # Channels first, because NumPy is slow on a short last axis.

    y = np.linspace(0, 1, height, dtype=np.float32)[:, None]
    image = sample_color((60, 110, 170), (170, 190, 240)) + 60 * y + 10 * generate_smooth_noise(5)
    for horizon in np.sort(rng.uniform(0.25, 0.85, 3)):
        ridge = horizon + 0.07 * generate_smooth_noise(6)[:1] + 0.01 * generate_smooth_noise(24)[:1]
        alpha = np.clip((y - ridge) * height / 4, 0, 1)
        terrain = (
            sample_color((40, 60, 20), (170, 170, 110)) + 9 * generate_smooth_noise(8) + 4 * generate_smooth_noise(32)
        )
        image += alpha * (terrain - image)
    image += (rng.standard_normal((height, width, 3), np.float32) * rng.uniform(1, 7)).transpose(2, 0, 1)
    return cv2.merge(list(image.clip(0, 255).astype(np.uint8)))


def generate_forged_image(seed: int, size: int) -> Forgery:
    """Return a splice of two synthetic `size` x `size` images, determined by `seed`."""
    rng = np.random.default_rng(seed)
    return synthesize_forgery(
        rng, SourceImage(generate_image(rng, size, size)), SourceImage(generate_image(rng, size, size), ()), "splice"
    )
