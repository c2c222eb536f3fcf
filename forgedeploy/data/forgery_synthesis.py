"""Synthesis of splice, copy-move and inpainting forgeries with exact masks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from forgedeploy.data import polygons
from forgedeploy.data.augmentation import resize_image, sample_log_uniform

Kind = Literal["splice", "copy-move", "inpaint"]
KINDS: dict[Kind, float] = {"splice": 0.56, "copy-move": 0.4, "inpaint": 0.04}
"""The sampling probability of each forgery type."""
MIN_IMAGE_SIZE = 32

_OBJECT_PROBABILITY: dict[Kind, float] = {"splice": 0.72, "copy-move": 0.25, "inpaint": 0.5}
"""The probability that the patch follows an object's contour instead of a random polygon."""
_SIMPLIFY_PROBABILITY = 0.1
"""The probability that an object's contour is simplified, so that the patch includes some background."""
_COLOR_MATCH_PROBABILITY: dict[Kind, float] = {"splice": 0.4, "copy-move": 0.7, "inpaint": 0}
"""The probability that the patch is pasted at the best color match among several candidate positions."""
_LARGE_PATCH_PROBABILITY = 0.5
"""The probability that the random polygon of a splice covers a large fraction of the image."""
_POSITION_BETA_PARAMS = 2.2, 2.2
"""The beta distribution of the paste position. Real edits are more frequent at the center than at the border."""
_FORGED_FRACTION_RANGE = 0.004, 0.6
_MAX_ATTEMPTS = 8


class SourceImage(NamedTuple):
    """A uint8 [height, width, 3] input image for forgery synthesis."""

    image: np.ndarray
    objects: Sequence[np.ndarray] | None = None
    """The polygons of the objects in `image`. If None, GrabCut segments an object on demand."""


class Forgery(NamedTuple):
    """A forged uint8 [height, width, 3] image, its bool [height, width] mask and its forgery type."""

    image: np.ndarray
    mask: np.ndarray
    kind: Kind


class _SourcePatch(NamedTuple):
    """A polygonal region of a source image, and the scale factor at which it is pasted."""

    vertices: np.ndarray
    """The (x, y) pixel coordinates in the source image."""
    scale: float
    is_object: bool


def synthesize_forgery(
    rng: np.random.Generator, target: SourceImage, donor: SourceImage, kind: Kind | None = None
) -> Forgery:
    """Return a forged copy of `target` in which no pixel outside the mask changes.

    A splice copies its patch from `donor`. If `kind` is None, it is sampled from `KINDS`.
    """
    kind = kind or list(KINDS)[rng.choice(len(KINDS), p=list(KINDS.values()))]
    source = donor if kind == "splice" else target
    for attempt in range(_MAX_ATTEMPTS):
        object_patch = (
            _sample_object_patch(rng, source, target.image)
            if not attempt and rng.random() < _OBJECT_PROBABILITY[kind]
            else None
        )
        patch = object_patch or _sample_polygon_patch(rng, source.image, target.image, kind)
        is_inpainting = kind == "inpaint"
        transform = np.eye(2, 3) if is_inpainting else _select_transform(rng, patch, source.image, target.image, kind)
        box, alpha = _compute_alpha_matte(rng, patch, transform, target.image)
        if _FORGED_FRACTION_RANGE[0] < np.count_nonzero(alpha) / target.image[..., 0].size < _FORGED_FRACTION_RANGE[1]:
            break
    image, mask = target.image.copy(), np.zeros(target.image.shape[:2], bool)
    mask[box] = alpha > 0
    foreground = (
        _apply_inpainting(image, mask)[box] if is_inpainting else _warp_patch(source.image, patch, transform, box)
    )
    if kind == "splice" and rng.random() < 0.4:
        color_shift = np.subtract(cv2.mean(image[box]), cv2.mean(foreground)) * rng.uniform(0.1, 0.5)
        foreground = cv2.add(foreground, color_shift)
    image[box] = cv2.blendLinear(foreground, image[box], alpha, 1 - alpha)
    return Forgery(image, mask, kind)


def _get_image_size(image: np.ndarray) -> np.ndarray:
    """Return the (width, height) of `image` as floats."""
    return np.array(image.shape[1::-1], float)


def _sample_object_patch(rng: np.random.Generator, source: SourceImage, target: np.ndarray) -> _SourcePatch | None:
    """Return a random object of `source`, scaled for `target`, or None if `source` has no object."""
    if not (objects := polygons.segment_with_grabcut(rng, source.image) if source.objects is None else source.objects):
        return None
    sampling_weights = np.array([polygons.get_sampling_weight(candidate) for candidate in objects])
    polygon = objects[rng.choice(len(objects), p=sampling_weights / sampling_weights.sum())]
    if is_simplified := rng.random() < _SIMPLIFY_PROBABILITY:
        polygon = polygons.simplify_polygon(rng, polygon)
    vertices = (polygon * _get_image_size(source.image) - 0.5).astype(np.float32)
    area_fraction = cv2.contourArea(vertices) / _get_image_size(target).prod()
    scale = min(
        (sample_log_uniform(rng, 0.015, 0.28) / area_fraction) ** 0.5,
        max(1.6 if is_simplified else 1.15, (0.015 / area_fraction) ** 0.5),
    )
    if 0.012 < area_fraction < 0.25 and rng.random() < 0.35:
        scale = 1.0
    # An object that touches two opposite borders of the source, such as the sky, must also span the target.
    min_scales = (
        polygons.find_border_contacts(polygon).all(0) * 1.03 * _get_image_size(target) / np.ptp(vertices, axis=0)
    )
    return _SourcePatch(vertices, max(scale, *min_scales), True)


def _sample_polygon_patch(rng: np.random.Generator, source: np.ndarray, target: np.ndarray, kind: Kind) -> _SourcePatch:
    """Return a random polygon at a random position in `source`, scaled for `target`."""
    is_large = kind == "splice" and rng.random() < _LARGE_PATCH_PROBABILITY
    area = sample_log_uniform(rng, *((0.25, 0.8) if is_large else (0.02, 0.1) if kind == "inpaint" else (0.03, 0.25)))
    aspect_factor = sample_log_uniform(rng, 0.7, 1.4)
    extent = np.minimum(area**0.5 * np.array([aspect_factor, 1 / aspect_factor]), 1) * _get_image_size(target)
    scale = 1.0 if kind == "inpaint" or rng.random() < 0.55 else sample_log_uniform(rng, 0.6, 1.5)
    scale = max(scale, *extent / _get_image_size(source))
    offset = rng.random(2) * (_get_image_size(source) - extent / scale)
    return _SourcePatch(
        (offset + polygons.generate_polygon(rng) * extent / scale - 0.5).astype(np.float32), scale, False
    )


def _select_transform(
    rng: np.random.Generator, patch: _SourcePatch, source: np.ndarray, target: np.ndarray, kind: Kind
) -> np.ndarray:
    """Sample candidate transforms and return the one with the least color difference along the boundary of `patch`."""

    def get_colors(image: np.ndarray, points: np.ndarray) -> np.ndarray:
        x, y = points.clip(0, _get_image_size(image) - 1).astype(int).T
        return image[y, x].astype(np.float32)

    def compute_color_difference(transform: np.ndarray) -> float:
        return np.abs(
            get_colors(source, boundary) - get_colors(target, boundary @ transform[:, :2].T + transform[:, 2])
        ).mean()

    boundary, candidate_count = (
        polygons.sample_boundary_points(patch.vertices, 32),
        5 if rng.random() < _COLOR_MATCH_PROBABILITY[kind] else 1,
    )
    return min(
        (_sample_transform(rng, patch, source, target, kind == "copy-move") for _ in range(candidate_count)),
        key=compute_color_difference,
    )


def _sample_transform(
    rng: np.random.Generator, patch: _SourcePatch, source: np.ndarray, target: np.ndarray, avoid_overlap: bool
) -> np.ndarray:
    """Return a random [2, 3] affine transform from `source` to `target` coordinates.

    An object that is truncated by a border of `source` is aligned with a border of `target`.
    """
    border_contacts = polygons.find_border_contacts((patch.vertices + 0.5) / _get_image_size(source)) & patch.is_object
    angle = rng.normal(0, 15) if rng.random() < 0.15 and not border_contacts.any() else 0
    transform = cv2.getRotationMatrix2D((0, 0), angle, patch.scale)
    if rng.random() < 0.3:
        transform[:, 0], border_contacts[:, 0] = -transform[:, 0], border_contacts[::-1, 0].copy()
    transformed_vertices = patch.vertices @ transform[:, :2].T
    min_corner, extent = transformed_vertices.min(0), np.ptp(transformed_vertices, axis=0)
    max_overflow = extent * (0.3 if extent.prod() > 0.25 * _get_image_size(target).prod() else 0.1)
    for _ in range(_MAX_ATTEMPTS):
        position = (
            rng.beta(*_POSITION_BETA_PARAMS, 2) * (_get_image_size(target) - extent + 2 * max_overflow) - max_overflow
        )
        position = np.where(
            border_contacts[0], -3, np.where(border_contacts[1], _get_image_size(target) - extent + 2, position)
        )
        if not avoid_overlap or (np.abs(position - patch.vertices.min(0)) > 0.4 * extent).any():
            break
    transform[:, 2] = (position - min_corner).round()  # An integer translation does not resample the pixels.
    return transform


def _compute_alpha_matte(
    rng: np.random.Generator, patch: _SourcePatch, transform: np.ndarray, target: np.ndarray
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return the bounding box of the transformed `patch` in `target`, and the float32 alpha matte of that box.

    The matte of an object is slightly eroded to exclude its original background, as in a careful manual edit.
    """
    vertices = patch.vertices @ transform[:, :2].T + transform[:, 2]
    feather_width = sample_log_uniform(rng, 2, 6) if rng.random() < 0.08 else sample_log_uniform(rng, 0.6, 1.7)
    contour_error = max(1.0, _get_image_size(target).max() / 400) * max(0.6, patch.scale)
    erosion = rng.uniform(0, 1.6) * contour_error if patch.is_object else 0.0
    sigma = max(feather_width / 2, abs(erosion), 0.8 * contour_error if patch.is_object else 0.5)
    margin = round(3 * sigma) + 2
    start = np.clip(vertices.min(0).astype(int) - margin, 0, _get_image_size(target) - 1).astype(int)
    end = np.clip(vertices.max(0).astype(int) + margin, start + 1, _get_image_size(target)).astype(int)
    polygon_mask = np.zeros((end - start)[::-1], np.uint8)
    cv2.fillPoly(polygon_mask, [((vertices - start) * 16).round().astype(np.int32)], (255,), cv2.LINE_AA, 4)
    blurred_mask = cv2.GaussianBlur(polygon_mask.astype(np.float32) / 255, (0, 0), sigma)
    # Near the edge, this approximates the signed distance to the edge in pixels.
    signed_distance = (blurred_mask - 0.5) * sigma * np.sqrt(2 * np.pi, dtype=np.float32)
    erosion = min(erosion, 1.2 * sigma - feather_width / 2)  # Keep the interior opaque.
    alpha = np.clip((signed_distance - erosion) / feather_width + 0.5, 0, 1).astype(np.float32)
    alpha[(alpha < 0.1) | (blurred_mask < 0.05)] = 0
    return (slice(start[1], end[1]), slice(start[0], end[0])), alpha


def _warp_patch(source: np.ndarray, patch: _SourcePatch, transform: np.ndarray, box: tuple[slice, slice]) -> np.ndarray:
    """Warp `source` by `transform` and return the pixels inside `box`."""
    transform = transform - [[0, 0, box[1].start], [0, 0, box[0].start]]
    if patch.scale < 0.8:  # Downsample first, because warpAffine has no anti-aliasing.
        downsampled = resize_image(source, *(round(length * patch.scale) for length in source.shape[:2]))
        stride = _get_image_size(source) / _get_image_size(downsampled)
        transform, source = (
            transform @ np.vstack([np.column_stack([np.diag(stride), (stride - 1) / 2]), [0, 0, 1]]),
            downsampled,
        )
    size = box[1].stop - box[1].start, box[0].stop - box[0].start
    return cv2.warpAffine(source, transform, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def _apply_inpainting(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `image` with `mask` inpainted at a reduced resolution, because the cost grows with the masked area."""
    height, width = mask.shape
    scale = min(1.0, 192 / max(height, width))
    scaled_height, scaled_width = round(height * scale), round(width * scale)
    scaled_mask = cv2.dilate(
        resize_image(mask.view(np.uint8) * np.uint8(255), scaled_height, scaled_width), np.ones((3, 3), np.uint8)
    )
    return resize_image(
        cv2.inpaint(resize_image(image, scaled_height, scaled_width), scaled_mask, 3, cv2.INPAINT_TELEA), height, width
    )
