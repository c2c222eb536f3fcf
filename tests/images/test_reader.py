import hashlib
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from forgedeploy.errors import ImageError, ImageTooLargeError, NotAnImageError
from forgedeploy.images.decode import read_image
from forgedeploy.images.header import MAX_BYTES, Page, count_pages, count_pixels
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.images.memory_budget import snapshot_source
from forgedeploy.images.reader import read_encoded_image
from forgedeploy.metadata import Preprocessing
from tests.helpers import make_image, save_image
from tests.images.test_edge_cases import RGB, encode_image


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "HEIF"])
def test_encoded_image_outlives_its_file_and_decodes_repeatedly(tmp_path, image_format):
    (path := tmp_path / "a").write_bytes(content := encode_image(RGB, image_format))
    encoded = read_encoded_image(path)
    path.unlink()
    assert (encoded.sha256, encoded.header.format) == (hashlib.sha256(content).hexdigest(), image_format)
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(image, read_image(content)) for image in pool.map(read_image, [encoded] * 4))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_header_is_parsed_once(image_format, monkeypatch):
    content, parsed_files, open_with_pillow = encode_image(RGB, image_format), [], Image.open
    monkeypatch.setattr(
        Image, "open", lambda file, **options: parsed_files.append(file) or open_with_pillow(file, **options)
    )
    encoded = read_encoded_image(content)
    assert (count_pages(encoded), count_pixels(encoded), read_image(encoded).shape) == (1, 64 * 48, (48, 64, 3))
    assert len(parsed_files) == 1 and "sha256" not in vars(encoded)


@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "PNG", "WEBP", "HEIF"])
def test_pages_of_encoded_image_decode_in_any_order(image_format):
    pages = [Image.new("RGB", (64, 48), (level,) * 3) for level in (40, 120, 200)]
    encoded = read_encoded_image(encode_image(pages[0], image_format, save_all=True, append_images=pages[1:]))
    assert [round(read_image(Page(encoded, number)).mean(), -1) for number in (3, 1, 2)] == [200, 40, 120]


def get_network_input(source):
    with open_lazy_image(source) as image:
        return image.get_network_input(Preprocessing(224))


def test_undecoded_pillow_jpeg_gives_network_input_of_its_path(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(1000, 1500, 3), dtype=np.uint8)
    expected = get_network_input(path := save_image(tmp_path / "a.jpg", noise))
    with Image.open(path) as image:
        copy, _ = snapshot_source(image)
        assert np.array_equal(get_network_input(image), expected)
    assert np.array_equal(get_network_input(copy), expected)


@pytest.mark.parametrize(
    "modify",
    [
        lambda image: image.paste("red", (0, 0, 32, 48)),
        lambda image: image.draft("RGB", (32, 24)),
        lambda image: image.getexif().update({0x0112: 6}),
    ],
    ids=["pixels", "draft", "orientation"],
)
def test_modified_pillow_jpeg_is_not_read_from_its_file(modify):
    content = encode_image(RGB, "JPEG")
    modify(image := Image.open(io.BytesIO(content)))
    assert not np.array_equal(get_network_input(image), get_network_input(content))


class CountingFile(io.FileIO):
    read_byte_count = 0

    def read(self, size=-1):
        self.read_byte_count += len(content := super().read(size))
        return content


@pytest.mark.parametrize(
    ("prefix", "file_size", "error"),
    [
        (b"%PDF-1.7", 1 << 20, NotAnImageError),
        (b"\0\0\0\x18ftypmp42", MAX_BYTES + 1, NotAnImageError),
        (encode_image(RGB, "JPEG"), MAX_BYTES + 1, ImageTooLargeError),
        (encode_image(Image.new("1", (70_000, 1)), "BMP"), 100 << 20, ImageTooLargeError),
    ],
    ids=["document", "video", "too many bytes", "too wide"],
)
def test_unusable_file_is_rejected_from_its_first_bytes(tmp_path, prefix, file_size, error):
    with CountingFile(tmp_path / "sparse", "w+") as file:
        file.write(prefix)
        file.truncate(file_size)
        with pytest.raises(error):
            read_encoded_image(file)
        assert 0 < file.read_byte_count < 4096


def test_name_replaces_path_in_every_error(tmp_path):
    content = save_image(tmp_path / "a.jpg", make_image()).read_bytes()
    (tmp_path / "truncated").write_bytes(content[:-300])
    (tmp_path / "text").write_text("text")
    (tmp_path / "back\\slash").symlink_to("back\\slash")
    for name in ("truncated", "text", "back\\slash", "absent", "a.jpg/line\nbreak", "x" * 300, "."):
        with pytest.raises(ImageError, match=r"^shown\.jpg ") as error:
            read_image(read_encoded_image(tmp_path / name, "shown.jpg"))
        assert tmp_path.name not in str(error.value)
