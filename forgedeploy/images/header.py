"""This module opens image files and reads their headers: format, size, page count and orientation."""

import hashlib
import io
import itertools
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from forgedeploy.errors import ImageError, ImageTooLargeError, NotAnImageError
from forgedeploy.images.pillow_limits import MAX_PIXELS, AvifDecoder, apply_pillow_limits
from forgedeploy.utils.files import StrPath, escape_filename


class ImageHeader(NamedTuple):
    """A header holds what is known about an image file without decoding it."""

    format: str
    """Pillow's name for the format."""
    size: tuple[int, int]
    """The (width, height) of the primary image. EXIF orientation may still swap them."""
    page_frames: Sequence[int]
    """The index of each page among Pillow's frames."""
    info: Mapping[Any, Any]
    """The metadata that precedes the pixels, under Pillow's keys, such as `exif`, `xmp` and `comment`."""

    @property
    def page_count(self) -> int:
        return len(self.page_frames)


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """An encoded image holds a file's bytes and their header, from `read_encoded_image`. Threads may share it."""

    name: str
    """The name that error messages use."""
    content: bytes = field(repr=False)
    header: ImageHeader = field(repr=False)
    _undecoded_images: list[ImageFile.ImageFile] = field(default_factory=list, repr=False)
    """The Pillow images of `content` that `open_image` can use instead of parsing the header again."""

    @cached_property
    def sha256(self) -> str:
        """The hexadecimal SHA-256 of `content`, computed on first use."""
        return hashlib.sha256(self.content).hexdigest()


EncodedSource = StrPath | bytes | bytearray | memoryview | BinaryIO | EncodedImage


class Page(NamedTuple):
    """A page selects one image of a multi-page file."""

    file: EncodedSource
    number: int
    """The 1-based page number."""


ImageSource = EncodedSource | Page | np.ndarray | Image.Image

MAX_DIMENSION = 65_500  # The maximum width or height of a JPEG overlay.
MAX_PAGES = 500
MAX_BYTES = 2 << 30
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "HEIF")
JPEG_FORMATS = "JPEG", "MPO"
SIGNATURE_BYTES = 16

_PILLOW_FORMATS = FORMATS[:-1]
"""The HEIF plugin is called directly, because registering it would affect every Pillow caller in the process."""
_TAG = ExifTags.Base
_PREVIEW_OR_MASK = 0b101  # Bits of a TIFF's NewSubfileType.
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)


def get_source_name(source: object) -> str:
    """Return a name for `source` that can start an error message."""
    if isinstance(source, Page):
        return f"{get_source_name(source.file)}, page {source.number},"
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return escape_filename(os.fspath(name)) if isinstance(name, str | os.PathLike) else "The input"


def check_size(source: object, width: int, height: int) -> None:
    """Raise ImageTooLargeError for `source` if `width` and `height` exceed `MAX_PIXELS` or `MAX_DIMENSION`."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_DIMENSION:
        raise _make_size_error(source)


def _make_size_error(source: object) -> ImageTooLargeError:
    return ImageTooLargeError(
        f"{get_source_name(source)} exceeds the limit of {MAX_PIXELS // 10**6} megapixels, "
        f"{MAX_DIMENSION:,} pixels per side, {MAX_PAGES} pages or {MAX_BYTES >> 30} GiB. Downscale or split it."
    )


def make_memory_error(source: object) -> ImageError:
    """Return the ImageError for running out of memory while processing `source`."""
    return ImageError(f"{get_source_name(source)} does not fit in memory. Downscale it or raise the memory limit.")


@contextmanager
def translate_image_errors(source: object) -> Iterator[None]:
    """Convert I/O, decoding and memory errors raised in the block to an ImageError that names `source`."""
    name = get_source_name(source)
    try:
        yield
    except Image.DecompressionBombError:
        raise _make_size_error(source) from None
    except UnidentifiedImageError:
        raise NotAnImageError(
            f"{name} is not a readable image. Use one of these formats: {', '.join(FORMATS)}."
        ) from None
    except MemoryError:
        raise make_memory_error(source) from None
    except _DECODE_ERRORS as error:
        if isinstance(error, OSError) and error.filename is not None:  # Its message would reveal the absolute path.
            raise ImageError(f"{name} cannot be opened: {error.strerror}. Check the path.") from None
        raise ImageError(f"{name} is corrupt or truncated ({error}). Get a complete copy.") from None


def open_binary_file(source: object, name: str, stack: ExitStack) -> BinaryIO:
    """Return a seekable binary file for `source`, which errors call `name`. If it is opened here, `stack` closes it."""
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        if os.path.exists(source) and not os.path.isfile(source):
            raise NotAnImageError(f"{name} is not a regular file. Pass an image file.")
        return stack.enter_context(open(source, "rb"))
    if hasattr(source, "seek") and not isinstance(source, io.TextIOBase):
        return source  # type: ignore[return-value]
    raise ImageError(
        f"A {type(source).__name__} is not an image. Pass a path, bytes, a binary file, a PIL image or an array."
    )


def has_image_signature(prefix: bytes) -> bool:
    """Return whether `prefix`, the first `SIGNATURE_BYTES` of a file, is that of one of `FORMATS`."""
    Image.preinit()
    for image_format in _PILLOW_FORMATS:
        if image_format not in Image.OPEN:
            Image.init()
        if (accept := Image.OPEN[image_format][1]) and accept(prefix):
            return True
    return _has_heif_signature(prefix)


def _has_heif_signature(prefix: bytes) -> bool:
    import pillow_heif

    return bool(pillow_heif.is_supported(prefix))


def _open_with_pillow(file: BinaryIO) -> ImageFile.ImageFile:
    """Return the undecoded image in `file`. Raise UnidentifiedImageError unless it has one of `FORMATS`."""
    with suppress(UnidentifiedImageError):
        image = Image.open(file, formats=_PILLOW_FORMATS)
        if image.format == "AVIF":
            image._decoder = AvifDecoder(image._decoder)  # type: ignore[attr-defined]
        return image
    file.seek(0)
    if _has_heif_signature(file.read(SIGNATURE_BYTES)):
        from pillow_heif import HeifImageFile

        file.seek(0)
        with suppress(SyntaxError):
            return HeifImageFile(file)
    raise UnidentifiedImageError


def parse_header(file: BinaryIO, name: str) -> tuple[ImageFile.ImageFile, ImageHeader]:
    """Return the undecoded Pillow image and the header of `file`, after checking the size limits.

    `name` is used in error messages. Call this inside `translate_image_errors`.
    """
    with apply_pillow_limits():
        image = _open_with_pillow(file)
        offset, file_size = file.tell(), file.seek(0, os.SEEK_END)
        if file.seek(offset) != offset or file_size > MAX_BYTES:
            raise _make_size_error(name)
        check_size(name, *image.size)
        page_frames = _list_page_frames(name, image, file)
        if image.format == "TIFF":  # Listing the pages has moved to the last frame.
            image.seek(page_frames[0])
    return image, ImageHeader(str(image.format), image.size, page_frames, dict(image.info))


@contextmanager
def _open_header(source: EncodedSource) -> Iterator[tuple[Image.Image, ImageHeader]]:
    """Yield the undecoded Pillow image and the header of `source`, for the exclusive use of the block."""
    with translate_image_errors(name := get_source_name(source)), apply_pillow_limits(), ExitStack() as stack:
        if not isinstance(source, EncodedImage):
            yield parse_header(open_binary_file(source, name, stack), name)
            return
        try:
            image = source._undecoded_images.pop()
        except IndexError:
            image = _open_with_pillow(io.BytesIO(source.content))
        yield image, source.header
        if image.format in JPEG_FORMATS and image.tile:  # OpenCV decoded it, so the Pillow image holds no pixels.
            source._undecoded_images.append(image)


def _list_page_frames(source: object, image: Image.Image, file: BinaryIO) -> list[int]:
    """Return the indices of the Pillow frames of `image` that are pages rather than auxiliary images."""
    if image.format in JPEG_FORMATS:  # Further frames are previews, depth maps or gain maps.
        return [0]
    frames: Sequence[int]
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        file.seek(8)
        is_camera_raw = file.read(3) == b"CR\x02" or _TAG.DNGVersion in image.tag_v2
        # Reading `n_frames` would traverse the entire IFD chain, whose length is unbounded.
        pages = itertools.islice(ImageSequence.Iterator(image), 2 * MAX_PAGES + 1)
        subfile_types = [] if is_camera_raw else [image.tag_v2.get(_TAG.NewSubfileType, 0) for _ in pages]
        if len(subfile_types) > 2 * MAX_PAGES:
            raise _make_size_error(source)
        if not (
            frames := [frame for frame, subfile_type in enumerate(subfile_types) if not subfile_type & _PREVIEW_OR_MASK]
        ):
            raise ImageError(
                f"{get_source_name(source)} is a camera RAW file, of which only a preview can be read. "
                "Export it as JPEG or TIFF."
            )
    else:
        frames = range(getattr(image, "n_frames", 1))
    if len(frames) > MAX_PAGES:
        raise _make_size_error(source)
    return list(frames)


def count_pages(source: EncodedSource) -> int:
    """Return the number of pages in `source`, without decoding them."""
    if isinstance(source, EncodedImage):
        return source.header.page_count
    with _open_header(source) as (_, header):
        return header.page_count


@contextmanager
def open_image(source: EncodedSource | Page) -> Iterator[Image.Image]:
    """Yield the undecoded Pillow image of `source`. Decoding errors raised in the block become ImageError.

    A multi-page file must be passed as a `Page`, so that no page is silently skipped.
    """
    file, page_number = source if isinstance(source, Page) else (source, None)
    with _open_header(file) as (image, header):
        frames = header.page_frames
        if page_number not in range(1, len(frames) + 1) and (page_number is not None or len(frames) > 1):
            raise ImageError(
                f"{get_source_name(file)} has {len(frames)} page{'s' * (len(frames) > 1)}. "
                f"Select one with `page`, from 1 to {len(frames)}, or save each as a separate file."
            )
        if image.tell() != (frame := frames[(page_number or 1) - 1]):
            image.seek(frame)
        check_size(source, *image.size)
        yield image


def get_exif_orientation(image: Image.Image) -> int | None:
    """Return the EXIF orientation of `image` (1 to 8), or None if it is absent or unreadable, as viewers do."""
    with suppress(*_DECODE_ERRORS):
        if (value := image.getexif().get(_TAG.Orientation, 0)) in range(1, 9):
            return int(value)
    return None


def count_pixels(source: ImageSource) -> int:
    """Return width × height of `source`, reading only its header."""
    if isinstance(source, np.ndarray):
        return source.size // 3
    if isinstance(source, Image.Image):
        return source.width * source.height
    if isinstance(source, EncodedImage) and source.header.page_count == 1:
        return source.header.size[0] * source.header.size[1]
    with open_image(source) as image:
        return image.width * image.height


def is_image(path: StrPath) -> bool:
    """Return whether the header of `path` is that of a supported format, or cannot be read."""
    try:
        count_pages(path)
    except ImageError as error:
        return not isinstance(error, NotAnImageError)
    return True
