"""Tests of copy-move detection, on the demo photos and on synthetic images."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from benchmarks.copy_move_forgeries import paste_copy
from forgedeploy.copy_move import DEFAULT_THRESHOLD, WORKING_SIZE, find_copy_moves
from forgedeploy.errors import ImageError
from tests.helpers import ROOT

SOURCE_CENTER = 90, 100


def read_photo(index):
    return cv2.imread(str(ROOT / f"forgedeploy/starter/photos/authentic-{index}.jpg"), cv2.IMREAD_GRAYSCALE)


def make_texture(seed=0, shape=(288, 384), contrast=12):
    """Return noise with equal energy in each octave, as natural images have."""
    rng = np.random.default_rng(seed)
    octaves = (rng.normal(size=(shape[0] // stride + 1, shape[1] // stride + 1)) for stride in (1, 2, 4, 8, 16))
    return quantize(128 + contrast * sum(cv2.resize(octave, shape[::-1]) for octave in octaves))


def quantize(image):
    return image.round().clip(0, 255).astype(np.uint8)


def compress(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_GRAYSCALE)


def forge(image, source=SOURCE_CENTER, target=(281, 173), angle=0, scale=1, x_scale=1, radius=36, gain=1):
    """Return `image` with a disk copied from `source` to `target`, and the mask of both."""
    linear_map = cv2.getRotationMatrix2D((0, 0), angle, scale)[:, :2] * [x_scale, 1]
    source_mask = cv2.circle(np.zeros_like(image), source, radius, 1, cv2.FILLED) > 0
    return paste_copy(image, source_mask, np.column_stack([linear_map, target - linear_map @ source]), gain)


def find_flagged(image):
    return [copy_move for copy_move in find_copy_moves(image) if copy_move.score > DEFAULT_THRESHOLD]


def compute_f1(copy_moves, expected):
    predicted = np.any([copy_move.source_mask | copy_move.target_mask for copy_move in copy_moves], axis=0)
    return 2 * (predicted & expected).sum() / (predicted.sum() + expected.sum())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"angle": 4},
        {"angle": 130},
        {"angle": 180},
        {"scale": 0.7},
        {"scale": 1.5},
        {"x_scale": -1},
        {"x_scale": 1.15},
        {"angle": 40, "scale": 1.2, "x_scale": -1},
        {"gain": 0.75},
        {"radius": 15},
    ],
    ids=str,
)
def test_finds_both_regions_and_their_transform(options):
    image, expected = forge(make_texture(), **options)
    (copy_move,) = find_flagged(image)
    assert compute_f1([copy_move], expected) > 0.85
    centers = [SOURCE_CENTER, (281, 173)]
    source, target = centers if copy_move.source_mask[SOURCE_CENTER[::-1]] else centers[::-1]
    np.testing.assert_allclose(copy_move.transform @ [*source, 1], target, atol=0.2)
    assert copy_move.target_mask[target[::-1]] and not copy_move.source_mask[target[::-1]]


@pytest.mark.parametrize(
    "postprocess",
    [
        pytest.param(lambda image: compress(image, 60), id="jpeg"),
        pytest.param(lambda image: quantize(image + np.random.default_rng(1).normal(0, 5, image.shape)), id="noise"),
        pytest.param(lambda image: cv2.GaussianBlur(image, (0, 0), 1.5), id="blur"),
    ],
)
def test_finds_copy_after_postprocessing(postprocess):
    image, expected = forge(make_texture(), angle=20)
    assert compute_f1(find_flagged(postprocess(image)), expected) > 0.85


def test_finds_copy_in_smooth_region_beside_texture():
    image = make_texture()
    image[:220] = quantize(np.linspace(150, 190, 384) + np.random.default_rng(1).normal(0, 1.5, (220, 384)))
    image, expected = forge(image)
    assert compute_f1(find_flagged(image), expected) > 0.85


def test_finds_several_copies_by_descending_score():
    image, first_mask = forge(make_texture(), target=(300, 60), angle=30)
    image, second_mask = forge(image, (60, 220), (200, 230), x_scale=-1)
    assert compute_f1(find_flagged(image), first_mask | second_mask) > 0.85
    scores = [copy_move.score for copy_move in find_copy_moves(image)]
    assert scores == sorted(scores, reverse=True) and 0 <= scores[-1] <= scores[0] <= 1


def test_finds_region_that_is_pasted_three_times():
    image, masks = make_texture(), []
    for target in (300, 60), (200, 230), (320, 200):
        image, mask = forge(image, target=target)
        masks.append(mask)
    assert compute_f1(find_flagged(compress(image, 85)), np.any(masks, axis=0)) > 0.85


def test_large_image_gives_masks_at_working_resolution():
    image, expected = forge(make_texture())
    (copy_move,) = find_flagged(cv2.resize(image, (2305, 1729), interpolation=cv2.INTER_CUBIC))
    assert copy_move.source_mask.shape == (443, 591) and copy_move.source_mask.size <= WORKING_SIZE**2
    assert compute_f1([copy_move], cv2.resize(expected.view(np.uint8), (591, 443)) > 0) > 0.85


@pytest.mark.parametrize("index", range(1, 9))
def test_demo_photo_is_flagged_only_with_a_copy(index):
    photo = read_photo(index)
    assert find_flagged(photo) == []
    height, width = photo.shape
    image, _ = forge(photo, (width // 2, height // 2), (width // 5, height // 4), angle=10, radius=height // 8)
    assert find_flagged(compress(image, 85))


def draw_tiles():
    return np.tile(make_texture(1, (48, 48)), (6, 8)) + make_texture(2, contrast=3) - 128.0


def draw_symmetric_object():
    half = make_texture(1, (288, 192))
    return np.hstack([half, half[:, ::-1]]) + make_texture(2, contrast=4) - 128.0


def draw_similar_objects():
    return forge(make_texture())[0] + make_texture(2, contrast=5) - 128.0


def draw_text():
    page = np.pad(make_texture(shape=(140, 300)), ((10, 138), (42, 42)), constant_values=255)
    for y, text in (190, "Claim 20417: front door"), (230, "rear door, Claim 20417"), (270, "the front and the rear"):
        cv2.putText(page, text, (20, y), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 0, 2, cv2.LINE_AA)
    return page


def draw_markup():
    image = make_texture()
    for center in SOURCE_CENTER, (281, 173):
        cv2.circle(image, center, 30, 255, 4, cv2.LINE_AA)
    return image


@pytest.mark.parametrize("draw", [draw_tiles, draw_symmetric_object, draw_similar_objects, draw_text, draw_markup])
def test_genuine_repetition_is_not_flagged(draw):
    assert find_flagged(compress(quantize(draw()), 90)) == []


def test_lossless_text_is_not_flagged_but_object_on_uniform_background_is():
    assert find_flagged(draw_text()) == []
    image = np.full((288, 384), 230, np.uint8)
    image[75:125, 65:115] = make_texture(shape=(50, 50))
    assert find_flagged(forge(image, radius=45)[0])


@pytest.mark.parametrize("shape", [(1, 1), (15, 400), (16, 16), (17, 3000), (1, 600_000), (40_000, 16)], ids=str)
def test_tiny_elongated_and_constant_images_have_no_copy(shape):
    assert find_flagged(np.random.default_rng(0).integers(0, 256, shape, np.uint8)) == []
    assert find_copy_moves(np.full(shape, 200, np.uint8)) == []


@pytest.mark.parametrize("array", [np.zeros((32, 32, 3), np.uint8), np.zeros((32, 32)), np.zeros((0, 32), np.uint8)])
def test_other_arrays_are_rejected(array):
    with pytest.raises(ImageError, match=r"Pass grayscale as uint8 \(height, width\)"):
        find_copy_moves(array)


def test_concurrent_calls_equal_serial_calls_and_leave_input_unchanged():
    def summarize(image):
        return [(each.score, each.transform.tolist(), each.source_mask.tobytes()) for each in find_copy_moves(image)]

    images = [forge(make_texture(seed), angle=25)[0] for seed in range(2)]
    for image in images:
        image.flags.writeable = False
    expected = [summarize(image) for image in images]
    with ThreadPoolExecutor(4) as executor:
        assert all(expected) and list(executor.map(summarize, images * 2)) == expected * 2
