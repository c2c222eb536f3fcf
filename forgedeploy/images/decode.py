"""This module decodes images as a viewer displays them: EXIF-oriented, 8-bit sRGB, composited over white."""

import io
import sys
from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from forgedeploy.errors import ImageError
from forgedeploy.images.header import (
    JPEG_FORMATS,
    ImageSource,
    check_size,
    get_exif_orientation,
    get_source_name,
    open_image,
    translate_image_errors,
)
from forgedeploy.images.jpeg_repair import END_MARKER, restore_end_marker
from forgedeploy.images.pillow_limits import apply_pillow_limits
from forgedeploy.images.resize import make_thumbnail

_STRIP_PIXELS = 1 << 18
_READ_AHEAD_PADDING = bytes(16)
"""libjpeg reads a few bytes past the last pixel, and some cameras end the file there without an EOI marker."""
_REDUCTION_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    1: 0,
}
_SRGB_TOLERANCE = 2
_TAG = ExifTags.Base


def apply_exif_orientation(image: np.ndarray, orientation: int | None) -> np.ndarray:
    """Return `image` transformed by the EXIF `orientation` (1 to 8, or None). `image` may be modified in place."""
    if orientation in (5, 6, 7, 8):
        image = cv2.transpose(image)
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation or 1)
    return image if axis is None else cv2.flip(image, axis, image)


def read_preview(source: ImageSource, max_size: int) -> np.ndarray:
    """Return a thumbnail of `source` no larger than `max_size` × `max_size`, using reduced decoding for a JPEG."""
    return make_thumbnail(read_image(source, min_size=max_size), max_size)


def read_image(source: ImageSource, min_size: int | None = None) -> np.ndarray:
    """Decode `source` to RGB uint8 [height, width, 3].

    With `min_size`, a JPEG may be downscaled, but neither its width nor its height falls below `min_size`.
    """
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3 or not source.size:
            raise ImageError(f"The array is {source.dtype} {source.shape}. Pass RGB as uint8 (height, width, 3).")
        return np.ascontiguousarray(source)
    if isinstance(source, Image.Image):
        check_size(source, *source.size)
        if not all(source.size):
            raise ImageError(f"The image has no pixels: its size is {source.size}. Pass a non-empty image.")
        with translate_image_errors(source), apply_pillow_limits():
            return decode_with_pillow(source, get_source_name(source))
    with open_image(source) as image:
        if is_plain_jpeg(image):
            return JpegDecoder(image).decode(JpegDecoder.get_reduction_factor(image.size, min_size))
        return decode_with_pillow(image, get_source_name(source))


def is_plain_jpeg(image: Image.Image) -> bool:
    """Return whether `image` is a non-CMYK JPEG, which `JpegDecoder` supports."""
    return image.format in JPEG_FORMATS and image.mode != "CMYK"


class JpegDecoder:
    """This decoder uses OpenCV which, unlike Pillow, stops after the last row and writes directly into an array."""

    def __init__(self, image: Image.Image) -> None:
        self._orientation, file = get_exif_orientation(image), image.fp  # type: ignore[attr-defined]
        self._to_srgb = _make_srgb_transform(image.info.get("icc_profile"), image.mode)
        self.shape = image.size if (self._orientation or 1) > 4 else (image.height, image.width)
        file.seek(0)
        content = file.read()
        self._padding_length = 0 if content.endswith(END_MARKER) else len(_READ_AHEAD_PADDING)
        self._content = content + _READ_AHEAD_PADDING[: self._padding_length]

    @staticmethod
    def get_reduction_factor(dimensions: tuple[int, int], min_size: int | None) -> int:
        """Return the largest factor (8, 4 or 2) that leaves both `dimensions` at least `min_size`, or else 1."""
        return next((factor for factor in _REDUCTION_FLAGS if min_size and min(dimensions) >= factor * min_size), 1)

    @staticmethod
    def estimate_pixel_cost(image: Image.Image, min_size: int | None) -> int:
        """Return the memory cost, in pixels, of decoding `image` with `min_size`.

        The encoded file takes up to a quarter of the full size. A progressive JPEG is fully buffered at any scale.
        """
        is_reduced = JpegDecoder.get_reduction_factor(image.size, min_size) > 1 and not image.info.get("progressive")
        return image.width * image.height // (4 if is_reduced else 1)

    def decode(self, factor: int) -> np.ndarray:
        """Return the EXIF-oriented image, downscaled by `factor`, as sRGB uint8 [height, width, 3]."""
        if (decoded := _decode_with_opencv(self._content, factor)) is None:
            unpadded_content = self._content[: len(self._content) - self._padding_length]
            self._content, self._padding_length = restore_end_marker(unpadded_content), 0
            decoded = _decode_with_opencv(self._content, factor)
        if decoded is None:
            raise ValueError("the JPEG data is incomplete")
        if self._to_srgb:
            for rows in _split_into_strips(*decoded.shape[:2]):
                decoded[rows] = np.asarray(self._to_srgb(Image.fromarray(decoded[rows])))
        return apply_exif_orientation(decoded, self._orientation)


def _decode_with_opencv(content: bytes, factor: int) -> np.ndarray | None:
    """Return the RGB pixels of the JPEG `content` as stored, downscaled by `factor`, or None if its data ends early."""
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | _REDUCTION_FLAGS[factor]
    try:
        return cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error as error:
        raise (MemoryError if error.code == cv2.Error.StsNoMem else ValueError)(error.err) from None


def _load_pixels(image: Image.Image) -> Image.Image:
    """Return `image` with its pixels loaded, or a loaded copy if it is a JPEG that lacks only its EOI marker."""
    try:
        image.load()  # For a TIFF, this applies the orientation and removes its tag.
    except OSError:
        if image.format not in JPEG_FORMATS or not (file := image.fp):  # type: ignore[attr-defined]
            raise
        file.seek(0)
        (image := Image.open(io.BytesIO(restore_end_marker(file.read())), formats=["JPEG"])).load()
    return image


def _split_into_strips(height: int, width: int) -> list[slice]:
    """Return row slices that bound the size of the copies made by Pillow's conversions and its export to NumPy."""
    strip_height = max(1, _STRIP_PIXELS // width)
    return [slice(top, min(top + strip_height, height)) for top in range(0, height, strip_height)]


def decode_with_pillow(image: Image.Image, name: str) -> np.ndarray:
    """Decode `image` to EXIF-oriented sRGB uint8 [height, width, 3]. `name` is used in error messages."""
    to_8_bits = _make_8_bit_converter(image)
    if image.mode in ("I", "F") and not to_8_bits:
        raise ImageError(f"{name} has 32-bit samples of unknown range. Save it with 8 or 16 bits.")
    image = _load_pixels(image)
    to_srgb = _make_srgb_transform(image.info.get("icc_profile"), image.mode)
    decoded = np.empty((image.height, image.width, 3), np.uint8)
    for rows in _split_into_strips(image.height, image.width):
        strip = image.crop((0, rows.start, image.width, rows.stop))
        decoded[rows] = _convert_to_rgb(to_8_bits(strip) if to_8_bits else strip, to_srgb)
    return apply_exif_orientation(decoded, get_exif_orientation(image))


def _make_8_bit_converter(image: Image.Image) -> Callable[[Image.Image], Image.Image] | None:
    """Return a function that scales strips of `image` to 8 bits, or None unless it is high-bit-depth grayscale.

    Pillow returns such samples as stored, and would clip them at 255 instead of scaling them.
    """
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    bits_per_sample = tuple(tags.get(_TAG.BitsPerSample, (16,)))
    if image.mode.startswith("I;16"):
        inversion_mask = 255 * (tags.get(_TAG.PhotometricInterpretation) == 0)
        return lambda strip: Image.fromarray(
            (np.asarray(strip) >> bits_per_sample[0] - 8).astype(np.uint8) ^ np.uint8(inversion_mask)
        )
    if image.mode == "I" and bits_per_sample == (16, 16):
        is_native_order = image.use_load_libtiff  # type: ignore[attr-defined]
        high_byte_index = int(sys.byteorder == "little" if is_native_order else tags.prefix == TiffImagePlugin.II)  # type: ignore[attr-defined]
        return lambda strip: Image.fromarray(
            np.asarray(strip, "<i4")[..., None].view(np.uint8)[..., high_byte_index::2].copy()
        )
    return None


@lru_cache(maxsize=16)
def _make_srgb_transform(profile: bytes | None, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    """Return a function that converts an image in `mode` from the ICC `profile` to sRGB.

    Return None if `profile` is absent, is sRGB, or would be ignored by a viewer (corrupt, or for other channels).
    """
    if not profile:
        return None
    from PIL import ImageCms

    color_space = (
        "CMYK" if mode == "CMYK" else "L" if Image.getmodebase(mode) == "L" and mode not in ("P", "PA") else "RGB"
    )
    try:
        # Disabling the one-pixel cache makes the transform thread-safe.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), color_space, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None

    def to_srgb(image: Image.Image) -> Image.Image:
        return transform.apply(image if image.mode == color_space else image.convert(color_space))

    probe = Image.fromarray(np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).transpose(1, 2, 0) * np.uint8(51))
    probe = probe.convert(color_space).convert("RGB")
    is_srgb = np.abs(np.asarray(to_srgb(probe), int) - np.asarray(probe)).max() <= _SRGB_TOLERANCE
    return None if is_srgb else to_srgb


def _convert_to_rgb(strip: Image.Image, to_srgb: Callable[[Image.Image], Image.Image] | None) -> np.ndarray:
    """Return `strip` as RGB uint8, converted by `to_srgb` if that is set, and composited over white."""
    alpha = (strip := strip.convert("RGBA")).getchannel("A") if strip.has_transparency_data else None
    colors = to_srgb(strip) if to_srgb else strip if strip.mode == "RGB" else strip.convert("RGB")
    return np.asarray(Image.composite(colors, Image.new("RGB", strip.size, "white"), alpha) if alpha else colors)
