"""Tests for the image score, tiled inference and result regions."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from forgedeploy.batch.tasks import Task, run_tasks
from forgedeploy.metadata import DecisionThreshold, ModelMetadata, Preprocessing
from forgedeploy.runtime.backends.base import BlockingBackend
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.runtime.result import Result
from forgedeploy.runtime.score import compute_image_score
from tests.helpers import make_image, save_image


class ContrastBackend(BlockingBackend):
    """A backend that marks single-pixel contrast, which downscaling removes."""

    name, precision = "contrast", "fp32"

    def _run(self, inputs):
        gray = inputs[..., 0].astype(np.float32)
        return np.where(np.abs(gray - np.roll(gray, 1, 2)) > 200, np.float32(0.9), np.float32(0.001))


def make_metadata(threshold=0.5, **preprocessing_options):
    return ModelMetadata(
        "any",
        {},
        Preprocessing(32, **preprocessing_options),
        verdict=DecisionThreshold(threshold, photos=40, reason=None),
    )


def make_striped_image(size):
    image = np.full((size, size, 3), 127, np.uint8)
    image[8:24, 8:24:2], image[8:24, 9:24:2] = 0, 255
    return image


def test_score_distinguishes_probabilities_close_to_one():
    scores = [
        compute_image_score(np.full((50, 50), 1 - epsilon, np.float32), "logits")
        for epsilon in (1e-2, 1e-3, 1e-4, 1e-5, 0)
    ]
    assert (
        min(np.diff(scores)) > 0.01
        and scores[-1] < 1
        and compute_image_score(np.zeros((50, 50), np.float32), "logits") > 0
    )


def test_forgery_detected_only_in_tiles_is_marked_and_flagged():
    assert not Localizer(ContrastBackend(), make_metadata()).locate(make_striped_image(256)).mask.any()
    result = Localizer(ContrastBackend(), make_metadata(tiled=True)).locate(make_striped_image(256))
    assert result.mask[8:24, 9:24].all() and not result.mask[32:].any() and result.forged


def test_format_1_tiled_model_score_is_unchanged():
    result = Localizer(
        ContrastBackend(), replace(make_metadata(tiled=True, scaling="area"), pooling="probabilities")
    ).locate(make_striped_image(64))
    assert result.mask[8:24, 9:24].all() and result.score == pytest.approx((0.9 + 0.001) / 2, abs=1e-3)


@pytest.mark.parametrize(("threshold", "is_tinted"), [(0.5, True), (0.9, False), (None, True)])
def test_unflagged_image_has_mask_but_untinted_overlay(tmp_path, threshold, is_tinted):
    task = Task(str(save_image(tmp_path / "a.png", make_striped_image(32))), "a.png")
    localizer = Localizer(ContrastBackend(), make_metadata(threshold))
    output_images = next(run_tasks(localizer, [task], ["mask", "overlay"])).output_images
    mask, overlay = (np.asarray(Image.open(io.BytesIO(output_images[kind])), int) for kind in ("mask", "overlay"))
    assert mask.any() and (np.ptp(overlay, axis=2).max() > 40) == is_tinted


def test_large_jpeg_score_is_independent_of_requested_outputs(localizer, tmp_path):
    task = Task(str(save_image(tmp_path / "a.jpg", make_image(1, 1100, 1500))), "a.jpg")
    without_images, with_images = (next(run_tasks(localizer, [task], outputs)) for outputs in ([], ["mask", "overlay"]))
    assert without_images.row == with_images.row and Image.open(
        io.BytesIO(with_images.output_images["overlay"])
    ).size == (1500, 1100)


def test_regions_of_large_image_need_no_full_size_map():
    raw = np.zeros((32, 32), np.float32)
    raw[4:9, 20:30] = raw[20:32, 0:3] = 1
    result = Result(3001, 4003, make_metadata(), 0.0, raw)
    summary = result.summarize()
    assert "probability" not in vars(result)
    assert summary["marked_share"] == pytest.approx(result.mask.mean(), rel=0.01)
    for (x, y, width, height, pixel_count), row_slice in zip(
        result.regions, (slice(0, 1500), slice(1500, None)), strict=True
    ):
        row_indices, column_indices = np.nonzero(result.mask[row_slice])
        expected_box = (
            column_indices.min(),
            row_indices.min() + row_slice.start,
            column_indices.max() + 1,
            row_indices.max() + row_slice.start + 1,
        )
        assert np.abs(np.subtract((x, y, x + width, y + height), expected_box)).max() <= 4
        assert pixel_count == pytest.approx(len(row_indices), rel=0.01)
