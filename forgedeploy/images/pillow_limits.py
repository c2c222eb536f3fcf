"""This module applies forgedeploy's limits to Pillow in the current thread, and leaves other Pillow callers unaffected.

Pillow keeps its limits in module variables, and has no per-call equivalent. The variables are never assigned here.
The code that reads them is wrapped instead, and each wrapper defers to Pillow outside `apply_pillow_limits`.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from PIL import Image, PngImagePlugin, TiffImagePlugin

MAX_PIXELS = 250_000_000
"""Pillow's default limit would reject a 200-megapixel phone image."""
_MAX_TEXT_CHUNK_BYTES = 64 << 20
"""Photoshop's edit history can be many times Pillow's default limit of 1 MiB."""
_GRAY_ALPHA_16_BIT_KEY = 1, (1,), 1, (16, 16), (2,)

_limits_applied = ContextVar("limits_applied", default=False)
_pillow_check_pixel_count = Image._decompression_bomb_check
_pillow_decompress_chunk = PngImagePlugin._safe_zlib_decompress


@contextmanager
def apply_pillow_limits() -> Iterator[None]:
    """Use forgedeploy's limits and TIFF modes for the Pillow calls that the current thread makes in the block."""
    token = _limits_applied.set(True)
    try:
        yield
    finally:
        _limits_applied.reset(token)


def _check_pixel_count(size: tuple[int, int], **options: Any) -> None:
    if not _limits_applied.get():
        _pillow_check_pixel_count(size, **options)
    elif size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def _decompress_chunk(s: bytes) -> bytes:
    if not _limits_applied.get():
        return _pillow_decompress_chunk(s)
    content = zlib.decompressobj().decompress(s, _MAX_TEXT_CHUNK_BYTES + 1)
    if len(content) > _MAX_TEXT_CHUNK_BYTES:
        raise ValueError(f"a metadata chunk exceeds {_MAX_TEXT_CHUNK_BYTES >> 20} MiB")
    return content


class _TiffModeTable(dict[Any, tuple[str, str]]):
    """This table adds 16-bit grayscale with alpha to Pillow's TIFF modes, as one 32-bit word per pixel."""

    def __missing__(self, key: Any) -> tuple[str, str]:
        if _limits_applied.get() and key[1:] == _GRAY_ALPHA_16_BIT_KEY:
            return "I", "I;32S"
        raise KeyError(key)


class AvifDecoder:
    """This wrapper replaces the pixel limit that Pillow passes to one AVIF image's decoder, 45 million by default."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def get_frame(self, frame_index: int, _max_pixels: int) -> Any:
        """Return the decoded frame at `frame_index`, as Pillow's decoder does."""
        return self._decoder.get_frame(frame_index, MAX_PIXELS)


Image._decompression_bomb_check = _check_pixel_count
PngImagePlugin._safe_zlib_decompress = _decompress_chunk
TiffImagePlugin.OPEN_INFO = _TiffModeTable(TiffImagePlugin.OPEN_INFO)
