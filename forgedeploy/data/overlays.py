"""Random RGBA overlays of the kinds that people and camera apps draw on a photo: markup, captions and stamps."""

import itertools
import string
from collections.abc import Callable
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from forgedeploy.data.augmentation import sample_log_uniform

Color = tuple[int, int, int]

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
_RED, _ORANGE, _YELLOW = (240, 20, 20), (255, 140, 10), (255, 230, 0)
_PEN_COLORS = (*[_RED] * 5, _ORANGE, _YELLOW, (20, 210, 50), (10, 110, 255), (230, 0, 220), (0, 230, 240), WHITE, BLACK)
_FONT_NAMES = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSansMono-Bold"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "STIXGeneral", "STIXGeneralBolIta", "cmss10"),
)
_SUPERSAMPLING_MAX_SIZE = 700
"""Pillow draws shapes without antialiasing, so a smaller overlay than this is drawn at twice its size."""


@cache
def _load_font(name: str, size: int) -> ImageFont.FreeTypeFont:
    """Return the font `name`, which ships with Matplotlib, at `size` pixels."""
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


class Canvas:
    """A transparent layer for an image of `shape` (height, width), with random drawing primitives."""

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        self.rng = rng
        self._supersampling = 2 if max(shape[:2]) < _SUPERSAMPLING_MAX_SIZE else 1
        self.size = np.array([shape[1], shape[0]]) * self._supersampling
        self.unit = float(np.sqrt(self.size.prod()))
        """The geometric mean of the width and the height. Lengths are drawn as fractions of it."""
        self._layer = Image.new("RGBA", tuple(self.size.tolist()))
        self.draw = ImageDraw.Draw(self._layer)
        self._font_name = _FONT_NAMES[rng.integers(len(_FONT_NAMES))]

    def to_array(self) -> np.ndarray:
        """Return the layer as uint8 RGBA [height, width, 4], at the image's size."""
        return np.asarray(self._layer.reduce(self._supersampling))

    def sample_color(self, *colors: Color) -> Color:
        """Return a variation of one of `colors`, or sometimes any color."""
        color = np.add(colors[self.rng.integers(len(colors))], self.rng.normal(0, 12, 3) * self.rng.integers(2))
        red, green, blue = (self.rng.integers(256, size=3) if self.rng.random() < 0.12 else color).clip(0, 255)
        return int(red), int(green), int(blue)

    def sample_point(self) -> np.ndarray:
        """Return an (x, y) position, more often near the center."""
        return self.rng.beta(2, 2, 2) * self.size

    def sample_length(self, minimum: float, maximum: float) -> int:
        """Return a length in pixels, log-uniform between the fractions `minimum` and `maximum` of `unit`."""
        return max(1, round(sample_log_uniform(self.rng, minimum, maximum) * self.unit))

    def sample_text(self, max_word_count: int) -> str:
        """Return up to `max_word_count` random words, or a timestamp."""
        rng = self.rng
        if rng.random() < 0.25:
            return "{:02}{s}{:02}{s}20{:02} {:02}:{:02}".format(*rng.integers(1, 32, 5), s=rng.choice(list("/-. ")))
        alphabet = list((string.ascii_lowercase + "aeiou" * 2, string.ascii_uppercase, string.digits)[rng.integers(3)])
        lengths = rng.integers(2, 9, rng.integers(1, max_word_count + 1))
        return " ".join("".join(rng.choice(alphabet, length)) for length in lengths)

    def draw_text(
        self,
        position: np.ndarray,
        text: str,
        size: int,
        color: tuple[int, ...],
        anchor: str = "mm",
        outline: Color | None = None,
        background: tuple[int, ...] | None = None,
    ) -> None:
        """Draw `text`, `size` pixels high, with Pillow's `anchor` at `position`, optionally outlined or on a box."""
        font, point = _load_font(self._font_name, size), tuple(position.tolist())
        if background:
            box = np.add(self.draw.textbbox(point, text, font, anchor), np.array([-1, -1, 1, 1]) * size * 0.35)
            self.draw.rounded_rectangle(box.tolist(), size * float(self.rng.choice([0, 0.3, 0.6])), background)
        stroke_width = max(1, size // 14) if outline else 0
        self.draw.text(point, text, color, font, anchor, stroke_width=stroke_width, stroke_fill=outline)

    def draw_stroke(self, points: np.ndarray, color: tuple[int, ...], width: int) -> None:
        """Draw a polyline through `points` [count, 2], `width` pixels wide, with round caps."""
        self.draw.line(points.ravel().tolist(), color, width, "curve")
        for point in points[[0, -1]]:
            self.draw.circle(point.tolist(), (width - 1) / 2, color)


def _sample_smooth_noise(rng: np.random.Generator, count: int, dimensions: int) -> np.ndarray:
    """Return [count, dimensions] low-frequency noise of about unit amplitude, as of an unsteady hand."""
    phases = np.linspace(0, 1, count)[:, None, None] * rng.uniform(2, 18, (dimensions, 3))
    return np.sin(phases + rng.uniform(0, 2 * np.pi, (dimensions, 3))).mean(2)


def _make_rotation(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def _draw_ellipse(canvas: Canvas, color: tuple[int, ...], width: int) -> None:
    rng, freehand = canvas.rng, canvas.rng.random() < 0.5
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi * (rng.uniform(0.9, 1.3) if freehand else 1), 64)
    radii = canvas.sample_length(0.05, 0.33) * np.exp(rng.normal(0, 0.22, 2))
    points = np.column_stack([np.cos(angles), np.sin(angles)]) * radii
    if freehand:
        points = points * (1 + 0.15 * _sample_smooth_noise(rng, 64, 1)) @ _make_rotation(rng.uniform(0, np.pi))
    canvas.draw_stroke(points + canvas.sample_point(), color, width)


def _draw_rectangle(canvas: Canvas, color: tuple[int, ...], width: int) -> None:
    center, extent = canvas.sample_point(), canvas.sample_length(0.05, 0.3) * np.exp(canvas.rng.normal(0, 0.3, 2))
    radius, tint = 2 * width * (canvas.rng.random() < 0.3), (*color[:3], 60) if canvas.rng.random() < 0.12 else None
    canvas.draw.rounded_rectangle([*(center - extent), *(center + extent)], radius, tint, color, width)


def _draw_arrow(canvas: Canvas, color: tuple[int, ...], width: int) -> None:
    rng, tip = canvas.rng, canvas.sample_point()
    length, rotation = canvas.sample_length(0.12, 0.5), _make_rotation(rng.uniform(0, 2 * np.pi))
    head = min(0.5 * length, width * rng.uniform(2, 4) + 0.025 * canvas.unit)
    barbs = np.array([[head, 0.55 * head], [0, 0], [head, -0.55 * head]]) @ rotation + tip
    shaft = np.column_stack([np.linspace(0.5 * head, length, 16), np.zeros(16)])
    shaft[:, 1] = rng.normal(0, 0.3) * (rng.random() < 0.3) * shaft[:, 0] ** 2 / length
    canvas.draw_stroke(shaft @ rotation + tip, color, width)
    if rng.random() < 0.55:
        canvas.draw.polygon(barbs.ravel().tolist(), color)
    else:
        canvas.draw_stroke(barbs, color, width)


def _draw_freehand_line(canvas: Canvas, color: tuple[int, ...], width: int) -> None:
    rng, length = canvas.rng, canvas.sample_length(0.1, 0.6)
    if rng.random() < 0.35:  # A highlighter.
        color, width = (*color[:3], int(rng.integers(60, 150))), canvas.sample_length(0.03, 0.09)
    points = np.linspace([-0.5, 0], [0.5, 0], 40) + sample_log_uniform(rng, 0.01, 0.6) * _sample_smooth_noise(
        rng, 40, 2
    )
    canvas.draw_stroke(length * points @ _make_rotation(rng.normal(0, 0.8)) + canvas.sample_point(), color, width)


def _draw_cross_or_check_mark(canvas: Canvas, color: tuple[int, ...], width: int) -> None:
    center, radius = canvas.sample_point(), canvas.sample_length(0.03, 0.15)
    cross, check_mark = np.array([[[-1, -1], [1, 1]], [[-1, 1], [1, -1]]]), np.array([[[-1, 0], [-0.3, 1], [1, -1]]])
    strokes = cross if canvas.rng.random() < 0.6 else check_mark
    for stroke in strokes:
        canvas.draw_stroke(center + radius * canvas.rng.normal(stroke, 0.1), color, width)


def _draw_label(canvas: Canvas, color: tuple[int, ...], _width: int) -> None:
    rng, position, size = canvas.rng, canvas.sample_point(), canvas.sample_length(0.03, 0.09)
    if (style := rng.random()) < 0.25:  # A numbered badge.
        canvas.draw.circle(position.tolist(), 0.8 * size, color)
        canvas.draw_text(position, str(rng.integers(1, 10)), size, WHITE)
    elif style < 0.55:
        foreground, background = (color, WHITE) if rng.random() < 0.5 else (WHITE, color)
        canvas.draw_text(position, canvas.sample_text(2), size, foreground, background=background)
    else:
        canvas.draw_text(position, canvas.sample_text(3), size, color, outline=(None, BLACK, WHITE)[rng.integers(3)])


_MARKUP_SHAPES: dict[Callable[[Canvas, tuple[int, ...], int], None], float] = {
    _draw_ellipse: 0.32,
    _draw_rectangle: 0.17,
    _draw_arrow: 0.19,
    _draw_freehand_line: 0.12,
    _draw_cross_or_check_mark: 0.05,
    _draw_label: 0.15,
}


def draw_markup(canvas: Canvas) -> None:
    """Draw one to four annotations on `canvas`: ellipses, boxes, arrows, pen strokes and labels."""
    rng, shapes = canvas.rng, list(_MARKUP_SHAPES)
    opacity = 255 if rng.random() < 0.8 else int(rng.integers(130, 255))
    color, width = (*canvas.sample_color(*_PEN_COLORS), opacity), canvas.sample_length(0.003, 0.028)
    for index in rng.choice(len(shapes), rng.choice([1, 1, 2, 2, 3, 4]), p=list(_MARKUP_SHAPES.values())):
        shapes[index](canvas, color, width)
        if rng.random() < 0.25:
            color = (*canvas.sample_color(*_PEN_COLORS), opacity)


def draw_caption(canvas: Canvas) -> None:
    """Draw lines of text on `canvas`: on a banner, on boxes, outlined or plain."""
    rng, (width, height) = canvas.rng, canvas.size
    size, line_count = canvas.sample_length(0.028, 0.11), rng.choice([1, 1, 2, 2, 3])
    extent = min(size * (1.3 * line_count + rng.uniform(0.2, 1)), 0.4 * height)
    gap = height * rng.uniform(0, 0.08) * rng.integers(2)
    top = rng.choice([height - extent - gap, gap, rng.uniform(0.2, 0.7) * height], p=[0.6, 0.25, 0.15])
    fill = canvas.sample_color(BLACK, BLACK, WHITE, _RED, (10, 40, 120), _YELLOW)
    background = (*fill, min(255, int(rng.integers(100, 380))))
    color = canvas.sample_color(BLACK if sum(fill) > 420 else WHITE)
    if (style := rng.choice(["banner", "boxes", "outline", "plain"], p=[0.5, 0.15, 0.2, 0.15])) == "banner":
        left, right = width * rng.uniform(0, [0.1, 0.4]) * (rng.random() < 0.3)
        canvas.draw.rectangle([left, top, width - right, top + extent], background)
    x, anchor = (width / 2, "mm") if rng.random() < 0.55 else (width * rng.uniform(0.02, 0.12), "lm")
    for y in top + extent * (np.arange(line_count) + 0.5) / line_count:
        outline, box = fill if style == "outline" else None, background if style == "boxes" else None
        canvas.draw_text(np.array([x, y]), canvas.sample_text(6), size, color, anchor, outline, box)


def draw_camera_stamp(canvas: Canvas) -> None:
    """Draw a camera app's text in a corner of `canvas`, sometimes on a panel, with a map or a logo."""
    rng, size = canvas.rng, canvas.sample_length(0.022, 0.06)
    line_count, at_right, at_bottom = rng.choice([1, 1, 2, 3, 4, 5]), rng.random() < 0.45, rng.random() < 0.8
    margin, extent = canvas.sample_length(0.005, 0.05), min(1.3 * size * line_count, 0.35 * canvas.size[1])
    top = canvas.size[1] - margin - extent if at_bottom else margin
    x, direction = (canvas.size[0] - margin, -1) if at_right else (margin, 1)
    if rng.random() < 0.45:
        left, right = sorted([x, x + direction * (canvas.size[0] - 2 * margin) * min(1, rng.uniform(0.4, 1.4))])
        panel = (*canvas.sample_color(BLACK, BLACK, (60, 60, 60), WHITE), int(rng.integers(90, 256)))
        canvas.draw.rounded_rectangle([left, top, right, top + extent], 0.4 * size * rng.integers(2), panel)
    if rng.random() < 0.45:
        left, right = sorted([x, x + direction * extent])
        canvas.draw.rectangle([left, top, right, top + extent], canvas.sample_color((228, 230, 218), (80, 100, 70)))
        for road in rng.random((rng.integers(6), 2, 2)) * extent + [left, top]:
            canvas.draw_stroke(road, canvas.sample_color(WHITE, _YELLOW), max(1, round(extent / 25)))
        canvas.draw.circle([left + extent / 2, top + extent / 2], extent * rng.uniform(0.05, 0.3), _RED)
        x += direction * extent
    color, outline = canvas.sample_color(WHITE, WHITE, _ORANGE, _YELLOW), BLACK if rng.random() < 0.25 else None
    for y in top + extent * (np.arange(line_count) + 0.5) / line_count:
        position = np.array([x + direction * size / 3, y])
        canvas.draw_text(position, canvas.sample_text(4), size, color, "rm" if at_right else "lm", outline)


def draw_watermark(canvas: Canvas) -> None:
    """Draw translucent text on `canvas`, once or in a grid."""
    rng, text = canvas.rng, canvas.sample_text(2)
    color = (*canvas.sample_color(WHITE, WHITE, (128, 128, 128), BLACK), int(rng.integers(50, 200)))
    if rng.random() < 0.6:
        canvas.draw_text(canvas.sample_point(), text, canvas.sample_length(0.04, 0.2), color)
        return
    size, cell_count = canvas.sample_length(0.03, 0.06), rng.integers(2, 5)
    for cell in itertools.product(range(cell_count), repeat=2):
        canvas.draw_text((np.array(cell) + 0.5) / cell_count * canvas.size, text, size, color)


def draw_page_content(canvas: Canvas) -> None:
    """Draw the text, bars and icons of a document or an app over the whole of `canvas`."""
    rng, size = canvas.rng, canvas.sample_length(0.015, 0.05)
    text_color = canvas.sample_color(BLACK, WHITE, (120, 120, 120))
    for y in rng.random(rng.integers(2, 16)) * canvas.size[1]:
        position = np.array([canvas.size[0] * rng.beta(1, 4), y])
        fill = canvas.sample_color((235, 235, 235), (40, 40, 45), (215, 250, 195), (10, 120, 250))
        if (style := rng.random()) < 0.12:
            canvas.draw.rectangle([0, y, canvas.size[0], y + size * rng.uniform(0.1, 3)], fill)
        elif style < 0.25:
            canvas.draw.circle(position.tolist(), size * rng.uniform(0.5, 1.5), fill)
        else:
            canvas.draw_text(
                position, canvas.sample_text(7), size, text_color, "lm", None, fill if style < 0.45 else None
            )
