"""This module restores the EOI marker of a JPEG that has all its image data, as some cameras and uploads omit it.

libjpeg needs the marker to finish a progressive image, but given one, it also accepts a truncated image. Completeness
is therefore checked here. The marker syntax is that of ITU-T T.81, annex B.
"""

import io
import re
import zlib

from PIL import Image

from forgedeploy.images.pillow_limits import apply_pillow_limits

END_MARKER = b"\xff\xd9"
_SEGMENT_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd8]")
_START_OF_SCAN, _PROGRESSIVE_FRAME = 0xDA, 0xC2
_FRAME_MARKERS = 0xC0, 0xC1, _PROGRESSIVE_FRAME
_COEFFICIENT_COUNT = 64
_FILLER = b"".join(bytes(range(1, 255, 3)) + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8))
"""Arbitrary entropy-coded data, with each restart marker in case the scan was cut where one is due."""
_MAX_TRAILING_ZEROS = 2
_STRIP_HEIGHT = 64


def restore_end_marker(content: bytes) -> bytes:
    """Return the JPEG `content` with an EOI marker after its last scan. Raise ValueError if image data is missing."""
    # An interrupted download can end in zeros, which would decode as image data.
    content = content[: len(content.rstrip(b"\0")) + _MAX_TRAILING_ZEROS]
    scans = content[: _find_end_of_scans(content)]
    # A decoder skips the filler after a complete scan, and decodes it as part of a truncated one.
    if _compute_pixel_checksum(scans + END_MARKER) != _compute_pixel_checksum(scans + _FILLER + END_MARKER):
        raise ValueError("the JPEG data is incomplete")
    return scans + END_MARKER


def _find_end_of_scans(content: bytes) -> int:
    """Return the offset after the scan that gives the last coefficient its last bit. Raise ValueError if none does."""
    pending_coefficients: set[tuple[int, int]] = set()
    offset, is_progressive = 0, False
    while match := _SEGMENT_MARKER.search(content, offset):
        marker, start = match[0][1], match.end()
        offset = start + int.from_bytes(content[start : start + 2])
        segment = content[start + 2 : offset]
        if marker in _FRAME_MARKERS:
            is_progressive = marker == _PROGRESSIVE_FRAME
            pending_coefficients = {
                (component, index) for component in segment[6::3] for index in range(_COEFFICIENT_COUNT)
            }
        elif marker == _START_OF_SCAN and offset < len(content):
            first_index, last_index, bit_positions = segment[-3:] if is_progressive else (0, _COEFFICIENT_COUNT - 1, 0)
            if not bit_positions & 0x0F:
                pending_coefficients -= {
                    (component, index) for component in segment[1:-3:2] for index in range(first_index, last_index + 1)
                }
            if not pending_coefficients:
                next_marker = _SEGMENT_MARKER.search(content, offset)
                return next_marker.start() if next_marker else len(content) - content.endswith(b"\xff")
    raise ValueError("the JPEG data is incomplete")


def _compute_pixel_checksum(content: bytes) -> int:
    """Return the CRC-32 of the pixels of the JPEG `content`. OpenCV would print libjpeg's warnings to stderr."""
    checksum = 0
    with apply_pillow_limits(), Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        for top in range(0, image.height, _STRIP_HEIGHT):
            checksum = zlib.crc32(image.crop((0, top, image.width, top + _STRIP_HEIGHT)).tobytes(), checksum)
    return checksum
