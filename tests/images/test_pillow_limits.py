import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from forgedeploy.images.decode import read_image
from forgedeploy.images.header import count_pixels, open_image
from tests.helpers import make_image, run_python
from tests.images.test_edge_cases import RGB, encode_gray_alpha_tiff, encode_image, encode_png_with_text

GLOBAL_STATE_SCRIPT = """
import sys, pillow_heif
from PIL import Image, PngImagePlugin, TiffImagePlugin

def get_state():
    heif_options = {key: repr(value) for key, value in vars(pillow_heif.options).items() if key.isupper()}
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    return limits, heif_options, dict(TiffImagePlugin.OPEN_INFO), Image.registered_extensions().copy()

expected_state = get_state()
from forgedeploy.images.decode import read_image
assert read_image(sys.argv[1]).shape == (48, 64, 3)
assert get_state() == expected_state
"""


def test_reading_an_image_preserves_global_pillow_state(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(make_image())).save(tmp_path / "a.heic")
    run_python(GLOBAL_STATE_SCRIPT, tmp_path / "a.heic")


def encode_200_megapixel_jpeg_header():
    return encode_image(RGB, "JPEG").replace(
        b"\x08\x00\x30\x00\x40", b"\x08" + (12_240).to_bytes(2) + (16_320).to_bytes(2)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make_file", "pixel_count", "pillow_error"),
    [
        (encode_200_megapixel_jpeg_header, 16_320 * 12_240, Image.DecompressionBombError),
        (lambda: encode_image(Image.new("1", (16_320, 12_240)), "PNG"), 16_320 * 12_240, Image.DecompressionBombError),
        (lambda: encode_png_with_text("history", "edit" * 500_000), 64 * 48, ValueError),
        (lambda: encode_gray_alpha_tiff("<", 1), 64 * 48, OSError),
    ],
    ids=["large JPEG", "large PNG", "large text chunk", "16-bit gray and alpha"],
)
def test_limits_apply_only_to_threads_inside_forgedeploy(make_file, pixel_count, pillow_error):
    content = make_file()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_pixels, content).result() == pixel_count
        with open_image(content), pytest.raises(pillow_error):
            pool.submit(Image.open, io.BytesIO(content)).result()
    with pytest.raises(pillow_error):
        Image.open(io.BytesIO(content))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF"])
def test_decoding_is_independent_of_the_callers_pixel_limit(image_format, monkeypatch):
    expected = read_image(content := encode_image(RGB, image_format))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.array_equal(read_image(content), expected)
