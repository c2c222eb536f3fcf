import io
import os
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from forgedeploy.errors import ImageError, ImageTooLargeError
from forgedeploy.images.decode import read_image
from forgedeploy.images.masks import read_mask
from tests.helpers import make_box_mask, make_image, save_image

pillow_heif.register_heif_opener()  # For saving the test files.


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("image_format", "mode", "options", "tolerance"),
    [
        ("PNG", "RGB", {}, 0),
        ("PNG", "RGBA", {}, 0),
        ("PNG", "P", {}, 20),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}, 0),
        ("TIFF", "CMYK", {}, 0),
        ("BMP", "RGB", {}, 0),
        ("WEBP", "RGB", {"lossless": True}, 0),
        ("JPEG", "RGB", {"progressive": True, "quality": 95}, 6),
        ("JPEG", "CMYK", {"quality": 95}, 6),
        ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))], "quality": 95}, 6),
        ("AVIF", "RGB", {"quality": 95}, 6),
        ("HEIF", "RGB", {"quality": 95}, 6),
    ],
)
def test_format_is_detected_despite_wrong_extension(tmp_path, image_format, mode, options, tolerance):
    path = save_image(
        tmp_path / "ünï code.txt", Image.fromarray(make_image()).convert(mode), format=image_format, **options
    )
    assert np.abs(read_image(path).astype(int) - make_image()).mean() <= tolerance
    assert np.array_equal(read_image(path.read_bytes()), read_image(path))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_samples_are_scaled_to_8_bits(tmp_path, suffix):
    gray = make_image()[..., 0]
    path = save_image(tmp_path / f"16-bit{suffix}", gray.astype(np.uint16) * 257)
    assert np.array_equal(read_image(path), np.dstack([gray] * 3))


def test_transparent_pixels_are_composited_over_white(tmp_path):
    path = save_image(tmp_path / "a.png", np.dstack([make_image(), make_box_mask() * np.uint8(255)]))
    assert np.array_equal(read_image(path), np.where(make_box_mask()[..., None], make_image(), 255))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".heic", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_to_image_and_mask(tmp_path, suffix, orientation):
    stored = np.dstack([make_box_mask() * np.uint8(255)] * 3)
    mask_image = Image.fromarray(make_box_mask())
    mask_image.getexif()[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(mask_image))
    path = save_image(tmp_path / f"a{suffix}", stored, exif=make_exif(orientation).tobytes())
    assert np.array_equal(read_image(path)[..., 0] > 127, upright)
    if suffix != ".heic":  # The HEIF decoder applies the orientation, so a mask has no stored frame.
        for frame, mask_array in (("stored", make_box_mask()), ("upright", upright)):
            mask = save_image(tmp_path / f"{frame}.png", mask_array)
            assert np.array_equal(read_mask(mask, path, frame=frame), upright)
            if orientation in (2, 3, 4):  # These orientations preserve the shape, so the frame is ambiguous.
                with pytest.raises(ImageError, match="mask_frame"):
                    read_mask(mask, path)
            else:
                assert np.array_equal(read_mask(mask, path), upright)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("image_format", ["GIF", "JPEG", "PNG", "TIFF", "WEBP", "BMP", "AVIF", "HEIF"])
def test_corrupt_file_raises_only_image_error(image_format):
    Image.fromarray(make_image()).save(buffer := io.BytesIO(), image_format)
    encoded, rng = buffer.getvalue(), np.random.default_rng(0)
    for length in (0, 20, len(encoded) // 2):
        with pytest.raises(ImageError):
            read_image(encoded[:length])
    for _ in range(25):
        corrupted = bytearray(encoded)
        corrupted[rng.integers(min(300, len(encoded)))] = rng.integers(256)
        try:
            assert read_image(bytes(corrupted)).shape[2] == 3
        except ImageError:
            continue


@pytest.mark.parametrize("size", [(16_000, 16_000), (60_000, 60_000), (70_000, 2)])
def test_oversized_image_is_rejected_from_header(size):
    def make_chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = (
        b"\x89PNG\r\n\x1a\n"
        + make_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0))
        + make_chunk(b"IDAT", b"")
    )
    with pytest.raises(ImageTooLargeError, match="250 megapixels"):
        read_image(header)


def test_invalid_arrays_and_paths_raise_image_error(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    for source in (
        make_image() / 255,
        make_image()[..., 0],
        make_image()[:0],
        tmp_path / "pipe.jpg",
        tmp_path / "absent.jpg",
    ):
        with pytest.raises(ImageError):
            read_image(source)


def make_palette_mask(colors):
    image = Image.fromarray(make_box_mask().astype(np.uint8))
    image.putpalette(colors)
    return image


BOX_MASK, FULL_MASK = make_box_mask() * np.uint8(255), np.full(make_box_mask().shape, 255, np.uint8)


@pytest.mark.parametrize(
    "mask",
    [
        make_box_mask(),
        make_box_mask().astype(np.uint8),
        make_box_mask().astype(np.uint16) * 65535,
        np.dstack([BOX_MASK, BOX_MASK * 0, BOX_MASK * 0]),
        np.dstack([BOX_MASK, BOX_MASK, BOX_MASK, FULL_MASK]),
        np.dstack([FULL_MASK, FULL_MASK, FULL_MASK, BOX_MASK]),
        np.dstack([BOX_MASK * 0, BOX_MASK]),
        make_palette_mask([0, 0, 0, 128, 0, 0]),
        make_palette_mask([120, 120, 120, 6, 230, 230]),
        np.dstack([FULL_MASK, BOX_MASK, BOX_MASK]),
        np.where(make_box_mask(), 1, cv2.dilate(BOX_MASK, np.ones((3, 3)))).astype(np.uint8),
        np.where(np.arange(48)[:, None] < 16, BOX_MASK, BOX_MASK // 2),
        np.maximum(
            np.where(make_box_mask(), 200, 0), cv2.blur(BOX_MASK, (3, 3)) * (cv2.blur(BOX_MASK, (3, 3)) < 90)
        ).astype(np.uint8),
    ],
    ids=[
        "1-bit",
        "0/1",
        "16-bit",
        "red",
        "opaque",
        "white on transparent",
        "black on transparent",
        "palette",
        "gray background",
        "white on red",
        "ignore-label outline",
        "two instances",
        "soft edge",
    ],
)
def test_mask_encodings_decode_to_same_mask(tmp_path, mask):
    assert np.array_equal(
        read_mask(save_image(tmp_path / "m.png", mask), save_image(tmp_path / "p.png", make_image())), make_box_mask()
    )


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.where(np.arange(48)[:, None] < 36, BOX_MASK // 255, 255).astype(np.uint8), "forged or ignored"),
        (
            np.where(np.arange(64)[:, None] < 32, [255, 0, 0], [0, 255, 0]).astype(np.uint8)[None].repeat(48, 0),
            "background",
        ),
    ],
    ids=["class indices and a region of 255", "two colors of equal area"],
)
def test_ambiguous_mask_raises_image_error(tmp_path, mask, message):
    with pytest.raises(ImageError, match=message):
        read_mask(save_image(tmp_path / "m.png", mask), save_image(tmp_path / "p.png", make_image()))
