"""Edits that people make to a photo without forging it. Training applies them to both classes, and marks none.

Each edit maps a uint8 RGB image and its uint8 mask to the edited pair. Its random draws depend only on the image's
shape, so that a forgery and its source image get the same edit from the same seed.
"""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

from forgedeploy.data import overlays, polygons
from forgedeploy.data.augmentation import resize_image, sample_log_uniform
from forgedeploy.data.distortions import apply_jpeg_compression

ImageAndMask = tuple[np.ndarray, np.ndarray]
BenignEdit = Callable[[np.random.Generator, np.ndarray, np.ndarray], ImageAndMask]

_OCCLUDING_ALPHA = 200
"""A forged pixel under an overlay that is more opaque than this is no longer marked."""
_EDIT_COUNT_PROBABILITIES = 0.72, 0.23, 0.05
"""The probabilities of one, two and three edits."""


def _blend_images(foreground: np.ndarray, background: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return `foreground` over `background`, with the uint8 opacity `alpha`."""
    weight = alpha.astype(np.float32) / 255
    return cv2.blendLinear(np.ascontiguousarray(foreground), np.ascontiguousarray(background), weight, 1 - weight)


def _sample_background(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return a uniform RGB image of `shape` (height, width): white, black, grey, paper or any color."""
    colors = 255, 0, rng.integers(256), rng.normal(238, 7, 3).clip(0, 255), rng.integers(256, size=3)
    return np.full((*shape[:2], 3), colors[rng.choice(5, p=[0.4, 0.27, 0.11, 0.12, 0.1])], np.uint8)


def _rasterize_polygon(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the antialiased uint8 mask, of `shape` (height, width), of a `polygon` in normalized coordinates."""
    vertices = ((polygon * shape[1::-1] - 0.5) * 16).round().astype(np.int32)
    return cv2.fillPoly(np.zeros(shape[:2], np.uint8), [vertices], (255,), cv2.LINE_AA, 4)


def _add_overlay(
    draw: Callable[[overlays.Canvas], None], rng: np.random.Generator, image: np.ndarray, mask: np.ndarray
) -> ImageAndMask:
    """Composite what `draw` draws over `image`."""
    draw(canvas := overlays.Canvas(rng, image.shape))
    layer = canvas.to_array()
    return _blend_images(layer[..., :3], image, layer[..., 3]), mask * (layer[..., 3] <= _OCCLUDING_ALPHA)


def convert_to_monochrome(rng: np.random.Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Convert `image` to greyscale, or sometimes to a tint such as sepia."""
    tint = np.exp(rng.normal([0.08, 0, -0.15], 0.05)) if rng.random() < 0.12 else np.ones(3)
    return cv2.transform(image, np.outer(tint, [0.299, 0.587, 0.114])), mask


def blur_background(
    rng: np.random.Generator, image: np.ndarray, mask: np.ndarray, subjects: Sequence[np.ndarray] = ()
) -> ImageAndMask:
    """Blur `image` around a subject, as a portrait mode does. `subjects` are polygons of the image's objects."""
    size = float(np.sqrt(mask.size))
    if len(subjects) and rng.random() < 0.6:
        subject = max(subjects, key=cv2.contourArea)
    else:
        angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        ellipse = 0.5 + 0.5 * np.column_stack([np.cos(angles), np.sin(angles)])
        outline = ellipse if rng.random() < 0.6 else polygons.generate_polygon(rng)
        subject = rng.normal(0.5, 0.07, 2) + (outline - 0.5) * rng.uniform(0.35, 0.9, 2)
    feathering = size * sample_log_uniform(rng, 0.003, 0.04)
    focus = cv2.GaussianBlur(_rasterize_polygon(subject, mask.shape), (0, 0), feathering)
    blurred = cv2.GaussianBlur(image, (0, 0), size * sample_log_uniform(rng, 0.004, 0.018))
    return _blend_images(image, blurred, focus), mask


def rotate_image(rng: np.random.Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Rotate `image` by quarter turns, or straighten it by a few degrees with its corners cropped or filled."""
    if rng.random() < 0.55:
        rotation_count = int(rng.integers(1, 4))
        return np.rot90(image, rotation_count).copy(), np.rot90(mask, rotation_count).copy()
    (height, width), angle = mask.shape, rng.normal(0, 7)
    covering_scale = 1 + np.sin(np.radians(abs(angle))) * max(height / width, width / height)
    scale = covering_scale ** rng.choice([1, 1, 0, -1])
    transform = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, scale)
    fill = _sample_background(rng, (1, 1)).ravel().tolist()
    rotated = cv2.warpAffine(image, transform, (width, height), flags=cv2.INTER_CUBIC, borderValue=fill)
    return rotated, cv2.warpAffine(mask, transform, (width, height))


def crop_to_shape(rng: np.random.Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Crop `image` to an ellipse, a rounded rectangle, a polygon or a heart, on a uniform background."""
    angles = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    if (style := rng.random()) < 0.75:  # A superellipse: 1 is an ellipse, and a small exponent has round corners.
        points = np.column_stack([np.cos(angles), np.sin(angles)])
        points = np.sign(points) * np.abs(points) ** (1 if style < 0.45 else rng.uniform(0.08, 0.6))
    elif style < 0.92:
        angles = angles[:: rng.choice([8, 12, 16, 24])] + np.pi / 2 * rng.integers(2)
        points = np.column_stack([np.cos(angles), np.sin(angles)])
    else:
        points = np.column_stack([np.sin(angles) ** 3, np.cos(np.outer(angles, [1, 2, 3, 4])) @ [-13, 5, 2, 1]])
    outline = (points - points.min(0)) / np.ptp(points, axis=0)
    visible = _rasterize_polygon(0.5 + (outline - 0.5) * np.minimum(rng.uniform(0.85, 1.2, 2), 1), mask.shape)
    return _blend_images(image, _sample_background(rng, mask.shape), visible), mask * (visible > 127)


def add_margins(rng: np.random.Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Put `image` in a thin frame, a letterbox, or a page or screen that has content of its own."""
    shape = np.array(mask.shape)
    if (style := rng.choice(["frame", "letterbox", "page"], p=[0.35, 0.3, 0.35])) == "frame":
        margins = sample_log_uniform(rng, 0.004, 0.08) * (rng.random((2, 2)) if rng.random() < 0.6 else np.ones((2, 2)))
    elif style == "letterbox":
        margins = np.outer(rng.permutation([0, 1]), rng.uniform(0.03, 0.45) * np.ones(2))
    else:
        margins = rng.uniform(0, 0.55, (2, 2)) * (rng.random((2, 1)) < 0.85)
    padding = (margins * shape[:, None]).round().astype(int)
    padded_mask = np.pad(mask, padding)
    page = _sample_background(rng, padded_mask.shape)
    if style == "letterbox" and rng.random() < 0.2:  # Video apps fill the bars with a blurred enlargement.
        page = resize_image(resize_image(image, 6, 6), *padded_mask.shape)
    elif style != "frame" and rng.random() < 0.65:
        page = _add_overlay(overlays.draw_page_content, rng, page, padded_mask)[0]
    top, left = padding[:, 0]
    page[top : top + shape[0], left : left + shape[1]] = image
    return page, padded_mask


def recompress_image(rng: np.random.Generator, image: np.ndarray, mask: np.ndarray) -> ImageAndMask:
    """Save `image`, downscale it and save it again at a low JPEG quality, as a messenger does."""
    height, width = np.maximum(np.multiply(mask.shape, rng.uniform(0.65, 1)), 1).astype(int).tolist()
    image = resize_image(apply_jpeg_compression(image, int(rng.integers(75, 96))), height, width)
    return apply_jpeg_compression(image, int(rng.integers(50, 86))), resize_image(mask, height, width)


BENIGN_EDITS: dict[str, tuple[BenignEdit, float]] = {
    "portrait blur": (blur_background, 0.07),
    "greyscale": (convert_to_monochrome, 0.2),
    "rotation": (rotate_image, 0.13),
    "camera stamp": (partial(_add_overlay, overlays.draw_camera_stamp), 0.07),
    "watermark": (partial(_add_overlay, overlays.draw_watermark), 0.03),
    "caption": (partial(_add_overlay, overlays.draw_caption), 0.09),
    "markup": (partial(_add_overlay, overlays.draw_markup), 0.19),
    "shaped crop": (crop_to_shape, 0.05),
    "margins": (add_margins, 0.09),
    "recompression": (recompress_image, 0.08),
}
"""Each edit with the probability that it is drawn, in the order in which edits are applied."""


def apply_benign_edits(
    rng: np.random.Generator, image: np.ndarray, mask: np.ndarray, subjects: Sequence[np.ndarray] = ()
) -> ImageAndMask:
    """Return `image` and `mask` after one to three random edits. `subjects` are polygons of the image's objects."""
    edits, probabilities = zip(*BENIGN_EDITS.values(), strict=True)
    edit_count = 1 + rng.choice(len(_EDIT_COUNT_PROBABILITIES), p=_EDIT_COUNT_PROBABILITIES)
    for index in sorted(rng.choice(len(edits), edit_count, replace=False, p=probabilities)):
        edit = partial(blur_background, subjects=subjects) if edits[index] is blur_background else edits[index]
        image, mask = edit(rng, image, mask)
    return image, mask
