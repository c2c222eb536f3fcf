"""This module decodes an image lazily, at the resolution that is needed, within the process's pixel budget."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from forgedeploy.images.decode import JpegDecoder, decode_with_pillow, is_plain_jpeg, read_image
from forgedeploy.images.header import (
    ImageSource,
    count_pixels,
    get_source_name,
    make_memory_error,
    open_image,
    translate_image_errors,
)
from forgedeploy.images.memory_budget import reserve_pixel_budget
from forgedeploy.images.reader import read_undecoded_jpeg
from forgedeploy.images.resize import resize_to_input
from forgedeploy.metadata import Preprocessing


class LazyImage(NamedTuple):
    """A lazy image has the dimensions of the EXIF-oriented image, and decodes its pixels on demand."""

    height: int
    width: int
    decode: Callable[[int | None], np.ndarray]
    """Returns RGB uint8 [height, width, 3]. Given a minimum width and height, it may downscale a JPEG."""

    def get_network_input(self, preprocessing: Preprocessing) -> np.ndarray:
        """Return the uint8 [size, size, 3] input for `preprocessing`, which does not depend on previous decodes."""
        pixels = self.decode(preprocessing.get_decode_size(self.height, self.width))
        return resize_to_input(pixels, preprocessing.size, preprocessing.scaling)


@contextmanager
def open_lazy_image(source: ImageSource, preprocessing: Preprocessing | None = None) -> Iterator[LazyImage]:
    """Yield a LazyImage for `source`, and reserve its pixels from the budget for the duration of the block.

    With `preprocessing`, the caller allocates nothing larger than `get_network_input` does, so a JPEG may reserve fewer
    pixels.
    """
    if isinstance(source, Image.Image):
        source = read_undecoded_jpeg(source) or source
    with ExitStack() as stack:
        if isinstance(source, np.ndarray | Image.Image):
            stack.enter_context(reserve_pixel_budget(count_pixels(source)))
            lazy_image = _wrap_array(read_image(source))
        else:
            with open_image(source) as image:
                if is_plain_jpeg(image):
                    min_size = preprocessing.get_decode_size(image.height, image.width) if preprocessing else None
                    stack.enter_context(reserve_pixel_budget(JpegDecoder.estimate_pixel_cost(image, min_size)))
                    lazy_image = _wrap_jpeg_decoder(source, JpegDecoder(image))
                else:
                    stack.enter_context(reserve_pixel_budget(image.width * image.height))
                    lazy_image = _wrap_array(decode_with_pillow(image, get_source_name(source)))
        try:
            yield lazy_image
        except (MemoryError, cv2.error) as error:
            if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
                raise
            raise make_memory_error(source) from None


def _wrap_array(image: np.ndarray) -> LazyImage:
    return LazyImage(image.shape[0], image.shape[1], lambda _: image)


def _wrap_jpeg_decoder(source: ImageSource, decoder: JpegDecoder) -> LazyImage:
    images_by_factor: dict[int, np.ndarray] = {}

    def decode_cached(min_size: int | None) -> np.ndarray:
        if (factor := JpegDecoder.get_reduction_factor(decoder.shape, min_size)) not in images_by_factor:
            with translate_image_errors(source):
                images_by_factor[factor] = decoder.decode(factor)
        return images_by_factor[factor]

    return LazyImage(*decoder.shape, decode_cached)
