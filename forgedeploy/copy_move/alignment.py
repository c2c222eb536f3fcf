"""Refine an affine transform between two regions of one image to subpixel accuracy."""

import cv2
import numpy as np

from forgedeploy.copy_move.geometry import apply_transform, is_plausible_transform, sample_image

_ITERATION_COUNT = 4
_MAX_POINT_COUNT = 1200


class RegionAligner:
    """This class runs Lucas-Kanade iterations on a band-passed copy of an image."""

    def __init__(self, image: np.ndarray) -> None:
        self.band = cv2.GaussianBlur(image, (5, 5), 0.9) - cv2.GaussianBlur(image, (13, 13), 2.5)
        gradients = [cv2.Sobel(self.band, -1, dx, 1 - dx, ksize=1, scale=0.5) for dx in (1, 0)]
        self._band_and_gradients = cv2.merge([self.band, *gradients])

    def refine_transform(self, transform: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, float]:
        """Return `transform` fitted to the intensities at the source `points`, and the correlation that it reaches.

        The correlation is 0 if the fit diverges.
        """
        points = points[:: 1 + len(points) // _MAX_POINT_COUNT]
        source = sample_image(self.band, points[None])[0]
        center = points.mean()
        design = np.stack([(points - center).real, (points - center).imag, np.ones(len(points))])
        weights, correlation = np.ones(len(points)), 0.0
        for _ in range(_ITERATION_COUNT):
            target, dx, dy = sample_image(self._band_and_gradients, apply_transform(transform, points)[None])[0].T
            weighted_source = weights * source
            source_energy, target_energy = weighted_source @ source + 1e-6, (weights * target) @ target + 1e-6
            correlation = weighted_source @ target / np.sqrt(source_energy * target_energy)
            residuals = source * np.sqrt(target_energy / source_energy) - target
            # Cauchy weights discount the points that lie outside the copy.
            weights = 1 / (1 + (residuals / (2 * np.abs(residuals).mean() + 1e-3)) ** 2)
            jacobian = np.concatenate([design * dx, design * dy])
            weighted_jacobian = jacobian * weights
            hessian = weighted_jacobian @ jacobian.T + 1e-3 * np.eye(6)
            step = np.linalg.solve(hessian, weighted_jacobian @ residuals).reshape(2, 3)
            step[:, 2] -= step[:, :2] @ [center.real, center.imag]
            transform = transform + step
        return transform, float(correlation) if is_plausible_transform(transform) else 0.0
