"""This module reads an image file into an `EncodedImage`, so that its header, digest and pixels share one read."""

import io
import os
import threading
from contextlib import ExitStack
from typing import BinaryIO, cast

from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from forgedeploy.images.header import (
    MAX_BYTES,
    SIGNATURE_BYTES,
    EncodedImage,
    EncodedSource,
    get_exif_orientation,
    get_source_name,
    has_image_signature,
    open_binary_file,
    open_image,
    parse_header,
    translate_image_errors,
)

_MAX_UNCHECKED_BYTES = 32 << 20
"""A larger file has its header checked against the size limits before it is read."""
_pillow_file_lock = threading.Lock()
"""Several threads may be given the same Pillow image, and so share its file position."""


def read_encoded_image(source: EncodedSource, name: str | None = None) -> EncodedImage:
    """Return the bytes and the parsed header of `source`. Raise ImageError if it is no image or exceeds a limit.

    `name` replaces the path of `source` in all error messages, including those of later decoding.
    """
    if isinstance(source, EncodedImage):
        return source
    name = get_source_name(name or source)
    with translate_image_errors(name), ExitStack() as stack:
        if (
            hasattr(source, "read")
            and not isinstance(source, io.TextIOBase)
            and not getattr(source, "seekable", bool)()
        ):
            content = source.read(MAX_BYTES + 1)
        else:
            content = _read_content(open_binary_file(source, name, stack), name)
        image, header = parse_header(io.BytesIO(content), name)
    return EncodedImage(name, content, header, [image])


def read_undecoded_jpeg(image: Image.Image) -> EncodedImage | None:
    """Return the file behind `image` if that is a JPEG which is still as `Image.open` returned it, and otherwise None.

    Decoding the file gives exactly the result of its path, and can be done at a reduced scale.
    """
    if not isinstance(image, JpegImagePlugin.JpegImageFile) or not image.tile or image.decoderconfig or image.tell():
        return None
    with _pillow_file_lock:
        if not image.fp:
            return None
        encoded, orientation = read_encoded_image(cast(BinaryIO, image.fp)), get_exif_orientation(image)
    with open_image(encoded) as stored_image:
        has_same_orientation = get_exif_orientation(stored_image) == orientation
    has_same_profile = encoded.header.info.get("icc_profile") == image.info.get("icc_profile")
    return encoded if has_same_orientation and has_same_profile else None


def _read_content(file: BinaryIO, name: str) -> bytes:
    """Return all bytes of the seekable `file`, unless its first bytes show that it cannot be decoded."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not has_image_signature(file.read(SIGNATURE_BYTES)):
        raise UnidentifiedImageError
    if file_size > _MAX_UNCHECKED_BYTES:
        parse_header(file, name)
    file.seek(0)
    return file.read(file_size)
