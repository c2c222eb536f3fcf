"""File digests, and the comment in each `synth` output that identifies its source image for splits and lineage."""

import io
import re
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from forgedeploy.images.header import EncodedSource, open_image
from forgedeploy.utils.files import hash_file

_COMMENT_PREFIX = "Made by forgedeploy synth from "


def truncate_sha256(sha256: str) -> int:
    """Return the first 63 bits of the hexadecimal `sha256`, which a model stores as a file's digest."""
    return int(sha256[:16], 16) >> 1


def compute_digest(path: Path) -> int:
    """Return the digest of the file at `path`."""
    return truncate_sha256(hash_file(path))


def read_source_digest(source: EncodedSource) -> int | None:
    """Return the source image digest in the comment of the image file `source`, or None if there is none."""
    with open_image(source) as image:
        match = re.search(_COMMENT_PREFIX + "([0-7][0-9a-f]{15})", str(image.info.get("comment")))
    return int(match[1], 16) if match else None


def encode_with_source_digest(image: np.ndarray, quality: int | None, source_digest: int) -> bytes:
    """Encode `image` with `source_digest` in its comment, as a JPEG, or as a PNG if `quality` is None."""
    pil_image, buffer, comment = Image.fromarray(image), io.BytesIO(), f"{_COMMENT_PREFIX}{source_digest:016x}"
    if quality:
        pil_image.save(buffer, "JPEG", quality=quality, comment=comment)
    else:
        (png_info := PngImagePlugin.PngInfo()).add_text("comment", comment)
        pil_image.save(buffer, "PNG", pnginfo=png_info, compress_level=1)
    return buffer.getvalue()
