"""The result of `locate` for one image."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np

from forgedeploy.errors import UsageError
from forgedeploy.images.resize import resize_to_original
from forgedeploy.metadata import ModelMetadata
from forgedeploy.runtime.outputs import PROBABILITY, SCORE, Outputs

MAX_REGIONS = 100
_MAX_MEASUREMENT_PIXELS = 1 << 20


class Region(NamedTuple):
    """A connected component of the mask: its bounding box and its area in pixels."""

    x: int
    y: int
    width: int
    height: int
    pixels: int


@dataclass(frozen=True, eq=False)
class Result:
    """The prediction for one image. Full-size arrays are computed lazily, so reading only `score` is cheap."""

    height: int
    width: int
    card: ModelMetadata = field(repr=False)
    score: float
    _raw: np.ndarray | None = field(repr=False)

    @property
    def raw(self) -> np.ndarray:
        """The network's output probabilities, before resizing to the image size."""
        if self._raw is None:
            raise UsageError("This result has no map, because it was computed with score_only=True. Omit that option.")
        return self._raw

    @cached_property
    def probability(self) -> np.ndarray:
        """The float32 probability map [height, width], aligned with the image after EXIF orientation."""
        return resize_to_original(self.raw, self.height, self.width)

    @cached_property
    def mask(self) -> np.ndarray:
        """The boolean mask [height, width] of the pixels whose probability exceeds `card.threshold`."""
        return self.probability > self.card.threshold

    @property
    def forged(self) -> bool | None:
        """Whether the image is flagged, or None without a calibrated threshold (see `card.verdict.reason`)."""
        return self.card.verdict.classify(self.score)

    @property
    def display_mask(self) -> np.ndarray | None:
        """The mask, or None if `forged` is False, because most images have a few false-positive pixels."""
        return None if self.forged is False else self.mask

    @cached_property
    def _measurement_mask(self) -> np.ndarray:
        """The mask, reduced to about one megapixel for larger images, which still exceeds the network's resolution."""
        stride = math.ceil(math.sqrt(self.height * self.width / _MAX_MEASUREMENT_PIXELS))
        if stride == 1 or self.raw.shape == (self.height, self.width):
            return self.mask
        return resize_to_original(self.raw, -(-self.height // stride), -(-self.width // stride)) > self.card.threshold

    @cached_property
    def regions(self) -> list[Region]:
        """The `MAX_REGIONS` largest connected components of the mask, largest first."""
        mask = self._measurement_mask.view(np.uint8)
        left, top, width, height = cv2.boundingRect(mask)
        if not width:
            return []
        stats = cv2.connectedComponentsWithStats(mask[top : top + height, left : left + width])[2][1:]
        stats = stats[np.argsort(-stats[:, 4], kind="stable")[:MAX_REGIONS]].astype(np.int64)
        image_size, mask_size = np.array([self.width, self.height]), np.array(mask.shape[::-1])
        corners = stats[:, :2] + (left, top)
        starts, ends = corners * image_size // mask_size, -(-(corners + stats[:, 2:4]) * image_size // mask_size)
        areas = stats[:, 4] * image_size.prod() // mask_size.prod()
        return [Region(*row) for row in np.column_stack([starts, ends - starts, areas]).tolist()]

    def summarize(self) -> dict[str, Any]:
        """Return the JSON fields that are common to `results.jsonl` and the server's responses."""
        return {
            "score": self.score,
            "forged": self.forged,
            "threshold": self.card.verdict.threshold,
            "verdict": str(self.card.verdict),
            "width": self.width,
            "height": self.height,
            "marked_share": np.count_nonzero(self._measurement_mask) / self._measurement_mask.size,
            "regions": [region._asdict() for region in self.regions],
        }


def create_result(outputs: Outputs, height: int, width: int, metadata: ModelMetadata) -> Result:
    """Return the result for an image of `height` × `width` pixels, from its `outputs`, which have one row."""
    raw = outputs[PROBABILITY][0] if PROBABILITY in outputs else None
    return Result(height, width, metadata, float(outputs[SCORE][0]), raw)
