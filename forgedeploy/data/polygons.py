"""Polygons that bound forged regions.

A polygon is a float32 [vertex_count, 2] array of (x, y) coordinates, normalized by the image's width and height.
"""

import cv2
import numpy as np

from forgedeploy.images.resize import make_thumbnail

_GRABCUT_SIZE = 96
_MIN_AREA, _MAX_AREA = 0.005, 0.7
_BORDER_MARGIN = 0.012


def generate_polygon(rng: np.random.Generator) -> np.ndarray:
    """Return a random polygon that spans the unit square: an irregular shape, or that of a selection tool."""
    shape_type = rng.choice(["blob", "polygon", "box", "ellipse", "triangle"], p=[0.36, 0.15, 0.25, 0.14, 0.1])
    angles = np.linspace(0, 2 * np.pi, 4 if shape_type == "box" else 96, endpoint=False) + np.pi / 4
    radii = np.ones_like(angles)
    if shape_type == "blob":
        for harmonic in range(2, 16):
            radii *= np.exp(rng.normal(0, 0.35 / harmonic) * np.cos(harmonic * angles + rng.uniform(0, 2 * np.pi)))
    elif shape_type in ("polygon", "triangle"):
        vertex_count = 3 if shape_type == "triangle" else rng.integers(5, 11)
        angles = (
            np.arange(vertex_count) + rng.uniform(-0.2, 0.2, vertex_count)
        ) * 2 * np.pi / vertex_count + rng.uniform(0, 2 * np.pi)
        radii = rng.uniform(0.6, 1, vertex_count)
    vertices = np.stack([radii * np.cos(angles), radii * np.sin(angles)], 1)
    return np.asarray((vertices - vertices.min(0)) / np.ptp(vertices, axis=0), np.float32)


def sample_boundary_points(vertices: np.ndarray, count: int) -> np.ndarray:
    """Return [count, 2] points on the closed path through `vertices`, evenly spaced by vertex index."""
    closed_path, positions = np.vstack([vertices, vertices[:1]]), np.linspace(0, len(vertices), count, endpoint=False)
    return np.column_stack([np.interp(positions, np.arange(len(closed_path)), axis) for axis in closed_path.T])


def simplify_polygon(rng: np.random.Generator, polygon: np.ndarray) -> np.ndarray:
    """Return an enlarged approximation of `polygon` with few vertices, or `polygon` if that would be too small."""
    vertices = cv2.approxPolyDP(polygon, rng.uniform(0.01, 0.05) * np.ptp(polygon, axis=0).min(), True)[:, 0]
    center = vertices.mean(0)
    enlarged = (center + (vertices - center) * rng.uniform(1.05, 1.3, (len(vertices), 1))).clip(0, 1).astype(np.float32)
    return enlarged if cv2.contourArea(enlarged) > _MIN_AREA else polygon


def find_border_contacts(polygon: np.ndarray) -> np.ndarray:
    """Return which image borders `polygon` touches, as the bool array [[left, top], [right, bottom]]."""
    return np.stack([polygon.min(0) < _BORDER_MARGIN, polygon.max(0) > 1 - _BORDER_MARGIN])


def get_sampling_weight(polygon: np.ndarray) -> float:
    """Return the relative probability of selecting `polygon` for a forgery.

    The weight favors foreground objects: it rises with area and contour complexity, and falls with border contacts.
    """
    area = cv2.contourArea(polygon)
    complexity = cv2.arcLength(cv2.approxPolyDP(polygon, 0.005, True), True) ** 2 / (16 * area)
    return float(min(area, 0.06) ** 0.5 * min(complexity, 1.8) * 0.4 ** find_border_contacts(polygon).sum())


def trace_largest_contour(mask: np.ndarray) -> list[np.ndarray]:
    """Return a list with the polygon of the largest connected component of the bool `mask`.

    The list is empty unless the normalized area is between `_MIN_AREA` and `_MAX_AREA`.
    """
    contours = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    largest = sorted(contours, key=cv2.contourArea)[-1:]
    polygons = [np.asarray((contour[:, 0] + 0.5) / mask.shape[::-1], np.float32) for contour in largest]
    return [polygon for polygon in polygons if _MIN_AREA < cv2.contourArea(polygon) < _MAX_AREA]


def segment_with_grabcut(rng: np.random.Generator, image: np.ndarray) -> list[np.ndarray]:
    """Segment a random box of `image` by color, without a neural network, and return at most one polygon."""
    thumbnail = make_thumbnail(image, _GRABCUT_SIZE)
    if min(thumbnail.shape[:2]) < 16:
        return []
    extent = (rng.uniform(0.35, 0.85, 2) * thumbnail.shape[1::-1]).astype(int)
    offset = rng.integers(thumbnail.shape[1::-1] - extent)
    labels, models = np.zeros(thumbnail.shape[:2], np.uint8), np.zeros((2, 1, 65))
    cv2.setRNGSeed(int(rng.integers(2**31)))  # OpenCV's random number generator is thread-local.
    cv2.grabCut(thumbnail, labels, (*offset.tolist(), *extent.tolist()), models[0], models[1], 1, cv2.GC_INIT_WITH_RECT)
    upsampled_mask = cv2.resize((labels & 1).astype(np.float32), None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)
    return trace_largest_contour(upsampled_mask > 0.5)
