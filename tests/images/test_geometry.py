import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from forgedeploy.images import render
from forgedeploy.images.decode import read_image
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.images.resize import resize_to_input
from forgedeploy.images.tiling import infer_tiled
from forgedeploy.metadata import Preprocessing
from forgedeploy.training.recipe import DEFAULT_SCALING
from tests.helpers import make_box_mask, make_image


@pytest.mark.parametrize("scaling", ["area", "halving"])
def test_resize_does_not_alias_at_extreme_aspect_ratio(scaling):
    stripes = np.zeros((16, 4000, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(resize_to_input(stripes, 224, scaling).astype(int) - 127).max() < 12


@pytest.mark.parametrize("shape", [(32, 33), (100, 75), (257, 64)])
def test_tiles_are_blended_at_their_source_offsets(shape):
    image = make_image(1, *shape)
    blended = infer_tiled(image, 32, lambda tiles: tiles[..., 0] / np.float32(255))
    np.testing.assert_allclose(blended, image[..., 0] / 255, atol=1e-5)


def test_tiling_handles_image_shorter_than_tile():
    blended = infer_tiled(make_image(1, 5, 300), 32, lambda tiles: np.ones(tiles.shape[:3], np.float32))
    np.testing.assert_allclose(blended, np.ones((5, 300)), atol=1e-5)


def test_heatmap_indices_encode_probabilities():
    probability = np.random.default_rng(0).random((9, 7), np.float32)
    levels = np.asarray(Image.open(io.BytesIO(render.encode_heatmap_png(probability))))
    assert np.abs(levels / 255 - probability).max() <= 0.501 / 255


def test_overlay_changes_only_masked_pixels():
    original = make_image()
    assert np.array_equal((render.render_overlay(original, make_box_mask()) != make_image()).any(2), make_box_mask())
    assert np.array_equal(original, make_image())


@pytest.mark.parametrize("scaling", ["area", "halving"])
def test_resize_preserves_geometry_of_large_image(scaling):
    ramp = np.broadcast_to(np.linspace(0, 1, 4001, dtype=np.float32), (3001, 4001))
    np.testing.assert_allclose(resize_to_input(ramp, 224, scaling)[100], (np.arange(224) + 0.5) / 224, atol=3e-4)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("shape", [(528, 704), (530, 706), (527, 703), (275, 1101), (130, 140)])
@pytest.mark.parametrize(("scaling", "tolerance"), [(DEFAULT_SCALING, 0), ("aligned", 2)])
def test_jpeg_and_its_pixels_give_the_same_network_input(shape, orientation, scaling, tolerance):
    texture = np.random.default_rng(0).integers(256, size=(shape[0] // 8, shape[1] // 8, 1), dtype=np.uint8)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(texture.repeat(3, 2)).resize(shape[::-1]).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    inputs = []
    for source in buffer.getvalue(), read_image(buffer.getvalue()):
        with open_lazy_image(source) as image:
            inputs.append(image.get_network_input(Preprocessing(32, scaling=scaling)).astype(int))
    assert np.abs(inputs[0] - inputs[1]).max() <= tolerance
