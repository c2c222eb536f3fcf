"""This module limits the number of pixels that the process holds in memory concurrently."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import Image

from forgedeploy.images.header import EncodedImage, ImageSource, Page, translate_image_errors
from forgedeploy.images.pillow_limits import apply_pillow_limits
from forgedeploy.images.reader import read_encoded_image, read_undecoded_jpeg
from forgedeploy.utils.concurrency import WeightedSemaphore

PIXEL_BUDGET = 50_000_000
_TRIM_THRESHOLD_PIXELS = 8_000_000
_budget = WeightedSemaphore(PIXEL_BUDGET)


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def reserve_pixel_budget(pixel_count: int) -> Iterator[None]:
    """Block until `pixel_count` pixels are available, and reserve them. A request above the budget runs exclusively."""
    with _budget.acquire(pixel_count):
        try:
            yield
        finally:
            if pixel_count > _TRIM_THRESHOLD_PIXELS and (libc := _load_glibc()):
                # Otherwise each thread's malloc arena retains the memory of the largest image it has processed.
                libc.malloc_trim(0)


def get_budget_fraction(byte_count: int) -> float:
    """Return the fraction of the pixel budget that `byte_count` bytes take, as a weight that limits read-ahead."""
    return byte_count / (3 * PIXEL_BUDGET)


def snapshot_source(source: ImageSource) -> tuple[ImageSource, float]:
    """Return a copy of `source` that survives reuse of its buffer or file, and its fraction of the pixel budget."""
    if isinstance(source, Page):
        file, budget_fraction = snapshot_source(source.file)
        return source._replace(file=file), budget_fraction  # type: ignore[arg-type]
    if isinstance(source, np.ndarray):
        return source.copy(), get_budget_fraction(source.nbytes)
    if isinstance(source, Image.Image):
        if jpeg := read_undecoded_jpeg(source):
            return snapshot_source(jpeg)
        with translate_image_errors(source), apply_pillow_limits():
            return source.copy(), source.width * source.height / PIXEL_BUDGET
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | EncodedImage) or hasattr(source, "read"):
        return (encoded := read_encoded_image(source)), get_budget_fraction(len(encoded.content))
    return source, 0
