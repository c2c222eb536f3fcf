"""This module stores a file's SHA-256 inside the file, so that an edit is detected wherever the file is copied.

The digest is that of the content with `PLACEHOLDER` in its field. Both have one length, so no offset in the file moves.
"""

import hashlib
import zlib

PLACEHOLDER = "0" * 64
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def embed_digest(content: bytes, label: bytes) -> bytearray:
    """Return `content` with its digest in place of the `PLACEHOLDER` that follows `label`."""
    offset = content.index(label + PLACEHOLDER.encode()) + len(label)
    return _replace_field(content, offset, hashlib.sha256(content).hexdigest())


def has_valid_digest(content: bytes, label: bytes) -> bool:
    """Return whether `content` is an unmodified result of `embed_digest` with `label`."""
    if (label_offset := content.find(label)) < 0:
        return False
    offset = label_offset + len(label)
    return content.startswith(hashlib.sha256(_replace_field(content, offset, PLACEHOLDER)).hexdigest().encode(), offset)


def _replace_field(content: bytes, offset: int, value: str) -> bytearray:
    """Return a copy of `content` with `value` at `offset`. In a PNG, the CRC of that chunk is updated too."""
    updated = bytearray(content)
    updated[offset : offset + len(value)] = value.encode()
    if content.startswith(_PNG_SIGNATURE):
        start = end = len(_PNG_SIGNATURE)
        while end <= offset:  # A chunk is a 4-byte data length, a 4-byte type, the data, and a CRC of the last two.
            start, end = end, end + int.from_bytes(content[end : end + 4]) + 12
        updated[end - 4 : end] = zlib.crc32(updated[start + 4 : end - 4]).to_bytes(4)
    return updated
