"""These tests decode irregular files of the kinds that cameras, scanners and editors write."""

import io
import re
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from forgedeploy.errors import ImageError, ImageTooLargeError
from forgedeploy.images.decode import read_image
from forgedeploy.images.header import MAX_PAGES, Page, count_pages
from tests.helpers import make_image

pillow_heif.register_heif_opener()  # For saving the test files.

RGB = np.asarray(Image.fromarray(make_image()).resize((16, 12)).resize((64, 48), Image.BICUBIC))
GRAY = RGB[..., 1]
GRAY_16_BIT = GRAY.astype(np.uint16) * 257
SHORT, LONG, ASCII, BYTE, SIGNED_RATIONAL = 3, 4, 2, 1, 10


def encode_image(pixels, image_format, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.ascontiguousarray(pixels))
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def encode_jpeg(pixels=RGB, **options):
    return encode_image(pixels, "JPEG", quality=98, subsampling=0, **options)


def encode_tiff(tags, payload=b"", byte_order="<"):
    """Return TIFF bytes with `payload` at offset 8. `tags` maps a tag number to (type, count, packed value)."""
    ifd_offset = 8 + len(payload)
    entries, external_values, ifd_end = b"", b"", ifd_offset + 6 + 12 * len(tags)
    for tag_number, (field_type, count, value) in sorted(tags.items()):
        value_field = (
            value.ljust(4, b"\0") if len(value) <= 4 else struct.pack(f"{byte_order}I", ifd_end + len(external_values))
        )
        entries += struct.pack(f"{byte_order}HHI", tag_number, field_type, count) + value_field
        external_values += value * (len(value) > 4)
    header = {"<": b"II*\0", ">": b"MM\0*"}[byte_order] + struct.pack(f"{byte_order}I", ifd_offset)
    return header + payload + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4) + external_values


def encode_tiff_image(samples, bits, photometric, byte_order="<", compression=1, **extra_tags):
    short_tags = {256: [64], 257: [48], 258: bits, 259: [compression], 262: [photometric], 273: [8], 277: [len(bits)]}
    short_tags |= {278: [48], 279: [len(samples)]} | {int(key[1:]): value for key, value in extra_tags.items()}
    return encode_tiff(
        {
            tag_number: (SHORT, len(values), struct.pack(f"{byte_order}{len(values)}H", *values))
            for tag_number, values in short_tags.items()
        },
        samples,
        byte_order,
    )


def encode_rotated_jpeg(malformed_tags, payload=b""):
    return encode_jpeg(
        np.rot90(RGB), exif=b"Exif\0\0" + encode_tiff({274: (SHORT, 1, b"\6\0")} | malformed_tags, payload)
    )


def encode_png_with_text(key, text):
    (info := PngImagePlugin.PngInfo()).add_text(key, text, zip=True)
    return encode_image(RGB, "PNG", pnginfo=info)


def encode_gray_alpha_tiff(byte_order, compression):
    import zlib

    samples = np.dstack([GRAY_16_BIT - 100, np.full_like(GRAY_16_BIT, 0xFF80)]).astype(f"{byte_order}u2").tobytes()
    return encode_tiff_image(
        zlib.compress(samples) if compression == 8 else samples, [16, 16], 1, byte_order, compression, t338=[2]
    )


def encode_12_bit_tiff():
    bits = np.unpackbits((GRAY.astype(">u2") << 8).astype(">u2").view(np.uint8).reshape(-1, 2), axis=1)[:, :12]
    return encode_tiff_image(np.packbits(bits).tobytes(), [12], 1)


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_BLUE_SWAPPED_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
GPS_AS_TEXT = struct.pack("<HHHI4sI", 1, 5, ASCII, 2, b"0", 0)

EDGE_CASES = {
    "no end marker": (lambda: encode_jpeg()[:-2], RGB),
    "a video after the last row": (
        lambda: encode_jpeg()[:-2] + b"\0\0\0\x18ftyp" + np.random.default_rng(0).bytes(4000),
        RGB,
    ),
    "a rational with a zero denominator": (
        lambda: encode_rotated_jpeg({282: (SIGNED_RATIONAL, 1, struct.pack("<ii", -1, 0))}),
        RGB,
    ),
    "text for a number in GPS": (lambda: encode_rotated_jpeg({34853: (LONG, 1, b"\x08\0\0\0")}, GPS_AS_TEXT), RGB),
    "megabytes of edit history": (lambda: encode_png_with_text("XML:com.adobe.xmp", "<li>edit</li>" * 200_000), RGB),
    "unreadable EXIF in a PNG": (lambda: encode_png_with_text("Raw profile type exif", "\nexif\n 2\n4949\n$!"), RGB),
    "CMYK with an RGB profile": (
        lambda: encode_jpeg(Image.fromarray(RGB).convert("CMYK"), icc_profile=SRGB_PROFILE),
        RGB,
    ),
    "a corrupt profile": (lambda: encode_jpeg(icc_profile=b"junk" * 50), RGB),
    "a profile in a PNG": (lambda: encode_image(RGB[..., ::-1], "PNG", icc_profile=RED_BLUE_SWAPPED_PROFILE), RGB),
    "a profile in a JPEG": (lambda: encode_jpeg(RGB[..., ::-1], icc_profile=RED_BLUE_SWAPPED_PROFILE), RGB),
    "a GIF": (lambda: encode_image(GRAY, "GIF"), GRAY),
    "12 bits": (encode_12_bit_tiff, GRAY),
    "white is zero": (lambda: encode_tiff_image((65535 - GRAY_16_BIT).astype("<u2").tobytes(), [16], 0), GRAY),
} | {
    f"16-bit gray and alpha, {byte_order} {compression}": (
        lambda byte_order=byte_order, compression=compression: encode_gray_alpha_tiff(byte_order, compression),
        GRAY,
    )
    for byte_order in "<>"
    for compression in (1, 8)
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_irregular_file_decodes_to_expected_pixels(name):
    make_file, expected = EDGE_CASES[name]
    assert np.abs(read_image(make_file()).astype(int) - np.atleast_3d(expected)).max() <= 5


JPEG_VARIANTS = {
    "baseline": ("RGB", {}),
    "progressive": ("RGB", {"progressive": True}),
    "progressive gray": ("L", {"progressive": True}),
    "progressive with restart markers": ("RGB", {"progressive": True, "restart_marker_blocks": 4}),
    "CMYK": ("CMYK", {}),
    "progressive CMYK": ("CMYK", {"progressive": True}),
}


def encode_jpeg_variant(name):
    mode, options = JPEG_VARIANTS[name]
    return encode_image(Image.fromarray(make_image(0, 100, 150)).convert(mode), "JPEG", quality=90, **options)


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
@pytest.mark.parametrize("ending", [b"", b"\xff", bytes(100)], ids=["nothing", "half a marker", "padding"])
def test_jpeg_without_end_marker_equals_complete_file(variant, ending, capfd):
    content = encode_jpeg_variant(variant)
    for min_size in (None, 25):
        assert np.array_equal(read_image(content[:-2] + ending, min_size), read_image(content, min_size))
    assert ending.endswith(b"\0") or not capfd.readouterr().err  # libjpeg warns about padding.


@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_truncated_jpeg_is_rejected(variant):
    content = encode_jpeg_variant(variant)
    scan_offsets, restart_offsets = (
        [match.start() for match in re.finditer(marker, content)] for marker in (b"\xff\xda", b"\xff[\xd0-\xd7]")
    )
    max_length = len(content) - 60
    random_lengths = np.random.default_rng(0).integers(max_length - 1000, max_length, 20)
    restart_offsets = [offset for offset in restart_offsets if offset < max_length]
    for length in (len(content) // 2, *scan_offsets[1:], *restart_offsets[-9:], *random_lengths):
        with pytest.raises(ImageError, match="corrupt or truncated"):
            read_image(content[:length])


def test_truncated_progressive_jpeg_with_zero_padding_is_rejected():
    with pytest.raises(ImageError, match="corrupt or truncated"):
        read_image(encode_jpeg_variant("progressive")[:-200] + bytes(10_000))


def test_srgb_profile_does_not_change_pixels():
    assert np.array_equal(read_image(encode_jpeg(icc_profile=SRGB_PROFILE)), read_image(encode_jpeg()))


@pytest.mark.parametrize("raw_tags", [{"t254": [1]}, {"t50706": [1, 4]}], ids=["only a preview", "DNG"])
def test_camera_raw_file_is_rejected(raw_tags):
    with pytest.raises(ImageError, match="camera RAW"):
        read_image(encode_tiff_image(RGB.tobytes(), [8, 8, 8], 2, **raw_tags))


@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "PNG", "WEBP", "HEIF"])
def test_multi_page_file_requires_valid_page_number(image_format):
    pages = [Image.new("RGB", (64, 48), (level,) * 3) for level in (40, 120, 200)]
    file = encode_image(pages[0], image_format, save_all=True, append_images=pages[1:])
    assert [round(read_image(Page(file, page_number)).mean(), -1) for page_number in (1, 2, 3)] == [40, 120, 200]
    for invalid_source in (file, Page(file, 4), Page(file, 0)):
        with pytest.raises(ImageError, match="has 3 pages"):
            read_image(invalid_source)


def test_tiff_thumbnail_is_not_counted_as_page():
    (thumbnail := Image.new("RGB", (8, 6))).encoderinfo = {"tiffinfo": {254: 1}}
    assert np.array_equal(read_image(encode_image(RGB, "TIFF", save_all=True, append_images=[thumbnail])), RGB)


def test_page_count_above_limit_is_rejected():
    with pytest.raises(ImageTooLargeError, match="pages"):
        count_pages(
            encode_image(GRAY[:1, :1], "TIFF", save_all=True, append_images=[Image.new("L", (1, 1))] * MAX_PAGES)
        )
